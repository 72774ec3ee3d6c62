# FILM. Requires data.path: Vimeo90K's septuplets or a directory of videos. See docs/backbones.md.
stage: backbone
architecture: {backbone: film}
init: null
steps: 300000
output_dir: outputs/film
batch_size: 8
micro_batch_size: 4
log_every: 100
checkpoint_every: 5000
data: {workers: 12}
flow: {guided: false, generated: 0, sharpness: 0, crop: 256, crops_per_pair: 1, window: 256}
optimizer: {lr: 1e-4, weight_decay: 1e-4, warmup_steps: 2000, cosine_decay: true}
validation: {every: 5000, clips: 96}
