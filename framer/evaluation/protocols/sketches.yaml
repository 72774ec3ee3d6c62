# 16 frames at 512x320. The rows are Table S8 of the Framer paper.
title: Sketches
gap: 15
size: [512, 320]
caveat: the paper's 500 sketches are not published
paper:
  "AnimeInterp": {psnr: 16.77, ssim: 0.4374, lpips: 0.3263, fid: 55.13, fvd: 281.54, niqe: 12.13}
  "EISAI": {psnr: 15.25, ssim: 0.3872, lpips: 0.3513, fid: 73.08, fvd: 352.72, niqe: 12.75}
  "ToonCrafter": {psnr: 17.07, ssim: 0.4767, lpips: 0.2978, fid: 48.89, fvd: 135.53, niqe: 12.00}
  "AnimeInbet": {psnr: 21.42, ssim: 0.5829, lpips: 0.2413, fid: 31.82, fvd: 136.07, niqe: 11.51}
  "Framer": {psnr: 20.88, ssim: 0.6489, lpips: 0.1237, fid: 28.63, fvd: 106.48, niqe: 12.53}
