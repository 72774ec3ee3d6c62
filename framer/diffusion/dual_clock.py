"""Sampling from a draft clip: SDEdit (Meng et al., 2022), and the dual-clock denoising of Time-to-Move (2025).

Sampling starts from the noised draft. Inside the dragged objects, the latents then stay equal to the noised draft until
a later step, so the objects follow the draft closely while the model is free to change the rest.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from framer.diffusion.noise import NoiseProcess
from framer.diffusion.settings import get_sdedit_start_step


@dataclass(frozen=True)
class Draft:
    """A rough version of a clip.

    Attributes:
        frames: uint8 [T, H, W, 3], at the sampled size.
        object_masks: bool [T, H, W], the dragged objects in each frame; or None for plain SDEdit.
        strength: The fraction of the steps to run. With masks, None selects the base model's default.
        release: The fraction of the steps after which the objects are free, or None for the base model's default.
    """

    frames: np.ndarray
    object_masks: np.ndarray | None = None
    strength: float | None = None
    release: float | None = None


class DualClockNoiseRatios(NamedTuple):
    """The default noise-to-signal ratios of the two clocks, for latents of `element_count` elements.

    An object survives more noise the more elements it covers, so for other sizes the ratios scale with the square root
    of the element count (Hoogeboom et al., 2023).
    """

    start: float
    release: float
    element_count: int


class DualClock(NamedTuple):
    """The half-open interval of steps in which the dragged objects follow the draft. Sampling begins at its start."""

    start_step: int
    release_step: int

    @classmethod
    def from_draft(
        cls, draft: Draft, sigmas: Tensor, process: NoiseProcess, levels: DualClockNoiseRatios, element_count: int
    ) -> Self:
        """Resolve the steps for the noise levels `sigmas` [S + 1], and for latents of `element_count` elements."""
        step_count = len(sigmas) - 1
        scale = math.sqrt(element_count / levels.element_count)
        log_ratios = process.get_noise_ratio(sigmas[:-1]).log()
        start_step, release_step = (
            int((log_ratios - math.log(scale * ratio)).abs().argmin()) for ratio in (levels.start, levels.release)
        )
        if draft.strength is not None:
            start_step = get_sdedit_start_step(draft.strength, step_count)
        if draft.object_masks is None:
            return cls(start_step, start_step)
        if draft.release is not None:
            return cls(start_step, round(draft.release * step_count))
        return cls(start_step, max(release_step, min(start_step + 1, step_count - 1)))

    def constrain_denoised(self, step: int, denoised: Tensor, draft_latents: Tensor, mask: Tensor) -> Tensor:
        """Return the estimate of the clean latents at `step`, with `draft_latents` inside `mask` until the release.

        A solver step towards the draft keeps the initial noise, so it yields exactly the draft at the next noise level.
        Replacing the noisy latents would not work with a multistep solver, which rebuilds them from its history.
        """
        return torch.where(mask, draft_latents, denoised) if step < self.release_step else denoised


def downsample_masks(draft: Draft, latent_size: torch.Size, frame_stride: int) -> Tensor:
    """Return bool [t, h, w]: the latents of `latent_size` (h, w) that cover any pixel of a dragged object.

    As in a causal VAE, the first latent frame covers one frame, and each later one covers `frame_stride` frames.
    """
    masks = np.zeros(draft.frames.shape[:3], bool) if draft.object_masks is None else draft.object_masks
    pooled = functional.adaptive_max_pool2d(torch.from_numpy(masks).float(), list(latent_size)) > 0
    return torch.cat([pooled[:1], pooled[1:].unflatten(0, (-1, frame_stride)).any(1)])
