"""`framer prepare`: split videos into clips, track points in them (section 3.2 of the paper), and cache latents."""

import logging
import shutil
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save
from tqdm import tqdm

from framer.data.clip_dataset import get_entry_key
from framer.data.prepared_format import PREPARED_OUTPUT, PreparedDirectory, PreprocessConfig, VideoRecord
from framer.data.videos import count_frames, is_decord_compatible, list_training_videos, read_captions, read_frames
from framer.diffusion.conditions import TRAJECTORIES, check_condition_names, get_condition
from framer.diffusion.conditions.trajectories import Trajectories
from framer.diffusion.repository import ModelRepository
from framer.diffusion.settings import FIRST_TINY
from framer.media.discovery import list_images
from framer.migrations.prepared_data import has_legacy_tiny_cache, is_video_older_than_record
from framer.perception.scene_cuts import is_scene_cut
from framer.utils.devices import resolve_dtype
from framer.utils.distributed import init_process_group
from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_atomically, write_json
from framer.utils.fingerprints import compute_file_digest, find_first_difference
from framer.utils.outputs import lock_output
from framer.utils.subprocess_worker import SubprocessWorker

logger = logging.getLogger(__name__)

MAX_READ_FAILURES = 3  # after this many consecutive failures, the rest of a video is skipped


def preprocess_videos(
    source: Path,
    output_directory: Path,
    config: PreprocessConfig,
    video_directory: Path | None = None,
    cache_base: str | None = None,
    max_clips: int | None = None,
    timeout: float = 120,
    overwrite: bool = False,
    conditions: Sequence[str] = (),
) -> None:
    """Preprocess this process's shard of the videos. Clips that are already up to date are kept.

    Args:
        source: A directory of videos, or an OpenVid CSV file.
        output_directory: The dataset to create or update.
        config: How clips are extracted.
        video_directory: The directory of the videos that a CSV file lists, if it is not the default.
        cache_base: The model whose encoders compute the cached latents, or None for no cache.
        max_clips: The maximum number of clips per video.
        timeout: For decoding one clip, in seconds.
        overwrite: Whether to replace a dataset with other settings or videos, instead of raising an error.
        conditions: The conditions to cache, in addition to trajectories and to those that the dataset already has.
    """
    video_directory, names = list_training_videos(source, video_directory)
    state = init_process_group()
    prepared = PreparedDirectory(output_directory)
    if cache_base == "tiny" and not overwrite and has_legacy_tiny_cache(output_directory):
        cache_base = FIRST_TINY
    base = ModelRepository(cache_base, "--base") if cache_base else None
    config = replace(config, cached_with=None)
    if base:
        from framer.data.encoding import compute_encoder_fingerprint  # imports diffusers, which takes seconds

        config = replace(config, cached_with=compute_encoder_fingerprint(base))
    with (
        lock_output(output_directory, PREPARED_OUTPUT, overwrite, [source], state.is_main_process),
        closing(SubprocessWorker(timeout)) as decoder,
    ):
        discard_existing = False
        try:
            # A second list of videos from the same directory extends the dataset.
            names = list(dict.fromkeys([*names, *_list_indexed_videos(prepared, config, video_directory)]))
        except FramerError:
            if not overwrite:
                raise
            discard_existing = True
        stored_conditions = [] if discard_existing else prepared.read_conditions()
        conditions = sorted({*stored_conditions, *conditions} - {TRAJECTORIES})
        check_condition_names(f"the conditions of {output_directory}", [TRAJECTORIES, *conditions])
        state.wait_for_everyone()

        if state.is_main_process:
            if discard_existing:
                shutil.rmtree(output_directory / "clips", ignore_errors=True)
                prepared.index_file.unlink(missing_ok=True)
                prepared.captions_file.unlink(missing_ok=True)
            prepared.write_settings(config, video_directory, stored_conditions)
            _update_captions(prepared, read_captions(source))
        state.wait_for_everyone()

        extractor = ClipExtractor(prepared, config, decoder, base, state.device, max_clips, conditions)
        shard = names[state.process_index :: state.num_processes]
        for name in tqdm(shard, unit="video", disable=None if state.is_local_main_process else True):
            extractor.update_clips(video_directory / name, name)
        state.wait_for_everyone()

        if state.is_main_process:
            _write_index(prepared, [record for name in names if (record := prepared.read_record(name))])
            prepared.write_settings(config, video_directory, conditions)  # only now does every clip have them


