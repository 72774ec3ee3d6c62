# Fine-tunes the VAE's temporal decoder on clips of 9 frames. autoencoder.yaml uses 3, with which it converges fastest.
stage: autoencoder
init: outputs/tiny/autoencoder/model
steps: 900
seed: 4
output_dir: outputs/tiny/decoder
batch_size: 1
log_every: 100
checkpoint_every: 300
data: {path: scenes, scene_look: varied, workers: 1}
optimizer: {kind: muon, lr: 1.5e-3, betas: [0.9, 0.99], warmup_steps: 20, cosine_decay: true}
validation: {every: 300}
