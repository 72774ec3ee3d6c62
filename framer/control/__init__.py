"""User control of motion: trajectories, timing curves, regions, and the drags file that stores them."""
