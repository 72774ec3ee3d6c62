"""Initialization of the diffusion networks, and the choice of the parameters that each stage trains."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import UNetSpatioTemporalConditionModel
from diffusers.models.resnet import SpatioTemporalResBlock
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from einops import repeat
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from framer.diffusion.conditions import check_condition_names
from framer.diffusion.repository import ModelRepository
from framer.diffusion.svd.checkpoint import (
    build_network,
    find_network_files,
    list_weight_files,
    load_network,
)
from framer.diffusion.svd.conditioning import Conditioning, make_unet_input
from framer.diffusion.svd.controlnet import EMBEDDING_CHANNELS, TrajectoryControlNet
from framer.diffusion.svd.unet import FramerUNet
from framer.training.config import TrainConfig
from framer.utils.errors import FramerError, check_number, format_error

# Substrings of the names of the UNet parameters that stage 1 trains.
STAGE_1_PARAMETERS = ("conv_in.", "mask_token", ".temporal_transformer_blocks.")
# Substrings of the names of the last layer of each residual branch, and of the UNet itself.
OUTPUT_LAYER_PARAMETERS = (".conv2.", ".proj_out.", "conv_out.")
SVD_IN_CHANNELS = 8  # Framer adds one, for the keyframe mask


class DenoisingNetwork(nn.Module):
    """The UNet and an optional ControlNet, as one module for DDP and FSDP to wrap.

    It is the network of equation 1 of the paper without the ControlNet, and that of equation 2 with it.
    """

    _no_split_modules = ("SpatioTemporalResBlock", "TransformerSpatioTemporalModel")  # the units that FSDP shards

    def __init__(self, unet: FramerUNet, controlnet: TrajectoryControlNet | None) -> None:
        super().__init__()
        self.unet = unet
        self.controlnet = controlnet

    def forward(
        self,
        scaled_latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        control_maps: Mapping[str, Tensor],
        control_scale: Tensor,
    ) -> Tensor:
        """Run the networks once.

        Args:
            scaled_latents: [B, T, 4, h, w], the noisy latents times the preconditioning factor `c_in`.
            timestep: [B], the preconditioned noise level `c_noise`.
            conditioning: The latents and CLIP embeddings of both keyframes.
            control_maps: [B, T, C, H, W] in [0, 255], by condition name. Without any, the ControlNet is skipped.
            control_scale: [B], the factor of the ControlNet's residuals.

        Returns:
            [B, T, 4, h, w], the UNet's raw output, before `c_out` and `c_skip` are applied.
        """
        sample = make_unet_input(scaled_latents, conditioning.keyframe_latents, self.unet.mask_token)
        inputs = (sample, timestep, conditioning.encoder_hidden_states, conditioning.added_time_ids)
        residuals = None
        if self.controlnet is not None and control_maps:
            residuals = self.controlnet(*inputs, self.controlnet.embed_maps(control_maps))
            per_frame_scale = repeat(control_scale, "b -> (b t) 1 1 1", t=scaled_latents.shape[1])
            residuals = [residual * per_frame_scale.to(residual) for residual in residuals]
        return self.unet(*inputs, residuals).sample

    def call_unsharded[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`, which uses the submodules directly.

        If this method is registered with `register_fsdp_forward_method`, FSDP gathers the parameters for the call.
        """
        return function()


def _get_section(config: TrainConfig, name: str) -> dict[str, Any]:
    """Return `architecture.NAME`. A section that is missing or null is empty."""
    section = config.architecture.get(name)
    if not isinstance(section, dict | None):
        raise FramerError(f"architecture.{name} must be a mapping of keys to values, got {section!r}")
    return section or {}


def initialize_unet(config: TrainConfig) -> FramerUNet:
    """Return the float32 UNet of `config.init`, in which only the parameters that the stage trains require grad."""
    if config.init is None:
        if config.stage != "unet":
            raise FramerError(
                f"stage={config.stage} requires init to be a stage 1 model or another Framer checkpoint, got null"
            )
        return _make_random_unet(config)

    files = find_network_files(ModelRepository(config.init, "init"), "unet", torch.float32)
    is_svd = files.config is not None and files.read_config().get("in_channels") == SVD_IN_CHANNELS
    if not is_svd:
        unet = load_network("unet", files, torch.float32, "cpu")
    elif config.stage == "unet":
        svd_unet = load_network("unet", files, torch.float32, "cpu", UNetSpatioTemporalConditionModel)
        unet = _convert_svd_unet(svd_unet)
    else:
        raise FramerError(f"init={config.init} is SVD, which has no end-frame conditioning: train stage 1 on it first")

    for name, parameter in unet.named_parameters():
        is_stage_1_parameter = any(substring in name for substring in STAGE_1_PARAMETERS)
        parameter.requires_grad_(config.stage == "unet" and is_stage_1_parameter)
    return unet


