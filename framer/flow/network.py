"""The network of the `flow` model: coarse-to-fine refinement of an initial flow, conditioned on a distance map.

Given keyframes I_0 and I_1 and a distance map D (Zhong et al., 2023; see `framer.flow.distance`), it predicts the
flows from the new frame to both keyframes, a blend weight w and a color residual. The frame is then

    I_t = w * warp(I_0, flow_to_start) + (1 - w) * warp(I_1, flow_to_end) + residual

Motion parameterization. The network does not predict the two flows directly. For each pixel of the new frame it
predicts a *motion* of 4 channels: the `displacement` from I_0 to I_1, and the `trajectory_offset` from the pixel to
its position on that straight line. Likewise, it predicts a `mask_logit` that shifts w from its prior 1 - D:

    flow_to_start = trajectory_offset - D * displacement
    flow_to_end   = trajectory_offset + (1 - D) * displacement
    w             = sigmoid(mask_logit + logit(1 - D))

So D sets the position on the straight line, and the offset corrects it. The residual and the offset's updates are 0 at
D = 0 and D = 1, where the frame is a keyframe. The flows, w and the residual form a `Blend` (`compositing.py`).

Architecture. `InterpolationNet` runs five update steps on an image pyramid, and then a synthesis head:

    step  image size  module            width key  encoder           size of the updated motion
    1     1/8         flow_block (*)    matching   LocalCorrelation  1/16
    2     1/4         flow_block (*)    matching   LocalCorrelation  1/8
    3     1/2         flow_block        matching   LocalCorrelation  1/4
    4     1/2         flow_block        matching   LocalCorrelation  1/4
    5     1           refinement_block  refining   PairEncoder       1/2
          1           synthesis_head    painting                     (final mask and residual, at full size)
    (*) or `coarse_block`, if the config key `searching` gives it a width

Each step (`UpdateBlock`) warps both keyframes by the current flows, compares them at stride 4, and outputs a
`FlowState` at stride 2, which is stride 4 of the next finer level. The first step starts from the initial flow. At
inference that comes from `splatters.py`, and it is how drags and curved trajectories steer the network. Given several
initial flows, steps 1 to 3 run on each, and every pixel continues from the result with the lowest photometric error.
Given one, steps 1 and 4 are skipped. A [D,R] network also gives each step the reference frame, warped to the new frame.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.backbone import Backbone
from framer.flow.compositing import Blend, compute_photometric_error, compute_start_weight
from framer.flow.distance import Reference
from framer.flow.layers import (
    ResidualBlock,
    make_conv_relu,
    make_zero_conv,
    to_contiguous_float,
)
from framer.flow.update_block import (
    MOTION_FEATURE_CHANNELS,
    REFERENCE_FEATURE_CHANNELS,
    STRIDE,
    FlowState,
    LocalCorrelation,
    PairEncoder,
    PyramidLevel,
    UpdateBlock,
    downsample_and_pad,
    flows_to_motion,
    make_initial_state,
    motion_to_flows,
    pad_to_stride,
    prepare_state,
)
from framer.ops.tensors import (
    downsample_tensor,
    resize_flows,
    resize_tensor,
    warp_pair,
)

COARSE_SCALES = (8, 4, 2)  # downsampling factors of the update steps that run on every initial flow hypothesis
FINE_SCALES = (2, 1)  # those of the steps that run on the selected hypothesis
SCALES = COARSE_SCALES + FINE_SCALES
DIRECT_SCALES: tuple[int, ...] = (4, 2, 1)  # the steps for a single hypothesis
SELECTION_WINDOW = 7  # the side of the box filter on the photometric errors that select a hypothesis
COARSE_BLOCK_MIN_SCALE = 4  # from this scale up, the feature maps are so small that a wide block costs little


@dataclass(frozen=True)
class InterpolationNetConfig:
    """The `architecture.*` keys of a training config, which weights files also store."""

    searching: int = 0  # the width of `coarse_block`; at 0, `flow_block` runs in its place
    matching: int = 64  # the width of `flow_block`
    refining: int = 32  # the width of `refinement_block`
    painting: int = 24  # the width of `synthesis_head`
    depth: int = 2  # the number of residual blocks in the context branch of the coarse and flow blocks


class ImagePyramid(NamedTuple):
    """Both keyframes at every scale, normalized as (image - mean) / contrast."""

    images: dict[int, list[Tensor]]  # scale -> start and end [B, 3, H / scale, W / scale], padded to the stride
    mean: Tensor  # [B, 3, 1, 1]
    contrast: Tensor  # [B, 1, 1, 1]: the standard deviation plus a constant


class InterpolationNet(Backbone):
    """The coarse-to-fine network that the module docstring describes. `Backbone` documents the methods' arguments.

    Args:
        config: The widths and depth.
        iterations: Above 1, the network is a [D,R] network, which also takes a reference frame.
    """

    def __init__(self, config: InterpolationNetConfig = InterpolationNetConfig(), iterations: int = 1) -> None:
        super().__init__()
        self.config = config
        self.iterations = iterations
        extra_channels = MOTION_FEATURE_CHANNELS + (REFERENCE_FEATURE_CHANNELS if iterations > 1 else 0)

        def make_correlation_block(width: int) -> UpdateBlock:
            return UpdateBlock(LocalCorrelation(3 * width // 8), width, config.depth, extra_channels)

        self.coarse_block = make_correlation_block(config.searching) if config.searching else None
        self.flow_block = make_correlation_block(config.matching)
        self.refinement_block = UpdateBlock(PairEncoder(config.refining), config.refining, 1, extra_channels)
        # It runs at stride 4. Each pixel of a 4x4 patch has 7 inputs (two warped RGB images and the mask logit) and
        # 4 outputs (an RGB residual and an update of the mask logit).
        self.synthesis_head = nn.Sequential(
            make_conv_relu(config.refining + 7 * STRIDE**2, config.painting, kernel_size=1),
            ResidualBlock(config.painting),
            ResidualBlock(config.painting),
            make_zero_conv(config.painting, 4 * STRIDE**2, kernel_size=1),
        )
        self.to(memory_format=torch.channels_last)

    def encode_pair(self, start: Tensor, end: Tensor) -> ImagePyramid:
        """Normalize the brightness and contrast of the pair, and build its image pyramid."""
        thumbnails = torch.cat([downsample_tensor(start, STRIDE), downsample_tensor(end, STRIDE)], dim=2)
        mean = thumbnails.mean((2, 3), keepdim=True)
        variance = (thumbnails - mean).square().mean((1, 2, 3), keepdim=True)
        contrast = variance.sqrt() + 0.05  # the constant limits the amplification of noise in flat images

        images = {1: [pad_to_stride((image - mean) / contrast) for image in (start, end)]}
        scale = 1
        while scale < max(SCALES):
            images[2 * scale] = [downsample_and_pad(image) for image in images[scale]]
            scale *= 2
        return ImagePyramid(images, mean, contrast)

    def predict_flow(
        self, pair: ImagePyramid, distance: Tensor, reference: Reference, initial_flow: Tensor | None
    ) -> list[Blend]:
        """Return the blend after each of the five update steps, and then the final blend."""
        size = distance.shape[2:]
        if initial_flow is None:
            initial_flow = distance.new_zeros(len(distance), 4, *size)
        levels = self._build_levels(pair, distance, reference, initial_flow, SCALES)
        states, features = self._run_update_steps(levels, SCALES)
        blends = [_state_to_blend(state, levels[scale]) for scale, state in zip(SCALES, states, strict=True)]
        return [*blends, self._predict_final_blend(pair, levels[1], states[-1], features, size)]

    def estimate_from_hypotheses(
        self, pair: ImagePyramid, distance: Tensor, reference: Reference, hypotheses: Tensor
    ) -> Blend:
        """Run the coarse steps on all `hypotheses` as one batch, select one per pixel, and run the fine steps."""
        height, width = size = distance.shape[2:]
        initial_flow, state, scales = hypotheses, None, DIRECT_SCALES
        if len(hypotheses) > 1:
            levels = self._build_levels(pair, distance, reference, hypotheses, COARSE_SCALES)
            states, _ = self._run_update_steps(levels, COARSE_SCALES)
            state, flows = _select_hypothesis(states[-1], levels[COARSE_SCALES[-1]])
            upsampling = 2 * COARSE_SCALES[-1]
            initial_flow = functional.interpolate(upsampling * flows, scale_factor=upsampling)[:, :, :height, :width]
            scales = FINE_SCALES
        levels = self._build_levels(pair, distance, reference, initial_flow, scales)
        states, features = self._run_update_steps(levels, scales, state)
        return self._predict_final_blend(pair, levels[1], states[-1], features, size)

    def _build_levels(
        self, pair: ImagePyramid, distance: Tensor, reference: Reference, initial_flow: Tensor, scales: Sequence[int]
    ) -> dict[int, PyramidLevel]:
        """Resize the inputs to each of `scales`. One pair is broadcast to a batch of initial flows."""
        finest_scale = min(scales)

        def broadcast_batch(tensor: Tensor) -> Tensor:
            return tensor.expand(len(initial_flow), -1, -1, -1)

        def resize_to_finest(tensor: Tensor) -> Tensor:
            return broadcast_batch(downsample_and_pad(pad_to_stride(tensor), finest_scale))

        level_reference = None
        if self.iterations > 1:
            normalized_frame = (reference.frame - pair.mean) / pair.contrast
            level_reference = Reference(resize_to_finest(normalized_frame), resize_to_finest(reference.distance))
        distance = resize_to_finest(distance)

        # Flows are subsampled and never averaged: at a motion boundary, the mean of two flows fits neither object.
        flows = pad_to_stride(initial_flow[:, :, ::finest_scale, ::finest_scale] / finest_scale)
        finest_motion = flows_to_motion(flows[:, :, ::2, ::2], distance[:, :, ::2, ::2]) / 2
        warped_start, warped_end = warp_pair([broadcast_batch(image) for image in pair.images[finest_scale]], flows)
        initial_error = downsample_tensor(compute_photometric_error(warped_start, warped_end), STRIDE)

        levels = {}
        for scale, images in pair.images.items():
            if not finest_scale <= scale <= max(scales):
                continue
            half_size = [side // 2 for side in distance.shape[2:]]
            motion = functional.interpolate(finest_motion, half_size, mode="nearest-exact") * (finest_scale / scale)
            images = [broadcast_batch(image) for image in images]
            levels[scale] = PyramidLevel(images, distance, motion, initial_error, level_reference)

            distance = downsample_and_pad(distance)
            initial_error = downsample_tensor(initial_error, 2)
            if level_reference is not None:
                level_reference = Reference(*map(downsample_and_pad, level_reference))
        return levels

    def _run_update_steps(
        self,
        levels: dict[int, PyramidLevel],
        scales: Sequence[int],
        state: FlowState | None = None,
    ) -> tuple[list[FlowState], Tensor]:
        """Run one update step at each of `scales`.

        Args:
            levels: The inputs at each scale.
            scales: The scales to run, from coarse to fine.
            state: The output of a step at the first of `scales` to continue from. None starts from the initial flow.

        Returns:
            The state after each step, and the features of the last step.
        """
        state = state or make_initial_state(levels[scales[0]])
        states = []
        for previous_scale, scale in pairwise([scales[0], *scales]):
            state = prepare_state(state, levels[scale], is_same_scale=scale == previous_scale)
            state, features = self._get_block(scale)(levels[scale], state)
            states.append(state)
        return states, features

    def _get_block(self, scale: int) -> nn.Module:
        if scale >= COARSE_BLOCK_MIN_SCALE and self.coarse_block is not None:
            return self.coarse_block
        return self.refinement_block if scale == 1 else self.flow_block

    def _predict_final_blend(
        self, pair: ImagePyramid, level: PyramidLevel, state: FlowState, features: Tensor, size: torch.Size
    ) -> Blend:
        """Upsample the last `state` to full size, refine its occlusion mask, add a residual, and crop to `size`."""
        padded_size = level.distance.shape[2:]
        flows = resize_flows(_state_to_blend(state, level).flows, padded_size)
        mask_logit = resize_tensor(state.mask_logit, padded_size)
        pixel_inputs = torch.cat([*warp_pair(level.images, flows), mask_logit / 4], dim=1)
        residual, mask_update = self._run_synthesis_head(features, pixel_inputs).split([3, 1], dim=1)

        start_weight = compute_start_weight(mask_logit + mask_update, level.distance)
        keyframe_fade = (16 * level.distance * (1 - level.distance)).clamp(max=1)  # 0 at D = 0 and D = 1
        residual = residual * (keyframe_fade * pair.contrast / 4)  # the contrast undoes the input normalization
        blend = Blend.from_start_weight(flows, start_weight, residual)
        height, width = size
        return Blend(*(tensor[:, :, :height, :width] for tensor in blend))

    def _run_synthesis_head(self, features: Tensor, pixel_inputs: Tensor) -> Tensor:
        """Compute pixel_shuffle(synthesis_head(cat(features, pixel_unshuffle(pixel_inputs)))) [B, 4, H, W].

        The first 1x1 convolution is split in two to avoid the copy in `pixel_unshuffle`: its weights for the
        `pixel_inputs` [B, 7, H, W] are applied as a strided 4x4 kernel.
        """
        first_conv, _ = self.synthesis_head[0].children()
        assert isinstance(first_conv, nn.Conv2d)
        feature_weight, pixel_weight = first_conv.weight.flatten(1).tensor_split([features.shape[1]], dim=1)
        hidden = functional.conv2d(features, feature_weight[..., None, None], first_conv.bias)
        hidden += functional.conv2d(pixel_inputs, pixel_weight.unflatten(1, (-1, STRIDE, STRIDE)), stride=STRIDE)
        output = self.synthesis_head[1:](hidden.relu_())
        return to_contiguous_float(functional.pixel_shuffle(output, STRIDE))


def _select_hypothesis(states: FlowState, level: PyramidLevel) -> tuple[FlowState, Tensor]:
    """From a batch of `states`, take each pixel's state and flows from the one with the lowest photometric error."""
    flows = _state_to_blend(states, level).flows
    warped_start, warped_end = warp_pair(level.images, resize_flows(flows, level.distance.shape[2:]))
    errors = downsample_tensor(compute_photometric_error(warped_start, warped_end), 2)
    for _ in range(2):
        errors = functional.avg_pool2d(errors, SELECTION_WINDOW, 1, SELECTION_WINDOW // 2, count_include_pad=False)
    best_index = errors.min(0, keepdim=True).indices
    state = FlowState(*(tensor.take_along_dim(best_index, dim=0) for tensor in states))
    return state, flows.take_along_dim(best_index, dim=0)


def _state_to_blend(state: FlowState, level: PyramidLevel) -> Blend:
    distance = downsample_tensor(level.distance, 2)
    flows = motion_to_flows(state.motion, distance)
    return Blend.from_start_weight(flows, compute_start_weight(state.mask_logit, distance))
