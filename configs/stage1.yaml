# Stage 1 of the paper: condition SVD on the end frame. Requires data.path, a directory from `framer prepare`.
# docs/training.md lists every key; those omitted here have the paper's values.
stage: unet
init: stabilityai/stable-video-diffusion-img2vid-xt
steps: 100000
output_dir: outputs/stage1
