"""The encoder half of the forward pass, which the UNet and the ControlNet share."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor, nn


@dataclass(frozen=True)
class BlockInputs:
    """The arguments that each of diffusers' spatio-temporal blocks takes in addition to its hidden states."""

    time_embedding: Tensor  # [B * T, E]
    encoder_hidden_states: Tensor  # [B * T, 2, D]
    image_only_indicator: Tensor  # [B, T], all zeros

    def run_block(self, block: nn.Module, hidden_states: Tensor, **kwargs: Any) -> Any:
        """Call `block` on `hidden_states` [B * T, C, h, w], and return its output."""
        if getattr(block, "has_cross_attention", False):
            kwargs["encoder_hidden_states"] = self.encoder_hidden_states
        return block(
            hidden_states=hidden_states,
            temb=self.time_embedding,
            image_only_indicator=self.image_only_indicator,
            **kwargs,
        )


def run_unet_encoder(
    network: Any,
    sample: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    added_time_ids: Tensor,
    controlnet_cond: Tensor | None = None,
) -> tuple[list[Tensor], Tensor, BlockInputs]:
    """Run the embeddings, the down blocks and the middle block of `network`.

    Args:
        network: The UNet or the ControlNet.
        sample: [B, T, 9, h, w], from `make_unet_input`.
        timestep: A scalar or [B], c_noise.
        encoder_hidden_states: [B, 2, D], the CLIP embeddings of the keyframes.
        added_time_ids: [B, 3], SVD's micro-conditioning.
        controlnet_cond: [B or 1, T, C, h, w], which is added to the output of `conv_in`; or None.

    Returns:
        The skip connections and the middle block's output, each [B * T, C_i, h_i, w_i], and the up blocks' inputs.
    """
    batch_size, frame_count = sample.shape[:2]
    timestep_features = network.time_proj(timestep.expand(batch_size)).to(sample.dtype)
    added_features = network.add_time_proj(added_time_ids.flatten())
    added_features = rearrange(added_features, "(b ids) d -> b (ids d)", b=batch_size).to(sample.dtype)
    time_embedding = network.time_embedding(timestep_features) + network.add_embedding(added_features)
    inputs = BlockInputs(
        time_embedding=repeat(time_embedding, "b d -> (b t) d", t=frame_count),
        encoder_hidden_states=repeat(encoder_hidden_states, "b tokens d -> (b t) tokens d", t=frame_count),
        image_only_indicator=torch.zeros(batch_size, frame_count, dtype=sample.dtype, device=sample.device),
    )

    hidden_states = network.conv_in(sample.flatten(0, 1))
    if controlnet_cond is not None:
        hidden_states = (hidden_states.unflatten(0, (batch_size, frame_count)) + controlnet_cond).flatten(0, 1)
    skips = [hidden_states]
    for block in network.down_blocks:
        hidden_states, block_skips = inputs.run_block(block, hidden_states)
        skips += block_skips
    return skips, inputs.run_block(network.mid_block, hidden_states), inputs
