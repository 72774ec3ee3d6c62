# Stage 2 of the paper: train the trajectory ControlNet with the UNet frozen. Requires data.path.
stage: controlnet
init: outputs/stage1/model
steps: 10000
output_dir: outputs/stage2
