"""Benchmark datasets as iterables of clips. Images are read only when a clip's frames are loaded."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from framer.data.disc_scenes import DiscScene
from framer.evaluation.protocol import Protocol
from framer.media.alpha import composite_on_white
from framer.media.color_metadata import frame_to_rgb
from framer.media.decoding import decode_video
from framer.media.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_files, list_images
from framer.media.images import read_image
from framer.media.resizing import ResizeTransform, get_size
from framer.utils.errors import FramerError, format_error

GAMMA = 2.2  # VIDIM's approximation of the sRGB transfer function
UCF_TEST_LIST_1 = re.compile(r"v_.+_g0[1-7]_c\d+")  # Test list 1 consists of exactly the groups 1 to 7.
UCF_ORDER_CAVEAT = (
    "the videos are sorted by the MD5 of their names, which is not the paper's order, so the clips differ"
)
BENCHMARK_RNG_STREAM = 3  # Training draws its scenes from streams 0 and 1, so benchmark scenes are held out.
DEFAULT_SCENE_SIZE = (64, 64)


@dataclass(frozen=True)
class Clip:
    """Two keyframes and the ground-truth frames between them.

    Attributes:
        name: Unique within the dataset.
        sequence: The name of the source video. Clips of one sequence are not statistically independent.
        load_frames: Returns uint8 [T, H, W, 3], the keyframes included.
        scene: The synthetic scene that the clip shows, if it is synthetic.
        load_masks: Returns each frame's subject mask, bool [H, W] or None. The list is empty without annotations.
    """

    name: str
    sequence: str
    load_frames: Callable[[], np.ndarray]
    scene: DiscScene | None = None
    load_masks: Callable[[], list[np.ndarray | None]] = list

    @property
    def seed(self) -> int:
        """A seed that does not depend on the clip's index, or on the process that evaluates it."""
        return zlib.crc32(self.name.encode(errors="surrogateescape"))


class BenchmarkDataset:
    """The clips that `protocol` defines on the dataset in the directory `root`."""

    def __init__(self, protocol: Protocol, root: Path | None, max_clip_count: int | None = None) -> None:
        self.protocol = protocol
        self.max_clip_count = max_clip_count
        self.order_caveat: str | None = None  # Set if the order selects the clips and differs from the paper's.
        self.sequences: dict[str, Path] = {}  # sequence name -> video file or frame directory
        self.annotation_directory: Path | None = None  # It contains one mask directory per sequence.
        if protocol.layout == "scenes":
            self.max_clip_count = max_clip_count or protocol.clips
        elif root is None:
            raise FramerError(f"{protocol.title} requires ROOT, the dataset directory")
        elif not root.is_dir():
            raise FramerError(f"ROOT must be the dataset directory of {protocol.title}, but {root} is not a directory")
        else:
            self._find_sequences(root)

    def __iter__(self) -> Iterator[Clip]:
        if self.protocol.layout == "scenes":
            return map(self._generate_scene_clip, range(self.max_clip_count or 1))
        clips = chain.from_iterable(self._split_sequence(name, source) for name, source in self.sequences.items())
        return islice(clips, self.max_clip_count)

    def check_clip_count(self, clip_count: int) -> None:
        """Raise a FramerError if an iteration over the dataset yielded no clip."""
        if clip_count == 0:
            raise FramerError(f"no sequence in the dataset is long enough for a clip of {self.protocol.gap + 1} frames")

    def _find_sequences(self, root: Path) -> None:
        layout = self.protocol.layout
        if layout == "davis":  # The archive also contains annotations and 1080p copies.
            root = _find_nested_path(root, "JPEGImages/480p", max_depth=2) or root
        if root.parent.name == "JPEGImages":
            annotation_directory = root.parents[1] / "Annotations" / root.name
            self.annotation_directory = annotation_directory if annotation_directory.is_dir() else None

        if layout == "vimeo":
            root, sources = _read_vimeo_test_list(root)
        else:
            sources = _find_videos_and_frame_directories(root)
        if layout == "ucf101" and (videos := [source for source in sources if source.is_file()]):
            test_videos = [video for video in videos if UCF_TEST_LIST_1.fullmatch(video.stem)]
            sources = sorted(test_videos, key=lambda video: hashlib.md5(video.stem.encode()).digest())
            self.order_caveat = UCF_ORDER_CAVEAT
            self.max_clip_count = self.max_clip_count or self.protocol.clips
        if not sources:
            raise FramerError(f"{root} contains no videos or frame directories of {self.protocol.title}")

        for source in sources:
            name = "-".join(source.relative_to(root).parts) or "clip"
            if self.sequences.setdefault(name, source) != source:
                raise FramerError(f"{source} and {self.sequences[name]} have the same sequence name {name}: rename one")

    def _split_sequence(self, sequence_name: str, source: Path) -> Iterator[Clip]:
        """Yield non-overlapping clips. A directory with exactly one clip, as VIDIM's scripts write, keeps its name."""
        step = self.protocol.step
        window_length = self.protocol.gap * step + 1
        image_paths = list_images(source) if source.is_dir() else None
        frames: Iterator[Any] = decode_video(source) if image_paths is None else iter(image_paths)
        is_single_clip = image_paths is not None and len(image_paths) == window_length
        start_index = 0
        while len(window := list(islice(frames, window_length))) == window_length:
            clip_name = sequence_name if is_single_clip else f"{sequence_name}-{start_index:05d}"
            load_frames = partial(self._load_frames, clip_name, window[::step])
            load_masks = partial(self._load_masks, window[::step]) if image_paths else list
            yield Clip(clip_name, sequence_name, load_frames, load_masks=load_masks)
            start_index += window_length

    def _load_frames(self, clip_name: str, frames: Iterable[Path | av.VideoFrame]) -> np.ndarray:
        images = []
        for frame in frames:
            image = composite_on_white(read_image(frame)) if isinstance(frame, Path) else frame_to_rgb(frame)
            images.append(_resize_for_protocol(image, self.protocol))
        sizes = sorted({get_size(image) for image in images})
        if len(sizes) > 1:
            raise FramerError(f"the frames of clip {clip_name} must have one size, but have the sizes {sizes}")
        return np.stack(images)

    def _load_masks(self, image_paths: list[Path]) -> list[np.ndarray | None]:
        if self.annotation_directory is None:
            return []
        mask_paths = [self.annotation_directory / path.parent.name / f"{path.stem}.png" for path in image_paths]
        return [_read_subject_mask(path, self.protocol) if path.is_file() else None for path in mask_paths]

    def _generate_scene_clip(self, index: int) -> Clip:
        width, height = self.protocol.size or DEFAULT_SCENE_SIZE
        rng = np.random.default_rng([0, BENCHMARK_RNG_STREAM, index])
        scene = DiscScene.generate_random(rng, (width, height), self.protocol.look)
        name = f"{index:04d}"
        return Clip(name, name, partial(scene.render_frames, self.protocol.gap + 1), scene)


