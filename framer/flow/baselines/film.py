"""FILM (Reda et al., 2022): a scale-agnostic feature pyramid, coarse-to-fine flows, and a U-Net decoder for fusion.

The decoder predicts the frame's colors and no mask. `_decompose_frame` expresses them as a blend with a residual.
"""

import threading
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import make_conv_leaky_relu
from framer.flow.distance import Reference
from framer.flow.layers import concat_channels_last, to_contiguous_float
from framer.ops.tensors import downsample_tensor, resize_flows, warp_pair, warp_tensor

PYRAMID_LEVELS = 7
FUSION_LEVELS = 5  # the finest levels, which the decoder reads
FEATURE_WIDTHS = (64, 128, 256, 512)  # by the depth in the feature extractor; also the decoder's, by level
FLOW_WIDTHS = (32, 64, 128, 256)  # by level; all coarser levels share the last predictor

MASK_WINDOW = 5  # in pixels: the side of the window in which the blend weight is fitted
MASK_REGULARIZATION = (4 / 255) ** 2  # below this squared difference of the warped keyframes, the weight tends to 0.5
HOST_MEMORY_PER_FRAME = 14e9  # in bytes, an estimate for 1920x1080 in float32


class PyramidLevel(NamedTuple):
    """One level of an encoded pair. `images` and `features` hold the start's tensor and the end's."""

    images: Sequence[Tensor]  # [B, 3, h, w]
    features: Sequence[Tensor]  # [B, C, h, w]
    flows: Tensor  # [B, 4, h, w], in pixels of this level: toward the start and toward the end, over the whole interval


class FusionBlock(nn.ModuleList):
    """One level of the decoder."""

    def __init__(self, coarse_channels: int, skip_channels: int, width: int) -> None:
        upsampling_conv = nn.Sequential(nn.Conv2d(coarse_channels, width, 2))
        super().__init__(
            [upsampling_conv, make_conv_leaky_relu(skip_channels + width, width), make_conv_leaky_relu(width, width)]
        )

    def forward(self, coarse: Tensor, skips: Sequence[Tensor]) -> Tensor:
        """Map `coarse` [B, coarse_channels, h / 2, w / 2] and `skips` of size h x w to [B, width, h, w]."""
        upsampling_conv, first_conv, second_conv = self
        # TensorFlow pads a 2x2 convolution at the right and the bottom only.
        hidden = upsampling_conv(functional.pad(functional.interpolate(coarse, scale_factor=2), (0, 1, 0, 1)))
        return second_conv(first_conv(concat_channels_last(*skips, hidden)))


