# The tiny Wan's VAE and text encoder: 9 frames of 32x32 pixels to 3 latent frames of 8x8.
stage: wan-autoencoder
init: null
steps: 450
output_dir: outputs/tiny/wan-autoencoder
batch_size: 3
micro_batch_size: 3
log_every: 50
checkpoint_every: 250
architecture:
  vae: {base_dim: 16, z_dim: 8, dim_mult: [1, 1, 1], num_res_blocks: 0, temperal_downsample: [true, true], scale_factor_spatial: 4}
  text_encoder: {d_model: 16, d_kv: 8, d_ff: 32, num_layers: 1, num_heads: 2}
data: {path: scenes, scene_size: 32, scene_frames: 9, scene_look: plain, workers: 1}
optimizer: {kind: muon, lr: 1.0e-2, betas: [0.9, 0.99], warmup_steps: 20, cosine_decay: true}
validation: {every: 450}