def _update_captions(prepared: PreparedDirectory, captions: dict[str, str]) -> None:
    if captions:
        stored_captions = read_json(prepared.captions_file) if prepared.captions_file.exists() else {}
        write_json(prepared.captions_file, stored_captions | captions)


def _list_indexed_videos(prepared: PreparedDirectory, config: PreprocessConfig, video_directory: Path) -> list[str]:
    """Return the videos in the index that still exist. Raise an error if the dataset has other settings or videos."""
    if not prepared.settings_file.exists():
        return []
    stored_config, stored_directory = prepared.read_settings()
    if difference := find_first_difference(asdict(stored_config), asdict(config)):
        raise FramerError(
            f"{prepared.path} was prepared with {difference}: use the same options, or another output directory"
        )
    indexed_names = list(read_json(prepared.index_file)) if prepared.index_file.exists() else []
    existing_names = [name for name in indexed_names if (video_directory / name).exists()]
    videos_were_moved = not stored_directory.exists() and existing_names == indexed_names
    if stored_directory != video_directory and not videos_were_moved:
        raise FramerError(
            f"{prepared.path} was prepared from {stored_directory}, not {video_directory}: put the new videos there, "
            "or use another output directory"
        )
    return existing_names


def _write_index(prepared: PreparedDirectory, records: list[VideoRecord]) -> None:
    prepared.write_index(records)
    clip_count = sum(len(record.starts) for record in records)
    if not clip_count:
        raise FramerError(f"no clip could be extracted from {len(records)} videos: see {prepared.skipped_file}")
    used_count = sum(bool(record.starts) for record in records)
    skipped_count = len(records) - used_count
    logger.info(
        "%d clips from %d videos; %d skipped, listed in %s",
        clip_count,
        used_count,
        skipped_count,
        prepared.skipped_file,
    )


def _get_modification_time(path: Path) -> int | None:
    """Return the latest modification time of a video or of a directory of frames, in nanoseconds."""
    files = [path, *list_images(path)] if path.is_dir() else [path]
    return max((file.stat().st_mtime_ns for file in files if file.exists()), default=None)


