"""Reference implementations of the baseline networks, without Framer's optimizations.

They are the baseline of `framer speed`, and the tests compare Framer's output with theirs. They therefore do not use
the optimized warping and resizing in `framer.ops`.
"""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.baselines import rife4, rife_hd
from framer.flow.baselines.base import BaselineNetwork
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.interpolators.unaligned import make_frame_predictor
from framer.ops.tensors import to_array, to_tensor

ReferenceInterpolator = Callable[[np.ndarray, np.ndarray, float], np.ndarray]  # uint8 (start, end), time -> uint8 frame


def make_reference_interpolator(backbone: PrewarpedBackbone) -> ReferenceInterpolator:
    """Return a function that runs a copy of the network in float32, with nothing cached between frames.

    RIFE 4.26 and RIFE HDv3 also warp and concatenate their inputs at full resolution, as published.
    """
    backbone = copy.deepcopy(backbone).to(memory_format=torch.contiguous_format)
    network = backbone.network
    device = next(backbone.parameters()).device

    @torch.inference_mode()
    def interpolate_frame(start: np.ndarray, end: np.ndarray, time: float) -> np.ndarray:
        start_tensor, end_tensor = (to_tensor(image).to(device) / 255 for image in (start, end))
        if type(network) in RIFE_FLOW_ESTIMATORS:
            frame = _run_rife(network, torch.cat([start_tensor, end_tensor]), time)
        else:
            predict_frame = make_frame_predictor(backbone, start_tensor, end_tensor)
            frame = predict_frame(torch.full_like(start_tensor[:, :1], time))
        return to_array((255 * frame).round()).astype(np.uint8)

    return interpolate_frame


def _run_rife(network: BaselineNetwork, keyframes: Tensor, time: float) -> Tensor:
    """Interpolate RGB `keyframes` [2, 3, H, W] in [0, 1]. Return the frame [1, 3, H, W]."""
    height, width = keyframes.shape[2:]
    channel_order = [2, 1, 0] if network.bgr else [0, 1, 2]
    padding = (0, -width % network.size_multiple, 0, -height % network.size_multiple)
    start, end = functional.pad(keyframes[:, channel_order], padding).split(1)
    flows, mask_logit = RIFE_FLOW_ESTIMATORS[type(network)](network, start, end, time)
    warped_start = _warp_with_grid_sample(start, flows[:, :2])
    warped_end = _warp_with_grid_sample(end, flows[:, 2:])
    frame = torch.lerp(warped_end, warped_start, mask_logit.sigmoid())
    return frame[:, channel_order, :height, :width].clamp(0, 1)


def _estimate_rife4_flows(network: rife4.Rife4, start: Tensor, end: Tensor, time: float) -> tuple[Tensor, Tensor]:
    """Return the bilateral flows [1, 4, H, W] and the mask logit [1, 1, H, W]."""
    sources = [start, end, network.encoder(start), network.encoder(end)]
    time_map = torch.full_like(start[:, :1], time)
    flows = None
    block_state: list[Tensor] = []  # the previous block's mask logit and hidden features
    for block, scale in zip(network.blocks, rife4.SCALES, strict=True):
        warped = sources
        if flows is not None:
            flow_to_start, flow_to_end = flows.split(2, dim=1)
            source_flows = flow_to_start, flow_to_end, flow_to_start, flow_to_end
            warped = list(map(_warp_with_grid_sample, sources, source_flows))
        inputs = _rescale_bilinear(torch.cat([*warped, time_map, *block_state], dim=1), 1 / scale)
        if flows is not None:
            inputs = torch.cat([inputs, _rescale_bilinear(flows, 1 / scale) / scale], dim=1)
        outputs = _rescale_bilinear(block(inputs), scale)
        flow_update, *block_state = outputs.split([4, 1, rife4.HIDDEN_CHANNELS], dim=1)
        flows = scale * flow_update if flows is None else flows + scale * flow_update
    assert flows is not None
    return flows, block_state[0]


def _estimate_rife_hd_flows(network: rife_hd.RifeHd, start: Tensor, end: Tensor, time: float) -> tuple[Tensor, Tensor]:
    """Return the bilateral flows [1, 4, H, W] and the mask logit [1, 1, H, W]. Only the midpoint is supported."""
    assert time == 0.5

    def run_block(block: nn.Module, scale: int, images: list[Tensor], flows: Tensor) -> list[Tensor]:
        small_images = _rescale_bilinear(torch.cat(images, dim=1), 1 / scale)
        small_flows = _rescale_bilinear(flows, 1 / scale) / scale
        return [_rescale_bilinear(output, scale) for output in block(torch.cat([small_images, small_flows], dim=1))]

    warped_start, warped_end = start, end
    flows = start.new_zeros(1, 4, *start.shape[2:])
    mask_logit = start.new_zeros(1, 1, *start.shape[2:])
    for block, scale in zip(network.blocks, rife_hd.SCALES, strict=True):
        # Each block runs on both temporal orders, and the updates are averaged. roll(2, 1) swaps the two flows.
        forward_flows, forward_mask = run_block(block, scale, [warped_start, warped_end, mask_logit], flows)
        reverse_flows, reverse_mask = run_block(block, scale, [warped_end, warped_start, -mask_logit], flows.roll(2, 1))
        flows = flows + scale * (forward_flows + reverse_flows.roll(2, 1)) / 2
        mask_logit = mask_logit + (forward_mask - reverse_mask) / 2
        if scale > 1:
            warped_start, warped_end = map(_warp_with_grid_sample, (start, end), flows.split(2, dim=1))
    return flows, mask_logit


def _rescale_bilinear(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else functional.interpolate(tensor, scale_factor=factor, mode="bilinear")


def _warp_with_grid_sample(image: Tensor, flow: Tensor) -> Tensor:
    """Backward-warp `image` [1, C, H, W] by `flow` [1, 2, H, W] in pixels, with border padding."""
    height, width = image.shape[2:]
    grid_x = torch.linspace(-1, 1, width, device=image.device) + flow[:, 0] * (2 / (width - 1))
    grid_y = torch.linspace(-1, 1, height, device=image.device)[:, None] + flow[:, 1] * (2 / (height - 1))
    grid = torch.stack([grid_x, grid_y], dim=-1)
    return functional.grid_sample(image, grid.clamp_(-1, 1), align_corners=True)


RIFE_FLOW_ESTIMATORS: dict[type[BaselineNetwork], Callable[..., tuple[Tensor, Tensor]]] = {
    rife4.Rife4: _estimate_rife4_flows,
    rife_hd.RifeHd: _estimate_rife_hd_flows,
}
