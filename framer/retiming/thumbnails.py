"""Low-resolution frames and optical flow, for duplicate detection and shutter sampling."""

import cv2
import numpy as np

from framer.ops.arrays import to_rgb8
from framer.perception.optical_flow import estimate_dense_flow

THUMBNAIL_SIZE = (320, 180)


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return `image` as uint8 RGB at THUMBNAIL_SIZE, regardless of its aspect ratio."""
    return to_rgb8(cv2.resize(image, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA))


def estimate_thumbnail_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the optical flow from `first` to `second`, as float32 [H, W, 2] in thumbnail pixels."""
    first_gray, second_gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second))
    initial_flow = np.zeros((*first_gray.shape, 2), np.float32)
    return estimate_dense_flow(first_gray, second_gray, initial_flow)
