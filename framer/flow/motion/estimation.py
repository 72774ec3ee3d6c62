"""From a network's optical flow to a `MotionField`: camera motion, confidence, occlusion and depth order."""

import math

import torch
from torch import Tensor

from framer.flow.keyframes import Keyframes, stack_rgb
from framer.flow.motion.camera import fit_camera_flow
from framer.flow.motion.fast_object import match_fast_object
from framer.flow.motion.field import (
    MAX_DEPTH_LOGIT,
    MotionField,
    compute_consistency,
    swap_keyframes,
    to_depth_logit,
    warp_other_keyframe,
)
from framer.flow.motion.lighting import compute_lighting_change, estimate_gain, is_lighting_change
from framer.flow.motion.refinement import refine_subpixel
from framer.flow.motion.small_objects import match_small_objects
from framer.ops.arrays import linear_step
from framer.ops.filters import (
    blur_tensor,
    compute_morphological_gradient,
    dilate_tensor,
    erode_tensor,
    fill_push_pull_tensor,
)
from framer.ops.tensors import (
    compute_magnitude_tensor,
    compute_valid_mask_tensor,
    downsample_tensor,
    resize_flows,
    resize_nearest,
    resize_tensor,
    splat_tensor,
)

FIELD_STRIDE = 4  # in pixels of the processing resolution
MAX_FIELD_AREA = 216 * 120
MIN_FIELD_SIDE = 16

# Lengths are in pixels of the field.
MISMATCH_ERROR = 30 / 255  # the photometric error that costs 1 in a flat region
MISMATCH_CONTRAST_SLOPE = 0.4  # its increase with the local contrast
PHOTOMETRIC_COST_RANGE = (0.3, 0.6)  # the local mean cost over which confidence falls to 0
CAMERA_COST_WINDOW = 5
CAMERA_COST_TOLERANCE = 0.01  # by how much the camera flow may fit worse than the network's, and still replace it
MAX_PIXEL_EXCESS_COST = 0.2  # the same for a single pixel, which protects thin objects
MIN_CAMERA_FRACTION = 0.75  # of its visible surroundings, for a pixel that leaves the frame to follow the camera
MAX_CAMERA_DEVIATION = 1.0  # a consistent flow that deviates more is of an object, even where the camera flow also fits
MAX_OCCLUDED_COVERAGE = 0.6
MIN_DEPTH_CONFIDENCE = 0.5  # a limb that matches poorly is still in front
PSEUDO_DEPTH_DIAGONAL = 590  # the pseudo-depth is a speed in pixels of an image with this diagonal


def make_estimator_inputs(keyframes: Keyframes) -> Tensor:
    """Return the stacked keyframes [2, 3, 2h, 2w] for a field of size h x w."""
    images = stack_rgb(keyframes)
    height, width = images.shape[2:]
    scale = min(1 / FIELD_STRIDE, math.sqrt(MAX_FIELD_AREA / (height * width)))
    shape = [2 * max(MIN_FIELD_SIDE, round(scale * side)) for side in (height, width)]
    if height > 2 * shape[0]:
        images = downsample_tensor(images, 2)
    return resize_tensor(images, (shape[0], shape[1]))


