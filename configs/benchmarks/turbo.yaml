# The distilled adapter, compared with the other presets and with the undistilled model at about the same cost.
runs:
  paper: --preset paper
  fast: --preset fast
  turbo: --preset turbo
  fast, 4 steps unguided: --preset fast --steps 4 --guidance 1
  paper, 4 steps unguided: --preset paper --steps 4 --guidance 1
