# Table S4, on davis7. The paper has 23.60, 23.08 and 21.23 dB, and does not say how it cut the shorter clips.
runs:
  2x: --gap 2 --metrics psnr,ssim,lpips,fid,fvd,niqe
  4x: --gap 4 --metrics psnr,ssim,lpips,fid,fvd,niqe
  8x: --gap 8 --metrics psnr,ssim,lpips,fid,fvd,niqe