def _make_flow_predictor(feature_channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        make_conv_leaky_relu(2 * feature_channels, width),
        make_conv_leaky_relu(width, width),
        make_conv_leaky_relu(width, width),
        make_conv_leaky_relu(width, width // 2, kernel_size=1),
        nn.Sequential(nn.Conv2d(width // 2, 2, 1)),
    )


class Film(BaselineNetwork):
    size_multiple = 2 ** (PYRAMID_LEVELS - 1)
    bgr = False
    supports_reference = False
    mask_ignores_distance = True
    concurrency_limit = threading.Semaphore(max(1, int(psutil.virtual_memory().total / HOST_MEMORY_PER_FRAME)))
    key_mapping: ClassVar = {
        "extract.extract_sublevels.convs": "feature_blocks",
        **{f"predict_flow._predictors.{2 - level}._convs": f"flow_predictors.{level}" for level in range(3)},
        "predict_flow._predictor._convs": "flow_predictors.3",
        "fuse.convs": "fusion_blocks",
        "fuse.output_conv": "output_conv",
        "conv": "0",
    }

    def build_layers(self) -> None:
        widths = [self.scale_width(width) for width in FEATURE_WIDTHS]
        self.feature_blocks = nn.ModuleList(
            nn.Sequential(make_conv_leaky_relu(in_channels, width), make_conv_leaky_relu(width, width))
            for in_channels, width in zip([3, *widths[:-1]], widths, strict=True)
        )
        feature_channels = [sum(widths[: level + 1]) for level in range(FUSION_LEVELS)]
        self.flow_predictors = nn.ModuleList(
            _make_flow_predictor(feature_channels[level], self.scale_width(width))
            for level, width in enumerate(FLOW_WIDTHS)
        )
        skip_channels = [2 * (3 + channels + 2) for channels in feature_channels]  # two images, features and flows
        output_channels = [*widths, skip_channels[-1]]  # the coarsest level has no block
        self.fusion_blocks = nn.ModuleList(
            FusionBlock(output_channels[level + 1], skip_channels[level], widths[level])
            for level in reversed(range(FUSION_LEVELS - 1))
        )
        self.output_conv = nn.Conv2d(widths[0], 3, 1)

    def encode_pair(self, start: Tensor, end: Tensor) -> list[PyramidLevel]:
        """Return `FUSION_LEVELS` levels, from fine to coarse. The flows do not depend on the time."""
        start_images, end_images = _build_pyramid(start), _build_pyramid(end)
        start_features, end_features = self._extract_features(start_images), self._extract_features(end_images)
        flows_to_start = self._estimate_flows(end_features, start_features)
        flows_to_end = self._estimate_flows(start_features, end_features)
        return [
            PyramidLevel(
                (start_images[level], end_images[level]),
                (start_features[level], end_features[level]),
                torch.cat([flows_to_start[level], flows_to_end[level]], dim=1),
            )
            for level in range(FUSION_LEVELS)
        ]

    def decode_flow(
        self, pair: list[PyramidLevel], distance: Tensor, reference: Reference | None
    ) -> list[FlowPrediction]:
        hidden = None
        for index, level in reversed(list(enumerate(pair))):
            level_distance = downsample_tensor(distance, 2**index)
            flows = torch.cat([level_distance * level.flows[:, :2], (1 - level_distance) * level.flows[:, 2:]], dim=1)
            images, features = warp_pair(level.images, flows), warp_pair(level.features, flows)
            skips = [images[0], features[0], images[1], features[1], flows]
            hidden = concat_channels_last(*skips) if hidden is None else self.fusion_blocks[-1 - index](hidden, skips)
        return [_decompose_frame(to_contiguous_float(self.output_conv(hidden)), images, flows)]

    def _extract_features(self, images: list[Tensor]) -> list[Tensor]:
        """Return the features of each level: those of depth d come from the image that is d levels finer."""
        features_by_level: list[list[Tensor]] = [[] for _ in images]
        for image_level, image in enumerate(images):
            hidden = concat_channels_last(image)
            for level, block in zip(range(image_level, len(images)), self.feature_blocks, strict=False):
                hidden = block(hidden if level == image_level else functional.avg_pool2d(hidden, 2))
                features_by_level[level].insert(0, hidden)  # the shallowest features come first
        return [concat_channels_last(*features) for features in features_by_level]

    def _estimate_flows(self, source_features: list[Tensor], target_features: list[Tensor]) -> list[Tensor]:
        """Return the flow [B, 2, h, w] from the source to the target at each level, from fine to coarse."""
        flow = None
        flows: list[Tensor] = []
        for level in reversed(range(PYRAMID_LEVELS)):
            source, target = source_features[level], target_features[level]
            if flow is not None:
                flow = resize_flows(flow, source.shape[2:])
                target = warp_tensor(target, flow)
            predictor = self.flow_predictors[min(level, len(self.flow_predictors) - 1)]
            update = to_contiguous_float(predictor(concat_channels_last(source, target)))
            flow = update if flow is None else flow + update
            flows.insert(0, flow)
        return flows


def _build_pyramid(image: Tensor) -> list[Tensor]:
    pyramid = [image]
    while len(pyramid) < PYRAMID_LEVELS:
        pyramid.append(downsample_tensor(pyramid[-1], 2))
    return pyramid


def _decompose_frame(frame: Tensor, warped: Sequence[Tensor], flows: Tensor) -> FlowPrediction:
    """Express `frame` [B, 3, H, W] exactly as a blend of the keyframes `warped` by `flows`, plus a residual.

    The blend weight is a local least-squares fit. Detail above the network's resolution and the alpha channel then
    come from the keyframe that the decoder chose, instead of a ghosted average.
    """

    def compute_local_mean(tensor: Tensor) -> Tensor:
        return functional.avg_pool2d(tensor.mean(1, keepdim=True), MASK_WINDOW, 1, MASK_WINDOW // 2)

    with torch.no_grad():
        difference = warped[0] - warped[1]
        covariance = compute_local_mean((frame - (warped[0] + warped[1]) / 2) * difference)
        variance = compute_local_mean(difference.square())
        mask_logit = torch.logit(0.5 + covariance / (variance + MASK_REGULARIZATION), eps=1e-3)
    return FlowPrediction(flows, mask_logit, frame - torch.lerp(warped[1], warped[0], mask_logit.sigmoid()))