def _find_nested_path(root: Path, relative_path: str, max_depth: int) -> Path | None:
    """Return the shallowest match of `relative_path` that is at most `max_depth` directories below `root`."""
    matches = (path for depth in range(max_depth + 1) for path in root.glob("*/" * depth + relative_path))
    return next(matches, None)


def _find_videos_and_frame_directories(root: Path) -> list[Path]:
    paths = find_files(root, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    sources = (path if path.suffix.lower() in VIDEO_SUFFIXES else path.parent for path in paths)
    return list(dict.fromkeys(sources))


def _read_vimeo_test_list(root: Path) -> tuple[Path, list[Path]]:
    """Return Vimeo90K's `sequences` directory, and those of its test sequences that exist."""
    list_path = _find_nested_path(root, "sep_testlist.txt", max_depth=1)
    if list_path is None:
        raise FramerError(f"{root} does not contain Vimeo90K's test list, sep_testlist.txt")
    try:
        names = list_path.read_text(encoding="utf-8-sig").split()
    except (OSError, ValueError) as error:
        raise FramerError(f"cannot read {list_path}: {format_error(error)}") from error
    sequences_directory = list_path.parent / "sequences"
    directories = [sequences_directory / name for name in names]
    return sequences_directory, [directory for directory in directories if directory.is_dir()]


def _read_subject_mask(path: Path, protocol: Protocol) -> np.ndarray:
    """Return bool [H, W]. Every non-black pixel is foreground, since DAVIS 2017 has one color per object."""
    is_foreground = read_image(path)[..., :3].any(-1, keepdims=True)
    mask_image = np.where(is_foreground, np.full(3, 255, np.uint8), 0)
    return _resize_for_protocol(mask_image, protocol)[..., 0] > 127


def _resize_for_protocol(image: np.ndarray, protocol: Protocol) -> np.ndarray:
    """Resize a uint8 image to `protocol.size`, by the method `protocol.fit`."""
    if protocol.size is None or list(get_size(image)) == protocol.size:
        return image
    size = protocol.size[0], protocol.size[1]
    if protocol.fit == "squash":
        return cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
    transform = ResizeTransform.from_cropping(get_size(image), size)
    if protocol.fit == "crop":
        return transform.transform_image(image)
    linearization_table = (np.arange(256, dtype=np.float32) / 255) ** GAMMA
    linear_image = transform.transform_image(cv2.LUT(image, linearization_table))
    return np.rint(255 * linear_image.clip(0, 1) ** (1 / GAMMA)).astype(np.uint8)
