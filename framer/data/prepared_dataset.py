"""Training samples from a directory that `framer prepare` wrote."""

import logging
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load

from framer.data.clip_dataset import ClipDataset, Sample, add_tracks_and_seed, get_entry_key
from framer.data.config import DatasetConfig
from framer.data.prepared_format import PreparedDirectory, append_csv_rows
from framer.data.videos import read_frames
from framer.diffusion.conditions import TRAJECTORIES, get_condition
from framer.utils.errors import FramerError, format_error
from framer.utils.files import read_json
from framer.utils.subprocess_worker import SubprocessWorker

logger = logging.getLogger(__name__)

ENCODED_KEYS = ("latents", "ends", "context", "noise_level")  # those of `Encoders.encode_clips`
MAX_READ_ATTEMPTS = 30  # this many consecutive unreadable clips indicate a configuration error


class ClipId(NamedTuple):
    video_name: str
    start: int  # the index of the clip's first frame


class PreparedClipDataset(ClipDataset):
    """Reads cached latents if there are any and `data.cache` is true, and otherwise decodes the videos."""

    def __init__(self, config: DatasetConfig) -> None:
        self.config = config
        self.directory = PreparedDirectory(Path(config.data.path).expanduser())
        if not self.directory.index_file.exists():
            raise FramerError(f"data.path={config.data.path} has no index.json: run `framer prepare` to completion")
        self.preprocess_config, video_directory = self.directory.read_settings()
        self.video_directory = Path(config.data.videos).expanduser() if config.data.videos else video_directory
        self.size = self.preprocess_config.size
        self.frame_count = self.preprocess_config.frames
        self.encoder_fingerprint = self.preprocess_config.cached_with if config.data.cache else None

        starts_by_video: dict[str, list[int]] = read_json(self.directory.index_file)
        clips = [ClipId(name, start) for name, starts in starts_by_video.items() for start in starts]
        if not clips:
            raise FramerError(f"data.path={config.data.path} has no clips: see {self.directory.skipped_file}")
        # The last clips are held out: at least one, and otherwise at most a tenth of the dataset.
        held_out_count = min(config.validation.clips, max(1, len(clips) // 10)) if config.validation.every else 0
        if held_out_count == len(clips):
            raise FramerError(
                f"data.path={config.data.path} has one clip, so none can be held out: set validation.every=0"
            )
        self.training_clips = clips[: len(clips) - held_out_count]
        self.validation_clips = clips[len(clips) - held_out_count :]
        self.validation_clip_count = held_out_count
        self.decoders: dict[int, SubprocessWorker] = {}  # by the id of the loading thread
        self.unreadable_clips: set[ClipId] = set()
        self.condition_names = [TRAJECTORIES]

    def add_conditions(self, names: Sequence[str], device: torch.device) -> None:
        if missing_names := [name for name in names if name not in self.directory.read_conditions()]:
            raise FramerError(
                f"data.path={self.config.data.path} has no {missing_names[0]}: run its `framer prepare` command again "
                f"with --conditions {','.join(missing_names)}"
            )
        self.condition_names = [TRAJECTORIES, *names]

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        """Each epoch is a new permutation of the clips. An unreadable clip is replaced by a random one."""
        rng = np.random.default_rng([self.config.seed, held_out, index])
        clip_count = len(self.training_clips)
        if held_out:
            clip = self.validation_clips[index % len(self.validation_clips)]
        else:
            epoch, position = divmod(index, clip_count)
            clip = self.training_clips[_get_epoch_permutation(clip_count, self.config.seed, epoch)[position]]
        flip = bool(rng.integers(2)) and self.config.data.flip and not held_out
        split = self.validation_clips if held_out else self.training_clips
        for _ in range(MAX_READ_ATTEMPTS):
            if clip not in self.unreadable_clips:
                try:
                    sample, tracks = self._read_clip(clip, flip)
                    return add_tracks_and_seed(sample, tracks, self.config.data.max_tracks, rng)
                except (FramerError, OSError, SafetensorError) as error:
                    self._mark_unreadable(clip, format_error(error))
            clip = split[rng.integers(len(split))]
        raise FramerError(
            f"{MAX_READ_ATTEMPTS} consecutive clips were unreadable: if the videos are no longer in "
            f"{self.video_directory}, set data.videos"
        )

    def close(self) -> None:
        for decoder in self.decoders.values():
            decoder.close()

    def _read_clip(self, clip: ClipId, flip: bool) -> tuple[Sample, np.ndarray]:
        """Return the clip's frames or latents with its conditions, and its tracks [T, N, 2], mirrored if `flip`."""
        tensors = load(self.directory.get_clip_file(clip.video_name, clip.start).read_bytes())
        entries = {}
        for name in self.condition_names:
            key = get_entry_key(name)
            if key not in tensors:
                raise FramerError(f"the clip has no {name}")
            entries[key] = get_condition(name).flip_entry(tensors[key], self.size[0]) if flip else tensors[key]
        tracks = entries.pop("tracks")
        if self.encoder_fingerprint:  # the first axis of a cached tensor is (original, flipped)
            return entries | {key: tensors[key][int(flip)] for key in ENCODED_KEYS}, tracks
        decoder = self.decoders.setdefault(threading.get_ident(), SubprocessWorker(self.config.data.timeout))
        frame_indices = self.preprocess_config.get_frame_indices(clip.start)
        frames = decoder.call(read_frames, self.video_directory / clip.video_name, frame_indices, self.size)
        return entries | {"frames": frames[:, :, ::-1] if flip else frames}, tracks

    def _mark_unreadable(self, clip: ClipId, reason: str) -> None:
        self.unreadable_clips.add(clip)
        logger.warning("skipping %s from frame %d (%d clips so far): %s", *clip, len(self.unreadable_clips), reason)
        output_directory = Path(self.config.output_dir)
        output_directory.mkdir(parents=True, exist_ok=True)
        append_csv_rows(output_directory / "skipped.csv", [(clip.video_name, f"from frame {clip.start}: {reason}")])


@lru_cache(maxsize=2)
def _get_epoch_permutation(clip_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 2, epoch]).permutation(clip_count)
