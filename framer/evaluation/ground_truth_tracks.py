"""Point tracks from the ground-truth clip, which stand in for a user's drags."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from framer.data.disc_scenes import DiscScene
from framer.evaluation.datasets import Clip
from framer.perception.point_tracking import PointTracker, load_tracker, sample_tracks_by_length, track_clip

TRACK_COUNT = 5


@dataclass
class GroundTruthTracker:
    """Selects a clip's tracks. They depend on the clip alone, so every method and every seed receives the same.

    Attributes:
        name: "cotracker", "opencv", "known" for the exact tracks of a synthetic scene, or None for no tracks.
        device: The device of the point tracker.
    """

    name: str | None
    device: torch.device

    def compute_trajectories(self, clip: Clip, ground_truth: np.ndarray) -> list[np.ndarray]:
        """Return one trajectory [T, 2] of (x, y) in pixels per tracked point of `ground_truth`, uint8 [T, H, W, 3]."""
        if self.name is None:
            return []
        if clip.scene and self.name == "known":
            return list(compute_disc_tracks(clip.scene, len(ground_truth)).swapaxes(0, 1))
        rng = np.random.default_rng(clip.seed)
        tracks = track_clip(ground_truth, self._point_tracker, rng)
        complete_tracks = tracks[:, np.isfinite(tracks).all((0, 2))]
        return list(sample_tracks_by_length(complete_tracks, TRACK_COUNT, rng).swapaxes(0, 1))

    def unload_model(self) -> None:
        vars(self).pop("_point_tracker", None)

    @cached_property
    def _point_tracker(self) -> PointTracker:
        return load_tracker(str(self.name), self.device)


def compute_disc_tracks(scene: DiscScene, frame_count: int) -> np.ndarray:
    """Return the disc centers [T, disc_count, 2], without the scene's background tracks."""
    return scene.compute_tracks(frame_count)[:, : len(scene.radii)]
