# Stage 1 from random weights, on synthetic scenes. `make tiny` points `base` at the VAE that it has just trained.
stage: unet
init: null
base: tiny
steps: 5000
output_dir: outputs/tiny/stage1
batch_size: 16
micro_batch_size: 16
gradient_checkpointing: false
log_every: 100
checkpoint_every: 500
architecture:
  unet:
    block_out_channels: [64, 64]
    down_block_types: [DownBlockSpatioTemporal, CrossAttnDownBlockSpatioTemporal]
    up_block_types: [CrossAttnUpBlockSpatioTemporal, UpBlockSpatioTemporal]
    layers_per_block: 1
    num_attention_heads: [2, 2]
    cross_attention_dim: 32
    addition_time_embed_dim: 8
    projection_class_embeddings_input_dim: 24
  controlnet:
    conditioning_embedding_out_channels: [4, 16, 32, 32]  # one entry per VAE level
data: {path: scenes, scene_look: varied, scene_count: 5000, workers: 1}
optimizer: {kind: muon, lr: 2.0e-3, betas: [0.9, 0.99], weight_decay: 0.05, warmup_steps: 50, cosine_decay: true}
noise: {log_sigma_mean: 1.2, log_sigma_std: 1.5, dropout: 0.03}
validation: {every: 1000, clips: 32, steps: 10}
