# The distilled LoRA adapter for `--preset turbo`. Requires data.path, a directory from `framer prepare`.
stage: distill
init: wwen1997/framer_512x320
steps: 5000
output_dir: outputs/distill
batch_size: 8
checkpoint_every: 500
adapter: {rank: 64}
optimizer: {lr: 1.0e-4, weight_decay: 0, warmup_steps: 100, cosine_decay: true}
validation: {every: 500}
