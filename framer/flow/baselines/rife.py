"""RIFE (Huang et al., 2022): three IFBlocks refine the flows from coarse to fine, and a U-Net adds a residual."""

from itertools import pairwise
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import (
    PREDICTION_FEATURE_CHANNELS,
    UNET_KEY_MAPPING,
    ResidualUNet,
    apply_update,
    compute_prediction_features,
    downscale_bilinear,
    make_conv_prelu,
    make_downsampling_block,
    make_stem,
    make_upsampling_conv,
)
from framer.flow.distance import Reference
from framer.flow.layers import concat_channels_last, to_contiguous_float

SCALES = (4, 2, 1)
WIDTHS = (240, 150, 90)
CONTEXT_WIDTHS = (16, 32, 64, 128)


class EncodedPair(NamedTuple):
    images: tuple[Tensor, Tensor]
    context: list[tuple[Tensor, ...]]  # the features of both keyframes, from full size (empty) to 1/16


class IFBlock(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.stem = make_stem(in_channels, width)
        self.body = nn.Sequential(*(make_conv_prelu(width, width) for _ in range(8)))
        self.head = make_upsampling_conv(width, 5)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [B, in_channels, h, w] to an update of the flows and mask logit [B, 5, h/2, w/2]."""
        hidden = self.stem(inputs)
        return self.head(hidden + self.body(hidden))


class Rife(BaselineNetwork):
    size_multiple = 32
    zero_padding = True
    ignored_keys = ("block_tea",)
    key_mapping: ClassVar = {
        **{f"block{level}": f"blocks.{level}" for level in range(3)},
        **{f"contextnet.conv{level + 1}": f"context.{level}" for level in range(4)},
        "conv0": "stem",
        "convblock": "body",
        "lastconv": "head",
        **UNET_KEY_MAPPING,
    }

    def build_layers(self) -> None:
        # Both images and the distance map, and then the reference's distance map and frame.
        first_channels = 11 if self.uses_reference else 7
        later_channels = first_channels + PREDICTION_FEATURE_CHANNELS
        self.blocks = nn.ModuleList(
            IFBlock(in_channels, self.scale_width(width))
            for in_channels, width in zip((first_channels, later_channels, later_channels), WIDTHS, strict=True)
        )
        widths = [self.scale_width(width) for width in CONTEXT_WIDTHS]
        self.context = nn.ModuleList(make_downsampling_block(*channels) for channels in pairwise([3, *widths]))
        self.refiner = ResidualUNet(context_channels=[0, *widths], widths=[*widths, 2 * widths[-1]])

    def encode_pair(self, start: Tensor, end: Tensor) -> EncodedPair:
        features = [concat_channels_last(start), concat_channels_last(end)]
        context: list[tuple[Tensor, ...]] = [()]
        for stage in self.context:
            features = [stage(keyframe_features) for keyframe_features in features]
            context.append(tuple(map(to_contiguous_float, features)))
        return EncodedPair((start, end), context)

    def decode_flow(self, pair: EncodedPair, distance: Tensor, reference: Reference | None) -> list[FlowPrediction]:
        full_size_inputs = [*pair.images, distance]
        if reference is not None:
            full_size_inputs += [reference.distance, reference.frame]
        predictions = []
        prediction = None
        for block, scale in zip(self.blocks, SCALES, strict=True):
            inputs = [downscale_bilinear(tensor, scale) for tensor in full_size_inputs]
            if prediction is not None:
                inputs += compute_prediction_features(pair.images, prediction, scale)
            update = block(concat_channels_last(*inputs))
            prediction = apply_update(prediction, update, 2 * scale, distance.shape[2:])
            predictions.append(prediction)
        return [*predictions, self.refiner(pair.images, pair.context, prediction)]
