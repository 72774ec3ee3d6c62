"""What is particular to Stable Video Diffusion (SVD), the base model of the paper."""
