"""Training: one loop for all stages, with checkpoints, optimizers and one objective per stage."""
