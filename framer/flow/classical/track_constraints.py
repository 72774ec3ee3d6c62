"""Drags as constraints on a flow. A drag controls the object under it, which is found by motion segmentation."""

import math
from dataclasses import replace

import cv2
import numpy as np

from framer.flow.classical.consistency import FlowEstimate
from framer.flow.classical.rigid_motion import compute_drag_tolerance
from framer.ops.arrays import (
    compute_magnitude,
    compute_squared_distance,
    linear_step,
    make_gaussian_weights,
    sample_nearest,
)

STATIC_THRESHOLD = 0.015  # smaller motion relative to the camera, as a fraction of the image diagonal, counts as none
RELATIVE_MOTION_TOLERANCE = 0.9  # of an object's speed; below 1, so that its segment never includes the background
CLOSING_KERNEL = np.ones((7, 7), np.uint8)
INVERSE_DISTANCE_POWER = 3  # of the weights between several drags on one object
MIN_FLOW_CONFIDENCE = 0.5  # above this, the flow is left unchanged if it ends within the drag tolerance
# The radius of a correction is the larger of these multiples of the drag tolerance and of the endpoint error.
RADIUS_PER_TOLERANCE = 3
RADIUS_PER_ERROR = 1.5


def compute_drag_weights(estimate: FlowEstimate, points: np.ndarray) -> np.ndarray:
    """Return how strongly each pixel follows the drag at each of `points` [N, 2].

    Returns:
        float32 [N, H, W], whose sum over N is in [0, 1]. Drags on one object share it by inverse distance weighting.
    """
    relative_flow = estimate.flow - estimate.camera_flow
    shape = relative_flow.shape[:2]
    weights = np.empty((len(points), *shape), np.float32)
    union_mask = np.zeros(shape, np.float32)
    for weight, point in zip(weights, points, strict=True):
        object_mask = _segment_by_motion(point, relative_flow)
        union_mask = np.maximum(union_mask, object_mask)
        weight[:] = object_mask * (compute_squared_distance(point, shape) + 1) ** (-INVERSE_DISTANCE_POWER / 2)
    weights *= union_mask / np.maximum(weights.sum(0), 1e-30)
    return weights


def apply_track_constraints(estimate: FlowEstimate, sources: np.ndarray, targets: np.ndarray) -> FlowEstimate:
    """Correct the flow locally so that it maps `sources` [N, 2] to `targets` [N, 2].

    A confident flow that ends within the drag tolerance is more accurate than the drag, and is left unchanged.
    """
    if len(sources) == 0:
        return estimate
    shape = estimate.flow.shape[:2]
    tolerance = compute_drag_tolerance(shape)
    residuals = (targets - sources - sample_nearest(estimate.flow, sources)).astype(np.float32)
    weights = compute_drag_weights(estimate, sources)
    for weight, source, residual in zip(weights, sources, residuals, strict=True):
        endpoint_error = float(compute_magnitude(residual))
        if endpoint_error < tolerance and sample_nearest(estimate.confidence, source) > MIN_FLOW_CONFIDENCE:
            weight[:] = 0
        else:
            radius = max(RADIUS_PER_TOLERANCE * tolerance, RADIUS_PER_ERROR * min(endpoint_error, math.hypot(*shape)))
            weight *= make_gaussian_weights(source, shape, radius)
    return replace(estimate, flow=estimate.flow + np.tensordot(weights, residuals, (0, 0)))


def _segment_by_motion(point: np.ndarray, relative_flow: np.ndarray) -> np.ndarray:
    """Return a soft mask [H, W] in [0, 1] of the pixels whose flow relative to the camera is similar to `point`'s."""
    point_flow = sample_nearest(relative_flow, point)
    point_speed = compute_magnitude(point_flow)
    static_speed = STATIC_THRESHOLD * np.hypot(*relative_flow.shape[:2])
    tolerance = float(max(static_speed, RELATIVE_MOTION_TOLERANCE * point_speed))
    mask = 1 - linear_step(compute_magnitude(relative_flow - point_flow), tolerance / 2, tolerance)
    # A moving object is one connected component, whereas the background may consist of several.
    if point_speed > static_speed:
        _, labels = cv2.connectedComponents((mask > 0).view(np.uint8))
        mask *= labels == sample_nearest(labels, point)
    # Without the closing, small holes in the mask would not move with the object.
    return cv2.morphologyEx(mask, cv2.MORPH_CLOSE, CLOSING_KERNEL)
