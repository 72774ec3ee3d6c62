"""The paper "Framer: Interactive Frame Interpolation": end-frame conditioning, trajectory control and autopilot.

`svd/` holds what is particular to the base model. docs/diffusion.md maps the paper's sections and equations to files.
"""
