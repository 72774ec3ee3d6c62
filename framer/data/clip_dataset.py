"""The dataset interface, and the dataset of synthetic disc scenes.

A sample depends only on the seed and its index, not on the loading process or on earlier samples. Training is therefore
the same for any number of processes, and resuming needs no random state.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from framer.data.config import DatasetConfig
from framer.data.disc_scenes import DiscScene
from framer.diffusion.conditions import TRAJECTORIES, get_condition
from framer.diffusion.conditions.base import Extractor
from framer.perception.point_tracking import sample_tracks_by_length
from framer.utils.concurrency import map_prefetched

Sample = dict[str, np.ndarray]
Batch = dict[str, Tensor]


def get_entry_key(condition_name: str) -> str:
    """Return the key of a condition's cache entry, in a sample and in a clip file."""
    return "tracks" if condition_name == TRAJECTORIES else f"condition.{condition_name}"


class ClipDataset(ABC):
    """An infinite, deterministic sequence of samples.

    A sample for the diffusion model has "tracks" [T, max_tracks, 2], padded with NaN; "seed"; and either "frames",
    uint8 [T, H, W, 3], or the tensors of `Encoders.encode_clips`. The flow models' datasets describe their own keys.
    """

    size: tuple[int, int]  # (width, height)
    frame_count: int
    config: DatasetConfig
    encoder_fingerprint: str | None = None  # set if the samples are already encoded
    validation_clip_count: int | None = None  # set if the validation split is finite

    @abstractmethod
    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        """Return the sample at `index` >= 0 of the training split, or of the validation split if `held_out`."""

    def add_conditions(self, names: Sequence[str], device: torch.device) -> None:  # noqa: B027
        """Include the cache entries of the conditions `names` in a diffusion sample. Call this before reading any."""

    def iterate_batches(self, indices: range, batch_size: int, device: torch.device) -> Generator[Batch, None, None]:
        """Yield batches of the training samples at `indices`, on `device`. Worker threads prefetch them."""
        with closing(map_prefetched(self.get_sample, indices, self.config.data.workers)) as samples:
            while True:
                yield collate_samples(list(islice(samples, batch_size)), device)

    def close(self) -> None:  # noqa: B027
        """Release the dataset's resources. The default has none."""


class SceneDataset(ClipDataset):
    """A newly generated disc scene for each index."""

    extractors: Mapping[str, Extractor] = MappingProxyType({})  # by the key of the entry

    def __init__(self, config: DatasetConfig) -> None:
        self.config = config
        self.frame_count = config.data.scene_frames
        self.size = (config.data.scene_size, config.data.scene_size)

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        scene, rng = self.generate_scene(index, held_out)
        frames = scene.render_frames(self.frame_count)
        sample = {"frames": frames, **self.extract_conditions(frames)}
        return add_tracks_and_seed(sample, scene.compute_tracks(self.frame_count), self.config.data.max_tracks, rng)

    def add_conditions(self, names: Sequence[str], device: torch.device) -> None:
        self.extractors = {get_entry_key(name): get_condition(name).load_extractor(device) for name in names}

    def extract_conditions(self, frames: np.ndarray) -> Sample:
        return {key: extract_entry(frames) for key, extract_entry in self.extractors.items()}

    def generate_scene(self, index: int, held_out: bool) -> tuple[DiscScene, np.random.Generator]:
        """Return the scene at `index`, and its random generator for the remaining draws of the sample."""
        rng = np.random.default_rng([self.config.seed, held_out, index])
        return DiscScene.generate_random(rng, self.size, self.config.data.scene_look), rng


def add_tracks_and_seed(sample: Sample, tracks: np.ndarray, max_tracks: int, rng: np.random.Generator) -> Sample:
    """Return `sample` with a random subset of `tracks` [T, N, 2], and a seed for the objective's noise.

    As in section 3.2 of the paper, 1 to `max_tracks` tracks are drawn, with probabilities that grow with their length.
    """
    track_count = int(rng.integers(1, max_tracks + 1))
    selected = sample_tracks_by_length(tracks, track_count, rng)
    padded = np.full((len(tracks), max_tracks, 2), np.nan, np.float32)
    padded[:, : selected.shape[1]] = selected
    return sample | {"tracks": padded, "seed": np.array(rng.integers(2**62))}


def collate_samples(samples: Sequence[Sample], device: torch.device) -> Batch:
    """Stack the arrays of `samples` along a new batch axis, on `device`."""
    return {key: torch.from_numpy(np.stack([sample[key] for sample in samples])).to(device) for key in samples[0]}
