# Figure S2: trajectory control in the early or in the late denoising steps only.
runs:
  steps 0 to 6: --control-steps 0:6
  steps 0 to 12: --control-steps 0:12
  steps 0 to 18: --control-steps 0:18
  steps 0 to 24: --control-steps 0:24
  steps 0 to 30: --control-steps 0:30
  steps 6 to 30: --control-steps 6:30
  steps 12 to 30: --control-steps 12:30
  steps 18 to 30: --control-steps 18:30
  steps 24 to 30: --control-steps 24:30
