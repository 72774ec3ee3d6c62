"""The stages that train a LoRA adapter: "lora" for fine-tuning, and "distill" for sampling in four steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from framer.data.clip_dataset import Batch
from framer.data.encoding import sample_uniform
from framer.diffusion.lora import LoraWeights, add_trainable_lora
from framer.diffusion.sampler import get_final_latents, sample_dpmpp_2m
from framer.diffusion.settings import (
    AUTOPILOT_CONTROL_SCALE,
    DRAG_CONTROL_SCALE,
    MIN_SIGMA,
    PRESETS,
    TURBO_SIGMAS,
    Preset,
)
from framer.diffusion.svd.base_model import SvdModel
from framer.diffusion.svd.conditioning import Conditioning
from framer.training.networks import DenoisingNetwork, initialize_controlnet, initialize_unet
from framer.training.objectives.diffusion import DiffusionBatch, DiffusionObjective

# Each sample draws one of these, because an adapter is used without control, with autopilot and with drags.
CONTROL_SCALES = (0.0, AUTOPILOT_CONTROL_SCALE, DRAG_CONTROL_SCALE, DRAG_CONTROL_SCALE)


class LoraObjective(DiffusionObjective):
    """The loss of equations 1 and 2, optimized over a LoRA adapter on the UNet. All other weights are frozen."""

    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write only the adapter, in float16."""
        half_weights = {name: tensor.half() for name, tensor in weights.items()}
        adapter = LoraWeights.from_tensors(half_weights, distilled=self.config.stage == "distill")
        adapter.write(output_directory)

    def _initialize_network(self) -> DenoisingNetwork:
        unet = initialize_unet(self.config)
        controlnet = initialize_controlnet(self.config, unet).requires_grad_(False)
        add_trainable_lora(unet, self.config.adapter.rank, self.config.adapter.convolutions)
        return DenoisingNetwork(unet, None if controlnet.is_untrained() else controlnet)

    def _sample_control_scale(self, generators: list[torch.Generator], device: torch.device) -> Tensor:
        indices = (sample_uniform(generators, device) * len(CONTROL_SCALES)).long()
        return torch.tensor(CONTROL_SCALES, device=device)[indices]


class DistillationObjective(LoraObjective):
    """Step distillation (Salimans and Ho, 2022) and guidance distillation (Meng et al., 2023), in one round.

    The student is the model with the adapter, and the teacher is the model without it. From each noise level of the
    `turbo` preset, one Euler step of the student must match several steps of the teacher with classifier-free guidance.
    """

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        inputs = self._encode_batch(batch)
        device = inputs.latents.device
        schedule = inputs.latents.new_tensor([*TURBO_SIGMAS, MIN_SIGMA])
        step_indices = (sample_uniform(inputs.generators, device) * len(TURBO_SIGMAS)).long().view(-1, 1, 1, 1, 1)
        sigma = schedule[step_indices]
        next_sigma = schedule[step_indices + 1]
        noisy_latents = inputs.add_noise(sigma)

        # The teacher's noise levels are spaced geometrically from `sigma` to `next_sigma`.
        sigma_ratio = next_sigma / sigma
        exponents = torch.linspace(0, 1, self.config.adapter.teacher_steps + 1, device=device).view(-1, 1, 1, 1, 1, 1)
        teacher_latents = self._run_teacher(network, inputs, noisy_latents, sigma * sigma_ratio**exponents)
        # The denoised estimate for which one Euler step from `noisy_latents` gives `teacher_latents`.
        target = (teacher_latents - sigma_ratio * noisy_latents) / (1 - sigma_ratio)

        denoised = inputs.denoise(network, noisy_latents, sigma)
        return SvdModel.noise_process.compute_loss(denoised, target, sigma)

    @torch.no_grad()
    def _run_teacher(self, network: nn.Module, inputs: DiffusionBatch, noisy_latents: Tensor, sigmas: Tensor) -> Tensor:
        """Sample from `noisy_latents` [B, T, 4, h, w] through the noise levels `sigmas` [S + 1, B, 1, 1, 1, 1]."""
        max_guidance_scale = self.config.adapter.guidance
        frame_count = noisy_latents.shape[1]
        guidance_scales = torch.linspace(1, max_guidance_scale, frame_count, device=sigmas.device).view(-1, 1, 1, 1)
        doubled_inputs = inputs.with_unconditional()

        def denoise_with_guidance(latents: Tensor, sigma: Tensor) -> Tensor:
            denoised = doubled_inputs.denoise(network, torch.cat([latents, latents]), torch.cat([sigma, sigma]))
            unconditional, conditional = denoised.chunk(2)
            return torch.lerp(unconditional, conditional, guidance_scales)

        denoise = denoise_with_guidance if max_guidance_scale > 1 else partial(inputs.denoise, network)
        with _disable_adapters(self.network):
            return get_final_latents(sample_dpmpp_2m(denoise, noisy_latents, sigmas))

    def _get_preview_preset(self) -> Preset:
        return replace(PRESETS["turbo"], distilled=False)  # the adapter is already in the network

    def _make_conditioning(self, batch: Batch, generators: list[torch.Generator], dropout: float) -> Conditioning:
        return super()._make_conditioning(batch, generators, dropout=0)  # the student has no unconditional branch


@contextmanager
def _disable_adapters(network: nn.Module) -> Iterator[None]:
    layers = [module for module in network.modules() if isinstance(module, BaseTunerLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
