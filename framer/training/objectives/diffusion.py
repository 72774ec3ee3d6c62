"""The denoising loss of Framer: equation 1 (stage 1, the UNet) and equation 2 (stage 2, the trajectory ControlNet).

`DiffusionObjective.compute_loss` implements both equations. The stage "unet" is configs/stage1.yaml, and
"controlnet" is configs/stage2.yaml.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from framer.data.clip_dataset import Batch, ClipDataset, get_entry_key
from framer.data.encoding import (
    Encoders,
    compute_encoder_fingerprint,
    resolve_training_base,
    sample_normal,
    sample_uniform,
)
from framer.diffusion.conditions import TRAJECTORIES, get_condition
from framer.diffusion.sampler import compute_preconditioning
from framer.diffusion.settings import Preset
from framer.diffusion.svd.base_model import SvdModel
from framer.diffusion.svd.checkpoint import SCHEDULER_FILE, find_network_files, load_scheduler, write_model_metadata
from framer.diffusion.svd.conditioning import Conditioning, make_added_time_ids
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.training.config import TrainConfig
from framer.training.networks import (
    DenoisingNetwork,
    cast_frozen_weights,
    enable_gradient_checkpointing,
    initialize_controlnet,
    initialize_unet,
)
from framer.training.objectives.base import Objective, Preview, make_sample_generators
from framer.utils.devices import resolve_training_dtype
from framer.utils.errors import FramerError


@dataclass(frozen=True)
class DiffusionBatch:
    """A batch after encoding and conditioning dropout."""

    latents: Tensor  # [B, T, 4, h, w], without noise
    conditioning: Conditioning  # the paper's z^0 and z^n, and the keyframes' CLIP embeddings
    control_maps: dict[str, Tensor]  # [B, T, C, H, W] by condition name, such as c_traj; empty without a ControlNet
    control_scale: Tensor  # [B]
    generators: list[torch.Generator]  # one per sample

    def denoise(self, network: nn.Module, noisy_latents: Tensor, sigma: Tensor) -> Tensor:
        """Estimate the clean latents, with the preconditioning of EDM (Karras et al., 2022).

        Args:
            network: A `DenoisingNetwork`.
            noisy_latents: [B, T, 4, h, w].
            sigma: [B, 1, 1, 1, 1], their noise level.

        Returns:
            [B, T, 4, h, w], float32.
        """
        factors = compute_preconditioning(sigma)
        timestep = factors.c_noise.flatten()
        scaled_latents = factors.c_in * noisy_latents
        output = network(scaled_latents, timestep, self.conditioning, self.control_maps, self.control_scale)
        return factors.c_skip * noisy_latents + factors.c_out * output.float()

    def add_noise(self, sigma: Tensor) -> Tensor:
        """Return the latents plus Gaussian noise with the standard deviation `sigma` [B, 1, 1, 1, 1]."""
        noise = sample_normal(self.latents.shape[1:], self.generators, self.latents.device)
        return SvdModel.noise_process.add_noise(self.latents, noise, sigma)

    def with_unconditional(self) -> Self:
        """Return the conditions of a doubled batch for classifier-free guidance, with the unconditional half first."""
        return replace(
            self,
            conditioning=self.conditioning.with_unconditional(),
            control_maps={name: torch.cat([maps, maps]) for name, maps in self.control_maps.items()},
            control_scale=self.control_scale.repeat(2),
        )


class DiffusionObjective(Objective):
    """Denoising score matching, for the stages "unet" (equation 1) and "controlnet" (equation 2)."""

    network: DenoisingNetwork

    def __init__(self, config: TrainConfig, dataset: ClipDataset, accelerator: Accelerator) -> None:
        self.config = config
        self.accelerator = accelerator
        self.size = dataset.size
        self.frame_count = dataset.frame_count
        self.dtype = resolve_training_dtype(accelerator.device, config.precision)
        self.base = resolve_training_base(config)
        # The export needs these. They are resolved now, so that a missing file fails before training and not after.
        self.scheduler = load_scheduler(self.base)
        self.base_files = {name: find_network_files(self.base, name, self.dtype) for name in Encoders._fields}
        uses_cache = bool(dataset.encoder_fingerprint)
        if uses_cache and dataset.encoder_fingerprint != compute_encoder_fingerprint(self.base):
            raise FramerError(
                f"data.path={config.data.path} was cached with other encoders than those of {self.base.name}: "
                "set data.cache=false"
            )

        self.network = self._initialize_network()
        self._check_architecture()
        self.condition_names = list(self.network.controlnet.config.conditions) if self.network.controlnet else []
        dataset.add_conditions([name for name in self.condition_names if name != TRAJECTORIES], accelerator.device)
        if accelerator.distributed_type != DistributedType.FSDP:  # FSDP shards the weights, and requires one dtype
            cast_frozen_weights(self.network, self.dtype)
        if config.gradient_checkpointing:
            enable_gradient_checkpointing(self.network)
        self.encoders = None if uses_cache else Encoders.load(self.base, self.dtype, accelerator.device)

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Compute equation 1 of the paper in stage 1, and equation 2 in stage 2.

            Equation 1:  L = E || eps - eps_theta(z_t; t, z^0, z^n) ||^2
            Equation 2:  L = E || eps - eps_theta^c(z_t; t, z^0, z^n, c_traj) ||^2

        z_t is the noisy video latent, z^0 and z^n are the keyframe latents, and c_traj is the trajectory heatmap. The
        paper writes the loss as noise prediction, but SVD uses EDM's parameterization with a log-normal noise level
        sigma. The loss is therefore computed on the denoised latents, which differs only in the weight of each sigma.

        Args:
            network: `self.network`, wrapped for distributed and mixed-precision training.
            batch: "seed" [B]; "tracks" [B, T, N, 2], in pixels; and either "frames", uint8 [B, T, H, W, 3], or the
                cached output of `Encoders.encode_clips`; and the cache entries of the other conditions.

        Returns:
            The mean loss of the batch, as a scalar.
        """
        inputs = self._encode_batch(batch)
        noise_config = self.config.noise
        standard_normal = sample_normal([1, 1, 1, 1], inputs.generators, inputs.latents.device)
        sigma = (noise_config.log_sigma_mean + noise_config.log_sigma_std * standard_normal).exp()
        noisy_latents = inputs.add_noise(sigma)
        denoised = inputs.denoise(network, noisy_latents, sigma)
        return SvdModel.noise_process.compute_loss(denoised, inputs.latents, sigma)

    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        # With cached latents, the encoders are loaded only for the duration of this call.
        encoders = self.encoders or Encoders.load(self.base, self.dtype, self.accelerator.device)
        pipeline = FramerPipeline(self.network.unet, self.network.controlnet, *encoders, self.scheduler)
        pipeline.set_progress_bar_config(disable=True)
        register_fsdp_forward_method(self.network, "call_unsharded")
        with torch.no_grad():
            return self.network.call_unsharded(lambda: [self._render_preview(pipeline, batch) for batch in batches])

    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write the layout of the released checkpoint, plus the base model's components so that it loads standalone."""
        network = self._initialize_network()  # reloaded, because the frozen weights in memory may be in bfloat16
        network.load_state_dict(weights, strict=False, assign=True)
        controlnet = network.controlnet or initialize_controlnet(self.config, network.unet)
        network.unet.save_pretrained(output_directory / "unet")
        controlnet.save_pretrained(output_directory / "controlnet")
        for name, files in self.base_files.items():
            (output_directory / name).mkdir()
            for file in filter(None, files):
                shutil.copyfile(file, output_directory / name / file.name)
        self.scheduler.save_pretrained(output_directory / Path(SCHEDULER_FILE).parent)
        write_model_metadata(output_directory, self.size, self.frame_count)

    def _initialize_network(self) -> DenoisingNetwork:
        unet = initialize_unet(self.config)
        controlnet = initialize_controlnet(self.config, unet) if self.config.stage == "controlnet" else None
        return DenoisingNetwork(unet, controlnet)

    def _check_architecture(self) -> None:
        """Raise unless the UNet matches the encoders, and the clip size and the embeddings match the strides."""
        vae_config = self.base_files["vae"].read_config()
        unet_config = self.network.unet.config
        latent_channels = vae_config.get("latent_channels", 4)
        required_values = {
            "in_channels": 2 * latent_channels + 1,
            "out_channels": latent_channels,
            "cross_attention_dim": self.base_files["image_encoder"].read_config()["projection_dim"],
            "projection_class_embeddings_input_dim": 3 * unet_config.addition_time_embed_dim,  # three time ids
        }
        for key, required_value in required_values.items():
            if np.any(np.not_equal(unet_config[key], required_value)):
                raise FramerError(
                    f"architecture.unet.{key} must be {required_value} for the inputs from {self.base.name}, "
                    f"got {unet_config[key]}"
                )
        vae_level_count = len(vae_config["block_out_channels"])
        stride = 2 ** (vae_level_count + len(self.network.unet.down_blocks) - 2)
        width, height = self.size
        if width % stride or height % stride:
            raise FramerError(f"the clip width and height must be multiples of {stride}, got {width}x{height}")
        if self.network.controlnet is not None:
            embedding_channels = self.network.controlnet.config.conditioning_embedding_out_channels
            if len(embedding_channels) != vae_level_count:
                raise FramerError(
                    f"architecture.controlnet.conditioning_embedding_out_channels must have {vae_level_count} entries, "
                    f"one per VAE level, got {list(embedding_channels)}"
                )

    def _encode_batch(self, batch: Batch) -> DiffusionBatch:
        generators = make_sample_generators(batch)
        if self.encoders is not None:
            batch = batch | self.encoders.encode_clips(batch["frames"], generators)
        latents = batch["latents"].float()
        control_maps = self._draw_control_maps(batch, generators)
        conditioning = self._make_conditioning(batch, generators, self.config.noise.dropout)
        control_scale = self._sample_control_scale(generators, latents.device)
        return DiffusionBatch(latents, conditioning, control_maps, control_scale, generators)

    def _draw_control_maps(self, batch: Batch, generators: list[torch.Generator]) -> dict[str, Tensor]:
        """Of several conditions, each sample keeps a uniformly drawn non-empty subset, so that each works alone."""
        width, height = self.size
        control_maps = {}
        for name in self.condition_names:
            entries = batch[get_entry_key(name)]
            control_maps[name] = torch.stack([get_condition(name).draw_map(entry, height, width) for entry in entries])
        if len(control_maps) > 1:
            subset_count = 2 ** len(control_maps) - 1
            subset_bits = 1 + (subset_count * sample_uniform(generators, batch["seed"].device)).long()
            for index, maps in enumerate(control_maps.values()):
                maps[(subset_bits >> index) % 2 == 0] = 0
        return control_maps

    def _sample_control_scale(self, generators: list[torch.Generator], device: torch.device) -> Tensor:
        return torch.ones(len(generators), device=device)

    def _make_conditioning(self, batch: Batch, generators: list[torch.Generator], dropout: float) -> Conditioning:
        """Apply conditioning dropout for classifier-free guidance.

        Each of three cases has the probability `dropout`: only the CLIP embeddings are set to zero, both conditions
        are, or only the keyframe latents are.
        """
        keyframe_latents = batch["ends"].float()
        clip_embeddings = batch["context"].float()
        uniform = sample_uniform(generators, keyframe_latents.device)
        keep_embeddings = uniform >= 2 * dropout
        keep_latents = (uniform < dropout) | (uniform >= 3 * dropout)
        return Conditioning(
            keyframe_latents=keyframe_latents * keep_latents.view(-1, 1, 1, 1, 1),
            encoder_hidden_states=clip_embeddings * keep_embeddings.view(-1, 1, 1),
            added_time_ids=make_added_time_ids(batch["noise_level"].float()),
        )

    def _get_preview_preset(self) -> Preset:
        return Preset(steps=self.config.validation.steps)

    def _render_preview(self, pipeline: FramerPipeline, batch: Batch) -> Preview:
        if "frames" in batch:
            ground_truth = batch["frames"][0].cpu().numpy()
        else:
            ground_truth = np.stack(pipeline.decode(batch["latents"].float())[0])
        tracks = batch["tracks"][0].cpu().numpy()
        is_always_visible = np.isfinite(tracks).all((0, 2))  # the pipeline accepts no occluded points
        control_tracks = tracks[:, is_always_visible & pipeline.supports_trajectory_control()]
        with self.accelerator.autocast():
            output = pipeline(
                ground_truth[0],
                ground_truth[-1],
                control_tracks.swapaxes(0, 1),
                autopilot=False,
                width=self.size[0],
                height=self.size[1],
                num_frames=len(ground_truth),
                preset=self._get_preview_preset(),
                generator=torch.Generator().manual_seed(self.config.seed),
                control_frames=list(ground_truth) if pipeline.supports_control_video() else None,
            )
        return Preview(ground_truth, np.stack(output.frames[0]), tracks)
