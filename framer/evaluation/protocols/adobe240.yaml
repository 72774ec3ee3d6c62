# At 8x. The rows are Table S6 of the Framer paper.
title: Adobe240
caveat: the paper does not say which frames it took from this data set, or at what size
lpips: alex  # as in Zhong et al. (2024), whose protocol the paper follows here
paper:
  "RIFE": {psnr: 30.24, ssim: 0.939, lpips: 0.073, niqe: 5.206}
  "InterpAny-Clearer [D]": {psnr: 30.47, ssim: 0.938, lpips: 0.057, niqe: 4.974}
  "InterpAny-Clearer [D, R]": {psnr: 30.30, ssim: 0.937, lpips: 0.054, niqe: 4.907}
  "LDMVFI": {psnr: 29.95, ssim: 0.911, lpips: 0.072, niqe: 5.328}
  "DynamiCrafter": {psnr: 27.54, ssim: 0.883, lpips: 0.084, niqe: 5.824}
  "SVDKFI": {psnr: 28.43, ssim: 0.903, lpips: 0.069, niqe: 5.695}
  "Framer": {psnr: 29.89, ssim: 0.914, lpips: 0.068, niqe: 5.045}
