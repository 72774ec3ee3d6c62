"""One step of coarse-to-fine flow estimation. `network.py` explains the motion parameterization, and stacks the steps.

Constant factors on a layer's inputs and outputs only bring them to about unit scale. The weights depend on them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.compositing import compute_photometric_error
from framer.flow.distance import Reference
from framer.flow.layers import (
    SUBPIXELS,
    UPSAMPLING_CANDIDATES,
    ResidualBlock,
    compute_local_cost_volume,
    concat_channels_last,
    make_bilinear_bias,
    make_conv_relu,
    make_zero_conv,
    to_contiguous_float,
    upsample_convex,
)
from framer.ops.tensors import (
    compute_valid_mask_tensor,
    downsample_tensor,
    resize_flows,
    warp_pair,
    warp_tensor,
)

STRIDE = 4  # of an update block's feature maps, in pixels of its pyramid level
CORRELATION_RADIUS = 3  # of the cost volume, in feature map pixels
SOFT_ARGMAX_GAIN = 12  # the inverse temperature of the softmax over the cost volume
HIDDEN_CHANNELS = 12  # of the recurrent state that one step passes to the next
MOTION_FEATURE_CHANNELS = 16  # see `_compute_motion_features`
REFERENCE_FEATURE_CHANNELS = 4  # see `_compute_reference_features`


class PyramidLevel(NamedTuple):
    """The inputs of an update step at one scale. The level's size h x w is padded to a multiple of `STRIDE`."""

    images: Sequence[Tensor]  # start and end [B, 3, h, w]
    distance: Tensor  # the distance map [B, 1, h, w]
    initial_motion: Tensor  # the initial flow as a motion [B, 4, h / 2, w / 2], in pixels of that size
    initial_error: Tensor  # the photometric error of the initial flow [B, 1, h / 4, w / 4]
    reference: Reference | None  # at size h x w, if the network uses one


class FlowState(NamedTuple):
    """The estimate that the update steps refine. All three tensors have the same size."""

    motion: Tensor  # 4 channels: the displacement and the trajectory offset, in pixels of this size
    mask_logit: Tensor  # 1 channel
    hidden: Tensor  # HIDDEN_CHANNELS


class UpdateBlock(nn.Module):
    """One update step: warp both keyframes by the current flows, compare them, and update the state at 2x its size.

    Args:
        encoder: The module that compares the warped keyframes.
        width: The channel count of the block.
        depth: The number of residual blocks in the context branch.
        extra_channels: The channel count of the motion features and reference features.
    """

    bilinear_bias: Tensor

    def __init__(self, encoder: "LocalCorrelation | PairEncoder", width: int, depth: int, extra_channels: int) -> None:
        super().__init__()
        in_channels = encoder.out_channels + HIDDEN_CHANNELS + extra_channels
        context_width = 3 * width // 2
        self.encoder = encoder
        self.input_layers = nn.Sequential(make_conv_relu(in_channels, width, kernel_size=1), ResidualBlock(width))
        self.context = nn.Sequential(  # a branch at half the size, for a larger receptive field
            make_conv_relu(width, context_width, stride=2),
            *(ResidualBlock(context_width) for _ in range(depth)),
            nn.Conv2d(context_width, width, 1),
        )
        self.output_layers = ResidualBlock(width)
        # For each subpixel: the upsampling logits, a motion update (4), the mask logit (1) and the hidden state.
        self.head = make_zero_conv(width, SUBPIXELS * (UPSAMPLING_CANDIDATES + 5 + HIDDEN_CHANNELS), kernel_size=1)
        self.register_buffer("bilinear_bias", make_bilinear_bias(), persistent=False)

    def forward(self, level: PyramidLevel, state: FlowState) -> tuple[FlowState, Tensor]:
        """Update `state`.

        Args:
            level: The inputs, at size h x w.
            state: The current estimate, at size h/4 x w/4.

        Returns:
            The new estimate at size h/2 x w/2, and the block's features [B, width, h/4, w/4].
        """
        # Warp both keyframes to the new frame. Where the flows are correct, the two results agree.
        distance = downsample_tensor(level.distance, STRIDE)
        flows = resize_flows(motion_to_flows(state.motion, distance), level.distance.shape[2:])
        warped_start, warped_end = warp_pair(level.images, flows)

        extra_features = _compute_motion_features(level, state, distance, warped_start, warped_end)
        if level.reference is not None:
            extra_features += _compute_reference_features(level.reference, level.distance, flows)
        image_features = self.encoder(warped_start, warped_end)
        inputs = concat_channels_last(image_features, state.hidden, torch.cat(extra_features, dim=1))

        features = self.input_layers(inputs)
        height, width = features.shape[2:]
        context = functional.interpolate(self.context(features), scale_factor=2).to(features.dtype)
        features = self.output_layers(features + context[:, :, :height, :width])
        return self._decode_state(features, state.motion, level.initial_motion, distance), features

    def _decode_state(self, features: Tensor, motion: Tensor, initial_motion: Tensor, distance: Tensor) -> FlowState:
        """Predict the next state. Until the pixel shuffles, tensors are [B, C, SUBPIXELS, h/4, w/4]."""
        head_channels = [SUBPIXELS * (UPSAMPLING_CANDIDATES + 5), SUBPIXELS * HIDDEN_CHANNELS]
        prediction, hidden = self.head(features).split(head_channels, dim=1)
        prediction = prediction.contiguous().float().unflatten(1, (-1, SUBPIXELS))
        logits, motion_update, mask_logit = prediction.split([UPSAMPLING_CANDIDATES, 4, 1], dim=1)

        motion = upsample_convex(motion, initial_motion, (logits + self.bilinear_bias).softmax(1))

        # Trajectories pass through the keyframes, so the offset's update is 0 at D = 0 and D = 1.
        offset_gain = 2 * distance * (1 - distance)
        displacement_gain = torch.ones_like(offset_gain)
        gains = torch.cat([displacement_gain, displacement_gain, offset_gain, offset_gain], dim=1)
        motion = motion + motion_update * gains[:, :, None]

        return FlowState(
            motion=functional.pixel_shuffle(motion.flatten(1, 2), 2),
            mask_logit=functional.pixel_shuffle(2 * mask_logit.flatten(1, 2), 2),
            hidden=functional.pixel_shuffle(hidden.contiguous(memory_format=torch.channels_last), 2),
        )


