# Before and after configs/finetune.yaml. Evaluate on clips that were held out from training.
runs:
  before: --model flow
  after: --model outputs/finetune/model
