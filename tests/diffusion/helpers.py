"""Inputs and helpers that the diffusion tests share."""

import torch

from tests.scenes import make_texture

PANORAMA = make_texture(140, 64)
START, END = PANORAMA[:, 12:], PANORAMA[:, :128]  # a translation by 12 pixels
DRAG = [[(30, 20), (60, 45), (90, 20)]]


def sample_clip(pipeline, start=START, end=END, seed=0, **settings):
    """Call `pipeline` on a small clip, with few steps."""
    defaults = {"width": 128, "height": 64, "num_frames": 4, "num_inference_steps": 3, "output_type": "latent"}
    return pipeline(start, end, generator=torch.Generator().manual_seed(seed), **defaults | settings)


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()
