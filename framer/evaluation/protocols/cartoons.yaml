# 16 frames at 512x320. The rows are Table S7 of the Framer paper.
title: Cartoons
gap: 15
size: [512, 320]
caveat: the paper's 500 cartoons are not published
paper:
  "AnimeInterp": {psnr: 14.51, ssim: 0.6196, lpips: 0.4521, fid: 55.13, fvd: 322.14, niqe: 6.91}
  "EISAI": {psnr: 13.86, ssim: 0.5142, lpips: 0.4132, fid: 62.41, fvd: 483.09, niqe: 7.24}
  "ToonCrafter": {psnr: 16.34, ssim: 0.5988, lpips: 0.3576, fid: 34.74, fvd: 208.34, niqe: 6.68}
  "Framer": {psnr: 19.33, ssim: 0.6591, lpips: 0.2280, fid: 24.72, fvd: 142.85, niqe: 6.17}
