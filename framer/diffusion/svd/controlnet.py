"""The trajectory ControlNet (section 3.2 and equation 2 of the paper), which can take other conditions too."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Self

from accelerate import init_empty_weights
from diffusers import ConfigMixin, ModelMixin, UNetSpatioTemporalConditionModel
from diffusers.configuration_utils import register_to_config
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding, zero_module
from torch import Tensor, nn

from framer.diffusion.conditions import TRAJECTORIES, check_condition_names, get_condition
from framer.diffusion.svd.unet_encoder import run_unet_encoder

EMBEDDING_CHANNELS = (16, 32, 96, 256)
ENCODER_MODULES = (
    "conv_in",
    "time_proj",
    "time_embedding",
    "add_time_proj",
    "add_embedding",
    "down_blocks",
    "mid_block",
)


class TrajectoryControlNet(ModelMixin, ConfigMixin):
    """A copy of the UNet's encoder that also takes control maps. The defaults are the released model's.

    Each of `conditions` has an embedding of its own, and their outputs are summed. `conditioning_channels` is the
    number of copies of the trajectory heatmap that its embedding takes.
    """

    _supports_gradient_checkpointing = True

    @register_to_config
    def __init__(
        self,
        in_channels: int = 9,
        down_block_types: Sequence[str] = ("CrossAttnDownBlockSpatioTemporal",) * 3 + ("DownBlockSpatioTemporal",),
        block_out_channels: Sequence[int] = (320, 640, 1280, 1280),
        addition_time_embed_dim: int = 256,
        projection_class_embeddings_input_dim: int = 768,
        layers_per_block: int = 2,
        cross_attention_dim: int = 1024,
        transformer_layers_per_block: int = 1,
        num_attention_heads: Sequence[int] = (5, 10, 20, 20),
        conditioning_channels: int = 3,
        conditioning_embedding_out_channels: Sequence[int] = EMBEDDING_CHANNELS,
        conditions: Sequence[str] = (TRAJECTORIES,),
    ) -> None:
        super().__init__()
        check_condition_names("the ControlNet's conditions", conditions)
        unet = UNetSpatioTemporalConditionModel(
            in_channels=in_channels,
            down_block_types=down_block_types,
            up_block_types=["UpBlockSpatioTemporal"] * len(down_block_types),  # discarded, so the cheapest type
            block_out_channels=block_out_channels,
            addition_time_embed_dim=addition_time_embed_dim,
            projection_class_embeddings_input_dim=projection_class_embeddings_input_dim,
            layers_per_block=layers_per_block,
            cross_attention_dim=cross_attention_dim,
            transformer_layers_per_block=transformer_layers_per_block,
            num_attention_heads=num_attention_heads,
        )
        for name in ENCODER_MODULES:
            self.add_module(name, unet.get_submodule(name))
        self._add_control_layers()

    def _add_control_layers(self) -> None:
        """Add an embedding for each condition, and a zero convolution for each output."""
        config = self.config
        block_channels = config.block_out_channels
        for name in config.conditions:
            self._add_embedding(name)
        # One skip connection from conv_in, then one from each layer and each downsampler.
        skip_channels = [block_channels[0]]
        for channels in block_channels:
            skip_channels += [channels] * (config.layers_per_block + 1)
        skip_channels.pop()  # the last block has no downsampler
        self.controlnet_down_blocks = nn.ModuleList(_make_zero_conv(channels) for channels in skip_channels)
        self.controlnet_mid_block = _make_zero_conv(block_channels[-1])

    def _add_embedding(self, condition_name: str) -> None:
        """Add an embedding whose last convolution is zero-initialized."""
        config = self.config
        is_heatmap = condition_name == TRAJECTORIES
        in_channels = config.conditioning_channels if is_heatmap else get_condition(condition_name).channels
        embedding = ControlNetConditioningEmbedding(
            config.block_out_channels[0], in_channels, config.conditioning_embedding_out_channels
        )
        self.add_module(_get_embedding_name(condition_name), embedding)

    def set_conditions(self, names: Sequence[str]) -> None:
        """Change the conditions. The other weights are kept, and a new condition has no effect until it is trained."""
        for name in self.config.conditions:
            if name not in names:
                delattr(self, _get_embedding_name(name))
        for name in names:
            if name not in self.config.conditions:
                self._add_embedding(name)
        self.register_to_config(conditions=list(names))

    @classmethod
    def from_unet(cls, unet: UNetSpatioTemporalConditionModel, embedding_channels: Sequence[int] | None = None) -> Self:
        """Initialize from the encoder of `unet`. The zero convolutions make the initial residuals zero.

        Args:
            unet: The network whose config and encoder weights are copied.
            embedding_channels: The channels of a condition's embedding, one number for each resolution of the VAE.
        """
        shared_keys = inspect.signature(cls.__init__).parameters.keys() & unet.config.keys()
        with init_empty_weights():
            controlnet = cls(
                **{key: unet.config[key] for key in shared_keys},
                conditioning_embedding_out_channels=embedding_channels or EMBEDDING_CHANNELS,
            )
        for name in ENCODER_MODULES:
            controlnet.add_module(name, copy.deepcopy(unet.get_submodule(name)))
        controlnet._add_control_layers()
        return controlnet

    def is_untrained(self) -> bool:
        """Return whether the middle block's zero convolution is still zero, as it is before stage 2."""
        return not self.controlnet_mid_block.weight.any()

    def embed_maps(self, control_maps: Mapping[str, Tensor]) -> Tensor:
        """Return `controlnet_cond` [B, T, C, h, w]. This is separate from `forward` so that the result can be reused.

        Args:
            control_maps: [B, T, channels, H, W] from 0 to 255, by condition name. A missing one is all zeros.
        """
        any_map = next(iter(control_maps.values()))
        outputs = []
        for name in self.config.conditions:
            embedding = self.get_submodule(_get_embedding_name(name))
            control_map = control_maps[name] if name in control_maps else any_map.new_zeros(any_map[:, :, :1].shape)
            images = control_map.flatten(0, 1).to(self.dtype).expand(-1, embedding.conv_in.in_channels, -1, -1)
            outputs.append(embedding(images))
        return sum(outputs[1:], start=outputs[0]).unflatten(0, any_map.shape[:2])

    def embed_heatmap(self, heatmap: Tensor) -> Tensor:
        """Return `embed_maps` of the trajectory `heatmap` [B, T, H, W] alone."""
        return self.embed_maps({TRAJECTORIES: heatmap[:, :, None]})

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        added_time_ids: Tensor,
        controlnet_cond: Tensor,
        conditioning_scale: float = 1.0,
    ) -> list[Tensor]:
        """Compute the residuals through which c_traj of equation 2 enters the UNet.

        Args:
            sample: [B, T, 9, h, w], the UNet's input.
            timestep: A scalar or [B], c_noise = log(sigma) / 4.
            encoder_hidden_states: [B, 2, D], the CLIP embeddings of the keyframes.
            added_time_ids: [B, 3], SVD's micro-conditioning.
            controlnet_cond: [B or 1, T, C, h, w], from `embed_maps`. A batch of 1 serves both guidance branches.
            conditioning_scale: The factor on all residuals.

        Returns:
            One residual [B * T, C_i, h_i, w_i] for each skip connection, then one for the middle block.
        """
        skips, middle, _ = run_unet_encoder(
            self, sample, timestep, encoder_hidden_states, added_time_ids, controlnet_cond
        )
        zero_convs = [*self.controlnet_down_blocks, self.controlnet_mid_block]
        return [conditioning_scale * conv(states) for conv, states in zip(zero_convs, [*skips, middle], strict=True)]


def _get_embedding_name(condition_name: str) -> str:
    """Return the prefix of an embedding's stored tensors. That of the trajectories is the released checkpoint's."""
    suffix = "" if condition_name == TRAJECTORIES else f"_{condition_name}"
    return f"controlnet_cond_embedding{suffix}"


def _make_zero_conv(channels: int) -> nn.Conv2d:
    return zero_module(nn.Conv2d(channels, channels, kernel_size=1))
