"""The UNet, the ControlNet, preconditioning and classifier-free guidance, combined into `denoise(x, sigma)`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from framer.diffusion.conditions import TRAJECTORIES, get_condition
from framer.diffusion.guidance import DenoiserOutput, apply_guidance
from framer.diffusion.sampler import compute_preconditioning
from framer.diffusion.settings import FULL_SIGMA_RANGE, SigmaRange
from framer.diffusion.svd.conditioning import Conditioning, make_unet_input
from framer.diffusion.svd.controlnet import TrajectoryControlNet
from framer.diffusion.svd.unet import FramerUNet


@dataclass(frozen=True)
class Denoiser:
    """SVD's implementation of `ControllableDenoiser`, for one clip.

    `sigma` stays on the CPU, so that branching on it does not synchronize with the GPU.
    """

    unet: FramerUNet
    controlnet: TrajectoryControlNet
    conditioning: Conditioning
    guidance_scales: Tensor | None = None  # [T]; None runs only the conditional branch
    guidance_range: SigmaRange = FULL_SIGMA_RANGE  # the noise levels at which classifier-free guidance applies
    control_scale: float = 1.0
    onload: Callable[[nn.Module], None] = lambda _: None  # moves an offloaded network to the execution device
    condition_entries: Mapping[str, np.ndarray] = field(default_factory=dict)  # of conditions other than the tracks

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return the estimate of the clean latents for `x` [1, T, 4, h, w], without trajectory control."""
        return self.denoise_latents(x, sigma).denoised

    def embed_tracks(self, tracks: np.ndarray, size: tuple[int, int]) -> Tensor:
        """Return `controlnet_cond` [1, T, C, h, w] for `tracks` [T, N, 2] in frames of `size` (width, height)."""
        self.onload(self.controlnet)
        width, height = size
        device = self.conditioning.keyframe_latents.device
        entries = {TRAJECTORIES: tracks.astype(np.float32), **self.condition_entries}
        control_maps = {
            name: get_condition(name).draw_map(torch.from_numpy(entry).to(device), height, width)[None]
            for name, entry in entries.items()
        }
        return self.controlnet.embed_maps(control_maps)

    def denoise_latents(
        self, x: Tensor, sigma: Tensor, controlnet_cond: Tensor | None = None, feature_block: int | None = None
    ) -> DenoiserOutput:
        """Evaluate the network of equation 1, or with `controlnet_cond` that of equation 2.

        See `ControllableDenoiser.denoise_latents` for the arguments.
        """
        guidance_scales = self.guidance_scales if self.guidance_range.contains(float(sigma)) else None
        conditioning = self.conditioning if guidance_scales is None else self.conditioning.with_unconditional()
        c_skip, c_out, c_in, c_noise = compute_preconditioning(sigma)
        branch_count = len(conditioning.keyframe_latents)
        scaled_latents = (c_in * x).expand(branch_count, -1, -1, -1, -1)
        sample = make_unet_input(scaled_latents, conditioning.keyframe_latents, self.unet.mask_token)
        sample = sample.to(self.unet.dtype)
        inputs = (sample, c_noise.to(x.device), conditioning.encoder_hidden_states, conditioning.added_time_ids)

        residuals = None
        if controlnet_cond is not None:
            self.onload(self.controlnet)
            residuals = self.controlnet(*inputs, controlnet_cond, self.control_scale)
        self.onload(self.unet)
        prediction, features = self.unet(*inputs, residuals, feature_block)

        denoised = c_skip * x + c_out * apply_guidance(prediction, guidance_scales)
        if features is not None:
            features = apply_guidance(features, guidance_scales)
        return DenoiserOutput(denoised, features)
