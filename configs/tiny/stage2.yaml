# Stage 2 on synthetic scenes.
stage: controlnet
init: outputs/tiny/stage1/model
steps: 2400
seed: 1  # different scenes from stage 1
output_dir: outputs/tiny/stage2
batch_size: 16
micro_batch_size: 16
gradient_checkpointing: false
log_every: 100
checkpoint_every: 400
data: {path: scenes, scene_look: varied, scene_count: 2500, max_tracks: 3, workers: 1}
optimizer: {kind: muon, lr: 2.0e-3, betas: [0.9, 0.99], weight_decay: 0.05, warmup_steps: 20, cosine_decay: true}
noise: {log_sigma_mean: 2.0, log_sigma_std: 1.4, dropout: 0.03}  # positions are determined at high noise levels
validation: {every: 800, clips: 32, steps: 10}
