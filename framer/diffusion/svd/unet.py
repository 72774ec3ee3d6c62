"""SVD's UNet with end-frame conditioning and inputs for ControlNet residuals (section 3.1 of the paper)."""

from collections.abc import Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
from diffusers import UNetSpatioTemporalConditionModel
from torch import Tensor, nn

from framer.diffusion.svd.unet_encoder import run_unet_encoder


class UNetOutput(NamedTuple):
    sample: Tensor  # [B, T, 4, h, w], the v-prediction
    features: Tensor | None  # [B, T, C, h', w'], the output of the requested up block


class FramerUNet(UNetSpatioTemporalConditionModel):
    """The denoising network epsilon_theta of equation 1; with the ControlNet's residuals, that of equation 2.

    It adds one parameter to diffusers' model: `mask_token`, the learned condition of the intermediate frames.
    """

    # diffusers derives a model's config keys from the signature of its __init__.
    @wraps(UNetSpatioTemporalConditionModel.__init__)  # type: ignore[misc]
    def __init__(self, **config: Any) -> None:
        super().__init__(**{"in_channels": 9, **config})
        self.mask_token = nn.Parameter(torch.zeros(1, 1, self.config.out_channels, 1, 1))

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        added_time_ids: Tensor,
        residuals: Sequence[Tensor] | None = None,
        feature_block: int | None = None,
    ) -> UNetOutput:
        """Predict v for a batch of clips. The paper writes the loss in terms of the noise, but SVD predicts v.

        Args:
            sample: [B, T, 9, h, w], from `make_unet_input`.
            timestep: A scalar or [B], c_noise = log(sigma) / 4.
            encoder_hidden_states: [B, 2, D], the CLIP embeddings of the keyframes.
            added_time_ids: [B, 3], SVD's micro-conditioning.
            residuals: The ControlNet's outputs: one for each skip connection, then one for the middle block.
            feature_block: The index of the up block whose output autopilot tracks on (equations 3 and 4), or None.

        Returns:
            The prediction, and the features if `feature_block` is set.
        """
        skips, hidden_states, inputs = run_unet_encoder(self, sample, timestep, encoder_hidden_states, added_time_ids)
        if residuals is not None:
            skips = [skip + residual for skip, residual in zip(skips, residuals[:-1], strict=True)]
            hidden_states = hidden_states + residuals[-1]

        features = None
        for block in self.up_blocks:
            skip_count = len(block.resnets)
            hidden_states = inputs.run_block(block, hidden_states, res_hidden_states_tuple=tuple(skips[-skip_count:]))
            del skips[-skip_count:]
            if feature_block is not None and block is self.up_blocks[feature_block]:
                features = hidden_states.unflatten(0, sample.shape[:2])

        output = self.conv_out(self.conv_act(self.conv_norm_out(hidden_states)))
        return UNetOutput(output.unflatten(0, sample.shape[:2]), features)
