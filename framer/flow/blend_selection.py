"""Per-pixel selection between a backbone's blend and the one that the splatted motion gives without a network.

A network's flow is never exact, even for a static scene or a pan. The initial flow often is, and is then kept.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from framer.flow.compositing import Blend, composite_frame
from framer.flow.keyframes import Keyframes
from framer.flow.motion.field import Window
from framer.flow.motion.splatting import SplattedMotion, upsample_flows
from framer.ops.arrays import linear_step
from framer.ops.filters import (
    blur_tensor,
    dilate_tensor,
    erode_tensor,
    fill_push_pull_tensor,
)
from framer.ops.tensors import (
    downsample_tensor,
    normalize_image,
    resize_image_area,
    resize_tensor,
    warp_pair,
)

BLOCK_SIZE = 4  # in pixels: the blends are compared block by block
ERROR_WINDOW = 9  # in blocks: the box filter on the photometric errors
ERROR_TOLERANCE = 0.5 / 255  # by how much the initial flow's error may exceed the network's
MISMATCH_ERROR_RANGE = (6 / 255, 12 / 255)  # the photometric error from a match to a mismatch
ERROR_RATIO_RANGE = (1.15, 1.0)  # the initial flow's error over the network's, from rejected to accepted
MAX_MIXED_FLOW_DIFFERENCE = 1  # in pixels: the mean of flows that differ by more fits neither
KEYFRAME_DISTANCE_RANGE = (0.06, 0)  # a pixel that is timed to be this near a keyframe is copied from it


def select_blend(
    network: Blend, window: Window, motion: SplattedMotion, grays: Sequence[Tensor], is_controlled: bool
) -> Blend:
    """Return the blend of `motion`, with the `network` blend where that is inexact or fits worse.

    Args:
        network: The backbone's result.
        window: The part of the frame that it covers.
        motion: The splatted motion that the backbone started from.
        grays: The start and the end [1, 1, h, w], in [0, 1]. The result has their size.
        is_controlled: Whether drags or regions constrain the motion.
    """
    shape = grays[0].shape[2:]
    start_weight = resize_tensor(motion.blend.weights[:, :1], shape)
    residual = network.residual.new_zeros(1, network.residual.shape[1], *shape)
    result = Blend.from_start_weight(upsample_flows(motion.blend.flows, shape), start_weight, residual)
    initial = Blend(*map(window.crop, result))  # views
    grays = [window.crop(gray).contiguous() for gray in grays]
    errors = [
        downsample_tensor(torch.sub(*warp_pair(grays, blend.flows)).abs_(), BLOCK_SIZE) for blend in (network, initial)
    ]

    def resize_to_blocks(tensor: Tensor) -> Tensor:
        return window.crop(resize_tensor(tensor, block_shape), BLOCK_SIZE)

    block_shape = math.ceil(shape[0] / BLOCK_SIZE), math.ceil(shape[1] / BLOCK_SIZE)
    weight = _compute_initial_weight(errors[0], errors[1], motion, resize_to_blocks, is_controlled)
    weight = resize_tensor(weight, network.flows.shape[2:])

    flows_differ = (network.flows - initial.flows).abs_().amax(1, keepdim=True) > MAX_MIXED_FLOW_DIFFERENCE
    network_weight = 1 - torch.where(flows_differ, weight.round(), weight)
    for own, other in zip(initial, network, strict=True):
        own.lerp_(other, network_weight)
    return result


def inpaint_holes(blend: Blend, motion: SplattedMotion, keyframes: Keyframes) -> Blend:
    """Fill `motion.holes` from their surroundings. A network would leave an object there that a drag has moved away."""
    if motion.holes is None:
        return blend
    images = [normalize_image(resize_image_area(keyframe.resized, motion.holes.shape[2:])) for keyframe in keyframes]
    frame = composite_frame(images, motion.blend, bicubic=False)
    inpainted = blur_tensor(fill_push_pull_tensor(frame, 1 - dilate_tensor(motion.holes)), 3)
    holes, inpainted = (resize_tensor(tensor, blend.flows.shape[2:]) for tensor in (motion.holes, inpainted))
    return Blend(blend.flows, blend.weights * (1 - holes), torch.lerp(blend.residual, inpainted, holes))


def _compute_initial_weight(
    network_error: Tensor,
    initial_error: Tensor,
    motion: SplattedMotion,
    resize_to_blocks: Callable[[Tensor], Tensor],
    is_controlled: bool,
) -> Tensor:
    """Return the weight of the initial blend in each block, in [0, 1]."""
    # The photometric error is meaningful only where both keyframes show the pixel.
    covisible = erode_tensor(resize_to_blocks(motion.covisible_mask))
    network_error = blur_tensor(network_error * covisible, ERROR_WINDOW)
    initial_error = blur_tensor(initial_error * covisible, ERROR_WINDOW)
    weight = linear_step(initial_error / (network_error + ERROR_TOLERANCE), *ERROR_RATIO_RANGE)
    if is_controlled:  # a drag can connect dissimilar objects, in which a network finds only spurious matches
        weight = torch.maximum(weight, linear_step(network_error, *MISMATCH_ERROR_RANGE))

    # The background's flow fits even better where a small object passes over it, which would erase the object.
    weight = torch.maximum(weight, resize_to_blocks(motion.constraint_mask)) * resize_to_blocks(motion.exact_mask)
    if is_controlled:
        distance = resize_to_blocks(motion.distance)
        weight = torch.maximum(weight, linear_step(torch.minimum(distance, 1 - distance), *KEYFRAME_DISTANCE_RANGE))
    return weight
