# The protocol of Zhong et al. (2023), for one checkpoint:
# framer benchmark vimeo90k ROOT -o REPORT --model CHECKPOINT --runs configs/backbones/vimeo90k.yaml
runs:
  true distance maps: --true-distances --metrics psnr,ssim,lpips,niqe
  uniform maps: --no-align --metrics psnr,ssim,lpips,niqe
