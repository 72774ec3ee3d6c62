"""Matching of one textured object that moves beyond the range of the motion estimator.

The pixels that the flow leaves unmatched in both keyframes are cross-correlated at every shift. The best shift then
replaces the flow where it fits clearly better. `small_objects` handles objects too small to have texture.
"""

import torch
from torch import Tensor

from framer.flow.motion.field import warp_other_keyframe
from framer.ops.arrays import linear_step
from framer.ops.filters import blur_tensor, dilate_tensor, erode_tensor
from framer.ops.tensors import compute_valid_mask_tensor, make_pixel_grid

# Lengths are in pixels of the flow.
DETAIL_WINDOW = 5
MIN_CONTRAST = 0.03  # keeps the noise of flat areas from being normalized to texture
MAX_ERROR = 0.2  # truncation makes the photometric error robust to occlusions
UNMATCHED_ERROR_RANGE = (0.02, 0.06)
CORE_WINDOW = 5
MAX_ERROR_RATIO = 0.5  # in the object's core, the shift must reduce the error by this factor
MIN_ERROR_GAIN = 0.01  # and by this amount
MAX_OUTLINE_DISTANCE = 8  # from the core
PEAK_BASE = 0.3  # the peak is located by its centroid above this fraction of its height


def match_fast_object(flow: Tensor, consistency: Tensor, camera_flow: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """Find the largest object that `flow` has lost, if there is one.

    Args:
        flow: The stacked optical flow [2, 2, h, w].
        consistency: Its forward-backward consistency [2, 1, h, w].
        camera_flow: The stacked camera flow.
        images: The stacked keyframes [2, 3, h, w], with equal lighting.

    Returns:
        `flow` with the object's translation, and the mask of the pixels that the object hides in the other keyframe.
    """

    def compute_error(candidate: Tensor) -> Tensor:
        return (images - warp_other_keyframe(images, candidate)).abs_().mean(1, keepdim=True).clamp_(max=MAX_ERROR)

    flow_error, camera_error = compute_error(flow), compute_error(camera_flow)
    is_unmatched = torch.maximum(1 - consistency, linear_step(flow_error, *UNMATCHED_ERROR_RANGE))
    is_unmatched = is_unmatched * linear_step(camera_error, *UNMATCHED_ERROR_RANGE)
    is_unmatched = is_unmatched * compute_valid_mask_tensor(camera_flow)
    detail = images - blur_tensor(images, DETAIL_WINDOW)
    detail = detail / (blur_tensor(detail.abs().mean(1, keepdim=True), DETAIL_WINDOW) + MIN_CONTRAST)
    shift = _find_best_shift(*(detail * is_unmatched))
    translation = torch.stack([shift, -shift])[..., None, None].expand_as(flow)
    translation_error = torch.where(compute_valid_mask_tensor(translation), compute_error(translation), MAX_ERROR)

    def keep_mutual(mask: Tensor) -> Tensor:
        return mask & (warp_other_keyframe(mask.float(), translation) > 0.5)

    error = torch.minimum(flow_error, camera_error)
    gain = blur_tensor(MAX_ERROR_RATIO * error - translation_error, CORE_WINDOW)
    is_core = keep_mutual(erode_tensor(gain > MIN_ERROR_GAIN) & (blur_tensor(is_unmatched, CORE_WINDOW) > 0.5))
    fits_better = blur_tensor(error - translation_error, 3) > 0
    is_object = keep_mutual(dilate_tensor(is_core, MAX_OUTLINE_DISTANCE) & fits_better)
    is_occluded = dilate_tensor(warp_other_keyframe(is_object.float(), camera_flow) > 0.5) & ~is_object
    return torch.where(is_object, translation, flow), is_occluded


def _find_best_shift(start: Tensor, end: Tensor) -> Tensor:
    """Return the subpixel (dx, dy) at which `end` [C, h, w] correlates best with `start`, up to half their size."""
    height, width = start.shape[1:]
    spectrum = (torch.fft.rfft2(end) * torch.fft.rfft2(start).conj()).sum(0)
    correlation = torch.fft.fftshift(torch.fft.irfft2(spectrum, (height, width)))[None, None]
    peak = correlation.amax()
    weights = ((correlation - PEAK_BASE * peak).relu() + 1e-9) * dilate_tensor(correlation == peak)
    x, y = (make_pixel_grid(weights) * weights).sum((0, 2, 3)) / weights.sum()
    return torch.stack([x - width // 2, y - height // 2])
