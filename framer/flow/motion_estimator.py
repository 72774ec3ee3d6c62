"""The network that estimates the optical flow between two keyframes, once per pair.

It is the backbone's flow block (`update_block.py`) with weights of its own, applied from coarse to fine as in PWC-Net.
Its distance map is 0, so the "new frame" is the source image, and the displacement is the flow to the target.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from framer.flow.compositing import compute_photometric_error
from framer.flow.update_block import (
    MOTION_FEATURE_CHANNELS,
    STRIDE,
    FlowState,
    LocalCorrelation,
    PyramidLevel,
    UpdateBlock,
    downsample_and_pad,
    make_initial_state,
    pad_to_stride,
    prepare_state,
)
from framer.ops.filters import blur_tensor
from framer.ops.tensors import downsample_tensor, resize_flows, warp_tensor

SCALES = (8, 4, 2, 1)  # the downsampling factor of each update step
# The coarse steps lose a small subject that the camera tracks. So at inference, this step also runs from zero flow.
RESTART_SCALE = 2
MAX_ERROR = 0.5  # of normalized images; truncation makes the cost robust to occlusions
MIN_COST_RATIO = 0.9  # the restarted flow must reduce the cost by this factor
MIN_COST_GAIN = 0.01  # and by this amount


@dataclass(frozen=True)
class MotionEstimatorConfig:
    """The `architecture.*` keys of the stage "motion". They mean the same as in `InterpolationNetConfig`."""

    matching: int = 64
    depth: int = 2


class MotionEstimator(nn.Module):
    """The network that the module docstring describes."""

    def __init__(self, config: MotionEstimatorConfig = MotionEstimatorConfig()) -> None:
        super().__init__()
        self.config = config
        encoder = LocalCorrelation(3 * config.matching // 8)
        self.flow_block = UpdateBlock(encoder, config.matching, config.depth, MOTION_FEATURE_CHANNELS)
        self.to(memory_format=torch.channels_last)

    def forward(self, source: Tensor, target: Tensor) -> list[Tensor]:
        """Estimate the flow between RGB images [B, 3, H, W] in [0, 1], with H and W even.

        Returns:
            The flow after each step, in pixels of its own size. The last is [B, 2, H / 2, W / 2].
        """
        images = [pad_to_stride(_normalize_lighting(image)) for image in (source, target)]
        levels = {1: _make_level(images)}
        while max(levels) < max(SCALES):
            images = [downsample_and_pad(image) for image in images]
            levels[2 * max(levels)] = _make_level(images)

        state = make_initial_state(levels[SCALES[0]])
        flows = []
        for previous_scale, scale in pairwise([SCALES[0], *SCALES]):
            level = levels[scale]
            state, _ = self.flow_block(level, prepare_state(state, level, scale == previous_scale))
            if scale == RESTART_SCALE and not self.training:
                restarted_state, _ = self.flow_block(level, prepare_state(make_initial_state(level), level, True))
                state = _select_state(state, restarted_state, level)
            height, width = (-(-side // (2 * scale)) for side in source.shape[2:])
            flows.append(state.motion[:, :2, :height, :width])
        return flows


def _select_state(state: FlowState, alternative: FlowState, level: PyramidLevel) -> FlowState:
    """Return `state`, with `alternative` where that has a clearly lower photometric error."""
    source, target = level.images

    def compute_cost(candidate: FlowState) -> Tensor:
        warped = warp_tensor(target, resize_flows(candidate.motion[:, :2], source.shape[2:]))
        error = downsample_tensor(compute_photometric_error(source, warped).clamp(max=MAX_ERROR), 2)
        return blur_tensor(blur_tensor(error, 3), 3)

    is_better = compute_cost(alternative) < MIN_COST_RATIO * compute_cost(state) - MIN_COST_GAIN
    return FlowState(*(torch.where(is_better, other, own) for own, other in zip(state, alternative, strict=True)))


def _normalize_lighting(images: Tensor) -> Tensor:
    """Normalizing each image by itself makes matching robust to flashes and fades."""
    thumbnails = downsample_tensor(images, 2)
    mean = thumbnails.mean((2, 3), keepdim=True)
    contrast = (thumbnails - mean).square().mean((1, 2, 3), keepdim=True).sqrt() + 0.05
    return (images - mean) / contrast


def _make_level(images: list[Tensor]) -> PyramidLevel:
    """Return the inputs of a step whose initial flow and distance map are 0."""
    batch_size, _, height, width = images[0].shape
    distance = images[0].new_zeros(batch_size, 1, height, width)
    initial_motion = distance.new_zeros(batch_size, 4, height // 2, width // 2)
    initial_error = downsample_tensor(compute_photometric_error(*images), STRIDE)
    return PyramidLevel(images, distance, initial_motion, initial_error, None)
