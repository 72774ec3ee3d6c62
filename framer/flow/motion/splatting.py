"""The projection of a pair's motion onto an intermediate frame, by softmax splatting (Niklaus and Liu, 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from framer.flow.compositing import Blend, compute_start_weight
from framer.flow.motion.field import MotionField, compute_progress, resize_flow_nearest
from framer.ops.arrays import linear_step
from framer.ops.filters import (
    blur_tensor,
    compute_morphological_gradient,
    dilate_tensor,
    erode_tensor,
    fill_push_pull_tensor,
)
from framer.ops.tensors import Shape, compute_valid_mask_tensor, resize_flows, resize_nearest, splat_tensor

MIN_TEMPORAL_WEIGHT = 0.05  # of a keyframe's pixel that has moved all the way to the other keyframe
OCCLUSION_LOGIT = 2.5  # a keyframe whose surface has a higher depth logit by this much hides the other's
BOUNDARY_GRADIENT = 0.5  # the difference of neighboring flows at a motion boundary
MAX_INTERPOLATED_DIFFERENCE = 1.0  # between flows that are upsampled bilinearly
EPSILON = 1e-7


class SplattedMotion(NamedTuple):
    """A frame's motion before a backbone refines it, as tensors [1, C, h, w] at a reduced resolution."""

    hypotheses: Tensor  # [N, 4, h, w]: alternative flows of the foremost surface, to the start and to the end
    distance: Tensor  # the distance map, in [0, 1]
    blend: Blend  # the frame that this motion gives without a backbone
    covisible_mask: Tensor  # 1 where both keyframes show the pixel
    exact_mask: Tensor  # 1 where `blend` may be more accurate than the backbone's
    constraint_mask: Tensor  # 1 where it must be kept
    holes: Tensor | None = None  # 1 where a drag or a region uncovers what neither keyframe shows


def upsample_flows(flows: Tensor, shape: Shape) -> Tensor:
    """Resize `flows` bilinearly, except at motion boundaries, where a mean of flows would fit neither object."""
    is_boundary = compute_morphological_gradient(flows).amax(1, keepdim=True) > MAX_INTERPOLATED_DIFFERENCE
    nearest_weight = resize_nearest(is_boundary.float(), shape)
    return torch.lerp(resize_flows(flows, shape), resize_flow_nearest(flows, shape), nearest_weight)


def splat_motion(field: MotionField, distance: Tensor, trajectory_offset: Tensor) -> SplattedMotion:
    """Move the pixels of both keyframes to an intermediate frame.

    A pixel of the start moves by `distance * flow + trajectory_offset`, and a pixel of the end by
    `(1 - distance) * flow + trajectory_offset`. Timing curves and curved trajectories act through these two maps.

    Args:
        field: The motion of the pair.
        distance: The distance map over each keyframe [2, 1, h, w], from 0 at the start to 1 at the end.
        trajectory_offset: Each pixel's offset from its straight line [2, 2, h, w].
    """
    progress = compute_progress(distance)
    shift = torch.addcmul(trajectory_offset, progress, field.flow)
    start_to_own, end_to_own = (-shift).chunk(2)
    start_to_other, end_to_other = (field.flow - shift).chunk(2)
    flows = torch.cat([torch.cat([start_to_own, start_to_other], 1), torch.cat([end_to_other, end_to_own], 1)])
    values = torch.cat([flows, distance, field.exact_mask, field.constraint_mask], dim=1)

    nearness = field.depth_logit.exp()
    importance = nearness * (1 + MIN_TEMPORAL_WEIGHT - progress)
    splatted = splat_tensor(torch.cat([values * importance, importance, nearness, torch.ones_like(nearness)], 1), shift)
    start_nearness, end_nearness = splatted[:, -2:-1].chunk(2)
    weighted_values, importance, nearness, coverage = splatted.sum(0, keepdim=True).split([values.shape[1], 1, 1, 1], 1)
    values = weighted_values / (importance + EPSILON)

    # A hole is uncovered background, so it is filled mostly from the farthest surface around it.
    farness = coverage / (nearness + EPSILON)
    opacity = (4 * coverage).clamp(max=1)
    background = fill_push_pull_tensor(values, opacity * (0.25 * farness.sqrt()).clamp(max=1))
    values = torch.lerp(background, values, opacity)
    flows, distance, exact_mask, constraint_mask = values.split([4, 1, 1, 1], dim=1)
    distance = distance.clamp(0, 1)

    nearness_logit = ((start_nearness + EPSILON) / (end_nearness + EPSILON)).log()
    occlusion_logit = functional.softshrink(nearness_logit, OCCLUSION_LOGIT)
    blend = Blend.from_start_weight(flows, compute_start_weight(_compute_mask_logit(occlusion_logit, flows), distance))
    # The field is too coarse for the outlines of objects.
    is_smooth = compute_morphological_gradient(flows).amax(1, keepdim=True) < BOUNDARY_GRADIENT
    exact_mask = linear_step(blur_tensor(exact_mask * is_smooth, 3), 0.5, 0.9)
    constraint_mask = linear_step(constraint_mask, 0.25, 0.75)
    exact_mask = torch.maximum(exact_mask, constraint_mask)
    return SplattedMotion(flows, distance, blend, (occlusion_logit == 0).float(), exact_mask, constraint_mask)


def _compute_mask_logit(occlusion_logit: Tensor, flows: Tensor) -> Tensor:
    """Favor the only keyframe that shows a pixel. Occlusions grow by a pixel, so that occluders leave no outline."""
    grown_logit = dilate_tensor(occlusion_logit.relu()) - dilate_tensor((-occlusion_logit).relu())
    start_is_valid, end_is_valid = (erode_tensor(compute_valid_mask_tensor(flow).float()) for flow in flows.chunk(2, 1))
    return 4 * grown_logit + 100 * (start_is_valid - end_is_valid)
