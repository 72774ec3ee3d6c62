# Figure S1: the UNet up block whose features autopilot uses for point tracking.
runs:
  block 0: --feature-block 0
  block 1: --feature-block 1
  block 2: --feature-block 2
  block 3: --feature-block 3
