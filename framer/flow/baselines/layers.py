"""Layers that several baselines share. Features may be in half precision; flows are always float32."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from framer.flow.baselines.base import FlowPrediction
from framer.flow.layers import concat_channels_last, to_contiguous_float
from framer.ops.tensors import resize_flows, resize_tensor, warp_pair

NEGATIVE_SLOPE = 0.2  # of the leaky ReLUs of RIFE 4 and FILM
PREDICTION_FEATURE_CHANNELS = 11  # see `compute_prediction_features`

# For `BaselineNetwork.key_mapping`: the released names of a `ResidualUNet`.
UNET_KEY_MAPPING = {
    "unet": "refiner",
    **{f"{direction}{level}": f"{direction}.{level}" for direction in ("down", "up") for level in range(4)},
    "conv1": "0",
    "conv2": "1",
}


def make_conv_prelu(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1), nn.PReLU(out_channels))


def make_conv_leaky_relu(in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    return nn.Sequential(convolution, nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))


def make_upsampling_conv(in_channels: int, out_channels: int) -> nn.ConvTranspose2d:
    """A transposed convolution that doubles the size."""
    return nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1)


def make_downsampling_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Two convolutions with a total stride of 2."""
    return nn.Sequential(
        make_conv_prelu(in_channels, out_channels, stride=2), make_conv_prelu(out_channels, out_channels)
    )


def make_stem(in_channels: int, out_channels: int) -> nn.Sequential:
    """Two convolutions with a total stride of 4."""
    return nn.Sequential(
        make_conv_prelu(in_channels, out_channels // 2, stride=2),
        make_conv_prelu(out_channels // 2, out_channels, stride=2),
    )


def downscale_bilinear(tensor: Tensor, scale: int) -> Tensor:
    """Divide the size by `scale` without antialiasing, as the released networks do."""
    return resize_tensor(tensor, (tensor.shape[2] // scale, tensor.shape[3] // scale))


def warp_and_downscale(images: Sequence[Tensor], flows: Tensor, scale: int) -> list[Tensor]:
    """Compute `warp_pair` followed by `downscale_bilinear`, but warp only the pixels that the latter reads.

    Those are the central 2x2 pixels of each block of `scale` x `scale` pixels.
    """
    if scale <= 2:
        return [downscale_bilinear(image, scale) for image in warp_pair(images, flows)]
    center = slice(scale // 2 - 1, scale // 2 + 1)
    blocks = flows.unflatten(3, (-1, scale)).unflatten(2, (-1, scale))  # [B, 4, rows, scale, columns, scale]
    center_flows = blocks[:, :, :, center, :, center].clone(memory_format=torch.contiguous_format)

    # Flows are relative to the pixel's position, so each must add the number of pixels that were dropped before it.
    row_count, column_count = blocks.shape[2], blocks.shape[4]
    row_offsets = center.start + (scale - 2) * torch.arange(row_count, device=flows.device)
    column_offsets = center.start + (scale - 2) * torch.arange(column_count, device=flows.device)
    center_flows[:, 0::2] += column_offsets[:, None]
    center_flows[:, 1::2] += row_offsets[:, None, None, None]
    warped = warp_pair(images, center_flows.flatten(4).flatten(2, 3))
    return [downscale_bilinear(image, 2) for image in warped]


def compute_prediction_features(images: Sequence[Tensor], prediction: FlowPrediction, scale: int) -> list[Tensor]:
    """Return the next block's view of `prediction` at 1/`scale` size: both warped images, the mask and the flows."""
    return [
        *warp_and_downscale(images, prediction.flows, scale),
        downscale_bilinear(prediction.mask_logit, scale),
        downscale_bilinear(prediction.flows, scale) / scale,
    ]


def apply_update(prediction: FlowPrediction | None, update: Tensor, scale: int, size: torch.Size) -> FlowPrediction:
    """Resize `update` [B, 5, h, w] to `size` and add it to `prediction`, if there is one.

    `update` has 4 channels of flows, in units of `scale` pixels, and a mask logit.
    """
    update = to_contiguous_float(update)
    flows = resize_tensor(update[:, :4] * scale, size)
    mask_logit = resize_tensor(update[:, 4:], size)
    if prediction is None:
        return FlowPrediction(flows, mask_logit)
    return FlowPrediction(prediction.flows + flows, prediction.mask_logit + mask_logit)


class ResidualUNet(nn.Module):
    """RIFE's RefineNet, which predicts a color residual from the keyframes and their warped context features.

    Args:
        context_channels: The channels of one keyframe's features at sizes 1, 1/2, 1/4, 1/8 and 1/16; 0 for none.
        widths: The channels of the U-Net at the same sizes.
    """

    def __init__(self, context_channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        hidden_channels = [6 + PREDICTION_FEATURE_CHANNELS, *widths[1:]]
        level_channels = [
            hidden + 2 * context for hidden, context in zip(hidden_channels, context_channels, strict=True)
        ]
        self.down = nn.ModuleList(map(make_downsampling_block, level_channels[:-1], widths[1:]))

        up_out_channels = widths[3::-1]
        up_in_channels = [level_channels[-1], *(2 * width for width in up_out_channels[:-1])]  # with skip connections
        self.up = nn.ModuleList(
            nn.Sequential(make_upsampling_conv(in_channels, out_channels), nn.PReLU(out_channels))
            for in_channels, out_channels in zip(up_in_channels, up_out_channels, strict=True)
        )
        self.conv = nn.Conv2d(widths[0], 3, 3, padding=1)

    def forward(
        self, images: Sequence[Tensor], context: Sequence[Sequence[Tensor]], prediction: FlowPrediction
    ) -> FlowPrediction:
        """Add a residual to `prediction`.

        Args:
            images: The start and end keyframes [B, 3, H, W] in [0, 1].
            context: At each of the five sizes, the features of both keyframes, or an empty sequence.
            prediction: The flows and mask, of size H x W.

        Returns:
            `prediction` with a residual [B, 3, H, W] in [-1, 1].
        """
        flows = prediction.flows
        warped_context: list[list[Tensor]] = []
        for features in context:
            if features:
                flows = resize_flows(flows, features[0].shape[2:])
                warped_context.append(warp_pair(features, flows))
            else:
                warped_context.append([])

        inputs = [*images, *compute_prediction_features(images, prediction, scale=1)]
        skips = []
        for down, warped in zip(self.down, warped_context[:-1], strict=True):
            inputs = [down(concat_channels_last(*inputs, *warped))]
            skips.append(inputs)

        (hidden,) = skips.pop()
        for up, skip in zip(self.up, [warped_context[-1], *reversed(skips)], strict=True):
            hidden = up(concat_channels_last(hidden, *skip))
        return prediction._replace(residual=2 * to_contiguous_float(self.conv(hidden)).sigmoid() - 1)
