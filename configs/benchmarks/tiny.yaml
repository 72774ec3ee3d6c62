# The tiny model on `scenes`: ground-truth trajectories, and autopilot's ablations.
runs:
  drags: --tracks known
  w/o trajectory: --autopilot off
  w/o traj. updating: --autopilot no-update
  w/o bi-directional: --autopilot no-check
  autopilot: --autopilot full
