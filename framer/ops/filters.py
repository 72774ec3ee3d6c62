"""Spatial filters on tensors [B, C, H, W], with border replication. As in `tensors.py`, a CPU uses OpenCV."""

from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from framer.ops.tensors import can_use_opencv, downsample_tensor, map_planes, resize_tensor

Kernel = tuple[float, ...]  # the taps of a 1D filter; their count is odd
IDENTITY_KERNEL = (1.0,)


def filter_separable(tensor: Tensor, horizontal: Kernel, vertical: Kernel) -> Tensor:
    """Correlate each channel of the float `tensor` with a `horizontal` and a `vertical` kernel."""
    if can_use_opencv(tensor):
        kernels = np.float32(horizontal), np.float32(vertical)
        return map_planes(
            tensor,
            tensor.shape[2:],
            lambda plane, output: cv2.sepFilter2D(plane, -1, *kernels, output, borderType=cv2.BORDER_REPLICATE),
        )
    padding = [len(horizontal) // 2] * 2 + [len(vertical) // 2] * 2
    planes = functional.pad(tensor.float(), padding, "replicate").flatten(0, 1)[:, None]
    with torch.autocast(tensor.device.type, enabled=False):
        return functional.conv2d(planes, _make_kernel(horizontal, vertical, tensor.device)).view(tensor.shape)


def blur_tensor(tensor: Tensor, size: int) -> Tensor:
    """Apply a box filter of odd `size` to the float `tensor`."""
    if can_use_opencv(tensor):
        return map_planes(
            tensor,
            tensor.shape[2:],
            lambda plane, output: cv2.blur(plane, (size, size), output, borderType=cv2.BORDER_REPLICATE),
        )
    padded = functional.pad(tensor.float(), [size // 2] * 4, "replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, (1, size), stride=1), (size, 1), stride=1)


def dilate_tensor(tensor: Tensor, radius: int = 1) -> Tensor:
    """Return the maximum over a square window. `tensor` is float32, uint8 or bool."""
    if tensor.dtype == torch.bool:
        return dilate_tensor(tensor.view(torch.uint8), radius).view(torch.bool)
    size = 2 * radius + 1
    if can_use_opencv(tensor):
        window = np.ones((size, size), np.uint8)
        return map_planes(tensor, tensor.shape[2:], lambda plane, output: cv2.dilate(plane, window, output))
    row_maxima = functional.max_pool2d(tensor.float(), (1, size), stride=1, padding=(0, radius))
    return functional.max_pool2d(row_maxima, (size, 1), stride=1, padding=(radius, 0)).to(tensor.dtype)


def erode_tensor(tensor: Tensor, radius: int = 1) -> Tensor:
    """Return the minimum over a square window. `tensor` is float32, uint8 or bool."""
    invert = torch.neg if tensor.is_floating_point() else torch.bitwise_not
    return invert(dilate_tensor(invert(tensor), radius))


def compute_morphological_gradient(tensor: Tensor) -> Tensor:
    """Return the range of the values in each 3x3 window."""
    return dilate_tensor(tensor) - erode_tensor(tensor)


def fill_push_pull_tensor(tensor: Tensor, weight: Tensor) -> Tensor:
    """Fill `tensor` from its surroundings where `weight` [B, 1, H, W] is below 1, by push-pull interpolation."""
    pyramid = [torch.cat([tensor * weight, weight], dim=1)]
    while max(pyramid[-1].shape[2:]) > 2:
        pyramid.append(downsample_tensor(pyramid[-1], 2))
    mean = pyramid[-1].mean((2, 3), keepdim=True)
    filled = mean[:, :-1] / (mean[:, -1:] + 1e-12)
    for level_index, level in reversed(list(enumerate(pyramid))):
        premultiplied, level_weight = level[:, :-1], level[:, -1:]
        opacity = (level_weight * 2**level_index).clamp(max=1)
        filled = torch.lerp(resize_tensor(filled, level.shape[2:]), premultiplied / (level_weight + 1e-12), opacity)
    return filled


@cache
@torch.inference_mode(False)  # the cached tensor may later take part in training
def _make_kernel(horizontal: Kernel, vertical: Kernel, device: torch.device) -> Tensor:
    return torch.outer(torch.tensor(vertical), torch.tensor(horizontal))[None, None].to(device)
