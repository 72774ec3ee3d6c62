"""Restoration of the grain that blending averages out, and of the sharpness that subpixel sampling removes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framer.flow.compositing import Blend
from framer.ops.filters import IDENTITY_KERNEL, filter_separable
from framer.ops.tensors import Shape, make_pixel_grid, resize_tensor, scale_flows, warp_pair

TEXTURE_MARGIN = 8  # the rows beyond a band of the frame that the filters read
# Bicubic sampling at half-pixel offsets attenuates the highest frequencies. Adding this matches Lanczos's response.
HIGH_PASS_KERNEL = tuple(16 * 0.009 * tap for tap in (-1, 6, -15, 20, -15, 6, -1))
LOW_PASS_KERNEL = (1 / 7,) * 7  # grain is what this filter removes
POWER_KERNEL = (1 / 3,) * 3  # at half resolution
GRAIN_SAMPLE_STRIDE = 8  # in pixels of the blend
GRAIN_SAMPLE_DISTANCE = 3  # in pixels of the keyframes; grain is uncorrelated over this distance
GRAIN_QUANTILE = 0.25  # low, so that it measures the flat areas and not the misalignment of textures
MAX_GRAIN_RATIO = 12  # a difference of this multiple of that quantile is a mismatch, and not grain
GRAIN_GAIN = 1.4  # the power that is added to pure grain; above 1, because grain is never detected as quite pure
RESAMPLING_GAIN = 19  # the further power per unit of attenuation
QUANTIZATION_POWER = 1 / 12


def measure_grain(images: Sequence[Tensor], flows: Tensor) -> Tensor:
    """Return a low quantile of the fine differences between two integer `images`, at points that `flows` match."""
    scale_y, scale_x = (full / reduced for full, reduced in zip(images[0].shape[2:], flows.shape[2:], strict=True))
    flows = scale_flows(flows[:, :, ::GRAIN_SAMPLE_STRIDE, ::GRAIN_SAMPLE_STRIDE], scale_x, scale_y)
    grid = make_pixel_grid(flows).repeat(1, 2, 1, 1)
    flows = flows + scale_flows(grid, GRAIN_SAMPLE_STRIDE * scale_x - 1, GRAIN_SAMPLE_STRIDE * scale_y - 1)
    differences = [torch.sub(*warp_pair(images, flows + offset))[:, :3] for offset in (0, GRAIN_SAMPLE_DISTANCE)]
    magnitudes = torch.sub(*differences).abs().flatten()
    return magnitudes.sort().values[int(GRAIN_QUANTILE * len(magnitudes))] + 0.1


def restore_texture(frame: Tensor, warped: Sequence[Tensor], blend: Blend, grain_level: Tensor) -> None:
    """Give `frame` [1, C, h, W] the grain and the sharpness of its keyframes, in place.

    Args:
        frame: The weighted sum of `warped`.
        warped: Both keyframes, warped by `blend` with bicubic sampling.
        blend: The flows and weights, at the size of `frame`.
        grain_level: From `measure_grain`.
    """
    # The filters' gains vary slowly, so they are computed at half resolution.
    shape = frame.shape[2:]
    flows, weights = (
        blend.flows[:, :, ::2, ::2].contiguous(),
        blend.weights[:, :, ::2, ::2].contiguous().split(1, dim=1),
    )
    fraction = flows - flows.floor()
    attenuation = torch.addcmul(fraction, fraction, fraction, value=-1).square_()  # (f (1 - f))^2, at most 1/16
    attenuation = torch.addcmul(attenuation[:, :2] * weights[0], attenuation[:, 2:], weights[1])
    horizontal_attenuation, vertical_attenuation = resize_tensor(attenuation, shape).split(1, dim=1)

    # All of it works on the green channel: the finest detail of video has no color.
    green = frame[:, 1:2]
    detail = filter_separable(green, HIGH_PASS_KERNEL, IDENTITY_KERNEL).mul_(horizontal_attenuation)
    detail.addcmul_(filter_separable(green, IDENTITY_KERNEL, HIGH_PASS_KERNEL), vertical_attenuation)

    # The mean of two independent grain patterns has lost as much power as their difference shows. The remaining grain
    # is amplified by that fraction, which is small where the image has texture of its own.
    max_amplitude = MAX_GRAIN_RATIO * grain_level
    grain = green - filter_separable(green, LOW_PASS_KERNEL, LOW_PASS_KERNEL)
    difference = (warped[0][:, 1:2] - warped[1][:, 1:2]).clamp_(-max_amplitude, max_amplitude)
    difference -= filter_separable(difference, LOW_PASS_KERNEL, LOW_PASS_KERNEL)
    power, lost_power = (_compute_local_power(signal, flows.shape[2:]) for signal in (grain, difference))
    lost_fraction = lost_power.mul_(weights[0]).mul_(weights[1]).div_(power.add_(QUANTIZATION_POWER)).clamp_(0, 1)
    resampling_gain = attenuation.sum(1, keepdim=True).mul_(RESAMPLING_GAIN).add_(GRAIN_GAIN)
    gain = resize_tensor(lost_fraction.square_().mul_(resampling_gain).add_(1).sqrt_().sub_(1), shape)
    frame[:, :3].add_(detail.addcmul_(grain.clamp_(-max_amplitude, max_amplitude), gain))


def _compute_local_power(signal: Tensor, half_shape: Shape) -> Tensor:
    return filter_separable(resize_tensor(signal.square(), half_shape), POWER_KERNEL, POWER_KERNEL)
