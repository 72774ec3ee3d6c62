"""A frame as a weighted sum of its two backward-warped keyframes and a residual."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from framer.ops.tensors import resize_flows, resize_tensor, warp_pair


class Blend(NamedTuple):
    """The output of every flow model, as tensors [B, C, h, w]. `composite_frame` turns it into a frame."""

    flows: Tensor  # 4 channels, in pixels of this size: from the new frame to the start, and to the end
    weights: Tensor  # 2 channels: of the warped start, and of the warped end
    residual: Tensor  # the color that is added to the weighted sum, where white is 1

    @classmethod
    def from_start_weight(cls, flows: Tensor, start_weight: Tensor, residual: Tensor | None = None) -> "Blend":
        """Make a blend in which the end keyframe has weight 1 - `start_weight`. `residual` defaults to zero."""
        if residual is None:
            residual = torch.zeros_like(start_weight)
        return cls(flows, torch.cat([start_weight, 1 - start_weight], dim=1), residual)

    def resize(self, shape: tuple[int, int] | torch.Size) -> "Blend":
        """Return the blend at `shape` (height, width), with its flows rescaled."""
        return Blend(
            resize_flows(self.flows, shape), resize_tensor(self.weights, shape), resize_tensor(self.residual, shape)
        )


def composite_frame(keyframes: Sequence[Tensor], blend: Blend, bicubic: bool = True) -> Tensor:
    """Warp and blend two keyframes.

    Args:
        keyframes: The start and end, [B, C, H, W], on the scale of `blend.residual`.
        blend: A blend of size H x W.
        bicubic: Whether to sample bicubically instead of bilinearly.

    Returns:
        The frame [B, C, H, W], not clamped.
    """
    return blend_frames(warp_pair(keyframes, blend.flows, bicubic=bicubic), blend)


def blend_frames(warped: Sequence[Tensor], blend: Blend) -> Tensor:
    """Return the weighted sum of two `warped` keyframes, plus the residual."""
    frame = torch.addcmul(blend.residual, warped[0], blend.weights[:, :1])
    return frame.addcmul_(warped[1], blend.weights[:, 1:])


def compute_photometric_error(warped_start: Tensor, warped_end: Tensor) -> Tensor:
    """Return the absolute difference of two warped keyframes, averaged over the channels: [B, 1, H, W]."""
    return (warped_start - warped_end).abs_().mean(1, keepdim=True)


def compute_start_weight(mask_logit: Tensor, distance: Tensor) -> Tensor:
    """Return the blend weight of the start keyframe, in [0, 1]. It is 1 - `distance` where `mask_logit` is 0."""
    return (mask_logit - torch.logit(distance, eps=1e-4)).sigmoid()
