# Table 1, and for the middle frame Table S3. Run it on davis7 and on ucf101-7.
runs:
  Framer: --autopilot full
  Framer with CoTracker: --tracks cotracker
