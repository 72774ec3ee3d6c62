"""RIFE HDv3, which predicts only the midpoint. Each IFBlock runs in both time directions and averages the results."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import (
    PREDICTION_FEATURE_CHANNELS,
    apply_update,
    compute_prediction_features,
    downscale_bilinear,
    make_conv_prelu,
    make_stem,
    make_upsampling_conv,
)
from framer.flow.distance import Reference
from framer.flow.layers import concat_channels_last

SCALES = (4, 2, 1)
WIDTH = 90


def _make_head(width: int, out_channels: int) -> nn.Sequential:
    half_width = width // 2
    return nn.Sequential(
        make_upsampling_conv(width, half_width), nn.PReLU(half_width), make_upsampling_conv(half_width, out_channels)
    )


class IFBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = make_stem(PREDICTION_FEATURE_CHANNELS, width)
        self.body = nn.ModuleList(
            nn.Sequential(make_conv_prelu(width, width), make_conv_prelu(width, width)) for _ in range(4)
        )
        self.flows = _make_head(width, 4)
        self.mask = _make_head(width, 1)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Map `inputs` [B, 11, h, w] to updates of the flows [B, 4, h, w] and of the mask logit [B, 1, h, w]."""
        hidden = self.stem(inputs)
        for layers in self.body:
            hidden = layers(hidden).add_(hidden)
        return self.flows(hidden).float(), self.mask(hidden).float()


class RifeHd(BaselineNetwork):
    size_multiple = 32
    zero_padding = True
    midpoints_only = True
    supports_reference = False
    ignored_keys = ("block_tea",)
    key_mapping: ClassVar = {
        **{f"block{level}": f"blocks.{level}" for level in range(3)},
        **{f"convblock{layer}": f"body.{layer}" for layer in range(4)},
        "conv0": "stem",
        "conv1": "flows",
        "conv2": "mask",
    }

    def build_layers(self) -> None:
        self.blocks = nn.ModuleList(IFBlock(self.scale_width(WIDTH)) for _ in SCALES)

    def encode_pair(self, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        return start, end

    def decode_flow(
        self, pair: tuple[Tensor, Tensor], distance: Tensor, reference: Reference | None
    ) -> list[FlowPrediction]:
        predictions = []
        prediction = None
        for block, scale in zip(self.blocks, SCALES, strict=True):
            if prediction is None:
                start, end = (downscale_bilinear(image, scale) for image in pair)
                mask_logit = start.new_zeros(len(start), 1, *start.shape[2:])
                flows = start.new_zeros(len(start), 4, *start.shape[2:])
            else:
                start, end, mask_logit, flows = compute_prediction_features(pair, prediction, scale)
            flow_update, mask_update = block(concat_channels_last(start, end, mask_logit, flows))
            # Reversing time swaps the two images and the two flows, and negates the mask logit.
            reversed_inputs = concat_channels_last(end, start, -mask_logit, flows[:, 2:], flows[:, :2])
            reversed_flow_update, reversed_mask_update = block(reversed_inputs)
            flow_update = flow_update + reversed_flow_update.roll(2, dims=1)
            mask_update = mask_update - reversed_mask_update
            update = torch.cat([flow_update, mask_update], dim=1) / 2
            prediction = apply_update(prediction, update, scale, distance.shape[2:])
            predictions.append(prediction)
        return predictions
