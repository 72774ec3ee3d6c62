# The rows are Table S5 of the Framer paper. AMT's LPIPS is omitted, because the paper repeats its SSIM there.
title: Vimeo90K septuplets
layout: vimeo
gap: 6
clips: 7824
lpips: alex  # as in Zhong et al. (2024), whose protocol the paper follows here
paper:
  "RIFE": {psnr: 28.22, ssim: 0.912, lpips: 0.105, niqe: 6.663}
  "IFRNet": {psnr: 28.26, ssim: 0.915, lpips: 0.088, niqe: 6.422}
  "AMT": {psnr: 28.52, ssim: 0.920, niqe: 6.866}
  "EMA-VFI": {psnr: 29.41, ssim: 0.928, lpips: 0.086, niqe: 6.736}
  "InterpAny-Clearer [D]": {psnr: 29.20, ssim: 0.929, lpips: 0.092, niqe: 6.475}
  "InterpAny-Clearer [D, R]": {psnr: 28.84, ssim: 0.926, lpips: 0.081, niqe: 6.286}
  "LDMVFI": {psnr: 27.43, ssim: 0.912, lpips: 0.092, niqe: 6.279}
  "DynamiCrafter": {psnr: 26.51, ssim: 0.891, lpips: 0.128, niqe: 6.912}
  "SVDKFI": {psnr: 28.01, ssim: 0.903, lpips: 0.082, niqe: 5.969}
  "Framer": {psnr: 28.32, ssim: 0.918, lpips: 0.072, niqe: 5.623}
