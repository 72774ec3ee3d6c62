"""RIFE 4.25 and 4.26: five IFBlocks from 1/16 size up, which also take learned image features. There is no U-Net.

The lite and heavy variants differ in their channel counts, which are read from the checkpoint.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import (
    NEGATIVE_SLOPE,
    downscale_bilinear,
    make_conv_leaky_relu,
    make_upsampling_conv,
    warp_and_downscale,
)
from framer.flow.distance import Reference
from framer.flow.layers import concat_channels_last, to_contiguous_float
from framer.ops.tensors import resize_tensor

SCALES = (16, 8, 4, 2, 1)
HIDDEN_CHANNELS = 8  # that one block passes to the next


class ScaledResidualBlock(nn.Module):
    """One convolution with a learned scale per channel, and a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.beta = nn.Parameter(torch.ones(1, width, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        """Map [B, width, h, w] to the same shape."""
        output = torch.addcmul(features, self.conv(features), self.beta.to(features.dtype))
        return functional.leaky_relu_(output, NEGATIVE_SLOPE)


class IFBlock(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            make_conv_leaky_relu(in_channels, width // 2, stride=2), make_conv_leaky_relu(width // 2, width, stride=2)
        )
        self.body = nn.Sequential(*(ScaledResidualBlock(width) for _ in range(8)))
        self.head = nn.Sequential(make_upsampling_conv(width, 4 * (5 + HIDDEN_CHANNELS)), nn.PixelShuffle(2))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [B, in_channels, h, w] to [B, 13, h, w]: a flow update (4), a new mask logit (1) and the hidden state."""
        return self.head(self.body(self.stem(inputs)))


class Rife4(BaselineNetwork):
    size_multiple = 64
    zero_padding = True
    bgr = False
    supports_reference = False
    ignored_keys = ("teacher", "caltime")
    key_mapping: ClassVar = {
        **{f"block{level}": f"blocks.{level}" for level in range(5)},
        "conv0": "stem",
        "convblock": "body",
        "lastconv": "head",
        "encode": "encoder",
        "cnn0": "0.0",
        "cnn1": "1.0",
        "cnn2": "2.0",
        "cnn3": "3",
    }
    default_channels: ClassVar = {
        **{f"block{index}_channels": width for index, width in enumerate((192, 128, 96, 64, 32))},
        "feature_channels": 4,  # of each keyframe
    }

    @classmethod
    def detect_channels(cls, state_dict: Mapping[str, Tensor]) -> dict[str, int]:
        bias_names = [*(f"blocks.{index}.stem.1.0.bias" for index in range(len(SCALES))), "encoder.3.bias"]
        return {
            key: state_dict[name].numel()
            for key, name in zip(cls.default_channels, bias_names, strict=True)
            if name in state_dict
        }

    def build_layers(self) -> None:
        feature_channels = self.channels["feature_channels"]
        first_channels = 2 * (3 + feature_channels) + 1  # both images with their features, and the time
        later_channels = first_channels + 5 + HIDDEN_CHANNELS
        widths = [self.scale_width(self.channels[f"block{index}_channels"]) for index in range(len(SCALES))]
        self.blocks = nn.ModuleList(
            IFBlock(later_channels if index else first_channels, width) for index, width in enumerate(widths)
        )
        width = self.scale_width(16)
        self.encoder = nn.Sequential(
            make_conv_leaky_relu(3, width, stride=2),
            make_conv_leaky_relu(width, width),
            make_conv_leaky_relu(width, width),
            make_upsampling_conv(width, feature_channels),
        )

    def encode_pair(self, start: Tensor, end: Tensor) -> list[Tensor]:
        """Return each keyframe concatenated with its features: [B, 3 + feature_channels, H, W]."""
        encoded = []
        for image in (start, end):
            features = to_contiguous_float(self.encoder(concat_channels_last(image)))
            encoded.append(torch.cat([image, features], dim=1))
        return encoded

    def decode_flow(self, pair: list[Tensor], distance: Tensor, reference: Reference | None) -> list[FlowPrediction]:
        predictions: list[FlowPrediction] = []
        warped = [downscale_bilinear(keyframe, SCALES[0]) for keyframe in pair]
        previous_outputs: list[Tensor] = []
        for block, scale in zip(self.blocks, SCALES, strict=True):
            images = [keyframe[:, :3] for keyframe in warped]
            features = [keyframe[:, 3:] for keyframe in warped]
            output = block(
                concat_channels_last(*images, *features, downscale_bilinear(distance, scale), *previous_outputs)
            )
            flows = resize_tensor(to_contiguous_float(output[:, :4]) * scale, distance.shape[2:])
            if predictions:
                flows.add_(predictions[-1].flows)
            predictions.append(FlowPrediction(flows, to_contiguous_float(output[:, 4:5])))
            if scale > 1:
                next_scale = scale // 2
                warped = warp_and_downscale(pair, flows, next_scale)
                # The released code upsamples these to full size and downsamples them again, with the same result.
                mask_and_hidden = resize_tensor(output[:, 4:], warped[0].shape[2:])
                previous_outputs = [mask_and_hidden, downscale_bilinear(flows, next_scale) / next_scale]
        return predictions
