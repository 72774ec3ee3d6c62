"""Refinement of a point's match to one pixel, by template matching with adaptive support weights."""

import math

import cv2
import numpy as np

from framer.ops.arrays import compute_magnitude

# Radii, as fractions of the image diagonal and as minimums in pixels.
TEMPLATE_RADIUS = 0.015
SEARCH_RADIUS = 0.015
MIN_RADIUS = 12

COLOR_SIGMA = 60  # 8-bit levels; pixels of another color than the center probably belong to the background
MAX_ERROR_RATIO = 0.85  # a position replaces another only if it reduces the error to this fraction
ERROR_TOLERANCE = 0.5  # 8-bit levels, for noise
POSITION_TOLERANCE = 1  # pixels


def refine_match(
    start: np.ndarray, end: np.ndarray, source: np.ndarray, estimate: np.ndarray, drawn_end: np.ndarray | None = None
) -> np.ndarray | None:
    """Return the (x, y) in `end` that best matches `source` in `start`, or None if `drawn_end` fits as well.

    Args:
        start, end: uint8 [H, W, 3].
        source: The (x, y) to match.
        estimate: The approximate match, around which to search.
        drawn_end: The user's own estimate, around which to search too.
    """
    diagonal = math.hypot(*start.shape[:2])
    template_radius = max(MIN_RADIUS, round(TEMPLATE_RADIUS * diagonal))
    search_radius = max(MIN_RADIUS, round(SEARCH_RADIUS * diagonal))
    template = _extract_patch(start, source, template_radius)
    weights = _compute_support_weights(template)

    def search_around(center: np.ndarray, radius: int) -> tuple[np.ndarray, float]:
        """Return the best position within `radius` pixels of `center`, and its weighted RMS error."""
        window = _extract_patch(end, center, template_radius + radius)
        costs = cv2.matchTemplate(window, template, cv2.TM_SQDIFF, mask=weights)
        min_cost, _, location, _ = cv2.minMaxLoc(costs)
        return center + np.subtract(location, radius), math.sqrt(max(min_cost, 0) / np.square(weights).sum())

    match, match_error = search_around(estimate, 0)
    for center in [estimate] if drawn_end is None else [estimate, drawn_end]:
        # A whole-pixel displacement interpolates the window in the same way as the template.
        candidate, error = search_around(source + np.round(center - source), search_radius)
        if _fits_better(error, match_error):
            match, match_error = candidate, error
    if drawn_end is None:
        return match
    is_distinct = compute_magnitude(match - drawn_end) > POSITION_TOLERANCE
    return match if is_distinct and _fits_better(match_error, search_around(drawn_end, 0)[1]) else None


def _fits_better(error: float, other_error: float) -> bool:
    return error < MAX_ERROR_RATIO * other_error - ERROR_TOLERANCE


def _extract_patch(image: np.ndarray, center: np.ndarray, radius: int) -> np.ndarray:
    """Return float32 [2 * radius + 1, 2 * radius + 1, 3], sampled bilinearly with a replicated border."""
    translation = np.column_stack([np.eye(2), radius - center])
    size = 2 * radius + 1
    return cv2.warpAffine(image, translation, (size, size), borderMode=cv2.BORDER_REPLICATE).astype(np.float32)


def _compute_support_weights(template: np.ndarray) -> np.ndarray:
    """Return weights of the shape of `template`, which fall with the distance from its center in space and color."""
    radius = len(template) // 2
    kernel = cv2.getGaussianKernel(len(template), radius / 2)
    color_distance = np.abs(template - template[radius, radius]).max(axis=2)
    weights = np.sqrt(kernel * kernel.T / kernel.max() ** 2 * np.exp(-color_distance / COLOR_SIGMA))
    return np.repeat(weights[..., None], 3, axis=2).astype(np.float32)
