"""The interface of a base model. docs/wan.md describes how to add one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from framer.diffusion.dual_clock import Draft, DualClockNoiseRatios
from framer.diffusion.noise import NoiseProcess
from framer.media.resizing import Size, get_size


@dataclass(frozen=True)
class ClipRequest:
    """The conditions of one clip, at a size and a frame count that the base model accepts.

    Attributes:
        keyframes: uint8 [H, W, 3] by frame index, including the first frame and the last, T - 1.
        tracks: [T, N, 2] of (x, y) in pixels, for a trained control branch. A point is NaN where it is absent.
        control_frames: uint8 [T, H, W, 3], a control video.
        draft: The clip to start from, instead of from pure noise.
    """

    keyframes: dict[int, np.ndarray]
    tracks: np.ndarray | None = None
    control_frames: np.ndarray | None = None
    draft: Draft | None = None

    @property
    def frame_count(self) -> int:
        return max(self.keyframes) + 1

    @property
    def size(self) -> Size:
        return get_size(self.keyframes[0])


class SampledClip(NamedTuple):
    frames: np.ndarray  # float32 [T, H, W, 3] in [0, 1]
    tracks: np.ndarray | None = None  # [T, N, 2] in pixels, if the model estimated trajectories of its own


class BaseModel(ABC):
    """A video diffusion model. `DiffusionModel` adds any size and frame count, exact keyframes, drafts and detail.

    Attributes:
        noise_process: The forward process and the loss.
        clock_levels: The default noise levels of dual-clock drags.
        supports_middle_keyframes: Whether a request may have more than two keyframes.
        supports_control_video: Whether a request may have `control_frames`.
        trained_size: The (width, height) whose area is sampled by default.
        trained_frames: The maximum frame count of a clip.
        frame_stride: A clip has n * frame_stride + 1 frames.
        size_multiple: Its width and height are multiples of this.
    """

    noise_process: ClassVar[NoiseProcess]
    clock_levels: ClassVar[DualClockNoiseRatios]
    supports_middle_keyframes: ClassVar[bool] = False
    supports_control_video = False
    trained_size: Size
    trained_frames: int
    frame_stride: int
    size_multiple: int

    @abstractmethod
    def sample_clip(self, request: ClipRequest, options: Any) -> SampledClip:
        """Generate all frames of `request`, with the model type's `options`. Calls must not overlap."""

    @abstractmethod
    def move_to_device(self, device: torch.device) -> None:
        """Make `device` the execution device, with CPU offload if the networks do not fit on it."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The execution device."""

    def has_trajectory_control(self, options: Any) -> bool:
        """Return whether trained weights follow `ClipRequest.tracks`. Otherwise drags use dual-clock denoising."""
        return False

    def get_draft_strength(self, options: Any) -> float | None:
        """Return the SDEdit strength that `options` select for a clip without drags, or None for pure noise."""
        return options.from_draft


def make_generator(seed: int) -> torch.Generator:
    """Return a generator on the CPU, so that all devices get the same noise. torch would ignore bits above the 32nd."""
    seed = int(seed)
    return torch.Generator().manual_seed(
        seed if seed < 2**32 else int(np.random.SeedSequence(seed).generate_state(1)[0])
    )
