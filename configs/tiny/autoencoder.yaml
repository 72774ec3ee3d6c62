# The tiny model's replacement for SVD's VAE and image encoder: 64x64 pixels to 8x8 latents.
stage: autoencoder
init: null
steps: 1800
output_dir: outputs/tiny/autoencoder
batch_size: 2
micro_batch_size: 2
log_every: 100
checkpoint_every: 300
architecture:
  vae:
    block_out_channels: [64, 64, 64, 64]  # at 32, GroupNorm has one channel per group, which loses color
    down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
    layers_per_block: 1
    sample_size: 64
  image_encoder:
    {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 2, image_size: 32, patch_size: 8, projection_dim: 32}
data: {path: scenes, scene_look: varied, scene_frames: 3, workers: 1}
optimizer: {kind: muon, lr: 2.0e-3, betas: [0.9, 0.99], warmup_steps: 30, cosine_decay: true}
validation: {every: 600}
