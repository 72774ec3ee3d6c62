"""The interface of a condition."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

# Maps the frames of a clip, uint8 RGB [T, H, W, 3], to its cache entry [T, ...].
Extractor = Callable[[np.ndarray], np.ndarray]


class Condition(ABC):
    """A control signal: frames -> cache entry -> control map.

    The defaults suit a condition whose cache entry is its control map, uint8 [T, H, W, channels].

    Attributes:
        channels: The number of channels of the control map.
    """

    channels: ClassVar[int] = 1

    @abstractmethod
    def load_extractor(self, device: torch.device) -> Extractor:
        """Return the function that `framer prepare` applies to each clip. A network that it needs goes on `device`."""

    def flip_entry(self, entry: np.ndarray, width: int) -> np.ndarray:
        """Return the cache entry of the horizontally mirrored clip, whose frames are `width` pixels wide."""
        return entry[:, :, ::-1]

    def draw_map(self, entry: Tensor, height: int, width: int) -> Tensor:
        """Return the control map [T, channels, H, W] of a cache entry, from 0 to 255. All zeros mean no control."""
        return entry.permute(0, 3, 1, 2)

    def read_control_video(self, frames: np.ndarray, device: torch.device) -> np.ndarray:
        """Return the cache entry for the inference input `--control`, whose `frames` are uint8 RGB [T, H, W, 3]."""
        return self.load_extractor(device)(frames)
