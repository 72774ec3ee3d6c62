# Quality against cost: the paper's sampler, the same with fewer steps, and the fast preset.
runs:
  paper: --preset paper
  paper, 10 steps: --preset paper --steps 10
  paper, 6 steps: --preset paper --steps 6
  fast: --preset fast
  fast, 6 steps: --preset fast --steps 6
