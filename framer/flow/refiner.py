"""The network of the `draft` model: a small U-Net that refines a `DraftFrame` where that is uncertain."""

from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from framer.flow.compositing import Blend
from framer.flow.distance import Reference
from framer.flow.draft import DraftFrame, make_inpainted_blend
from framer.flow.layers import make_conv_relu, make_zero_conv
from framer.flow.refiner_inputs import (
    DISTANCE_CHANNEL,
    FEATURE_CHANNELS,
    REFERENCE_FEATURE_CHANNELS,
    SPEED_CHANNEL,
    UNCERTAINTY_CHANNEL,
    RefinerInputs,
    make_refiner_inputs,
)
from framer.flow.storage import (
    REFINER_FORMAT_VERSION,
    handle_load_errors,
    load_weights,
    read_network_metadata,
    save_network,
)
from framer.ops.tensors import resize_tensor, to_tensor

WIDTHS = (32, 48, 64, 96)
OUTPUT_CHANNELS = [4, 2, 1, 1]  # a flow update, a smoothing gate for each flow, a weight update, an inpainting gate
GATE_BIAS = 3.0  # subtracted from the gates' logits, so that an untrained network barely changes the draft


class RefinementUNet(nn.Module):
    """Corrects the flows and blend weights of a draft, and blurs the regions that it cannot resolve.

    Args:
        iterations: Above 1, the network also takes a reference frame, and reaches a frame in that many iterations.
    """

    def __init__(self, iterations: int = 1) -> None:
        super().__init__()
        self.iterations = iterations
        in_channels = FEATURE_CHANNELS + (REFERENCE_FEATURE_CHANNELS if iterations > 1 else 0)
        self.stem = make_conv_relu(in_channels, WIDTHS[0])
        self.down = nn.ModuleList(
            nn.Sequential(make_conv_relu(fine, coarse, stride=2), make_conv_relu(coarse, coarse))
            for fine, coarse in pairwise(WIDTHS)
        )
        # 1x1 convolutions that reduce a level's channel count to that of the next skip connection.
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(WIDTHS))
        self.up = nn.ModuleList(make_conv_relu(width, width) for width in WIDTHS[:-1])
        self.head = make_zero_conv(WIDTHS[0], sum(OUTPUT_CHANNELS), kernel_size=3)
        self.to(memory_format=torch.channels_last)

    def forward(self, inputs: RefinerInputs) -> Blend:
        """Refine a batch of drafts.

        Args:
            inputs: Tensors [B, C, H, W], with `features` at half that size.

        Returns:
            The refined blend, of size H x W.
        """
        uncertainty = inputs.features[:, UNCERTAINTY_CHANNEL, None]
        distance = inputs.features[:, DISTANCE_CHANNEL, None]
        speed = inputs.features[:, SPEED_CHANNEL, None]
        output = 0.25 * self._run_unet(inputs.features).float()
        flow_update, smoothing_logit, weight_logit, inpainting_logit = output.split(OUTPUT_CHANNELS, dim=1)

        # The error of a flow grows with its length, so its update scales with the speed and the keyframe's distance.
        keyframe_distances = torch.cat([distance, distance, 1 - distance, 1 - distance], dim=1)
        flow_scale = (2 + 8 * speed.clamp(max=2)) * keyframe_distances
        corrections = [
            flow_update * flow_scale,
            (4 * smoothing_logit - GATE_BIAS).sigmoid(),
            weight_logit.tanh(),
            (4 * inpainting_logit - GATE_BIAS).sigmoid(),
        ]
        upsampled = resize_tensor(uncertainty * torch.cat(corrections, dim=1), inputs.start_weight.shape[2:])
        flow_update, smoothing_gate, weight_update, inpainting_gate = upsampled.split(OUTPUT_CHANNELS, dim=1)

        flows = torch.lerp(inputs.flows, inputs.smooth_flows, smoothing_gate[:, [0, 0, 1, 1]]) + flow_update
        weight_range = torch.where(weight_update >= 0, 1 - inputs.start_weight, inputs.start_weight)
        start_weight = inputs.start_weight + weight_update * weight_range  # stays in [0, 1]
        holes = inputs.holes + inpainting_gate * (1 - inputs.holes)
        return make_inpainted_blend(flows, start_weight, holes, inputs.inpainted, inputs.gain)

    def _run_unet(self, features: Tensor) -> Tensor:
        skips = [self.stem(features)]
        for down in self.down:
            skips.append(down(skips[-1]))
        hidden = skips.pop()
        for level, skip in reversed(list(enumerate(skips))):
            upsampled = functional.interpolate(self.narrow[level](hidden), skip.shape[2:])
            hidden = self.up[level](skip + upsampled)
        return self.head(hidden)

    def refine_draft(self, draft: DraftFrame, reference: Reference | None = None) -> Blend:
        """Refine one draft on the CPU. `reference` has arrays of the draft's size, and is for `iterations` above 1."""
        if not draft.uncertainty.any():
            return draft.to_blend()
        *maps, features = make_refiner_inputs(draft, reference)
        channels_last_features = torch.from_numpy(features)[None].permute(0, 3, 1, 2)
        inputs = RefinerInputs._make([*map(to_tensor, maps), channels_last_features])
        with torch.inference_mode():
            return self(inputs)

    def save_weights(self, file: Path) -> None:
        save_network(self, file, {"version": REFINER_FORMAT_VERSION, "iterations": self.iterations})

    @classmethod
    def from_file(cls, file: Path) -> Self:
        """Load a file from `save_weights`, in evaluation mode."""
        with handle_load_errors(file):
            network = cls(read_network_metadata(file)["iterations"])
            load_weights(network, load_file(file))
        return network.eval()
