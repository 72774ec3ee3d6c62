"""A change of lighting between two keyframes, such as a flash, a fade or a step of auto-exposure.

A pixel that only one keyframe shows would keep that keyframe's brightness, and appear as a blotch. So the network gets
keyframes with equal lighting, and each frame gets the lighting of its own time.
"""

import torch
from torch import Tensor

from framer.flow.compositing import Blend
from framer.flow.keyframes import Keyframes, stack_rgb
from framer.flow.motion.field import warp_other_keyframe
from framer.ops.filters import blur_tensor, fill_push_pull_tensor
from framer.ops.tensors import downsample_tensor, normalize_image, resize_tensor, warp_pair

BLOCK_SIZE = 4  # in pixels of the flow
SMOOTHING_WINDOW = 5  # in blocks
MIN_LIGHTING_CHANGE = 0.03  # the mean absolute log gain below which the keyframes are left as they are
BLACK_OFFSET = 0.02  # keeps noise in dark areas from being measured as a change of lighting


def estimate_gain(images: Tensor, flow: Tensor, weight: Tensor) -> Tensor:
    """Return the smooth gain [2, 3, h / BLOCK_SIZE, w / BLOCK_SIZE] that gives each keyframe the other's lighting.

    Args:
        images: The stacked keyframes [2, 3, h, w].
        flow: The stacked flow [2, 2, h, w].
        weight: Its reliability [2, 1, h, w] in [0, 1].
    """
    colors = torch.cat([images, warp_other_keyframe(images, flow)], dim=1) + BLACK_OFFSET
    blocks = downsample_tensor(torch.cat([colors * weight, weight], dim=1), BLOCK_SIZE)
    own, other, block_weight = blur_tensor(blocks, SMOOTHING_WINDOW).clamp(min=0).split([3, 3, 1], dim=1)
    log_gain = ((other + 1e-6) / (own + 1e-6)).log()
    return fill_push_pull_tensor(log_gain, (2 * block_weight).clamp(max=1)).exp()


def is_lighting_change(gain: Tensor) -> Tensor:
    """Return a bool scalar on the device: whether `gain` is large enough to be compensated."""
    return gain.log().abs().mean() > MIN_LIGHTING_CHANGE


def compute_lighting_change(images: Tensor, gain: Tensor) -> Tensor:
    """Return what `gain` adds to `images` [2, 3, H, W]."""
    return (images + BLACK_OFFSET) * (resize_tensor(gain, images.shape[2:]) - 1)


def equalize_lighting(keyframes: Keyframes, gain: Tensor) -> Tensor:
    """Return both keyframes' `rgb` [2, 3, h, w] with the lighting that is halfway between them."""
    images = stack_rgb(keyframes)
    return images + 0.5 * compute_lighting_change(images, gain)


def relight_blend(blend: Blend, keyframes: Keyframes, gain: Tensor, distance: Tensor) -> Blend:
    """Add to the residual what gives both warped keyframes the lighting at `distance` [1, 1, h, w]."""
    images = torch.cat([normalize_image(keyframe.resized) for keyframe in keyframes])
    changes = compute_lighting_change(images[:, :3], gain)
    if images.shape[1] == 4:  # the black offset must not add color to transparent pixels
        changes = torch.cat([changes * images[:, 3:].ceil(), torch.zeros_like(images[:, 3:])], dim=1)
    start_change, end_change = warp_pair(changes.chunk(2), blend.flows)
    start_weight, end_weight = blend.weights.chunk(2, dim=1)
    correction = start_change * (start_weight * distance) + end_change * (end_weight * (1 - distance))
    return blend._replace(residual=blend.residual + correction)
