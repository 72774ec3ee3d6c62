"""Thin-plate spline warps along the drags, for pairs that dense matching would tear: morphs and line drawings."""

import cv2
import numpy as np

from framer.media.resizing import rescale_points
from framer.ops.arrays import compute_magnitude, get_pixel_grid
from framer.perception.optical_flow import estimate_dense_flow
from framer.utils.concurrency import map_both_keyframes

SPLINE_GRID_SIZE = (48, 48)  # the spline is evaluated on this grid, then upsampled
SPLINE_SMOOTHING = 10  # drags may contradict each other, so the spline does not interpolate them exactly
BORDER_ANCHORS_PER_SIDE = 7

STROKE_CONTRAST = 24  # the difference from the median gray level above which a pixel belongs to a stroke
MAX_STROKE_FRACTION = 0.25  # of the pixels of a line drawing
MAX_SOLID_FRACTION = 0.05  # of the stroke pixels that remain after erosion by SOLID_KERNEL
SOLID_KERNEL = np.ones((7, 7), np.uint8)  # wider than a stroke
STROKE_BLUR_SIGMA = 3  # blurring the strokes widens the basin of convergence of dense flow

STATIC_ANCHOR_WINDOW = (15, 15)  # the neighborhood of a static anchor that must be equal in both drawings
STATIC_ANCHOR_SPACING = 24  # pixels
STATIC_ANCHOR_CLEARANCE = 0.1  # the minimum distance to any drag, as a fraction of the image diagonal


def fit_thin_plate_flow(shape: tuple[int, ...], sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the thin-plate spline flow [H, W, 2] that maps `sources` [N, 2] to `targets` and fixes the border."""
    size = shape[1], shape[0]
    if len(sources) == 0:
        return np.zeros((*shape[:2], 2), np.float32)
    from scipy.interpolate import RBFInterpolator  # Deferred: the import takes half a second.

    lattice = get_pixel_grid(BORDER_ANCHORS_PER_SIDE, BORDER_ANCHORS_PER_SIDE).reshape(-1, 2)
    unit_lattice = lattice / (BORDER_ANCHORS_PER_SIDE - 1)
    is_on_border = (unit_lattice % 1 == 0).any(1)
    border_anchors = unit_lattice[is_on_border] * size - 0.5

    control_points = np.vstack([sources, border_anchors])
    displacements = np.vstack([(targets - sources).clip(-max(size), max(size)), np.zeros_like(border_anchors)])
    spline = RBFInterpolator(control_points, displacements, smoothing=SPLINE_SMOOTHING)

    grid_points = rescale_points(get_pixel_grid(*SPLINE_GRID_SIZE).reshape(-1, 2), SPLINE_GRID_SIZE, size)
    coarse_flow = spline(grid_points).reshape(*SPLINE_GRID_SIZE, 2).astype(np.float32)
    return cv2.resize(coarse_flow, size, interpolation=cv2.INTER_CUBIC)


def is_line_drawing(gray: np.ndarray) -> bool:
    """Return whether `gray` is thin strokes on a uniform background, where photometric matching is ambiguous."""
    strokes = _compute_stroke_mask(gray)
    if not 0 < strokes.mean() < MAX_STROKE_FRACTION:
        return False
    return bool(cv2.erode(strokes, SOLID_KERNEL).sum() < MAX_SOLID_FRACTION * strokes.sum())


def estimate_line_drawing_flows(
    start: np.ndarray, end: np.ndarray, drag_starts: np.ndarray, drag_ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flows [H, W, 2] in both directions between two uint8 grayscale line drawings.

    A thin-plate spline follows the drags [N, 2] and is anchored on static strokes. Dense flow then aligns the others.
    """
    anchors = _find_static_anchors(start, end, np.vstack([drag_starts, drag_ends]))
    control_points = np.vstack([drag_starts, anchors]), np.vstack([drag_ends, anchors])
    blurred = [cv2.GaussianBlur(gray, (0, 0), STROKE_BLUR_SIGMA) for gray in (start, end)]

    def estimate_flow(index: int) -> np.ndarray:
        initial_flow = fit_thin_plate_flow(start.shape, control_points[index], control_points[1 - index])
        return estimate_dense_flow(blurred[index], blurred[1 - index], initial_flow)

    return map_both_keyframes(estimate_flow)


def _find_static_anchors(start: np.ndarray, end: np.ndarray, drag_points: np.ndarray) -> np.ndarray:
    """Return points [M, 2] on unchanged strokes: at most one per grid cell, and none near `drag_points`."""
    changed_fraction = cv2.blur((cv2.absdiff(start, end) > STROKE_CONTRAST).astype(np.float32), STATIC_ANCHOR_WINDOW)
    static_points = get_pixel_grid(*start.shape)[(_compute_stroke_mask(start) > 0) & (changed_fraction == 0)]
    _, first_in_cell = np.unique(static_points // STATIC_ANCHOR_SPACING, axis=0, return_index=True)
    anchors = static_points[first_in_cell]
    drag_distances = compute_magnitude(anchors[:, None] - drag_points).min(1)
    return anchors[drag_distances > STATIC_ANCHOR_CLEARANCE * np.hypot(*start.shape)]


def _compute_stroke_mask(gray: np.ndarray) -> np.ndarray:
    background_level = np.median(gray[::4, ::4])
    return (np.abs(gray - background_level) > STROKE_CONTRAST).view(np.uint8)
