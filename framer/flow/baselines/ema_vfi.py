"""EMA-VFI (Zhang et al., 2023): inter-frame attention extracts appearance and motion features together.

Each keyframe attends to the other. The attended values are appearance features, and the attended positions are motion
features. Two heads predict the flows from both, and RIFE's U-Net adds a residual.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import (
    PREDICTION_FEATURE_CHANNELS,
    UNET_KEY_MAPPING,
    ResidualUNet,
    apply_update,
    compute_prediction_features,
    downscale_bilinear,
    make_conv_prelu,
)
from framer.flow.distance import Reference
from framer.flow.layers import concat_channels_last, to_contiguous_float
from framer.ops.tensors import resize_tensor

WINDOW_SIZE = 7
WINDOW_SHIFT = 3  # in every second block, as in the Swin Transformer
BLOCKS_PER_STAGE = 4
HEAD_COUNTS = (8, 16)  # at 1/8 and 1/16 size
MASKED_ATTENTION_BIAS = -100


class EncodedPair(NamedTuple):
    """The features have batch size 2B: first those of the start keyframes, and then those of the end keyframes."""

    images: tuple[Tensor, Tensor]
    appearance_features: Sequence[Tensor] = ()  # from full size to 1/16
    motion_features: Sequence[Tensor] = ()  # at 1/8 and 1/16 size


class ShiftedWindows:
    """The partition of a feature map into attention windows, after padding on all sides and a cyclic `shift`."""

    def __init__(self, height: int, width: int, shift: int, device: torch.device) -> None:
        self.size = (height, width)
        self.shift = shift
        self.padding = [(-side % WINDOW_SIZE // 2, (-side % WINDOW_SIZE + 1) // 2) for side in self.size]

        # Tokens attend only within their region. Each axis has up to 6, from the padding and the cyclic shift.
        axis_regions = []
        for side, (leading, trailing) in zip(self.size, self.padding, strict=True):
            index = torch.arange(leading + side + trailing, device=device)
            # The padding is marked at its position before the shift. The authors' code has this bug, and their
            # weights were trained with it.
            padding_region = (index >= leading).int() + (index >= leading + side).int()
            is_wrapped = (index >= len(index) - shift).int()
            axis_regions.append(2 * padding_region + is_wrapped)
        row_regions, column_regions = axis_regions
        region_map = 6 * row_regions[:, None] + column_regions
        regions = self._split_windows(region_map[None, :, :, None])[0]
        self.attention_bias = torch.where(regions == regions.mT, 0.0, MASKED_ATTENTION_BIAS)[None, :, None]

    def partition_tokens(self, tokens: Tensor) -> Tensor:
        """Convert [B, H, W, C] to [B, windows, WINDOW_SIZE ** 2, C]."""
        vertical_padding, horizontal_padding = self.padding
        padded = functional.pad(tokens, (0, 0, *horizontal_padding, *vertical_padding))
        return self._split_windows(padded.roll((-self.shift, -self.shift), dims=(1, 2)))

    def merge_windows(self, windows: Tensor) -> Tensor:
        """The inverse of `partition_tokens`."""
        height, width = self.size
        (top, bottom), (left, _) = self.padding
        row_count = (top + height + bottom) // WINDOW_SIZE
        shifted = rearrange(windows, "b (h w) (y x) c -> b (h y) (w x) c", h=row_count, y=WINDOW_SIZE)
        padded = shifted.roll((self.shift, self.shift), dims=(1, 2))
        return padded[:, top : top + height, left : left + width]

    @staticmethod
    def _split_windows(tokens: Tensor) -> Tensor:
        return rearrange(tokens, "b (h y) (w x) c -> b (h w) (y x) c", y=WINDOW_SIZE, x=WINDOW_SIZE)


class InterFrameAttentionBlock(nn.Module):
    """Windowed cross-attention between the keyframes, followed by an MLP with a depthwise convolution."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        motion_width = width // BLOCKS_PER_STAGE
        mlp_width = 4 * width
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.position_embedding = nn.Linear(2, motion_width)
        self.motion_proj = nn.Linear(motion_width, motion_width)
        self.mlp_in = nn.Linear(width, mlp_width)
        self.mlp_out = nn.Linear(mlp_width, width)
        self.mlp_depthwise = nn.Conv2d(mlp_width, mlp_width, 3, padding=1, groups=mlp_width)

    def forward(self, tokens: Tensor, coordinates: Tensor, windows: ShiftedWindows) -> tuple[Tensor, Tensor]:
        """Attend from each keyframe to the other.

        Args:
            tokens: [2B, h, w, width], with the start keyframes in the first half of the batch.
            coordinates: The (x, y) of each token [1, h, w, 2], in [-1, 1].
            windows: The partition into attention windows.

        Returns:
            The new tokens, and motion features [2B, h, w, width / BLOCKS_PER_STAGE].
        """
        normalized = self.norm1(windows.partition_tokens(tokens))
        positions = self.position_embedding(windows.partition_tokens(coordinates))
        other_keyframe = normalized.roll(len(normalized) // 2, dims=0)
        keys, values = map(self._split_heads, self.kv(other_keyframe).chunk(2, dim=-1))
        queries = self._split_heads(self.q(normalized))
        attention = (queries @ keys.mT / keys.shape[-1] ** 0.5 + windows.attention_bias).softmax(-1)

        attended_values = self._merge_heads(attention @ values)
        attended_positions = self._merge_heads(attention @ self._split_heads(positions))
        motion_features = windows.merge_windows(self.motion_proj(attended_positions - positions))
        tokens = windows.merge_windows(normalized + self.proj(attended_values))

        hidden = self.mlp_in(self.norm2(tokens))
        hidden = self.mlp_depthwise(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return tokens + self.mlp_out(functional.gelu(hidden)), motion_features

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.head_count, -1)).transpose(2, 3)

    @staticmethod
    def _merge_heads(tokens: Tensor) -> Tensor:
        return tokens.transpose(2, 3).flatten(3)