class LocalCorrelation(nn.Module):
    """A Siamese encoder with a local cost volume (as in PWC-Net), which measures the remaining misalignment."""

    offsets: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out_channels = 2 * width + (2 * CORRELATION_RADIUS + 1) ** 2 + 2
        self.convolutions = nn.Sequential(*_make_downsampling_convs(3, width), ResidualBlock(width))
        self.descriptor_head = nn.Conv2d(width, 2 * width // 3, 3, padding=1, bias=False)
        steps = torch.arange(-CORRELATION_RADIUS, CORRELATION_RADIUS + 1.0)
        offsets = torch.cartesian_prod(steps, steps).T  # the (dy, dx) of each channel of the cost volume
        self.register_buffer("offsets", offsets[:, :, None, None], persistent=False)

    def forward(self, start: Tensor, end: Tensor) -> Tensor:
        """Compare two warped, normalized keyframes [B, 3, h, w].

        Returns:
            [B, out_channels, h/4, w/4]: the features of both images, the cost volume, and its soft argmax.
        """
        features = self.convolutions(concat_channels_last(torch.cat([start, end])))
        descriptors = to_contiguous_float(self.descriptor_head(features))
        descriptors = descriptors - descriptors.mean((2, 3), keepdim=True)
        inverse_norm = descriptors.square().sum(1, keepdim=True).clamp(min=1e-6).rsqrt()
        start_descriptors, end_descriptors = (descriptors * inverse_norm).chunk(2)

        # The cost volume: the cosine similarity at each of the 7x7 offsets.
        cost_volume = compute_local_cost_volume(start_descriptors, end_descriptors, CORRELATION_RADIUS)

        expected_offset = functional.conv2d((SOFT_ARGMAX_GAIN * cost_volume).softmax(1), self.offsets)
        return concat_channels_last(*features.chunk(2), 2 * cost_volume, expected_offset)


class PairEncoder(nn.Module):
    """An encoder of the concatenated keyframes, with no cost volume. It suffices once they are nearly aligned."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out_channels = width
        self.convolutions = nn.Sequential(*_make_downsampling_convs(6, width))

    def forward(self, start: Tensor, end: Tensor) -> Tensor:
        """Map two warped, normalized keyframes [B, 3, h, w] to features [B, out_channels, h/4, w/4]."""
        return self.convolutions(concat_channels_last(start, end))


def prepare_state(state: FlowState, level: PyramidLevel, is_same_scale: bool) -> FlowState:
    """Convert the output of a step at the same or the next coarser scale to the input of a step at `level`."""
    # As in RAFT, no gradient passes through the motion: each step learns to correct its input.
    state = state._replace(motion=state.motion.detach())
    height, width = level.initial_error.shape[2:]
    if is_same_scale:  # it has stride 2, and the block expects stride 4
        motion, mask_logit, hidden = (downsample_tensor(tensor, 2) for tensor in state)
        return FlowState(motion / 2, mask_logit, hidden)
    return FlowState(*(tensor[:, :, :height, :width] for tensor in state))  # without the coarser level's padding


def make_initial_state(level: PyramidLevel) -> FlowState:
    """Return the state that equals the initial flow of `level`."""
    batch_size, _, height, width = level.initial_motion.shape
    mask_logit = level.initial_motion.new_zeros(batch_size, 1, height, width)
    return FlowState(level.initial_motion, mask_logit, mask_logit.expand(-1, HIDDEN_CHANNELS, -1, -1))


def motion_to_flows(motion: Tensor, distance: Tensor) -> Tensor:
    """Convert (displacement, trajectory offset) [B, 4, H, W] to the flows (to start, to end) at `distance`."""
    displacement, trajectory_offset = motion.split(2, dim=1)
    flow_to_start = trajectory_offset - distance * displacement
    flow_to_end = flow_to_start + displacement
    return torch.cat([flow_to_start, flow_to_end], dim=1)


def flows_to_motion(flows: Tensor, distance: Tensor) -> Tensor:
    """The inverse of `motion_to_flows`."""
    flow_to_start, flow_to_end = flows.split(2, dim=1)
    displacement = flow_to_end - flow_to_start
    trajectory_offset = torch.lerp(flow_to_start, flow_to_end, distance)
    return torch.cat([displacement, trajectory_offset], dim=1)


def pad_to_stride(tensor: Tensor) -> Tensor:
    bottom, right = (-side % STRIDE for side in tensor.shape[2:])
    return functional.pad(tensor, (0, right, 0, bottom), "replicate") if bottom or right else tensor


def downsample_and_pad(tensor: Tensor, factor: int = 2) -> Tensor:
    return pad_to_stride(downsample_tensor(tensor, factor))


def _compute_motion_features(
    level: PyramidLevel, state: FlowState, distance: Tensor, warped_start: Tensor, warped_end: Tensor
) -> list[Tensor]:
    """Describe the current estimate in MOTION_FEATURE_CHANNELS at stride 4, each scaled to about [-1, 1]."""
    displacement, trajectory_offset = state.motion.split(2, dim=1)
    local_mean = functional.avg_pool2d(displacement, 3, stride=1, padding=1, count_include_pad=False)
    initial_motion = downsample_tensor(level.initial_motion, 2) / 2
    flow_to_start, flow_to_end = motion_to_flows(state.motion, distance).split(2, dim=1)
    return [
        2 * distance - 1,
        state.mask_logit / 4,
        (displacement / 8).tanh(),
        (displacement - local_mean).tanh(),  # motion boundaries
        (trajectory_offset / 2).tanh(),
        ((initial_motion - state.motion) / 2).tanh(),
        compute_valid_mask_tensor(flow_to_start),
        compute_valid_mask_tensor(flow_to_end),
        downsample_tensor(compute_photometric_error(warped_start, warped_end), STRIDE),
        level.initial_error,
    ]


def _compute_reference_features(reference: Reference, distance: Tensor, flows: Tensor) -> list[Tensor]:
    """Warp the reference to the new frame along straight lines. Its misalignment shows how trajectories curve."""
    distance_to_reference = reference.distance - distance
    displacement = flows[:, 2:] - flows[:, :2]
    warped_reference = warp_tensor(reference.frame, distance_to_reference * displacement)
    return [downsample_tensor(warped_reference, STRIDE), downsample_tensor(distance_to_reference, STRIDE)]


def _make_downsampling_convs(in_channels: int, out_channels: int) -> list[nn.Module]:
    """Two convolutions with a total stride of `STRIDE`."""
    return [
        make_conv_relu(in_channels, out_channels // 2, kernel_size=4, stride=2),
        make_conv_relu(out_channels // 2, out_channels, kernel_size=4, stride=2),
    ]
