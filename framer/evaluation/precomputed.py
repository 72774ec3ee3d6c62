"""Methods that run outside Framer: exports their inputs, and reads their results."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from framer.control.controls import MotionControl
from framer.control.drags import Drags, format_drags
from framer.evaluation.datasets import BenchmarkDataset, Clip
from framer.evaluation.ground_truth_tracks import GroundTruthTracker
from framer.evaluation.methods import MethodOutput
from framer.media.alpha import composite_on_white
from framer.media.color_metadata import frame_to_rgb
from framer.media.decoding import decode_video
from framer.media.discovery import VIDEO_SUFFIXES, find_files, list_images
from framer.media.images import read_image
from framer.media.resizing import Size, get_size, has_same_aspect_ratio, resize_image
from framer.utils.errors import FramerError
from framer.utils.files import write_atomically
from framer.utils.outputs import OutputType, lock_output

KEYFRAME_FILE_NAMES = ("start.png", "end.png")
DRAGS_FILE_NAME = "drags.json"


def export_inputs(dataset: BenchmarkDataset, tracker: GroundTruthTracker, directory: Path, overwrite: bool) -> int:
    """Write each clip's keyframes and drags file to `directory/CLIP/`. Return the number of clips."""
    clip_names = tuple(clip.name for clip in dataset)
    dataset.check_clip_count(len(clip_names))
    with lock_output(directory, OutputType("benchmark inputs", clip_names), overwrite):
        for clip in tqdm(dataset, "exporting", len(clip_names), unit="clip", disable=None):
            frames = clip.load_frames()
            with write_atomically(directory / clip.name, stale_pattern=DRAGS_FILE_NAME) as temp_directory:
                temp_directory.mkdir()
                for name, keyframe in zip(KEYFRAME_FILE_NAMES, frames[[0, -1]], strict=True):
                    Image.fromarray(keyframe).save(temp_directory / name)
                if tracker.name:
                    drags = Drags([MotionControl(tracker.compute_trajectories(clip, frames))], frames=len(frames))
                    text = format_drags(drags, encode_mask=str)  # There are no regions, so no masks.
                    (temp_directory / DRAGS_FILE_NAME).write_text(text, encoding="utf-8")
    return len(clip_names)


class PrecomputedResults:
    """A directory with a video `CLIP.mp4` or a frame directory `CLIP/` for each clip, at any resolution."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise FramerError(f"--results must be a directory, but {directory} is not")
        self.directory = directory
        self._videos_by_clip: dict[str, list[Path]] = defaultdict(list)
        for path in find_files(directory, VIDEO_SUFFIXES, "*"):
            self._videos_by_clip[path.stem].append(path)

    def get_settings(self) -> dict[str, str]:
        return {"results": str(self.directory)}

    def read_output(self, clip: Clip, ground_truth: np.ndarray) -> MethodOutput:
        """Return the clip's frames at the size of `ground_truth`, uint8 [T, H, W, 3], and between its keyframes."""
        source = self._find_source(clip)
        frame_count = len(ground_truth)
        if source.is_dir():
            paths = _select_intermediate_frames(_list_result_images(source), frame_count, source)
            images: Iterable[np.ndarray] = (composite_on_white(read_image(path)) for path in paths)
        else:
            with closing(frame for frame in decode_video(source)) as decoded_frames:
                video_frames = list(islice(decoded_frames, frame_count + 1))
            images = map(frame_to_rgb, _select_intermediate_frames(video_frames, frame_count, source))

        frames = ground_truth.copy()
        size = get_size(ground_truth[0])
        source_sizes = set()
        for index, image in enumerate(images, start=1):
            source_sizes.add(get_size(image))
            frames[index] = resize_image(image, size)
        if len(source_sizes) > 1:
            raise FramerError(f"the frames of {source} must have one size, but have the sizes {sorted(source_sizes)}")
        return MethodOutput(frames, source_size=None if source_sizes == {size} else source_sizes.pop())

    def _find_source(self, clip: Clip) -> Path:
        clip_directory = self.directory / clip.name
        sources = list(self._videos_by_clip.get(clip.name, []))
        if _list_result_images(clip_directory):
            sources.append(clip_directory)
        sources = sources or find_files(clip_directory, VIDEO_SUFFIXES, "*")
        if not sources:
            raise FramerError(f"{self.directory} has neither {clip.name}.mp4 nor frames in {clip.name}/")
        if len(sources) > 1:
            raise FramerError(f"{sources[0]} and {sources[1]} are both results for clip {clip.name}: remove one")
        return sources[0]


def describe_resizing(source_size: Size, size: Size) -> str:
    """Return how `PrecomputedResults` resizes frames of `source_size` to `size`."""
    filter_name = "area averaging" if math.prod(size) < math.prod(source_size) else "Lanczos interpolation"
    stretching = "" if has_same_aspect_ratio(source_size, size) else ", which changes the aspect ratio"
    return "from {}x{} to {}x{} by ".format(*source_size, *size) + filter_name + stretching


def _list_result_images(directory: Path) -> list[Path]:
    """Results may have been written next to the exported keyframes."""
    return [path for path in list_images(directory) if path.name not in KEYFRAME_FILE_NAMES]


def _select_intermediate_frames[Frame](frames: list[Frame], frame_count: int, source: Path) -> list[Frame]:
    if len(frames) == frame_count:
        return frames[1:-1]
    if len(frames) == frame_count - 2:
        return frames
    actual_count = "more" if len(frames) > frame_count else len(frames)
    raise FramerError(
        f"{source} must have {frame_count - 2} frames, or {frame_count} with the keyframes, but has {actual_count}"
    )
