# Fine-tunes the built-in flow model in minutes on a laptop. Requires data.path, a directory of videos.
stage: backbone
init: flow
steps: 600
output_dir: outputs/finetune
batch_size: 8
micro_batch_size: 8
log_with: none
log_every: 100
checkpoint_every: 200
data: {workers: 1}
flow: {generated: 0.2, crop: 128, crops_per_pair: 6, window: 1024}
optimizer: {kind: muon, lr: 3e-4, betas: [0.9, 0.99], warmup_steps: 30, cosine_decay: true}
validation: {every: 200, clips: 48}