class TransformerStage(nn.Module):
    def __init__(self, embed: nn.Module, width: int, head_count: int) -> None:
        super().__init__()
        self.embed = embed
        self.input_norm = nn.LayerNorm(width)
        self.output_norm = nn.LayerNorm(width, eps=1e-6)
        self.blocks = nn.ModuleList(InterFrameAttentionBlock(width, head_count) for _ in range(BLOCKS_PER_STAGE))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map both keyframes' `features` [2B, C, H, W] to appearance and motion features, each [2B, width, h, w]."""
        tokens = self.input_norm(self.embed(features).permute(0, 2, 3, 1))
        height, width = tokens.shape[1:3]
        x = torch.linspace(-1, 1, width, device=tokens.device)
        y = torch.linspace(-1, 1, height, device=tokens.device)
        coordinates = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)[None]
        motion_features = []
        for index, block in enumerate(self.blocks):
            windows = ShiftedWindows(height, width, WINDOW_SHIFT if index % 2 else 0, tokens.device)
            tokens, block_motion = block(tokens, coordinates, windows)
            motion_features.append(block_motion)
        appearance = self.output_norm(tokens).permute(0, 3, 1, 2)
        return appearance, torch.cat(motion_features, dim=-1).permute(0, 3, 1, 2)


class EmaVfi(BaselineNetwork):
    size_multiple = 32
    ignored_keys = ("attn_mask", "HW")
    key_mapping: ClassVar = {
        **{f"feature_bone.block{level + 1}.conv": f"convolutions.{level}" for level in range(3)},
        **{f"feature_bone.patch_embed{level + 2}": f"downsamplers.{level}" for level in range(2)},
        "feature_bone.patch_embed4.layers": "cross_scale_convs",
        **{f"feature_bone.patch_embed{stage + 4}.proj": f"stages.{stage}.embed" for stage in range(2)},
        **{f"feature_bone.patch_embed{stage + 4}.norm": f"stages.{stage}.input_norm" for stage in range(2)},
        **{f"feature_bone.block{stage + 4}": f"stages.{stage}.blocks" for stage in range(2)},
        **{f"feature_bone.norm{stage + 4}": f"stages.{stage}.output_norm" for stage in range(2)},
        **{f"attn.{name}": name for name in ("q", "kv", "proj", "motion_proj")},
        "attn.cor_embed": "position_embedding",
        "mlp.fc1": "mlp_in",
        "mlp.dwconv.dwconv": "mlp_depthwise",
        "mlp.fc2": "mlp_out",
        **{f"block.{level}.conv": f"heads.{level}" for level in range(2)},
        **UNET_KEY_MAPPING,
    }

    def build_layers(self) -> None:
        base_width = self.scale_width(32, multiple=4)
        widths = [base_width * 2**level for level in range(5)]
        image_channels = 7 if self.uses_reference else 3  # a keyframe, and the reference's frame and distance map
        self.convolutions = nn.ModuleList(
            nn.Sequential(*make_conv_prelu(in_channels, width), *make_conv_prelu(width, width))
            for in_channels, width in zip([image_channels, *widths[1:3]], widths[:3], strict=True)
        )
        self.downsamplers = nn.ModuleList(make_conv_prelu(*channels, stride=2) for channels in pairwise(widths[:3]))
        # Cross-scale patch embedding to 1/8 size. A larger stride gets more dilations, so that no pixel is skipped.
        self.cross_scale_convs = nn.ModuleList(
            nn.Conv2d(widths[level], base_width, 3, stride, padding=dilation, dilation=dilation)
            for level, stride in ((2, 2), (1, 4), (0, 8))
            for dilation in range(1, stride // 2 + 1)
        )
        patch_embeddings = (
            nn.Conv2d(len(self.cross_scale_convs) * base_width, widths[3], 1),
            nn.Conv2d(widths[3], widths[4], 3, stride=2, padding=1),
        )
        self.stages = nn.ModuleList(map(TransformerStage, patch_embeddings, widths[3:], HEAD_COUNTS))

        # A head takes four feature maps after a 4x pixel shuffle, and both images. The second also takes the first's
        # prediction.
        head_channels = (widths[4] // 4 + 6, widths[3] // 4 + 6 + PREDICTION_FEATURE_CHANNELS)
        head_width = 4 * base_width
        self.heads = nn.ModuleList(
            nn.Sequential(
                make_conv_prelu(in_channels, head_width),
                make_conv_prelu(head_width, head_width),
                make_conv_prelu(head_width, 5),
            )
            for in_channels in head_channels
        )
        self.refiner = ResidualUNet(context_channels=widths, widths=[2 * width for width in widths])

    def encode_pair(self, start: Tensor, end: Tensor) -> EncodedPair:
        if self.uses_reference:  # the reference is an input of the encoder, so frames share no work
            return EncodedPair((start, end))
        return self._extract_features((start, end), torch.cat([start, end]))

    def decode_flow(self, pair: EncodedPair, distance: Tensor, reference: Reference | None) -> list[FlowPrediction]:
        start, end = images = pair.images
        if reference is not None:
            start_inputs = concat_channels_last(start, reference.frame, reference.distance)
            end_inputs = concat_channels_last(end, reference.frame, 1 - reference.distance)
            pair = self._extract_features(images, torch.cat([start_inputs, end_inputs]))

        predictions = []
        prediction = None
        for head, level, scale in zip(self.heads, (-1, -2), (4, 2), strict=True):
            forward_motion, backward_motion = pair.motion_features[level].chunk(2)
            level_distance = resize_tensor(distance, forward_motion.shape[2:])
            features = concat_channels_last(
                level_distance * forward_motion,
                (1 - level_distance) * backward_motion,
                *pair.appearance_features[level].chunk(2),
            )
            inputs = [functional.pixel_shuffle(functional.pixel_shuffle(features, 2), 2)]
            inputs += [downscale_bilinear(image, scale) for image in images]
            if prediction is not None:
                inputs += compute_prediction_features(images, prediction, scale)
            prediction = apply_update(prediction, head(concat_channels_last(*inputs)), scale, distance.shape[2:])
            predictions.append(prediction)

        context = [to_contiguous_float(features).chunk(2) for features in pair.appearance_features]
        return [*predictions, self.refiner(images, context, prediction)]

    def _extract_features(self, images: tuple[Tensor, Tensor], inputs: Tensor) -> EncodedPair:
        """Run the encoder on the `inputs` [2B, C, H, W] of both keyframes."""
        appearance_features = [self.convolutions[0](concat_channels_last(inputs))]
        for downsampler, convolutions in zip(self.downsamplers, self.convolutions[1:], strict=True):
            appearance_features.append(convolutions(downsampler(appearance_features[-1])))

        features_by_width = {features.shape[1]: features for features in appearance_features}
        features = concat_channels_last(*(conv(features_by_width[conv.in_channels]) for conv in self.cross_scale_convs))
        motion_features = []
        for stage in self.stages:
            features, stage_motion = stage(features)
            appearance_features.append(features)
            motion_features.append(stage_motion)
        return EncodedPair(images, appearance_features, motion_features)
