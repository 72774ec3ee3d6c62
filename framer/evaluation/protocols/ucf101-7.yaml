# VIDIM's protocol. The rows are Tables 1 and S1 to S3 of the Framer paper; its latency is on an A6000.
title: UCF101-7
layout: ucf101
size: [256, 256]
fit: squash
clips: 400
paper:
  "AMT": {psnr: 26.64, ssim: 0.9000, lpips: 0.1878, fid: 37.80, fvd: 270.98, latency: 0.165}
  "RIFE": {psnr: 27.04, ssim: 0.9020, lpips: 0.1575, fid: 27.96, fvd: 300.40, latency: 0.072}
  "FLAVR": {psnr: 26.50, ssim: 0.8982, lpips: 0.1836, fid: 37.79, fvd: 279.58, latency: 0.028}
  "FILM": {psnr: 26.74, ssim: 0.8983, lpips: 0.1378, fid: 16.22, fvd: 239.48, latency: 0.291}
  "LDMVFI": {psnr: 26.68, ssim: 0.8955, lpips: 0.1446, fid: 17.55, fvd: 270.33, latency: 9.340}
  "DynamiCrafter": {psnr: 17.62, ssim: 0.7082, lpips: 0.3361, fid: 61.71, fvd: 646.91, latency: 13.166}
  "SVDKFI": {psnr: 21.04, ssim: 0.7991, lpips: 0.2146, fid: 44.81, fvd: 301.33, latency: 42.923}
  "Framer": {psnr: 25.04, ssim: 0.8806, lpips: 0.1714, fid: 31.69, fvd: 181.55, latency: 4.644}
  "Framer with CoTracker": {psnr: 27.08, ssim: 0.9024, lpips: 0.1714, fid: 32.37, fvd: 159.87, latency: 4.644}
  "Framer w/o trajectory": {psnr: 24.16, ssim: 0.8677, lpips: 0.1798, fid: 32.64, fvd: 195.54}
  "Framer w/o traj. updating": {psnr: 24.69, ssim: 0.8748, lpips: 0.1842, fid: 31.95, fvd: 187.37}
  "Framer w/o bi-directional": {psnr: 24.73, ssim: 0.8746, lpips: 0.1845, fid: 31.66, fvd: 183.74}
paper_middle:
  "AMT": {psnr: 25.24, ssim: 0.8837, lpips: 0.2237, fid: 75.97}
  "RIFE": {psnr: 25.68, ssim: 0.8842, lpips: 0.1835, fid: 59.33}
  "FLAVR": {psnr: 24.93, ssim: 0.8796, lpips: 0.2164, fid: 79.86}
  "FILM": {psnr: 25.31, ssim: 0.8818, lpips: 0.1623, fid: 41.23}
  "LDMVFI": {psnr: 25.16, ssim: 0.8789, lpips: 0.1695, fid: 43.01}
  "DynamiCrafter": {psnr: 17.05, ssim: 0.6935, lpips: 0.3502, fid: 97.01}
  "SVDKFI": {psnr: 20.03, ssim: 0.7775, lpips: 0.2326, fid: 69.26}
  "Framer": {psnr: 23.92, ssim: 0.8646, lpips: 0.1889, fid: 53.33}
  "Framer with CoTracker": {psnr: 25.86, ssim: 0.8868, lpips: 0.1873, fid: 54.64}
  "Framer w/o trajectory": {psnr: 23.14, ssim: 0.8523, lpips: 0.1967, fid: 54.98}
  "Framer w/o traj. updating": {psnr: 23.60, ssim: 0.8590, lpips: 0.2009, fid: 53.83}
  "Framer w/o bi-directional": {psnr: 23.65, ssim: 0.8586, lpips: 0.2016, fid: 53.54}
