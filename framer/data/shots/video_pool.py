"""The in-memory videos and photos of a training run, and the sampling of shots from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from framer.data.config import DatasetConfig
from framer.data.shots.random_scenes import generate_scene
from framer.data.shots.scene_objects import SceneObject, render_scene
from framer.data.shots.video_shots import EncodedShot, read_shots, sample_crop
from framer.media.alpha import composite_on_white
from framer.media.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_files
from framer.media.images import read_image
from framer.media.resizing import downscale_to_fit
from framer.utils.concurrency import get_worker_count, map_prefetched
from framer.utils.errors import FramerError

VALIDATION_STRIDE = 8  # every 8th file is held out for validation
MIN_SHOT_LENGTH = 3  # frames
MAX_PHOTO_SIZE = (768, 768)
TEXTURE_FRAMES_PER_VIDEO = 3  # video frames that are also used as textures
PHOTO_WEIGHT = 3  # the sampling weight of a photo relative to such a frame
# The target times of synthetic scenes. They are sampled uniformly, so duplicates act as weights.
SCENE_TIMES = np.array([1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8, 8, 8, 9, 10, 10, 11, 12, 12, 13, 14, 15]) / 16

EncodedVideo = list[EncodedShot]


@dataclass(frozen=True)
class Shot:
    """A keyframe interval with ground-truth intermediate frames."""

    get_frame: Callable[[float], np.ndarray]  # returns uint8 RGB [size, size, 3] at 0, at 1 and at any of `times`
    times: np.ndarray  # strictly between 0 and 1
    objects: list[SceneObject] | None = None  # set if the shot is synthetic


class VideoPool:
    """The videos in `data.path` and the photos in `flow.photos`.

    `videos` and `photos` are indexed by `held_out`: the training split is first, and the validation split second.
    """

    def __init__(self, config: DatasetConfig) -> None:
        self.synthetic_fraction = config.flow.generated
        video_splits = _list_file_splits(config.data.path, VIDEO_SUFFIXES, "data.path")
        self.videos = [_read_videos(paths) for paths in video_splits]
        if not all(self.videos):
            raise FramerError(
                f"the videos in data.path={config.data.path} are too short: the training and validation splits each "
                f"need a shot of at least {MIN_SHOT_LENGTH} frames"
            )
        self.photos = [[frame for video in split for frame in _decode_texture_frames(video)] for split in self.videos]
        if config.flow.photos:
            photo_splits = _list_file_splits(config.flow.photos, IMAGE_SUFFIXES, "flow.photos")
            for photos, paths in zip(self.photos, photo_splits, strict=True):
                photos += [read_photo(path) for path in paths] * PHOTO_WEIGHT

    def sample_shot(self, rng: np.random.Generator, size: int, held_out: bool, real_upsampling: int = 1) -> Shot:
        """Sample a shot of `size` x `size` pixels, from the validation split if `held_out`.

        A real shot is larger by the factor `real_upsampling`.
        """
        if rng.random() < self.synthetic_fraction:
            objects = generate_scene(rng, self.photos[held_out], size)
            return Shot(partial(render_scene, objects), SCENE_TIMES, objects)
        # A video's weight is the square root of its frame count, regardless of its number of shots.
        video = _sample_weighted(rng, self.videos[held_out], lambda shots: sum(map(len, shots)) ** 0.5)
        encoded_shot = _sample_weighted(rng, video, len)
        return Shot(*sample_crop(rng, encoded_shot, real_upsampling * size))


def read_photo(path: Path) -> np.ndarray:
    """Read an image as a uint8 RGB texture of at most MAX_PHOTO_SIZE."""
    return downscale_to_fit(composite_on_white(read_image(path)), MAX_PHOTO_SIZE)


def split_held_out(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Split `paths` into training and validation files. The last path is always a validation file."""
    validation_paths = paths[::-VALIDATION_STRIDE]
    return [path for path in paths if path not in validation_paths], validation_paths


def _sample_weighted[Item](rng: np.random.Generator, items: list[Item], get_weight: Callable[[Item], float]) -> Item:
    weights = np.array([get_weight(item) for item in items], float)
    return items[rng.choice(len(items), p=weights / weights.sum())]


def _read_videos(paths: list[Path]) -> list[EncodedVideo]:
    """Read the videos in parallel, dropping shots shorter than MIN_SHOT_LENGTH and videos with no shot left."""

    def read_video(path: Path) -> EncodedVideo:
        return [shot for shot in read_shots(path) if len(shot) >= MIN_SHOT_LENGTH]

    return [video for video in map_prefetched(read_video, paths, get_worker_count(1)) if video]


def _decode_texture_frames(video: EncodedVideo) -> list[np.ndarray]:
    """Decode up to TEXTURE_FRAMES_PER_VIDEO evenly spaced frames, starting from the last."""
    frames = [frame for shot in video for frame in shot]
    step = -len(frames) // TEXTURE_FRAMES_PER_VIDEO
    return [cv2.imdecode(frame, cv2.IMREAD_COLOR) for frame in frames[::step]]


def _list_file_splits(directory: str, suffixes: set[str], config_key: str) -> tuple[list[Path], list[Path]]:
    paths = find_files(Path(directory).expanduser(), suffixes)
    if len(paths) < 2:
        raise FramerError(
            f"{config_key}={directory} must be a directory with at least two files (one for validation), "
            f"found {len(paths)}"
        )
    return split_held_out(paths)
