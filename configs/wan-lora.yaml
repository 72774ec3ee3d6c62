# Trajectory control for Wan VACE: a LoRA adapter on its context branch. Requires data.path, from `framer prepare`.
stage: wan-lora
init: Wan-AI/Wan2.1-VACE-1.3B-diffusers
steps: 5000
output_dir: outputs/wan-lora
batch_size: 8
checkpoint_every: 250
adapter: {rank: 32}
optimizer: {lr: 1.0e-4, warmup_steps: 50, cosine_decay: true}
noise: {log_sigma_mean: 1.1, log_sigma_std: 1.0}  # a mean of ln 3 is the shift of Wan's schedule at 480p
validation: {every: 500}
