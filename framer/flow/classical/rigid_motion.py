"""Rigid motions as 3x3 homographies, from sparse matches and drags. They capture displacements too large for flow."""

import math

import cv2
import numpy as np

from framer.ops.arrays import compute_magnitude, get_pixel_grid

MAX_MOTIONS = 6
MIN_INLIERS = 3
RANSAC_THRESHOLD = 2.0  # pixels
MAX_ZOOM = 2.5
MAX_DISPLACEMENT = 0.75  # as a fraction of the frame size; a longer match is more likely to be on repeated content
MIN_HOMOGRAPHY_INLIERS = 20  # the similarity inliers required before a full homography is tried
MIN_HOMOGRAPHY_GAIN = 1.1  # the factor by which a homography must increase the inlier count

DRAG_TOLERANCE = 0.02  # as a fraction of the image diagonal
TEMPLATE_SIZE = 17  # pixels
MIN_TEMPLATE_STD = 2  # levels; a flatter template cannot be localized
MIN_TEMPLATE_CORRELATION = 0.8
TEMPLATE_OFFSET_PENALTY = 0.15  # subtracted from the correlation at a distance of one drag tolerance


def transform_points(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """Apply the 3x3 `homography` to `points` [..., 2]."""
    return cv2.perspectiveTransform(points.reshape(-1, 1, 2).astype(np.float64), homography).reshape(points.shape)


def fit_rigid_motions(matches: np.ndarray, shape: tuple[int, ...], max_count: int = MAX_MOTIONS) -> list[np.ndarray]:
    """Fit motions by sequential RANSAC: fit one, remove its inliers, and repeat.

    Args:
        matches: [M, 2, 2], the (x, y) of each match in the source image and in the target image.
        shape: The shape of the images.
        max_count: The maximum number of motions.

    Returns:
        3x3 similarities or homographies, the one with the most inliers first.
    """
    motions: list[np.ndarray] = []
    for _ in range(2 * max_count):  # An attempt may yield an implausible motion.
        if len(matches) < MIN_INLIERS or len(motions) == max_count:
            break
        sources, targets = np.ascontiguousarray(matches.swapaxes(0, 1), np.float32)
        similarity, inliers = cv2.estimateAffinePartial2D(sources, targets, ransacReprojThreshold=RANSAC_THRESHOLD)
        if similarity is None or inliers.sum() < MIN_INLIERS:
            break
        motion = np.vstack([similarity, (0, 0, 1)])
        if inliers.sum() >= MIN_HOMOGRAPHY_INLIERS:
            homography, homography_inliers = cv2.findHomography(sources, targets, cv2.RANSAC, RANSAC_THRESHOLD)
            if (
                homography is not None
                and homography_inliers.sum() > MIN_HOMOGRAPHY_GAIN * inliers.sum()
                and _is_valid_homography(homography, shape)
            ):
                motion, inliers = homography, homography_inliers
        inlier_mask = inliers.ravel() > 0
        relative_displacement = np.abs(targets - sources)[inlier_mask].mean(0) / shape[1::-1]
        if _is_valid_homography(motion, shape) and relative_displacement.max() < MAX_DISPLACEMENT:
            motions.append(motion)
        matches = matches[~inlier_mask]
    return motions


def compute_drag_tolerance(shape: tuple[int, ...]) -> int:
    """Return the error, in pixels, that is tolerated in the endpoint of a hand-drawn drag on an image of `shape`."""
    return max(2, round(DRAG_TOLERANCE * math.hypot(*shape[:2])))


def estimate_drag_translation(start: np.ndarray, end: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the 3x3 translation of a drag from `source` in the grayscale image `start` to `target` in `end`.

    Hand-drawn drags are imprecise, so `target` snaps to a nearby peak of the normalized cross-correlation.
    """
    displacement = target - source
    template = cv2.getRectSubPix(start, (TEMPLATE_SIZE, TEMPLATE_SIZE), source.tolist())
    is_out_of_frame = np.any(target != target.clip(0, end.shape[::-1]))
    if template.std() < MIN_TEMPLATE_STD or is_out_of_frame:
        return _make_translation(displacement)

    tolerance = compute_drag_tolerance(start.shape)
    search_size = TEMPLATE_SIZE + 2 * tolerance
    search_window = cv2.getRectSubPix(end, (search_size, search_size), target.tolist())
    correlation = cv2.matchTemplate(search_window, template, cv2.TM_CCOEFF_NORMED)
    offsets = get_pixel_grid(*correlation.shape) - tolerance
    # Along an edge or on a repetitive pattern there are several peaks. The penalty selects the nearest.
    scores = correlation - TEMPLATE_OFFSET_PENALTY * np.sqrt(compute_magnitude(offsets) / tolerance)
    peak = np.unravel_index(scores.argmax(), scores.shape)
    if correlation[peak] > MIN_TEMPLATE_CORRELATION:
        displacement = displacement + offsets[peak]
    return _make_translation(displacement)


def _make_translation(displacement: np.ndarray) -> np.ndarray:
    matrix = np.eye(3)
    matrix[:2, 2] = displacement
    return matrix


def _is_valid_homography(homography: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Return whether `homography` and its inverse neither fold the frame nor scale it by more than MAX_ZOOM."""
    if not np.linalg.det(homography) > 1e-6:  # Also rejects NaN.
        return False
    height, width = shape[:2]
    corners = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]])
    for matrix in (homography, np.linalg.inv(homography)):
        jacobian_determinants = np.linalg.det(matrix) / np.maximum(corners @ matrix[2], 1e-6) ** 3
        if jacobian_determinants.max() > MAX_ZOOM**2:
            return False
    return True
