"""The baseline of `framer speed diffusion`: it does the same computation as the authors' released code."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from framer.diffusion.autopilot import Autopilot
from framer.diffusion.heatmap import draw_heatmap
from framer.diffusion.sampler import compute_preconditioning, sample_euler
from framer.diffusion.settings import AUTOPILOT_CONTROL_SCALE, AutopilotSettings
from framer.diffusion.svd.denoiser import Denoiser
from framer.diffusion.svd.pipeline import FramerPipeline

DECODE_CHUNK_SIZE = 8


@torch.no_grad()
def sample_reference(
    pipeline: FramerPipeline,
    images: list[np.ndarray],
    frame_count: int,
    num_inference_steps: int,
    on_step: Callable[[int, Tensor], Any],
) -> Tensor:
    """Sample with autopilot, without Framer's optimizations.

    At every step, the heatmap is embedded for both branches of classifier-free guidance, and the whole UNet feature map
    is upsampled to the image size for point tracking.

    Args:
        pipeline: A pipeline with diffusers' unmodified blocks.
        images: The start and end keyframes, uint8 [H, W, 3].
        frame_count: T, the number of frames.
        num_inference_steps: The number of Euler steps.
        on_step: Called with the step index and the latents after each step.

    Returns:
        The decoded frames [T, 3, H, W], nominally in [-1, 1].
    """
    height, width = images[0].shape[:2]
    device, vae = pipeline.device, pipeline.vae
    autopilot = Autopilot.from_images(images[0], images[1], frame_count, AutopilotSettings())
    assert autopilot is not None
    conditioning = pipeline.encode_conditioning(images)
    guidance_scales = torch.linspace(1, 3, frame_count, device=device)
    denoiser = Denoiser(
        pipeline.unet, pipeline.controlnet, conditioning, guidance_scales, control_scale=AUTOPILOT_CONTROL_SCALE
    )
    tracks = torch.from_numpy(autopilot.tracks).float().to(device)
    heatmaps = draw_heatmap(tracks, height, width).expand(2, -1, -1, -1)

    def denoise(noisy_latents: Tensor, sigma: Tensor) -> Tensor:
        controlnet_cond = pipeline.controlnet.embed_heatmap(heatmaps)
        denoised, features = denoiser.denoise_latents(
            noisy_latents, sigma, controlnet_cond, autopilot.settings.feature_block
        )
        assert features is not None
        autopilot.update_tracks(functional.interpolate(features, (height, width), mode="bilinear"))
        return denoised

    pipeline.scheduler.set_timesteps(num_inference_steps)
    sigmas = pipeline.scheduler.sigmas
    noise = torch.randn(1, frame_count, *conditioning.keyframe_latents.shape[2:], device=device)
    initial_latents = noise / compute_preconditioning(sigmas[0]).c_in
    for step, latents in enumerate(sample_euler(denoise, initial_latents, sigmas)):
        on_step(step, latents)
    chunks = (latents[0] / vae.config.scaling_factor).to(vae.dtype).split(DECODE_CHUNK_SIZE)
    return torch.cat([vae.decode(chunk, num_frames=len(chunk)).sample for chunk in chunks])
