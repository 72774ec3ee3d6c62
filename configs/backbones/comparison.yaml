# Shared settings of scripts/compare_indexing.py. The perceptual loss is off, because it would sharpen every variant.
stage: backbone
init: null
batch_size: 8
micro_batch_size: 8
log_with: none
log_every: 250
data: {path: scenes, workers: 1}
flow: {crop: 64, sharpness: 0, crops_per_pair: 4, window: 2000}
optimizer: {kind: muon, lr: 4e-3, betas: [0.9, 0.99], weight_decay: 0.02, warmup_steps: 50, cosine_decay: true}
validation: {every: 0}
