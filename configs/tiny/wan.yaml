# A tiny Wan VACE from random weights, on synthetic scenes. Run tiny/wan-autoencoder first.
stage: wan-lora
init: null
base: outputs/tiny/wan-autoencoder/model
steps: 1700
output_dir: outputs/tiny/wan
batch_size: 16
micro_batch_size: 16
gradient_checkpointing: false
log_every: 100
checkpoint_every: 250
architecture:
  transformer:
    {num_attention_heads: 3, attention_head_dim: 32, ffn_dim: 192, freq_dim: 32, num_layers: 2, vace_layers: [0], rope_max_seq_len: 64}
data: {path: scenes, scene_size: 32, scene_frames: 9, scene_look: plain, scene_count: 1500, max_tracks: 2, workers: 1}
optimizer: {kind: muon, lr: 4.0e-3, betas: [0.9, 0.99], weight_decay: 0.1, warmup_steps: 30, cosine_decay: true}
noise: {log_sigma_mean: 1.2, log_sigma_std: 1.3}
validation: {every: 850, clips: 8, steps: 10}