def build_motion_field(keyframes: Keyframes, images: Tensor, flow: Tensor) -> tuple[MotionField, Tensor]:
    """Complete a network's estimate of the motion between `keyframes`.

    Args:
        keyframes: The start and the end.
        images: Their stacked RGB values [2, 3, 2h, 2w].
        flow: The stacked optical flow [2, 2, h, w].

    Returns:
        The field of size h x w, and the gain that `estimate_gain` describes.
    """
    consistency = compute_consistency(flow)
    camera_flow = fit_camera_flow(flow, consistency, stack_rgb(keyframes).mean(1, keepdim=True))
    gain = estimate_gain(downsample_tensor(images, 2), flow, consistency)
    images = images + 0.5 * is_lighting_change(gain) * compute_lighting_change(images, gain)

    gray = images.mean(1, keepdim=True)
    flow, is_behind_object = match_fast_object(flow, consistency, camera_flow, downsample_tensor(images, 2))
    flow = refine_subpixel(flow, gray)
    tolerance = MISMATCH_ERROR + MISMATCH_CONTRAST_SLOPE * compute_morphological_gradient(gray)

    def compute_photometric_cost(candidate: Tensor) -> Tensor:
        warped = warp_other_keyframe(images, resize_flows(candidate, images.shape[2:]))
        return ((images - warped).abs_().amax(1, keepdim=True) / tolerance).clamp_(max=1)

    fine_cost, fine_camera_cost = compute_photometric_cost(flow), compute_photometric_cost(camera_flow)
    cost, camera_cost = downsample_tensor(fine_cost, 2), downsample_tensor(fine_camera_cost, 2)
    stays_in_frame = compute_valid_mask_tensor(camera_flow)
    is_camera = _select_camera_pixels(cost, camera_cost, stays_in_frame) | is_behind_object
    agrees_with_camera = compute_magnitude_tensor(flow - camera_flow) * consistency < MAX_CAMERA_DEVIATION
    flow = torch.where(is_camera, camera_flow, flow)
    cost = torch.where(is_camera, camera_cost, cost)
    confidence = compute_consistency(flow) * (1 - linear_step(blur_tensor(cost, 3), *PHOTOMETRIC_COST_RANGE))

    depth_logit = _estimate_depth_logit(flow, camera_flow, confidence).masked_fill(is_behind_object, -MAX_DEPTH_LOGIT)

    # An object of a few pixels hardly affects the smoothed costs.
    fine_cost = torch.where(resize_nearest(is_camera.float(), images.shape[2:]) > 0, fine_camera_cost, fine_cost)
    has_outlier = (downsample_tensor(fine_cost.floor(), 2) > 0) & erode_tensor(stays_in_frame) & ~is_behind_object
    exact_mask = torch.maximum(confidence, is_camera) * ~dilate_tensor(has_outlier)
    field = MotionField(flow, camera_flow, confidence, depth_logit, exact_mask, torch.zeros_like(confidence))
    return match_small_objects(field, images, fine_cost, fine_camera_cost, is_camera & agrees_with_camera), gain


def _select_camera_pixels(cost: Tensor, camera_cost: Tensor, stays_in_frame: Tensor) -> Tensor:
    """Return where the camera flow fits as well as the network's. Preferring it also resolves repetitive patterns."""
    excess_cost = (camera_cost - cost) * stays_in_frame
    worst_excess_cost = torch.maximum(blur_tensor(excess_cost, CAMERA_COST_WINDOW), excess_cost - MAX_PIXEL_EXCESS_COST)
    is_camera = worst_excess_cost < CAMERA_COST_TOLERANCE
    is_camera &= blur_tensor(camera_cost, 3) < PHOTOMETRIC_COST_RANGE[0]
    visible_camera_fraction = fill_push_pull_tensor(is_camera.float(), stays_in_frame.float())
    return torch.where(stays_in_frame, is_camera, visible_camera_fraction > MIN_CAMERA_FRACTION)


def _estimate_depth_logit(flow: Tensor, camera_flow: Tensor, confidence: Tensor) -> Tensor:
    """Put what moves against the camera in front, and unmatched pixels that nothing moves to at the back."""
    coverage = swap_keyframes(splat_tensor(torch.ones_like(confidence), flow))
    is_occluded = (coverage < MAX_OCCLUDED_COVERAGE) & (confidence < 0.5)
    speed = compute_magnitude_tensor(flow - camera_flow) * (PSEUDO_DEPTH_DIAGONAL / math.hypot(*flow.shape[2:]))
    return to_depth_logit((1 + speed * (confidence + MIN_DEPTH_CONFIDENCE).clamp(max=1)) * ~is_occluded)
