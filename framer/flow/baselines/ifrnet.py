"""IFRNet (Kong et al., 2022): four decoders jointly refine the flows and the features of the new frame."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import make_conv_prelu, make_downsampling_block, make_upsampling_conv
from framer.flow.distance import Reference
from framer.flow.layers import concat_channels_last, to_contiguous_float
from framer.ops.tensors import resize_flows, resize_tensor, warp_pair


class EncodedPair(NamedTuple):
    images: tuple[Tensor, Tensor]
    mean: Tensor  # [B, 1, 1, 1]: the mean of both keyframes, which is subtracted from the encoder's input
    pyramid: list[Sequence[Tensor]]  # the features of both keyframes, from 1/16 size to 1/2
    correlation_features: Sequence[Tensor] = ()  # only for AMT


class SideResidualBlock(nn.Module):
    """A residual block of five convolutions. The second and fourth process only the last `side_channels`."""

    def __init__(self, width: int, side_channels: int) -> None:
        super().__init__()
        self.split_sizes = [width - side_channels, side_channels]
        self.conv1 = make_conv_prelu(width, width)
        self.conv2 = make_conv_prelu(side_channels, side_channels)
        self.conv3 = make_conv_prelu(width, width)
        self.conv4 = make_conv_prelu(side_channels, side_channels)
        self.conv5 = nn.Conv2d(width, width, 3, padding=1)
        self.prelu = nn.PReLU(width)

    def forward(self, features: Tensor) -> Tensor:
        """Map [B, width, h, w] to the same shape."""
        hidden = features
        for full_conv, side_conv in ((self.conv1, self.conv2), (self.conv3, self.conv4)):
            main, side = full_conv(hidden).split(self.split_sizes, dim=1)
            hidden = concat_channels_last(main, side_conv(side))
        return self.prelu(features + self.conv5(hidden))


class IfrNet(BaselineNetwork):
    size_multiple = 16
    key_mapping: ClassVar = {
        **{f"pyramid{level + 1}": str(level) for level in range(4)},
        **{f"decoder{4 - level}.convblock": f"decoders.{level}" for level in range(4)},
    }
    widths: ClassVar = (32, 48, 72, 96)
    candidate_count: ClassVar = 1  # the sets of flows, mask and residual that the last decoder outputs

    def build_layers(self) -> None:
        widths = [self.scale_width(width) for width in self.widths]
        self.encoder = nn.ModuleList(make_downsampling_block(*channels) for channels in pairwise([3, *widths]))

        coarsest_width, *finer_widths = reversed(widths)
        # The first decoder takes the features of both keyframes and the distance map, and those of the reference.
        # The others take the features of three frames, and the flows.
        first_channels = 3 * coarsest_width + 2 if self.uses_reference else 2 * coarsest_width + 1
        input_channels = [first_channels, *(3 * width + 4 for width in finer_widths)]
        hidden_channels = [2 * coarsest_width, *(3 * width for width in finer_widths)]
        output_channels = [*(4 + width for width in finer_widths), 8 * self.candidate_count]
        self.decoders = nn.ModuleList(
            nn.Sequential(
                make_conv_prelu(in_channels, width),
                SideResidualBlock(width, side_channels=widths[0]),
                make_upsampling_conv(width, out_channels),
            )
            for in_channels, width, out_channels in zip(input_channels, hidden_channels, output_channels, strict=True)
        )

    def encode_pair(self, start: Tensor, end: Tensor) -> EncodedPair:
        mean = (start.mean((1, 2, 3), keepdim=True) + end.mean((1, 2, 3), keepdim=True)) / 2
        start_pyramid = map(to_contiguous_float, self._extract_pyramid(start - mean))
        end_pyramid = map(to_contiguous_float, self._extract_pyramid(end - mean))
        return EncodedPair((start, end), mean, list(zip(start_pyramid, end_pyramid, strict=True)))

    def decode_flow(self, pair: EncodedPair, distance: Tensor, reference: Reference | None) -> list[FlowPrediction]:
        coarsest_features, *finer_levels = pair.pyramid
        coarsest_size = coarsest_features[0].shape[2:]
        coarse_distance = resize_tensor(distance, coarsest_size)
        if reference is None:
            inputs = [*coarsest_features, coarse_distance]
        else:
            reference_features = self._extract_pyramid(reference.frame - pair.mean)[0]
            reference_distance = resize_tensor(reference.distance, coarsest_size)
            inputs = [*coarsest_features, reference_features, coarse_distance, reference_distance]

        predictions: list[FlowPrediction] = []
        for level, keyframe_features in enumerate(finer_levels):
            output = self.decoders[level](concat_channels_last(*inputs))
            flows = to_contiguous_float(output[:, :4])
            if predictions:
                flows = flows + resize_flows(predictions[-1].flows, flows.shape[2:])
            flows, features = self.refine_level(pair, level, flows, output[:, 4:], distance)
            predictions.append(FlowPrediction(flows, torch.zeros_like(flows[:, :1])))
            inputs = [features, *warp_pair(keyframe_features, flows), flows]

        output = to_contiguous_float(self.decoders[-1](concat_channels_last(*inputs)))
        return [*predictions, self.make_final_prediction(pair, resize_flows(flows, output.shape[2:]), output)]

    def refine_level(
        self, pair: EncodedPair, level: int, flows: Tensor, features: Tensor, distance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A hook after each decoder but the last, in which AMT updates the flows and the new frame's features."""
        return flows, features

    def make_final_prediction(self, pair: EncodedPair, flows: Tensor, output: Tensor) -> FlowPrediction:
        """Combine the upsampled `flows` with the last decoder's `output` [B, 8 * candidate_count, H, W]."""
        flow_update, mask_logit, residual = torch.split(output, [4, 1, 3], dim=1)
        return FlowPrediction(flows + flow_update, mask_logit, residual)

    def _extract_pyramid(self, image: Tensor) -> list[Tensor]:
        """Return the features of `image` from 1/16 size to 1/2."""
        features = concat_channels_last(image)
        pyramid = []
        for stage in self.encoder:
            features = stage(features)
            pyramid.append(features)
        return pyramid[::-1]
