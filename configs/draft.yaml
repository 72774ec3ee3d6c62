# The refinement network of the draft model.
# Requires data.path, a directory of videos. flow.photos adds photographs for synthetic scenes.
stage: draft
init: null
steps: 6000
output_dir: outputs/draft
batch_size: 8
micro_batch_size: 8
log_every: 100
checkpoint_every: 500
data: {workers: 1}
optimizer: {lr: 1.5e-3, betas: [0.9, 0.99], warmup_steps: 100, cosine_decay: true}
validation: {every: 500, clips: 192}