class ClipExtractor:
    """Writes the clips of one video at a time: their conditions and, if there is a `base` model, their latents."""

    def __init__(
        self,
        prepared: PreparedDirectory,
        config: PreprocessConfig,
        decoder: SubprocessWorker,
        base: ModelRepository | None,
        device: torch.device,
        max_clips: int | None,
        conditions: Sequence[str],
    ) -> None:
        self.prepared = prepared
        self.config = config
        self.decoder = decoder
        self.device = device
        self.max_clips = max_clips
        self.extract_tracks = Trajectories().load_extractor(device, config.tracker)
        self.extractors = {get_entry_key(name): get_condition(name).load_extractor(device) for name in conditions}
        self.encoders = None
        if base:
            from framer.data.encoding import Encoders

            dtype = torch.float32 if device.type == "cpu" else resolve_dtype(None, device)
            self.encoders = Encoders.load(base, dtype, device)

    def update_clips(self, path: Path, name: str) -> None:
        """Bring the clips of the video at `path` up to date. A video without clips is retried: it may be repaired."""
        record = self.prepared.read_record(name) or VideoRecord(name, [])
        mtime = _get_modification_time(path)
        digest = record.content if record.content and record.changed == mtime else compute_file_digest(path)
        is_unchanged = record.content == digest if record.content else self._is_legacy_record_valid(path, name, mtime)
        stored_keys = {start: self._read_stored_keys(name, start) for start in record.starts if is_unchanged}
        has_all_clips = bool(stored_keys) and all(map(self._has_all_entries, stored_keys.values()))
        is_complete = has_all_clips and record.content and record.max_clips == self.max_clips
        if not is_unchanged:  # so that an interruption cannot leave the old record next to new clips
            self.prepared.get_record_file(name).unlink(missing_ok=True)

        new_record = record if is_complete else self._extract_clips(path, name, stored_keys)
        new_record = replace(new_record, content=digest, changed=mtime, max_clips=self.max_clips)
        if new_record != record:
            write_json(self.prepared.get_record_file(name), asdict(new_record))
        for start in set(record.starts) - set(new_record.starts):
            self.prepared.get_clip_file(name, start).unlink(missing_ok=True)

    def _is_legacy_record_valid(self, path: Path, name: str, mtime: int | None) -> bool:
        """Release 0.1 read every video with decord, so its clips are valid only for the formats that decord suits."""
        if not is_video_older_than_record(mtime, self.prepared.get_record_file(name)):
            return False
        try:
            return self.decoder.call(is_decord_compatible, path)
        except FramerError:
            return False

    def _read_stored_keys(self, name: str, start: int) -> set[str]:
        """Return the keys of a clip file, or none if it is missing or truncated."""
        try:
            with safe_open(self.prepared.get_clip_file(name, start), framework="np") as file:
                return set(file.keys())
        except (OSError, SafetensorError):
            return set()

    def _has_all_entries(self, keys: set[str]) -> bool:
        return keys >= {"tracks", *self.extractors}

    def _extract_clips(self, path: Path, name: str, stored_keys: dict[int, set[str]]) -> VideoRecord:
        """Write non-overlapping clips that contain no scene cut. `stored_keys` lists reusable tensors, by start."""
        try:
            video_frame_count = self.decoder.call(count_frames, path)
        except FramerError as error:
            return VideoRecord(name, [], str(error))
        starts: list[int] = []
        next_start = 0
        failure_count = 0
        problem = None
        while len(starts) != self.max_clips:
            indices = self.config.get_frame_indices(next_start)
            if indices[-1] >= video_frame_count:
                break
            next_start = indices[-1] + 1
            keys = stored_keys.get(indices[0], set())
            if self._has_all_entries(keys):
                starts.append(indices[0])
                continue
            try:
                frames = self.decoder.call(read_frames, path, indices, self.config.size)
            except FramerError as error:
                problem = f"frames {indices[0]} to {indices[-1]}: {error}"
                failure_count += 1
                if failure_count == MAX_READ_FAILURES:
                    break
                continue
            failure_count = 0
            frame_pairs = zip(indices[1:], pairwise(frames), strict=True)
            if cut_indices := [index for index, pair in frame_pairs if is_scene_cut(*pair)]:
                next_start = cut_indices[-1]  # the first frame of the new shot
                continue
            self._write_clip(frames, name, indices[0], reuse_file="tracks" in keys)
            starts.append(indices[0])
        if not starts and not problem:
            problem = f"too short: {video_frame_count} frames" if next_start == 0 else "no shot is long enough"
        return VideoRecord(name, starts, problem)

    def _write_clip(self, frames: np.ndarray, name: str, start: int, reuse_file: bool) -> None:
        clip_file = self.prepared.get_clip_file(name, start)
        tensors = load_file(clip_file) if reuse_file else self._track_and_encode(frames, name, start)
        tensors |= {key: extract_entry(frames) for key, extract_entry in self.extractors.items() if key not in tensors}
        with write_atomically(clip_file) as temp_file:
            temp_file.write_bytes(save({key: np.ascontiguousarray(array) for key, array in tensors.items()}))

    def _track_and_encode(self, frames: np.ndarray, name: str, start: int) -> dict[str, np.ndarray]:
        seed = zlib.crc32(f"{name!a}/{start}".encode())  # independent of the process that handles the clip
        tensors = {"tracks": self.extract_tracks(frames, seed)}
        if self.encoders:
            # The VAE is not equivariant to flips, so the flipped clip is encoded too.
            variants = torch.from_numpy(np.stack([frames, frames[:, :, ::-1]])).to(self.device)
            generators = [torch.Generator().manual_seed(seed + flip) for flip in (0, 1)]
            encoded = self.encoders.encode_clips(variants, generators)
            tensors |= {key: tensor.half().cpu().numpy() for key, tensor in encoded.items()}
        return tensors
