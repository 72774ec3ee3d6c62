# The built-in flow model, sized for one CPU core.
# Requires data.path, a directory of videos. flow.photos adds photographs for synthetic scenes.
stage: backbone
init: null
steps: 10000
output_dir: outputs/flow
batch_size: 8
micro_batch_size: 8
log_every: 200
checkpoint_every: 500
data: {workers: 1}
flow: {generated: 0.7, crop: 128, crops_per_pair: 8, window: 2048}
optimizer: {kind: muon, lr: 8e-4, betas: [0.9, 0.99], weight_decay: 0.2, warmup_steps: 100, cosine_decay: true}
validation: {every: 1000, clips: 96}
