"""The bidirectional motion of a keyframe pair."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from framer.flow.classical.splatting import MotionLayer
from framer.ops.arrays import linear_step
from framer.ops.tensors import (
    Shape,
    compute_magnitude_tensor,
    compute_valid_mask_tensor,
    resize_nearest,
    scale_flows,
    to_tensor,
    warp_tensor,
)

MAX_DEPTH_LOGIT = 6.0
BACKGROUND_DEPTH_LOGIT = -3.0
DEPTH_LOGIT_SLOPE = 2.5  # per logarithm of the pseudo-depth
FORWARD_BACKWARD_ERROR_RANGE = (0.5, 1.5)  # in pixels of the field, over which confidence falls to 0
FORWARD_BACKWARD_SLOPE = 0.05  # the additional tolerance per pixel of flow
CROP_ALIGNMENT = 32  # in pixels; few distinct crop sizes let convolutions reuse their plans


class Bounds(NamedTuple):
    """A rectangle, in fractions of the image's height and width."""

    top: float = 0
    bottom: float = 1
    left: float = 0
    right: float = 1

    def to_window(self, shape: Shape) -> "Window":
        """Return the pixels of an image of `shape` that cover the rectangle."""

        def to_slice(start: float, stop: float, length: int) -> slice:
            cell_count = length / CROP_ALIGNMENT
            return slice(CROP_ALIGNMENT * math.floor(start * cell_count), CROP_ALIGNMENT * math.ceil(stop * cell_count))

        return Window(to_slice(self.top, self.bottom, shape[0]), to_slice(self.left, self.right, shape[1]))


class Window(NamedTuple):
    """A rectangle in pixels. Its sides are multiples of CROP_ALIGNMENT, and may be beyond the image."""

    rows: slice
    columns: slice

    def crop(self, tensor: Tensor, stride: int = 1) -> Tensor:
        """Return a view of `tensor` [B, C, H / stride, W / stride]."""
        rows, columns = (slice(span.start // stride, span.stop // stride) for span in self)
        return tensor[:, :, rows, columns]


class MotionField(NamedTuple):
    """Stacked maps [2, C, h, w]. Each describes the pixels of one keyframe, and their motion to the other."""

    flow: Tensor
    camera_flow: Tensor  # the global motion that fits the most pixels
    confidence: Tensor  # in [0, 1], from photometric and forward-backward consistency
    depth_logit: Tensor  # in [-MAX_DEPTH_LOGIT, MAX_DEPTH_LOGIT]; where pixels collide, the higher one is in front
    exact_mask: Tensor  # 1 where the flow is fitted to the images, and may be more precise than a backbone's
    constraint_mask: Tensor  # 1 where a backbone cannot find the flow, and so must not change it

    @classmethod
    def from_layers(cls, layers: Sequence[MotionLayer], device: torch.device) -> Self:
        """Upload the classical estimate of both keyframes. It is splatted on the host, so it needs no masks here."""
        maps = [
            (layer.estimate.flow, layer.estimate.camera_flow, layer.estimate.confidence, layer.depth)
            for layer in layers
        ]
        packed = torch.cat([torch.cat([to_tensor(array) for array in arrays], dim=1) for arrays in maps])
        flow, camera_flow, confidence, depth = packed.to(device).split([2, 2, 1, 1], dim=1)
        empty_mask = torch.zeros_like(confidence)
        return cls(flow, camera_flow, confidence, to_depth_logit(depth), empty_mask, empty_mask)

    @property
    def shape(self) -> torch.Size:
        return self.flow.shape[2:]

    def resize(self, shape: Shape) -> Self:
        flows = (resize_flow_nearest(flow, shape) for flow in self[:2])
        return type(self)(*flows, *(resize_nearest(tensor, shape) for tensor in self[2:]))


def to_depth_logit(pseudo_depth: Tensor) -> Tensor:
    """Convert a pseudo-depth, as `MotionLayer.depth` defines it, to the logit of softmax splatting."""
    logit = BACKGROUND_DEPTH_LOGIT + DEPTH_LOGIT_SLOPE * pseudo_depth.log()
    return logit.clamp(-MAX_DEPTH_LOGIT, MAX_DEPTH_LOGIT)


def resize_flow_nearest(flows: Tensor, shape: Shape) -> Tensor:
    """Like `resize_flows`, but without mixing the flows of different objects."""
    return scale_flows(resize_nearest(flows, shape), shape[1] / flows.shape[3], shape[0] / flows.shape[2])


def swap_keyframes(stacked: Tensor) -> Tensor:
    """Reorder [start; end] to [end; start]."""
    return stacked.roll(len(stacked) // 2, dims=0)


def warp_other_keyframe(stacked: Tensor, flow: Tensor) -> Tensor:
    """Sample, for each keyframe's pixels, the other keyframe's part of `stacked` where `flow` ends."""
    return warp_tensor(swap_keyframes(stacked), flow)


def compute_consistency(flow: Tensor) -> Tensor:
    """Return [2, 1, h, w]: 1 where the stacked `flow` ends in the frame and the reverse flow leads back, else 0."""
    error = compute_magnitude_tensor(flow + warp_other_keyframe(flow, flow))
    excess_error = error - FORWARD_BACKWARD_SLOPE * compute_magnitude_tensor(flow)
    return (1 - linear_step(excess_error, *FORWARD_BACKWARD_ERROR_RANGE)) * compute_valid_mask_tensor(flow)


def compute_progress(distance: Tensor) -> Tensor:
    """Convert stacked distance maps to the fraction of its own flow that each keyframe's pixel has moved."""
    start_distance, end_distance = distance.chunk(2)
    return torch.cat([start_distance, 1 - end_distance])
