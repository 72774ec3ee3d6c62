"""The forward processes of the base models: how each adds noise, and the loss of its network."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from framer.diffusion.sampler import compute_preconditioning


class NoiseProcess(ABC):
    """All tensors have the shape of the latents, except the noise level `sigma`, which broadcasts against it."""

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """Return the clean `latents` with standard normal `noise` at the level `sigma`."""

    @abstractmethod
    def get_noise_ratio(self, sigma: Tensor) -> Tensor:
        """Return the amplitude of the noise over that of the signal, which is comparable between processes."""

    @abstractmethod
    def compute_loss(self, denoised: Tensor, latents: Tensor, sigma: Tensor) -> Tensor:
        """Return the scalar training loss of `denoised`, an estimate of the clean `latents`."""


class VarianceExploding(NoiseProcess):
    """x = z + sigma * noise, with the loss weight 1 / c_out^2 of EDM (Karras et al., 2022)."""

    def add_noise(self, latents: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return latents + sigma * noise

    def get_noise_ratio(self, sigma: Tensor) -> Tensor:
        return sigma

    def compute_loss(self, denoised: Tensor, latents: Tensor, sigma: Tensor) -> Tensor:
        return ((denoised - latents) ** 2 / compute_preconditioning(sigma).c_out ** 2).mean()


class RectifiedFlow(NoiseProcess):
    """x = (1 - sigma) * z + sigma * noise, for sigma in [0, 1]. The network predicts the velocity, noise - z."""

    def add_noise(self, latents: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return torch.lerp(latents, noise, sigma)

    def get_noise_ratio(self, sigma: Tensor) -> Tensor:
        return sigma / (1 - sigma)

    def compute_loss(self, denoised: Tensor, latents: Tensor, sigma: Tensor) -> Tensor:
        """The flow-matching loss. Since denoised = x - sigma * velocity, this is the velocity's mean squared error."""
        return ((denoised - latents) / sigma).square().mean()
