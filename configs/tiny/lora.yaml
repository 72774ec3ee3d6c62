# A LoRA adapter that fine-tunes the tiny model on an unseen scene type: discs that swing from a ceiling.
stage: lora
init: tiny
steps: 200
seed: 3
output_dir: outputs/tiny/lora
batch_size: 8
micro_batch_size: 8
gradient_checkpointing: false
log_every: 50
checkpoint_every: 100
adapter: {rank: 8, convolutions: true}
data: {path: scenes, scene_look: hanging, scene_count: 300, max_tracks: 3, workers: 1}
optimizer: {kind: muon, lr: 5.0e-3, betas: [0.9, 0.99], warmup_steps: 10, cosine_decay: true}
noise: {log_sigma_mean: 2.0, log_sigma_std: 1.5, dropout: 0.03}
validation: {every: 100, clips: 16, steps: 10}
