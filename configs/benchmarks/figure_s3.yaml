# Figure S3: the number of autopilot's trajectories.
runs:
  m = 1: --autopilot-points 1
  m = 3: --autopilot-points 3
  m = 5: --autopilot-points 5
  m = 7: --autopilot-points 7
  m = 10: --autopilot-points 10
