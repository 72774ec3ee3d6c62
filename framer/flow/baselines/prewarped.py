"""Adapts a baseline network to `Backbone`: any image size, RGB, and an initial flow applied by pre-warping."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from framer.flow.backbone import Backbone
from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.compositing import Blend
from framer.flow.distance import Reference
from framer.ops.tensors import (
    compute_sampling_coordinates,
    compute_valid_mask_tensor,
    downsample_tensor,
    resize_flows,
    resize_tensor,
    warp_pair,
    warp_tensor,
)
from framer.utils.concurrency import cache_thread_safe

DEFAULT_ITERATIONS = 2  # of a [D,R] network, as in the paper
SMOOTHING_STRIDE = 8  # the initial flow is downsampled by this factor for smoothing
SMOOTHING_SIGMA = 3  # of the Gaussian filter, in downsampled pixels
LOGIT_EPSILON = 1e-4


class LazyEncodedPair(NamedTuple):
    """Keyframes that are encoded on first use. With an initial flow, each frame encodes pre-warped ones instead."""

    images: tuple[Tensor, Tensor]
    get_encoding: Callable[[], Any]


class PrewarpedBackbone(Backbone):
    """A baseline network as a backbone. Without an initial flow, it computes what the published network does.

    With one, both keyframes are pre-warped by it, so the network only has to find the residual motion. The two flows
    are then composed, so that the frame is still sampled only once from the original keyframes.

    Args:
        network: The baseline.
        iterations: The default iteration count, if the network uses a reference frame.
    """

    def __init__(self, network: BaselineNetwork, iterations: int | None = None) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.iterations = (iterations or DEFAULT_ITERATIONS) if network.uses_reference else 1
        self.midpoints_only = network.midpoints_only

    def encode_pair(self, start: Tensor, end: Tensor) -> LazyEncodedPair:
        encode = partial(self._encode_images, (start, end), self.network.zero_padding)
        return LazyEncodedPair((start, end), cache_thread_safe(encode))

    def predict_flow(
        self, pair: LazyEncodedPair, distance: Tensor, reference: Reference, initial_flow: Tensor | None
    ) -> list[Blend]:
        with self.network.concurrency_limit:
            if initial_flow is not None:
                return self._predict_prewarped(pair, distance, reference, initial_flow)
            zero_padding = self.network.zero_padding
            blends = self._decode_blends(pair.get_encoding(), distance, reference, zero_padding)
        if zero_padding:
            blends[-1] = self._emulate_zero_padding(blends[-1])
        return blends

    def _predict_prewarped(
        self, pair: LazyEncodedPair, distance: Tensor, reference: Reference, initial_flow: Tensor
    ) -> list[Blend]:
        initial_flow = _smooth_flows(initial_flow)
        if self.network.uses_reference:  # it must lie between the pre-warped keyframes, as it did between the originals
            displacement = initial_flow[:, 2:] - initial_flow[:, :2]
            flow_to_reference = (reference.distance - distance) * displacement
            reference = reference._replace(frame=warp_tensor(reference.frame, flow_to_reference))
        encoding = self._encode_images(warp_pair(pair.images, initial_flow), zero_padding=False)
        blends = self._decode_blends(encoding, distance, reference, zero_padding=False)
        if self.network.mask_ignores_distance:
            # Pre-warping leaves almost no flow, so a fade would have the midpoint's brightness in every frame.
            mask_logit = _retime_mask(torch.logit(blends[-1].weights[:, :1], eps=LOGIT_EPSILON), distance)
            blends[-1] = Blend.from_start_weight(blends[-1].flows, mask_logit.sigmoid(), blends[-1].residual)
        return [_compose_flows(initial_flow, blend) for blend in blends]

    def _encode_images(self, images: Sequence[Tensor], zero_padding: bool) -> Any:
        start, end = (self._pad_input(self._swap_channel_order(image), zero_padding) for image in images)
        return self.network.encode_pair(start, end)

    def _decode_blends(self, encoding: Any, distance: Tensor, reference: Reference, zero_padding: bool) -> list[Blend]:
        """Return the final blend. In training mode, the coarser ones precede it, at half size."""
        padded_reference = None
        if self.network.uses_reference:
            padded_frame = self._pad_input(self._swap_channel_order(reference.frame), zero_padding)
            padded_reference = Reference(padded_frame, self._pad_input(reference.distance))
        padded_distance = self._pad_input(distance)
        *intermediates, final = self.network.decode_flow(encoding, padded_distance, padded_reference)

        height, width = distance.shape[2:]
        padded_size = padded_distance.shape[2:]
        left, _, top, _ = self._compute_padding(distance)
        crop = (..., slice(top, top + height), slice(left, left + width))

        def to_blend(prediction: FlowPrediction) -> Blend:
            flows = resize_flows(prediction.flows, padded_size)[crop]
            mask_logit = resize_tensor(prediction.mask_logit, padded_size)[crop]
            if self.midpoints_only:
                flows, mask_logit = _retime_midpoint(flows, mask_logit, distance)
            residual = None if prediction.residual is None else self._swap_channel_order(prediction.residual[crop])
            return Blend.from_start_weight(flows, mask_logit.sigmoid(), residual)

        blends = []
        if self.training:
            blends = [to_blend(prediction).resize((height // 2, width // 2)) for prediction in intermediates]
        return [*blends, to_blend(final)]

    def _swap_channel_order(self, image: Tensor) -> Tensor:
        """Convert from RGB to the network's channel order, or back."""
        return image.flip(1) if self.network.bgr else image

    def _compute_padding(self, tensor: Tensor) -> tuple[int, int, int, int]:
        """Return the (left, right, top, bottom) padding that makes the size a multiple of `size_multiple`."""
        vertical, horizontal = (-side % self.network.size_multiple for side in tensor.shape[2:])
        left, top = (0, 0) if self.network.zero_padding else (horizontal // 2, vertical // 2)
        return left, horizontal - left, top, vertical - top

    def _pad_input(self, tensor: Tensor, zero_padding: bool = False) -> Tensor:
        padding = self._compute_padding(tensor)
        if not any(padding):
            return tensor
        return functional.pad(tensor, padding, "constant" if zero_padding else "replicate")

    def _emulate_zero_padding(self, blend: Blend) -> Blend:
        """Zero the weight of flows that end in the padding, where `composite_frame` would replicate the border."""
        height, width = blend.flows.shape[2:]
        _, right, _, bottom = self._compute_padding(blend.flows)
        weights = []
        for flow, weight in zip(blend.flows.split(2, dim=1), blend.weights.unbind(1), strict=True):
            x, y = compute_sampling_coordinates(flow)
            if right:
                weight = weight * (width - x).clamp(0, 1)
            if bottom:
                weight = weight * (height - y).clamp(0, 1)
            weights.append(weight)
        return blend._replace(weights=torch.stack(weights, dim=1))


def _smooth_flows(flows: Tensor) -> Tensor:
    """Blur `flows` [B, 4, H, W]. Pre-warping by a discontinuous flow would tear the keyframes and duplicate objects."""
    coarse = downsample_tensor(flows, SMOOTHING_STRIDE)
    radius = 3 * SMOOTHING_SIGMA
    gaussian = torch.signal.windows.gaussian(2 * radius + 1, std=SMOOTHING_SIGMA, device=flows.device)
    kernel = (gaussian / gaussian.sum()).expand(4, 1, 1, -1)
    with torch.autocast(flows.device.type, enabled=False):
        coarse = functional.pad(coarse, (radius,) * 4, "replicate")
        coarse = functional.conv2d(coarse, kernel, groups=4)
        coarse = functional.conv2d(coarse, kernel.mT, groups=4)
    return resize_tensor(coarse, flows.shape[2:])


def _compose_flows(initial_flow: Tensor, blend: Blend) -> Blend:
    """Convert a `blend` of keyframes that were pre-warped by `initial_flow` to a blend of the original keyframes."""
    initial_flow = resize_flows(initial_flow, blend.flows.shape[2:])
    flows = blend.flows + torch.cat(warp_pair(initial_flow.split(2, dim=1), blend.flows), dim=1)
    # Pre-warping replicates the border, which the network cannot tell from content. Where only one flow stays inside
    # its keyframe, that keyframe gets all the weight.
    start_valid, end_valid = (compute_valid_mask_tensor(flow) for flow in flows.split(2, dim=1))
    start_weight = torch.where(start_valid == end_valid, blend.weights[:, :1], start_valid)
    return Blend.from_start_weight(flows, start_weight, blend.residual)


def _retime_midpoint(flows: Tensor, mask_logit: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    """Convert the flows and mask logit of the midpoint to those at `distance`, assuming linear motion."""
    if (distance == 0.5).all():
        return flows, mask_logit
    flow_to_midpoint = (0.5 - distance) * (flows[:, 2:] - flows[:, :2])
    flow_to_start, flow_to_end = warp_tensor(flows, flow_to_midpoint).split(2, dim=1)
    flows = torch.cat([2 * distance * flow_to_start, 2 * (1 - distance) * flow_to_end], dim=1)
    return flows, _retime_mask(warp_tensor(mask_logit, flow_to_midpoint), distance)


def _retime_mask(mask_logit: Tensor, distance: Tensor) -> Tensor:
    """Shift the midpoint's mask logit toward the nearer keyframe: an even blend gets the weight 1 - `distance`."""
    return mask_logit - torch.logit(distance, eps=LOGIT_EPSILON)
