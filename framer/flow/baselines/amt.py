"""AMT-S (Li et al., 2023): IFRNet with lookups in an all-pairs cost volume, and a frame fused from three candidates."""

from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.baselines.base import FlowPrediction
from framer.flow.baselines.ifrnet import EncodedPair, IfrNet
from framer.flow.layers import concat_channels_last, to_contiguous_float
from framer.ops.tensors import compute_sampling_coordinates, resize_flows, resize_tensor, warp_pair

CORRELATION_LEVELS = 4  # of the cost volume pyramid
LOOKUP_RADIUS = 3  # of the window that is read from each level
MAX_CHUNK_ELEMENTS = 2**22  # of the cost volume at a time: all of it would take 8 GB at 1080p
NEGATIVE_SLOPE = 0.1


def _apply_instance_norm(features: Tensor) -> Tensor:
    return functional.group_norm(features, num_groups=features.shape[1])


def _make_conv_leaky_relu(in_channels: int, out_channels: int, kernel_size: int = 3) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    return [convolution, nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)]


def _make_conv_pair(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        *_make_conv_leaky_relu(in_channels, hidden_channels), nn.Conv2d(hidden_channels, out_channels, 3, padding=1)
    )


class BottleneckBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.conv1 = nn.Conv2d(in_channels, out_channels // 4, 1)
        self.conv2 = nn.Conv2d(out_channels // 4, out_channels // 4, 3, stride, padding=1)
        self.conv3 = nn.Conv2d(out_channels // 4, out_channels, 1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1) if stride > 1 else None

    def forward(self, features: Tensor) -> Tensor:
        """Map [B, in_channels, h, w] to [B, out_channels, h / stride, w / stride]."""
        hidden = features
        for convolution in (self.conv1, self.conv2, self.conv3):
            hidden = _apply_instance_norm(convolution(hidden)).relu()
        if self.shortcut is not None:
            # The input is sliced because the gradient of a narrow, strided 1x1 convolution crashes oneDNN on AVX2.
            features = _apply_instance_norm(self.shortcut(features[:, :, :: self.stride, :: self.stride]))
        return (hidden + features).relu()


class CorrelationEncoder(nn.Module):
    """RAFT's small feature encoder, whose output the cost volume correlates."""

    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3)
        self.stages = nn.Sequential(
            nn.Sequential(BottleneckBlock(width, width), BottleneckBlock(width, width)),
            nn.Sequential(BottleneckBlock(width, 2 * width, stride=2), BottleneckBlock(2 * width, 2 * width)),
            nn.Sequential(BottleneckBlock(2 * width, 3 * width, stride=2), BottleneckBlock(3 * width, 3 * width)),
        )
        self.conv2 = nn.Conv2d(3 * width, out_channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map a mean-subtracted image [B, 3, H, W] to features [B, out_channels, H/8, W/8]."""
        hidden = _apply_instance_norm(self.conv1(image)).relu()
        return self.conv2(self.stages(hidden))


def sample_cost_volume(source: Tensor, target: Tensor, flow: Tensor) -> Tensor:
    """RAFT's correlation lookup, computed in chunks so that the all-pairs cost volume is never stored.

    Args:
        source, target: Features [B, C, h, w].
        flow: [B, 2, h, w], from `source` to `target`, in pixels.

    Returns:
        [B, CORRELATION_LEVELS * 49, h, w]: the correlations in a 7x7 window around the flow's end, at each level.
    """
    steps = torch.arange(-LOOKUP_RADIUS, LOOKUP_RADIUS + 1.0, device=flow.device)
    window = torch.cartesian_prod(steps, steps)
    centers = torch.stack(compute_sampling_coordinates(flow), dim=-1).flatten(1, 2)[:, :, None]  # [B, h * w, 1, 2]
    queries = source.flatten(2).mT / source.shape[1] ** 0.5
    levels = []
    for level in range(CORRELATION_LEVELS):
        height, width = target.shape[2:]
        coordinates = centers / 2**level + window
        grid = (2 * coordinates + 1) / flow.new_tensor([width, height]) - 1
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // (height * width))
        chunks = []
        for query_chunk, grid_chunk in zip(queries.split(chunk_size, 1), grid.split(chunk_size, 1), strict=True):
            cost_volume = (query_chunk @ target.flatten(2)).float().view(-1, 1, height, width)
            samples = functional.grid_sample(cost_volume, grid_chunk.flatten(0, 1)[:, None], align_corners=False)
            chunks.append(samples.view(*query_chunk.shape[:2], -1))
        levels.append(torch.cat(chunks, dim=1))
        # Correlation is linear, so pooling the features equals pooling the cost volume.
        target = functional.avg_pool2d(target, (min(2, height), min(2, width)))
    return rearrange(torch.cat(levels, dim=2), "b (h w) c -> b c h w", h=flow.shape[2])


class UpdateBlock(nn.Module):
    def __init__(self, feature_channels: int, widths: list[int]) -> None:
        super().__init__()
        correlation_width, flow_hidden_width, flow_width, fused_width, hidden_width = widths
        lookup_channels = 2 * CORRELATION_LEVELS * (2 * LOOKUP_RADIUS + 1) ** 2
        self.correlation_encoder = nn.Sequential(*_make_conv_leaky_relu(lookup_channels, correlation_width, 1))
        self.flow_encoder = nn.Sequential(
            *_make_conv_leaky_relu(4, flow_hidden_width, 7), *_make_conv_leaky_relu(flow_hidden_width, flow_width)
        )
        self.fusion = nn.Sequential(*_make_conv_leaky_relu(correlation_width + flow_width, fused_width))
        self.body = _make_conv_pair(fused_width + 4 + feature_channels, hidden_width, hidden_width)
        self.feature_head = _make_conv_pair(hidden_width, hidden_width, feature_channels)
        self.flow_head = _make_conv_pair(hidden_width, hidden_width, 4)

    def forward(self, correlations: Tensor, flows: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Predict updates of `flows` [B, 4, h, w] and `features` [B, C, h, w] from both directions' `correlations`."""
        fused = self.fusion(concat_channels_last(self.correlation_encoder(correlations), self.flow_encoder(flows)))
        hidden = self.body(concat_channels_last(fused, flows, features))
        return to_contiguous_float(self.flow_head(hidden)), self.feature_head(hidden)


class Amt(IfrNet):
    widths = (20, 32, 44, 56)
    candidate_count = 3
    key_mapping: ClassVar = {
        **IfrNet.key_mapping,
        **{f"layer{stage + 1}": f"stages.{stage}" for stage in range(3)},
        **{f"update{4 - level}": f"updates.{level}" for level in range(3)},
        "feat_encoder": "correlation_encoder",
        "downsample.0": "shortcut",
        "comb_block": "merge",
        "convc1": "correlation_encoder.0",
        "convf1": "flow_encoder.0",
        "convf2": "flow_encoder.2",
        "conv": "fusion.0",
        "gru": "body",
        "feat_head": "feature_head",
    }

    def build_layers(self) -> None:
        super().build_layers()
        self.correlation_encoder = CorrelationEncoder(self.scale_width(32, multiple=4), self.scale_width(84))
        update_widths = [self.scale_width(width) for width in (64, 40, 20, 68, 76)]
        self.updates = nn.ModuleList(
            UpdateBlock(self.scale_width(width), update_widths) for width in reversed(self.widths[:3])
        )
        candidate_channels = 3 * self.candidate_count
        self.merge = nn.Sequential(
            nn.Conv2d(candidate_channels, 2 * candidate_channels, 3, padding=1),
            nn.PReLU(2 * candidate_channels),
            nn.Conv2d(2 * candidate_channels, 3, 3, padding=1),
        )

    def encode_pair(self, start: Tensor, end: Tensor) -> EncodedPair:
        pair = super().encode_pair(start, end)
        features = [self.correlation_encoder(concat_channels_last(image - pair.mean)) for image in pair.images]
        return pair._replace(correlation_features=features)

    def refine_level(
        self, pair: EncodedPair, level: int, flows: Tensor, features: Tensor, distance: Tensor
    ) -> tuple[Tensor, Tensor]:
        start_features, end_features = pair.correlation_features
        size = flows.shape[2:]
        lookup_size = start_features.shape[2:]
        lookup_flows = resize_flows(flows, lookup_size)
        distance = resize_tensor(distance, lookup_size)

        # The bilateral flows are rescaled to flows between the keyframes, as in the authors' code.
        flow_to_start, flow_to_end = lookup_flows.split(2, dim=1)
        forward_flow = flow_to_end / (distance + 1e-6)
        backward_flow = flow_to_start / (1 - distance + 1e-6)
        correlations = concat_channels_last(
            sample_cost_volume(start_features, end_features, forward_flow),
            sample_cost_volume(end_features, start_features, backward_flow),
        )
        flow_update, feature_update = self.updates[level](
            correlations, lookup_flows, resize_tensor(features, lookup_size)
        )
        return flows + resize_flows(flow_update, size), features + resize_tensor(feature_update, size)

    def make_final_prediction(self, pair: EncodedPair, flows: Tensor, output: Tensor) -> FlowPrediction:
        """Fuse the candidate frames, and express the result as their mean flows and mask plus a residual."""
        parts = output.split([self.candidate_count * channels for channels in (2, 2, 1, 3)], dim=1)
        start_updates, end_updates, mask_logits, residuals = (
            part.unflatten(1, (self.candidate_count, -1)) for part in parts
        )
        candidate_flows = flows[:, None] + torch.cat([start_updates, end_updates], dim=2)

        def blend_keyframes(flows: Tensor, mask_logit: Tensor) -> Tensor:
            warped_start, warped_end = warp_pair(pair.images, flows)
            return torch.lerp(warped_end, warped_start, mask_logit.sigmoid())

        blended = list(map(blend_keyframes, candidate_flows.unbind(1), mask_logits.unbind(1)))
        candidates = torch.stack(blended, dim=1) + residuals
        frame = candidates.mean(1) + self.merge(concat_channels_last(*candidates.unbind(1)))
        mean_flows = candidate_flows.mean(1)
        mean_mask_logit = mask_logits.mean(1)
        return FlowPrediction(mean_flows, mean_mask_logit, frame - blend_keyframes(mean_flows, mean_mask_logit))
