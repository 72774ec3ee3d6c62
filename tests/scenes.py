"""Helpers that build and measure uint8 RGB test images with known motion."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


def load_photograph(width, height):
    return np.array(Image.open(EXAMPLES / "start.jpg").resize((width, height), Image.Resampling.LANCZOS))


def make_texture(width, height, seed=0, blob_size=6):
    """Return smooth color noise with blobs of about `blob_size` pixels."""
    coarse_shape = (height // blob_size + 2, width // blob_size + 2, 3)
    coarse = np.random.default_rng(seed).integers(0, 256, coarse_shape, np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def compute_radial_distance(center, shape):
    """Return the distance [H, W] from the (x, y) `center` to each pixel."""
    rows, columns = np.indices(shape[:2])
    return np.hypot(columns - center[0], rows - center[1])


def paste_disc(background, center, texture):
    """Return a copy of `background` with the inscribed disc of the odd-sized square `texture` at `center`."""
    radius = len(texture) // 2
    x, y = np.rint(center).astype(int)
    disc_mask = compute_radial_distance((radius, radius), texture.shape) <= radius
    image = background.copy()
    image[y - radius : y + radius + 1, x - radius : x + radius + 1][disc_mask] = texture[disc_mask]
    return image


def locate_template(frame, texture):
    """Return the (x, y) center of the disc that `paste_disc` made from `texture`, by template matching."""
    margin = len(texture) // 6 + 1
    template = texture[margin:-margin, margin:-margin]
    _, _, corner, _ = cv2.minMaxLoc(cv2.matchTemplate(frame, template, cv2.TM_SQDIFF))
    return np.array(corner) + len(template) // 2


def compute_pixel_error(first, second):
    """Return the maximum absolute difference over the channels at each pixel."""
    return np.abs(first.astype(int) - second).max(-1)
