# The tiny model's adapter for `--preset turbo`.
stage: distill
init: tiny
steps: 500
seed: 2
output_dir: outputs/tiny/distill
batch_size: 8
micro_batch_size: 8
gradient_checkpointing: false
log_every: 50
checkpoint_every: 250
adapter: {rank: 16, convolutions: true, guidance: 1}  # classifier-free guidance degrades this model
data: {path: scenes, scene_look: varied, scene_count: 800, max_tracks: 3, workers: 1}
optimizer: {kind: muon, lr: 2.0e-3, betas: [0.9, 0.99], warmup_steps: 10, cosine_decay: true}
validation: {every: 250, clips: 16}
