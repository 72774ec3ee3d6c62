"""Point trajectories, the paper's condition (section 3.2). Their inference input is drags, or autopilot's tracks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from framer.diffusion.conditions.base import Condition
from framer.diffusion.heatmap import draw_heatmap
from framer.perception.point_tracking import load_tracker, track_clip


class Trajectories(Condition):
    """The cache entry is float32 [T, N, 2], as (x, y) in pixels and NaN where a point is occluded."""

    def load_extractor(self, device: torch.device, tracker: str = "cotracker") -> Callable[..., np.ndarray]:
        """The extractor also takes the `seed` of the query points."""
        point_tracker = load_tracker(tracker, device)
        return lambda frames, seed=0: track_clip(frames, point_tracker, np.random.default_rng(seed))

    def flip_entry(self, entry: np.ndarray, width: int) -> np.ndarray:
        return entry * (-1, 1) + (width - 1, 0)

    def draw_map(self, entry: Tensor, height: int, width: int) -> Tensor:
        return draw_heatmap(entry, height, width)[:, None]


CONDITION = Trajectories()
