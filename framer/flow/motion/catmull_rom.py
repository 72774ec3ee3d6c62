"""Curved per-pixel trajectories between two keyframes, fitted to the neighboring keyframes.

Each pixel follows a Catmull-Rom spline: its velocity at a keyframe is the mean over the intervals before and after, so
speed and direction are continuous there. The spline is stored as two *tangent residuals*, the deviations of its end
tangents from the linear flow across the interval. Both are zero for uniform linear motion.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from framer.flow.classical.splatting import DEPTH_EDGE_THRESHOLD
from framer.flow.motion.field import MotionField, resize_flow_nearest, to_depth_logit
from framer.ops.filters import blur_tensor, fill_push_pull_tensor
from framer.ops.tensors import compute_magnitude_tensor, resize_nearest, warp_tensor

MAX_FITTING_AREA = 256 * 144  # a larger field is subsampled
MAX_RESIDUAL_RATIO = 1.5  # relative to the flow's magnitude, so that a pixel that is static in an interval stays static
MIN_RESIDUAL_WEIGHT = 0.2  # a deforming object has no confidence, but its flow predicts it better than the background's
SMOOTHING_WINDOW = 7  # a residual is a difference of two flows, and has the noise of both
RESIDUAL_EDGE_THRESHOLD = 0.007  # a deviation from the local mean that indicates a motion boundary, per image diagonal


class ContextFlow(NamedTuple):
    """The motion from a keyframe to its neighbor outside the interval."""

    flow: Tensor  # [1, 2, h, w], at any resolution
    confidence: Tensor  # [1, 1, h, w]
    time_offset: float  # the positive time between the two, in interval lengths


def fit_tangent_residuals(field: MotionField, before: ContextFlow | None, after: ContextFlow | None) -> Tensor:
    """Fit the spline of each pixel.

    Args:
        field: The motion within the interval.
        before: The motion from the start keyframe to the previous keyframe.
        after: The motion from the end keyframe to the next keyframe. At least one of the two is required.

    Returns:
        The stacked residuals [2, 4, h, w] at the size of `field`: at the start (channels 0-1) and at the end (2-3).
    """
    output_shape = field.shape
    if output_shape.numel() > MAX_FITTING_AREA:
        field = field.resize((output_shape[0] // 2, output_shape[1] // 2))
    start_flow, end_flow = field.flow.chunk(2)
    start_confidence, end_confidence = field.confidence.chunk(2)

    estimates = []  # on the pixels of the start keyframe
    if before:
        estimates.append(_compute_tangent_residual(start_flow, start_confidence, before))
    if after:
        residual, confidence = _compute_tangent_residual(end_flow, end_confidence, after)
        estimates.append((warp_tensor(residual, start_flow), warp_tensor(confidence, start_flow) * start_confidence))
    # Three points define a parabola, whose residuals are equal at both ends.
    residuals = torch.cat([estimates[0][0], estimates[-1][0]], dim=1)
    confidence = torch.minimum(estimates[0][1], estimates[-1][1])
    residuals = _regularize_residuals(residuals, confidence, start_flow)

    # A pixel that only the end keyframe shows moves with the background around it.
    is_background = field.depth_logit[1:] < to_depth_logit(torch.full_like(end_confidence, DEPTH_EDGE_THRESHOLD))
    end_residuals = warp_tensor(residuals, end_flow)
    background_residuals = fill_push_pull_tensor(end_residuals, end_confidence * is_background)
    end_residuals = torch.where(is_background, background_residuals, end_residuals)
    return resize_flow_nearest(torch.cat([residuals, end_residuals]), output_shape)


def compute_spline_offsets(residuals: Tensor, distance: Tensor) -> Tensor:
    """Evaluate each pixel's offset [B, 2, h, w] from its linear trajectory at `distance` [B, 1, h, w] in [0, 1].

    The weights of the two `residuals` are the cubic Hermite tangent basis, d (1 - d)^2 and d^2 (1 - d).
    """
    start_residual, end_residual = residuals.chunk(2, dim=1)
    return distance * (1 - distance) * torch.lerp(start_residual, end_residual, distance)


def _compute_tangent_residual(flow: Tensor, confidence: Tensor, context: ContextFlow) -> tuple[Tensor, Tensor]:
    """Return the residual at one keyframe, directed into the interval, and its confidence."""
    context_velocity = resize_flow_nearest(context.flow, flow.shape[2:]) / context.time_offset
    residual = -(flow + context_velocity) / (1 + context.time_offset)
    return residual, confidence * resize_nearest(context.confidence, flow.shape[2:])


def _regularize_residuals(residuals: Tensor, confidence: Tensor, flow: Tensor) -> Tensor:
    """Fill `residuals` [1, 4, h, w] where `confidence` is low, smooth them, and clamp them relative to `flow`."""
    filled = fill_push_pull_tensor(residuals, confidence.clamp(min=MIN_RESIDUAL_WEIGHT))

    # Edge-preserving smoothing: the high frequencies are kept only at motion boundaries.
    blurred = blur_tensor(filled, SMOOTHING_WINDOW)
    deviation = compute_magnitude_tensor(filled - blurred).amax(1, keepdim=True)
    edge_weight = (deviation / (RESIDUAL_EDGE_THRESHOLD * math.hypot(*flow.shape[2:]))).clamp(max=1)
    smoothed = torch.lerp(blurred, filled, edge_weight)

    clamp_factor = (
        MAX_RESIDUAL_RATIO * compute_magnitude_tensor(flow) / (compute_magnitude_tensor(smoothed) + 1e-6)
    ).clamp(max=1)
    return smoothed * clamp_factor.repeat_interleave(2, dim=1)
