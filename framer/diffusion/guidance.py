"""Classifier-free guidance, and trajectory guidance during sampling (sections 3.2 and 3.3 of the paper)."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from framer.diffusion.autopilot import Autopilot
from framer.diffusion.settings import SigmaRange


def apply_guidance(branches: Tensor, guidance_scales: Tensor | None) -> Tensor:
    """Apply classifier-free guidance: unconditional + scale * (conditional - unconditional).

    Args:
        branches: [2, T, C, h, w], the unconditional and conditional outputs; or [1, T, C, h, w] without guidance.
        guidance_scales: [T], the scale of each frame; or None without guidance.

    Returns:
        float32 [T, C, h, w].
    """
    if guidance_scales is None:
        return branches[0].float()
    unconditional, conditional = branches.float()
    return torch.lerp(unconditional, conditional, guidance_scales[:, None, None, None])


class DenoiserOutput(NamedTuple):
    denoised: Tensor  # [1, T, C, h, w], the estimate of the clean latents
    features: Tensor | None  # [T, C', h', w'], the output of the requested up block


class ControllableDenoiser(Protocol):
    """The interface that a base model provides for trajectory guidance."""

    def embed_tracks(self, tracks: np.ndarray, size: tuple[int, int]) -> Tensor:
        """Return the ControlNet condition for `tracks` [T, N, 2], in pixels of frames of `size` (width, height)."""

    def denoise_latents(
        self, x: Tensor, sigma: Tensor, controlnet_cond: Tensor | None = None, feature_block: int | None = None
    ) -> DenoiserOutput:
        """Estimate the clean latents.

        Args:
            x: [1, T, C, h, w], the noisy latents.
            sigma: Their noise level, a scalar on the CPU.
            controlnet_cond: The result of `embed_tracks`, or None to skip the ControlNet.
            feature_block: The index of the up block whose output is returned too, or None.
        """


class ControlledDenoiser:
    """A `denoise(x, sigma)` function that follows point trajectories.

    With an autopilot, each call ends with a trajectory update of Algorithm 1, whose result controls the next call.
    The tracks are the only state, so any sampler can drive this object.
    """

    def __init__(
        self,
        denoiser: ControllableDenoiser,
        tracks: np.ndarray,
        size: tuple[int, int],
        control_range: SigmaRange,
        point_tracker: Autopilot | None,
        tracking_range: SigmaRange,
    ) -> None:
        """Wrap `denoiser`.

        Args:
            denoiser: The base model.
            tracks: [T, N, 2], the initial trajectories as (x, y) in pixels.
            size: The (width, height) of the frames.
            control_range: The noise levels at which the ControlNet runs.
            point_tracker: The autopilot that updates the tracks, or None to keep them fixed.
            tracking_range: The noise levels at which it updates them.
        """
        self.denoiser = denoiser
        self.tracks = tracks
        self.size = size
        self.control_range = control_range
        self.point_tracker = point_tracker
        self.tracking_range = tracking_range
        self._cached_controlnet_cond: Tensor | None = None  # valid until the tracks change

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return the estimate of the clean latents for `x` [1, T, C, h, w] at the noise level `sigma`."""
        controlnet_cond = None
        if self.control_range.contains(float(sigma)):
            if self._cached_controlnet_cond is None:
                self._cached_controlnet_cond = self.denoiser.embed_tracks(self.tracks, self.size)
            controlnet_cond = self._cached_controlnet_cond

        feature_block = None
        if self.point_tracker and self.tracking_range.contains(float(sigma)):
            feature_block = self.point_tracker.settings.feature_block

        denoised, features = self.denoiser.denoise_latents(x, sigma, controlnet_cond, feature_block)
        if self.point_tracker and features is not None:
            self.point_tracker.update_tracks(features)
            self.tracks = self.point_tracker.tracks
            self._cached_controlnet_cond = None
        return denoised
