# A larger network than the built-in one, for one GPU and 16 CPU cores. It takes the same data as flow.yaml.
stage: backbone
init: null
steps: 20000
output_dir: outputs/flow-gpu
architecture: {searching: 128, depth: 3, painting: 32}
batch_size: 32
micro_batch_size: 32
log_every: 500
checkpoint_every: 2000
data: {workers: 14}
flow: {generated: 0.6, crop: 256, crops_per_pair: 8, window: 8192}
optimizer: {kind: muon, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1, warmup_steps: 200, cosine_decay: true}
validation: {every: 2000, clips: 32}
