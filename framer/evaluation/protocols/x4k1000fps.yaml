# The test set at 8x: every fourth of each clip's 33 frames. The rows are Table S6 of the Framer paper.
title: X4K1000FPS
step: 4
caveat: the paper does not say which frames it took from this data set, or at what size
lpips: alex  # as in Zhong et al. (2024), whose protocol the paper follows here
paper:
  "RIFE": {psnr: 36.36, ssim: 0.967, lpips: 0.040, niqe: 7.130}
  "InterpAny-Clearer [D]": {psnr: 36.80, ssim: 0.964, lpips: 0.032, niqe: 6.936}
  "InterpAny-Clearer [D, R]": {psnr: 36.26, ssim: 0.964, lpips: 0.032, niqe: 6.924}
  "LDMVFI": {psnr: 36.03, ssim: 0.954, lpips: 0.035, niqe: 6.314}
  "DynamiCrafter": {psnr: 35.42, ssim: 0.925, lpips: 0.051, niqe: 7.116}
  "SVDKFI": {psnr: 36.31, ssim: 0.938, lpips: 0.046, niqe: 6.621}
  "Framer": {psnr: 36.38, ssim: 0.955, lpips: 0.033, niqe: 5.632}
