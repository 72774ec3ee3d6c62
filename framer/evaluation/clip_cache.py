"""The frames and scores of one seed of a run, on disk. Each entry stores digests of its inputs."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from framer.control.trajectories import sample_trajectories
from framer.control.visualization import draw_tracks
from framer.evaluation.datasets import Clip
from framer.evaluation.methods import MethodOutput
from framer.evaluation.metrics import Scorer
from framer.media.color_metadata import SRGB
from framer.media.discovery import list_images
from framer.media.formats import PNG_SEQUENCE
from framer.media.images import read_image
from framer.media.resizing import downscale_to_fit
from framer.media.video import write_frames
from framer.utils.files import read_json, write_atomically, write_json
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint
from framer.utils.safetensors_io import read_metadata

logger = logging.getLogger(__name__)

PREVIEW_SIZE = (768, 384)
PREVIEW_FRAME_MILLISECONDS = 167
CHANGE_DESCRIPTIONS = {
    "code": "Framer's code has changed",
    "weights": "the weights have changed",
    "truth": "the ground truth has changed",
}


class CachedScorer(NamedTuple):
    load: Callable[[], Scorer]  # Not called if every score is cached.
    fingerprint: str  # of the metric's code and weights
    uses_masks: bool


class ClipCache:
    """Stores each clip's frames in `frames/CLIP/`, their metadata in `scores/CLIP.json`, their scores in
    `scores/CLIP.safetensors`, and a preview in `previews/CLIP.webp`.

    Args:
        directory: The parent of those directories.
        settings: Everything except the ground truth that determines the frames, as JSON values.
    """

    def __init__(self, directory: Path, settings: dict[str, Any]) -> None:
        self.directory = directory
        self.settings = settings
        self._logged_reasons: set[str] = set()

    def get_frames_directory(self, clip: Clip) -> Path:
        return self.directory / "frames" / clip.name

    def has_output(self, clip: Clip, ground_truth: np.ndarray) -> bool:
        """Return whether the clip's frames are stored and up to date. If they are stale, log why, once per reason."""
        if not self._get_metadata_path(clip).exists():
            return False
        reason = self._explain_stale_output(clip, ground_truth)
        if reason and reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            logger.warning("sampling clips in %s again, starting with %s: %s", self.directory, clip.name, reason)
        return reason is None

    def save_output(self, clip: Clip, ground_truth: np.ndarray, output: MethodOutput) -> None:
        frames_directory = self.get_frames_directory(clip)
        save_frames(frames_directory, output.frames)
        metadata = {
            "inputs": self._get_inputs(ground_truth),
            "frames": compute_file_digest(frames_directory),
            "paths": [trajectory.tolist() for trajectory in output.trajectories],
            "usage": output.usage,
        }
        write_json(self._get_metadata_path(clip), metadata)

    def load_output(self, clip: Clip, ground_truth: np.ndarray) -> MethodOutput:
        metadata = read_json(self._get_metadata_path(clip))
        frames = ground_truth.copy()
        frames[1:-1] = [read_image(path) for path in list_images(self.get_frames_directory(clip))[1:-1]]
        return MethodOutput(frames, list(map(np.array, metadata["paths"])), metadata["usage"])

    def update_scores(
        self, clip: Clip, ground_truth: np.ndarray, output: MethodOutput, scorers: Mapping[str, CachedScorer]
    ) -> None:
        """Compute and store the scores that are missing or stale."""
        path = self._get_scores_path(clip.name)
        output_digest = _compute_array_digest(ground_truth, output.frames, *output.trajectories)
        scores, stored_keys = _read_cached_scores(path, output_digest)
        preview_path = self.directory / "previews" / f"{clip.name}.webp"
        if not stored_keys or not preview_path.exists():
            _save_preview(preview_path, ground_truth, output)
        masks = clip.load_masks() if any(scorer.uses_masks for scorer in scorers.values()) else []
        keys = stored_keys | {"frames": output_digest}
        for name, scorer in scorers.items():
            keys[name] = compute_fingerprint([scorer.fingerprint, masks if scorer.uses_masks else None])
            if keys[name] != stored_keys.get(name):
                scores[name] = scorer.load()(clip, ground_truth, output).copy()  # safetensors needs it contiguous.
        if keys != stored_keys:
            with write_atomically(path) as temp_path:
                save_file(scores, temp_path, keys)

    def load_scores(self, clip_name: str) -> dict[str, np.ndarray]:
        return load_file(self._get_scores_path(clip_name))

    def _get_metadata_path(self, clip: Clip) -> Path:
        return self.directory / "scores" / f"{clip.name}.json"

    def _get_scores_path(self, clip_name: str) -> Path:
        return self.directory / "scores" / f"{clip_name}.safetensors"

    def _get_inputs(self, ground_truth: np.ndarray) -> dict[str, Any]:
        return self.settings | {"truth": _compute_array_digest(ground_truth)}

    def _explain_stale_output(self, clip: Clip, ground_truth: np.ndarray) -> str | None:
        try:
            metadata = dict(read_json(self._get_metadata_path(clip)))
            stored_inputs = dict(metadata.get("inputs", {}))
        except (ValueError, TypeError):
            return "the stored metadata is damaged"
        if not stored_inputs:
            return "an earlier release of Framer sampled them"
        inputs = self._get_inputs(ground_truth)
        for key in inputs | stored_inputs:
            if inputs.get(key) != stored_inputs.get(key):
                return CHANGE_DESCRIPTIONS.get(key, f"the setting {key} has changed")
        if metadata.get("frames") != compute_file_digest(self.get_frames_directory(clip)):
            return "the stored frames were modified or removed"
        return None


def save_frames(directory: Path, frames: np.ndarray) -> None:
    """Write uint8 frames [T, H, W, 3] as a PNG sequence."""
    write_frames(directory, frames, Fraction(1), SRGB, PNG_SEQUENCE)


def _compute_array_digest(*arrays: np.ndarray) -> str:
    digests = [hashlib.sha256(np.ascontiguousarray(array).data).digest() for array in arrays]
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _read_cached_scores(path: Path, output_digest: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the scores and their cache keys. Both are empty if the file is missing, corrupt, or of other frames."""
    try:
        keys = read_metadata(path)
        return (load_file(path), keys) if keys.get("frames") == output_digest else ({}, {})
    except (OSError, SafetensorError):
        return {}, {}


def _save_preview(path: Path, ground_truth: np.ndarray, output: MethodOutput) -> None:
    """Write an animated WebP with the encoder's fastest method. Its default costs more than scoring the clip."""
    first, *others = map(Image.fromarray, _render_preview(ground_truth, output))
    with write_atomically(path) as temp_path:
        # kmax=1 makes every frame a keyframe, so that none is encoded twice to compare the sizes.
        first.save(
            temp_path,
            append_images=others,
            duration=PREVIEW_FRAME_MILLISECONDS,
            quality=85,
            method=0,
            kmax=1,
            save_all=True,
        )


def _render_preview(ground_truth: np.ndarray, output: MethodOutput) -> Iterator[np.ndarray]:
    """Yield each ground-truth frame beside the generated frame, on which the trajectories are drawn."""
    tracks = sample_trajectories(output.trajectories, len(ground_truth))
    for index, (true_frame, frame) in enumerate(zip(ground_truth, output.frames, strict=True)):
        side_by_side = np.hstack([true_frame, draw_tracks(frame, tracks, index)])
        yield downscale_to_fit(side_by_side, PREVIEW_SIZE)
