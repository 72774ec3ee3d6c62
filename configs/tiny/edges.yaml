# Retrains the tiny model's ControlNet to follow edge maps instead of trajectories. See docs/conditions.md.
stage: controlnet
init: tiny
steps: 400
seed: 6  # different scenes from the other stages
output_dir: outputs/tiny/edges
batch_size: 8
micro_batch_size: 8
gradient_checkpointing: false
log_every: 20
checkpoint_every: 100
architecture:
  controlnet: {conditions: [edges]}
data: {path: scenes, scene_look: varied, scene_count: 400, workers: 1}
optimizer: {kind: muon, lr: 2.0e-3, betas: [0.9, 0.99], weight_decay: 0.05, warmup_steps: 10, cosine_decay: true}
noise: {log_sigma_mean: 2.5, log_sigma_std: 1.2, dropout: 0.03}  # positions are determined at high noise levels
validation: {every: 400, clips: 8, steps: 10}
