"""Layers and tensor layout conversions that the flow networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

UPSAMPLING_CANDIDATES = 10  # for convex upsampling: the 3x3 neighborhood, and one extra candidate
SUBPIXELS = 4  # output pixels for each input pixel of a 2x upsampling


def make_conv_relu(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    """A Kaiming-initialized convolution followed by a ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.ReLU(inplace=True))


def make_zero_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Conv2d:
    """A zero-initialized convolution."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    for parameter in convolution.parameters():
        nn.init.zeros_(parameter)
    return convolution


def concat_channels_last(*tensors: Tensor) -> Tensor:
    """Concatenate [B, C, H, W] tensors along C, directly into the memory format and dtype that convolutions use."""
    device_type = tensors[0].device.type
    uses_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if uses_autocast else torch.float32
    permuted = [tensor.to(dtype).permute(0, 2, 3, 1) for tensor in tensors]
    return torch.cat(permuted, dim=3).permute(0, 3, 1, 2)


def to_contiguous_float(tensor: Tensor) -> Tensor:
    """Convert to contiguous float32, which warping and resizing need. Flows are never in half precision."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


class ResidualBlock(nn.Sequential):
    """Two 3x3 convolutions and a skip connection, initialized as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__(make_conv_relu(width, width), make_zero_conv(width, width, kernel_size=3))

    def forward(self, features: Tensor) -> Tensor:
        """Map [B, width, h, w] to the same shape."""
        return super().forward(features).add_(features)


def compute_local_cost_volume(source: Tensor, target: Tensor, radius: int) -> Tensor:
    """Return the dot products [B, (2 * radius + 1)^2, h, w] of descriptors [B, C, h, w] at each offset, row by row."""
    shifted_target = _get_shifted_views(functional.pad(target, [radius] * 4), source.shape[2:])
    return _sum_products(shifted_target, source[:, :, None, None], dim=1).flatten(1, 2)


def upsample_convex(flow: Tensor, extra_candidate: Tensor, weights: Tensor) -> Tensor:
    """Convex upsampling (RAFT) by 2, with a tenth candidate. It keeps motion boundaries sharp.

    Args:
        flow: [B, C, h, w].
        extra_candidate: [B, C, 2h, 2w], in pixels of that size.
        weights: [B, UPSAMPLING_CANDIDATES, SUBPIXELS, h, w], summing to 1 over the candidates.

    Returns:
        [B, C, SUBPIXELS, h, w], in pixels of the upsampled size.
    """
    padded = functional.pad(2 * flow, (1, 1, 1, 1), "replicate")
    neighbors = _get_shifted_views(padded, flow.shape[2:]).flatten(2, 3)
    extra_subpixels = functional.pixel_unshuffle(extra_candidate, 2).unflatten(1, (-1, SUBPIXELS))
    upsampled = _sum_products(neighbors[:, :, :, None], weights[:, None, :-1], dim=2)
    return torch.addcmul(upsampled, extra_subpixels, weights[:, -1:])


def make_bilinear_bias() -> Tensor:
    """Return the logits [UPSAMPLING_CANDIDATES, SUBPIXELS, 1, 1] that make untrained upsampling nearly bilinear."""
    axis_weights = torch.tensor([[0.25, 0.74, 0.01], [0.01, 0.74, 0.25]])  # [subpixel, neighbor]
    neighbor_weights = torch.einsum("yi,xj->ijyx", axis_weights, axis_weights).reshape(9, SUBPIXELS, 1, 1)
    extra_candidate_weight = torch.full((1, SUBPIXELS, 1, 1), 0.1)
    return torch.cat([neighbor_weights, extra_candidate_weight]).log()


def _get_shifted_views(padded: Tensor, size: torch.Size) -> Tensor:
    """Return all crops of `size` from `padded` [B, C, H, W], as a view [B, C, y offsets, x offsets, *size]."""
    return padded.unfold(2, size[0], 1).unfold(3, size[1], 1)


def _sum_products(left: Tensor, right: Tensor, dim: int) -> Tensor:
    """Compute `(left * right).sum(dim)`. On a CPU, accumulating in place keeps the working set in the cache."""
    if not left.is_cpu:
        return (left * right).sum(dim)
    left_slices, right_slices = left.unbind(dim), right.unbind(dim)
    total = (left_slices[0] * right_slices[0]).contiguous()
    for left_slice, right_slice in zip(left_slices[1:], right_slices[1:], strict=True):
        total.addcmul_(left_slice, right_slice)
    return total
