# LoRA fine-tuning of a Framer checkpoint. Requires data.path, a directory from `framer prepare`.
stage: lora
init: wwen1997/framer_512x320
steps: 1000
output_dir: outputs/lora
batch_size: 4
checkpoint_every: 250
adapter: {rank: 16}
optimizer: {lr: 1.0e-4, warmup_steps: 20, cosine_decay: true}
validation: {every: 250}
