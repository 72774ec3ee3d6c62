# The built-in motion estimator, sized for one CPU core. It takes the same data as flow.yaml.
stage: motion
init: flow
steps: 3600
output_dir: outputs/motion
batch_size: 16
micro_batch_size: 16
log_every: 100
checkpoint_every: 250
data: {workers: 1}
flow: {generated: 0.75, crop: 96, crops_per_pair: 4, window: 4096}
optimizer: {kind: muon, lr: 6e-4, betas: [0.9, 0.99], weight_decay: 0.1, warmup_steps: 50, cosine_decay: true}
validation: {every: 500, clips: 128}
