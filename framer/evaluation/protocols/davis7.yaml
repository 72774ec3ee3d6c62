# VIDIM's protocol. The rows are Tables 1 and S1 to S3 of the Framer paper; its latency is on an A6000.
title: DAVIS-7
layout: davis
size: [256, 256]
fit: linear-crop
clips: 357
paper:
  "AMT": {psnr: 21.66, ssim: 0.7229, lpips: 0.2860, fid: 39.17, fvd: 245.25, latency: 0.165}
  "RIFE": {psnr: 22.00, ssim: 0.7216, lpips: 0.2663, fid: 39.16, fvd: 319.79, latency: 0.072}
  "FLAVR": {psnr: 20.94, ssim: 0.6880, lpips: 0.3305, fid: 52.23, fvd: 296.37, latency: 0.028}
  "FILM": {psnr: 21.67, ssim: 0.7121, lpips: 0.2191, fid: 17.20, fvd: 162.86, latency: 0.291}
  "LDMVFI": {psnr: 21.11, ssim: 0.6900, lpips: 0.2535, fid: 21.96, fvd: 269.72, latency: 9.340}
  "DynamiCrafter": {psnr: 15.48, ssim: 0.4668, lpips: 0.4628, fid: 35.95, fvd: 468.78, latency: 13.166}
  "SVDKFI": {psnr: 16.71, ssim: 0.5274, lpips: 0.3440, fid: 26.59, fvd: 382.19, latency: 42.923}
  "Framer": {psnr: 21.23, ssim: 0.7218, lpips: 0.2525, fid: 27.13, fvd: 115.65, latency: 4.644}
  "Framer with CoTracker": {psnr: 22.75, ssim: 0.7931, lpips: 0.2199, fid: 27.43, fvd: 102.31, latency: 4.644}
  "Framer w/o trajectory": {psnr: 20.19, ssim: 0.6831, lpips: 0.2787, fid: 28.25, fvd: 128.71}
  "Framer w/o traj. updating": {psnr: 20.82, ssim: 0.7054, lpips: 0.2621, fid: 27.33, fvd: 120.73}
  "Framer w/o bi-directional": {psnr: 20.94, ssim: 0.7102, lpips: 0.2602, fid: 27.23, fvd: 116.81}
paper_middle:
  "AMT": {psnr: 20.59, ssim: 0.6834, lpips: 0.3564, fid: 100.36}
  "RIFE": {psnr: 20.74, ssim: 0.6813, lpips: 0.3102, fid: 80.78}
  "FLAVR": {psnr: 19.93, ssim: 0.6514, lpips: 0.4074, fid: 118.45}
  "FILM": {psnr: 20.28, ssim: 0.6671, lpips: 0.2620, fid: 48.70}
  "LDMVFI": {psnr: 19.87, ssim: 0.6435, lpips: 0.2985, fid: 56.46}
  "DynamiCrafter": {psnr: 14.61, ssim: 0.4280, lpips: 0.5082, fid: 77.65}
  "SVDKFI": {psnr: 16.06, ssim: 0.4974, lpips: 0.3719, fid: 53.49}
  "Framer": {psnr: 20.18, ssim: 0.6850, lpips: 0.2845, fid: 55.13}
  "Framer with CoTracker": {psnr: 21.94, ssim: 0.7693, lpips: 0.2437, fid: 55.77}
  "Framer w/o trajectory": {psnr: 19.30, ssim: 0.6504, lpips: 0.3093, fid: 57.10}
  "Framer w/o traj. updating": {psnr: 19.84, ssim: 0.6700, lpips: 0.2935, fid: 55.37}
  "Framer w/o bi-directional": {psnr: 19.95, ssim: 0.6739, lpips: 0.2919, fid: 54.75}
