"""Trajectories sampled from the estimated flow, for models whose only motion control is trajectories."""

from dataclasses import replace

import cv2
import numpy as np

from framer.control.controls import MotionControl
from framer.flow.classical.consistency import FlowEstimate
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.media.resizing import rescale_points
from framer.ops.arrays import compute_magnitude, make_gaussian_weights, sample_nearest

TRAJECTORIES_PER_REGION = 2
SCORE_WINDOW_RADIUS = 8  # pixels
CONFIDENCE_FLOOR = 0.01  # ranks points by their distance from the boundary in a region with zero confidence
SUPPRESSION_RADIUS = 0.1  # of non-maximum suppression, as a fraction of the image diagonal
SUPPRESSION_STRENGTH = 0.999


def add_region_trajectories(start: np.ndarray, end: np.ndarray, control: MotionControl) -> MotionControl:
    """Add linear trajectories to each region of `control` that has no drag. The background counts as a region."""
    pair = PairAnalysis(start, end, control.trajectories)
    estimate = pair.layers[0].estimate
    region_labels = np.zeros(pair.work_size[::-1], np.uint8)
    for label, region in enumerate(control.regions, start=1):
        region_labels[pair.refine_object_mask(region.mask)] = label
    dragged_labels = [sample_nearest(region_labels, trajectory[0]) for trajectory in pair.trajectories]

    trajectories = list(control.trajectories)
    for label in np.setdiff1d(region_labels, dragged_labels):
        scores = _score_start_points(estimate, region_labels == label)
        suppression_radius = SUPPRESSION_RADIUS * np.hypot(*scores.shape)
        for _ in range(TRAJECTORIES_PER_REGION):
            _, _, _, best_pixel = cv2.minMaxLoc(scores)
            point = np.array(best_pixel, float)
            trajectory = np.stack([point, point + sample_nearest(estimate.flow, point)])
            trajectories.append(rescale_points(trajectory, pair.work_size, pair.size))
            scores *= 1 - SUPPRESSION_STRENGTH * make_gaussian_weights(point, scores.shape, suppression_radius)
    return replace(control, trajectories=trajectories)


def _score_start_points(estimate: FlowEstimate, region_mask: np.ndarray) -> np.ndarray:
    """Return scores [H, W] that favor pixels far inside the region, with confident motion relative to the camera."""
    radius = SCORE_WINDOW_RADIUS
    confidence = (region_mask * (CONFIDENCE_FLOOR + estimate.confidence)).astype(np.float32)
    # Zero padding makes the image border count as a region boundary.
    local_confidence = cv2.blur(np.pad(confidence, radius), (2 * radius + 1,) * 2)[radius:-radius, radius:-radius]
    object_speed = compute_magnitude(estimate.flow - estimate.camera_flow) * estimate.confidence
    return local_confidence**2 * (1 + object_speed) * region_mask
