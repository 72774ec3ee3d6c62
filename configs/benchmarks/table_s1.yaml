# Table S1, and for the middle frame Table S2: autopilot's ablations.
runs:
  w/o trajectory: --autopilot off
  w/o traj. updating: --autopilot no-update
  w/o bi-directional: --autopilot no-check
  Framer: --autopilot full
