"""Matching by one affine motion of the whole image. Motion blur destroys keypoints, but not a thumbnail's structure."""

import cv2
import numpy as np

from framer.media.resizing import downscale_to_fit, get_size, rescale_points
from framer.ops.arrays import get_pixel_grid
from framer.perception.matching import Matches

THUMBNAIL_SIZE = (96, 96)
BAND_PASS_SIGMAS = (1.5, 6.0)  # in pixels of the thumbnail, as is the next
GRID_SPACING = 4
MIN_OVERLAP = 0.3  # as a fraction of the image's area
MIN_CORRELATION = 0.85  # of the aligned thumbnails; unrelated photographs rarely exceed 0.75


def match_global_motion(start: np.ndarray, end: np.ndarray) -> Matches:
    """A `Matcher` that returns a grid of points under the affine motion that aligns the images, if there is one."""
    source, target = (_make_band_pass_thumbnail(image) for image in (start, end))
    initial_motion = np.column_stack([np.eye(2), _find_translation(source, target)]).astype(np.float32)
    try:
        correlation, motion = cv2.findTransformECC(source, target, initial_motion, cv2.MOTION_AFFINE)
    except cv2.error:  # it has not converged
        return Matches.make_empty()
    if correlation < MIN_CORRELATION:
        return Matches.make_empty()

    size = get_size(source)
    sources = get_pixel_grid(*source.shape)[::GRID_SPACING, ::GRID_SPACING].reshape(-1, 2)
    targets = sources @ motion[:, :2].T + motion[:, 2]
    points = np.stack([sources, targets], axis=1)[((targets >= 0) & (targets < size)).all(1)]
    return Matches(rescale_points(points, size, get_size(start)), np.full(len(points), correlation))


def _make_band_pass_thumbnail(image: np.ndarray) -> np.ndarray:
    gray = cv2.cvtColor(downscale_to_fit(image, THUMBNAIL_SIZE), cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in BAND_PASS_SIGMAS)
    return fine - coarse


def _find_translation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the (dx, dy) that maximizes the normalized cross-correlation of the overlapping parts."""
    height, width = source.shape

    def correlate(image: np.ndarray, template: np.ndarray) -> np.ndarray:
        return cv2.matchTemplate(np.pad(image, ((height, height), (width, width))), template, cv2.TM_CCORR)

    ones = np.ones_like(source)
    overlap = correlate(ones, ones)
    energy = np.sqrt(np.abs(correlate(target**2, ones) * correlate(ones, source**2)))
    scores = np.where(overlap >= MIN_OVERLAP * source.size, correlate(target, source) / (energy + overlap + 1), -1)
    return np.subtract(np.unravel_index(scores.argmax(), scores.shape), source.shape)[::-1]
