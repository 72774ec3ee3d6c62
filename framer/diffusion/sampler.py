"""Diffusion samplers, in the EDM notation of Karras et al. (2022). They see a model only as `denoise(x, sigma)`."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# (noisy latents x, noise level sigma) -> the estimate of the clean latents, in the shape of x.
DenoiseFunction = Callable[[Tensor, Tensor], Tensor]
# (denoise, latents x at sigmas[0], decreasing noise levels sigmas) -> the latents at each of sigmas[1:].
Sampler = Callable[[DenoiseFunction, Tensor, Tensor], Iterator[Tensor]]


class Preconditioning(NamedTuple):
    """The coefficients of D(x, sigma) = c_skip * x + c_out * F(c_in * x, c_noise), for a v-prediction network F."""

    c_skip: Tensor
    c_out: Tensor
    c_in: Tensor
    c_noise: Tensor


def compute_preconditioning(sigma: Tensor) -> Preconditioning:
    """Return the coefficients at the noise levels `sigma` > 0, each in the shape of `sigma`."""
    c_in = (sigma**2 + 1).rsqrt()
    return Preconditioning(c_skip=c_in**2, c_out=-sigma * c_in, c_in=c_in, c_noise=sigma.log() / 4)


def resample_sigmas(schedule: Sequence[float], step_count: int) -> Tensor:
    """Return [step_count + 1] noise levels: the log-linear interpolation of `schedule`, followed by 0."""
    positions = np.linspace(0, len(schedule) - 1, step_count)
    log_sigmas = np.interp(positions, range(len(schedule)), np.log(schedule))
    return torch.tensor([*np.exp(log_sigmas), 0], dtype=torch.float32)


def sample_euler(denoise: DenoiseFunction, x: Tensor, sigmas: Tensor) -> Iterator[Tensor]:
    """Integrate the probability flow ODE with Euler's method, the paper's sampler. See `Sampler` for the arguments."""
    for sigma, next_sigma in pairwise(sigmas):
        denoised = denoise(x, sigma)
        x = denoised + (x - denoised) * (next_sigma / sigma)
        yield x


def sample_dpmpp_2m(denoise: DenoiseFunction, x: Tensor, sigmas: Tensor) -> Iterator[Tensor]:
    """Integrate with DPM-Solver++(2M) (Lu et al., 2022), a second-order multistep method.

    The first and last steps are Euler steps. See `Sampler` for the arguments.
    """
    log_step_sizes = sigmas.log().diff(dim=0)
    step_count = len(log_step_sizes)
    previous_denoised = None
    for step in range(step_count):
        denoised = denoise(x, sigmas[step])
        extrapolated = denoised
        if previous_denoised is not None and step < step_count - 1:
            weight = log_step_sizes[step] / (2 * log_step_sizes[step - 1])
            extrapolated = denoised + (denoised - previous_denoised) * weight
        x = extrapolated + (x - extrapolated) * (sigmas[step + 1] / sigmas[step])
        previous_denoised = denoised
        yield x


SAMPLERS: dict[int, Sampler] = {1: sample_euler, 2: sample_dpmpp_2m}  # by order of accuracy


def get_final_latents(steps: Iterator[Tensor]) -> Tensor:
    """Run a sampler's iterator to its end, and return the last latents."""
    return deque(steps, maxlen=1)[0]
