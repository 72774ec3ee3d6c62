"""Flow from a learned matcher, for objects that rotate or deform so much that no rigid motion or dense flow fits.

The matches are coarse, and the network refines the result. The goal here is that an object moves as one foreground
layer, without distorting its background.
"""

import cv2
import numpy as np

from framer.flow.classical.consistency import FlowEstimate
from framer.flow.classical.potts import select_by_label, solve_potts_half_resolution
from framer.ops.arrays import compute_magnitude, fill_push_pull, linear_step, sample_nearest, scale_channels

NOMINAL_MATCH_COUNT = 1000  # about how many matches a learned matcher returns if the whole image matches
MATCH_CONFIDENCE = 0.5  # the confidence of a flow interpolated from matches, and also its base cost
BACKGROUND_CONFIDENCE = 0.9  # the local confidence in the camera motion from which a contradicting match is rejected
BACKGROUND_WINDOW = (9, 9)

# Lengths in units of the match spacing.
MIN_OBJECT_MOTION = 0.5  # a match that deviates less from the camera flow counts as background
SUPPORT_RANGE = (0.8, 1.8)  # the distance over which the support of an object match falls from 1 to 0
BOUNDARY_RANGE = (-0.5, 0.5)  # of (distance to a background match) - (distance to an object match)
CONFLICT_RANGE = (0.4, 1.0)  # the difference between two flows over which their conflict rises from 0 to 1

DENSIFY_SIGMA = 1.5  # in grid cells, which measure half the match spacing
MIN_MATCH_DENSITY = 0.02  # the matches per cell below which the flow is blended with a push-pull fill


def apply_learned_matches(
    estimate: FlowEstimate, image: np.ndarray, learned_matches: np.ndarray, drags: np.ndarray
) -> FlowEstimate:
    """Replace the flow on objects where it conflicts with learned matches or drags.

    Args:
        estimate: The motion from `image` to the other keyframe.
        image: uint8 RGB [H, W, 3].
        learned_matches, drags: Each [M, 2, 2], with the point in `image` first.
    """
    spacing = compute_match_spacing(image)
    matches = np.vstack([learned_matches, drags])
    points = matches[:, 0]
    displacements = matches[:, 1] - matches[:, 0]

    # On a textureless background, matches drift with the nearest object. Reject those where the camera motion fits.
    follows_camera = compute_magnitude(estimate.flow - estimate.camera_flow) < MIN_OBJECT_MOTION * spacing
    background_confidence = cv2.blur(estimate.confidence * follows_camera, BACKGROUND_WINDOW)
    camera_displacements = sample_nearest(estimate.camera_flow, points)
    is_object = compute_magnitude(displacements - camera_displacements) > MIN_OBJECT_MOTION * spacing
    is_object &= sample_nearest(background_confidence, points) < BACKGROUND_CONFIDENCE

    # Background that the camera moves out of the frame is mismatched to similar background. So a learned match there is
    # accepted only if it agrees with matches further inside, as on an object that the camera tracks.
    camera_targets = points + camera_displacements
    is_in_frame = ((camera_targets >= 0) & (camera_targets < image.shape[1::-1])).all(1)
    is_drag = np.arange(len(matches)) >= len(learned_matches)
    is_reliable = is_object & (is_in_frame | is_drag)
    if not is_reliable.any():
        return estimate
    reliable_flow = densify_matches(points[is_reliable], displacements[is_reliable], image.shape, spacing)
    endpoint_errors = compute_magnitude(displacements - sample_nearest(reliable_flow, points))
    is_object &= is_reliable | (endpoint_errors < CONFLICT_RANGE[1] * spacing)

    object_flow = densify_matches(points[is_object], displacements[is_object], image.shape, spacing)
    object_distance = _compute_distance_to_points(points[is_object], image.shape) / spacing
    background_distance = _compute_distance_to_points(points[~is_object], image.shape) / spacing
    proximity = 1 - linear_step(object_distance, *SUPPORT_RANGE)
    support = proximity * linear_step(background_distance - object_distance, *BOUNDARY_RANGE)
    conflict = linear_step(compute_magnitude(estimate.flow - object_flow) / spacing, *CONFLICT_RANGE)

    keep_cost = conflict * (1 - MATCH_CONFIDENCE * estimate.confidence)
    replace_cost = MATCH_CONFIDENCE + 1 - support
    labels = solve_potts_half_resolution([keep_cost.astype(np.float32), replace_cost.astype(np.float32)], image)
    is_replaced = labels > 0
    return FlowEstimate(
        flow=select_by_label([estimate.flow, object_flow], labels),
        camera_flow=estimate.camera_flow,
        confidence=np.where(is_replaced, np.float32(MATCH_CONFIDENCE), estimate.confidence),
        occlusion_mask=estimate.occlusion_mask & ~is_replaced,
        constraint_mask=estimate.constraint_mask | is_replaced | (support > 0.5),
    )


def compute_match_spacing(image: np.ndarray) -> float:
    """Return the expected distance, in pixels, between neighboring learned matches on `image`."""
    return (image.shape[0] * image.shape[1] / NOMINAL_MATCH_COUNT) ** 0.5


def densify_matches(
    points: np.ndarray, displacements: np.ndarray, shape: tuple[int, ...], spacing: float
) -> np.ndarray:
    """Interpolate `displacements` [M, 2] at `points` [M, 2] to a smooth flow [H, W, 2] by normalized convolution."""
    size = shape[1::-1]
    column_count, row_count = (max(2, round(2 * length / spacing)) for length in size)
    cells = ((points + 0.5) * (column_count, row_count) / size).astype(int)
    columns, rows = cells.clip(0, (column_count - 1, row_count - 1)).T
    accumulator = np.zeros((row_count, column_count, 3), np.float32)  # dx, dy, match count
    np.add.at(accumulator, (rows, columns), np.column_stack([displacements, np.ones(len(displacements))]))
    accumulator = cv2.GaussianBlur(accumulator, (0, 0), DENSIFY_SIGMA)

    density = accumulator[..., 2]
    mean_flow = scale_channels(accumulator[..., :2], 1 / (density + 1e-9))
    return cv2.resize(fill_push_pull(mean_flow, linear_step(density, 0, MIN_MATCH_DENSITY)), size)


def _compute_distance_to_points(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the distance [H, W] to the nearest of `points` [M, 2]. It is finite even if M is 0."""
    height, width = shape[:2]
    is_empty = np.ones((height, width), np.uint8)
    x, y = np.rint(points).astype(int).clip(0, (width - 1, height - 1)).T
    is_empty[y, x] = 0
    return np.minimum(cv2.distanceTransform(is_empty, cv2.DIST_L2, 3), height + width)
