"""The loss, validation and export of each training stage. Equations 1 and 2 of the Framer paper are in `diffusion`."""