def _make_random_unet(config: TrainConfig) -> FramerUNet:
    """Return a fully trainable UNet. Zero-initializing each residual branch makes it converge much faster."""
    section = _get_section(config, "unet")
    if unknown_keys := section.keys() - inspect.signature(FramerUNet.__init__).parameters.keys():
        raise FramerError(f"architecture has an unknown key: architecture.unet.{min(map(str, unknown_keys))}")
    try:
        unet = FramerUNet(**section)
    except Exception as error:  # the constructor validates little, so an invalid value raises any type of error
        raise FramerError(f"architecture.unet is invalid: {format_error(error)}") from error
    for name, parameter in unet.named_parameters():
        if any(substring in name for substring in OUTPUT_LAYER_PARAMETERS):
            nn.init.zeros_(parameter)
    return unet


def _convert_svd_unet(svd_unet: UNetSpatioTemporalConditionModel) -> FramerUNet:
    """Add the mask's input channel and the mask token. Both are zero-initialized, so the output is unchanged."""
    with init_empty_weights():
        unet = build_network(FramerUNet, {**svd_unet.config, "in_channels": SVD_IN_CHANNELS + 1})
    new_weights = {
        "conv_in.weight": functional.pad(svd_unet.conv_in.weight, (0, 0, 0, 0, 0, 1)),
        "mask_token": torch.zeros(unet.mask_token.shape),
    }
    unet.load_state_dict(svd_unet.state_dict() | new_weights, assign=True)
    return unet


def initialize_controlnet(config: TrainConfig, unet: FramerUNet) -> TrajectoryControlNet:
    """Return the trained ControlNet of `config.init` if it has one, or else a copy of the encoder of `unet`.

    Only the stage "controlnet" changes a trained one's conditions, because no other stage trains the new embeddings.
    """
    section = _get_section(config, "controlnet")
    if "conditions" in section:
        check_condition_names("architecture.controlnet.conditions", section["conditions"])
    controlnet = None
    repository = None if config.init is None else ModelRepository(config.init, "init")
    if repository is not None and repository.find_file(*list_weight_files("controlnet", torch.float32)):
        files = find_network_files(repository, "controlnet", torch.float32)
        controlnet = load_network("controlnet", files, torch.float32, "cpu")
        section = {**controlnet.config, **section}
    if controlnet is None or controlnet.is_untrained():
        controlnet = TrajectoryControlNet.from_unet(unet, _get_embedding_channels(section))
    if "conditions" in section and (config.stage == "controlnet" or controlnet.is_untrained()):
        controlnet.set_conditions(section["conditions"])
    return controlnet.requires_grad_(True)


def _get_embedding_channels(section: Mapping[str, Any]) -> Sequence[int]:
    key = "conditioning_embedding_out_channels"
    channels = section.get(key, EMBEDDING_CHANNELS)
    if not (isinstance(channels, list | tuple) and channels):
        raise FramerError(f"architecture.controlnet.{key} must be a list of channel counts, got {channels!r}")
    for channel_count in channels:
        check_number(f"each entry of architecture.controlnet.{key}", channel_count, 1, integer=True)
    return channels


def enable_gradient_checkpointing(network: nn.Module) -> None:
    """Checkpoint every block. diffusers' own option omits the temporal attention, which has most of the activations."""
    for module in network.modules():
        if isinstance(module, SpatioTemporalResBlock | TransformerSpatioTemporalModel):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def cast_frozen_weights(network: nn.Module, dtype: torch.dtype) -> None:
    """Store frozen weights in `dtype`, to which autocast would convert them anyway. Trained weights stay float32."""
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d) and not module.weight.requires_grad:
            module.to(dtype)
