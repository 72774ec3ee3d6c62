"""Listing training videos, and reading their frames by index.

Decoders can crash or hang on corrupt files, so `count_frames` and `read_frames` should run in a `SubprocessWorker`.
H.264 in MP4 is read by seeking: with decord if it is installed, and otherwise with PyAV, which gives the same pixels.
All other formats are read through `VideoSource`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from framer.media.alpha import composite_on_white
from framer.media.color import convert_bit_depth, convert_color_space
from framer.media.color_metadata import SRGB
from framer.media.decoding import demux_packets, get_video_stream, open_video
from framer.media.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_files, get_natural_sort_key, list_videos
from framer.media.resizing import ResizeTransform, Size, get_size
from framer.media.source import SourceFrame, VideoSource
from framer.utils.csv_files import HEADER_SEARCH_LINES, read_rows
from framer.utils.errors import FramerError, format_error

PROGRESSIVE_FIELD_ORDERS = (0, 1)  # FFmpeg's "unknown" and "progressive"
INVALID_VIDEO_MESSAGE = "the file is not a video, or is corrupt"


def list_training_videos(source: Path, video_directory: Path | None = None) -> tuple[Path, list[str]]:
    """List the videos of `source`. A directory of frames counts as one video.

    Args:
        source: A directory, which is searched recursively, or an OpenVid CSV file.
        video_directory: The directory of the videos that a CSV file lists. The default follows OpenVid's layout.

    Returns:
        The directory of the videos, and their paths relative to it.
    """
    if source.is_dir():
        video_directory = source
        image_directories = {image.parent for image in find_files(source, IMAGE_SUFFIXES)}
        frame_directories = [directory for directory in image_directories if not list_videos(directory)]
        paths = sorted([*find_files(source, VIDEO_SUFFIXES), *frame_directories], key=get_natural_sort_key)
        names = [path.relative_to(source).as_posix() for path in paths]
    else:
        names = list(dict.fromkeys(name for name, _ in _read_video_rows(source)))
        # OpenVid has data/train/OpenVidHD.csv and video/ under one root.
        candidates = [parent / "video" for parent in source.resolve().parents[:3]]
        video_directory = video_directory or next(filter(Path.is_dir, candidates), source.parent)
    if not names:
        raise FramerError(f"{source} has no videos")
    if not any((video_directory / name).exists() for name in names):
        raise FramerError(f"none of the videos in {source} is in {video_directory}: pass their directory as --videos")
    return video_directory.resolve(), names


def read_captions(source: Path) -> dict[str, str]:
    """Return the non-empty cells of a CSV file's column "caption", by video name. A directory has none."""
    rows = () if source.is_dir() else _read_video_rows(source)
    return {
        name: caption.encode(errors="surrogateescape").decode(errors="replace") for name, caption in rows if caption
    }


def _read_video_rows(file: Path) -> Iterator[tuple[str, str]]:
    """Yield the video and the caption of each row that names a video."""
    rows = (row for _, row in read_rows(file))
    for row in islice(rows, HEADER_SEARCH_LINES):  # title rows may precede the header
        headers = [cell.lower() for cell in row]
        if headers.count("video") == 1:
            break
    else:
        raise FramerError(f"{file} must be a CSV file with exactly one column named video")
    for row in rows:
        cells = dict(zip(headers, row, strict=False))
        if cells.get("video"):
            yield cells["video"], cells.get("caption", "")


def count_frames(path: Path) -> int:
    """Return the number of frames of a video, or of a directory of frames."""
    if not is_decord_compatible(path):
        return len(_get_sequential_reader(path).source.times)
    return len(_open_with_decord(path)) if _is_decord_installed() else len(_read_timestamps(path))


def read_frames(path: Path, indices: Sequence[int], size: Size) -> np.ndarray:
    """Return the frames at the increasing `indices` as uint8 [T, H, W, 3], center-cropped and scaled to `size`."""
    if not is_decord_compatible(path):
        frames = _get_sequential_reader(path).read_frames(indices)
    elif _is_decord_installed():
        frames = _read_frames_with_decord(path, indices)
    else:
        frames = _read_frames_with_pyav(path, indices)
    return np.stack([ResizeTransform.from_cropping(get_size(frame), size).transform_image(frame) for frame in frames])


def is_decord_compatible(path: Path) -> bool:
    """Return whether seeking to a keyframe and counting frames from it, as decord does, is exact for this video.

    It is for progressive 8-bit H.264 in MP4, unless the file has discarded frames (an edit list) or an open GOP.
    """
    if path.is_dir():
        return False
    if not path.is_file():
        raise FramerError("the file does not exist")
    return _scan_timestamps(path, _get_file_version(path)) is not None


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


@lru_cache(maxsize=1)  # without it, each clip of a long video would demux the whole file
def _scan_timestamps(path: Path, file_version: tuple[int, int]) -> list[int] | None:
    """Return each frame's presentation timestamp in display order, or None unless `is_decord_compatible` holds."""
    try:
        container = open_video(path)
    except FramerError as error:
        raise FramerError(INVALID_VIDEO_MESSAGE) from error
    with container:
        stream = get_video_stream(container)
        codec = stream.codec_context
        is_progressive = codec.field_order in PROGRESSIVE_FIELD_ORDERS
        is_mp4 = container.format.name.startswith("mov")
        if not (codec.name == "h264" and codec.pix_fmt == "yuv420p" and is_progressive and is_mp4):
            return None
        timestamps = []
        keyframe_pts = 0
        for packet in demux_packets(container, stream):
            if packet.is_keyframe:
                keyframe_pts = packet.pts or 0
            if packet.pts is None or packet.pts < keyframe_pts or packet.is_discard:
                return None
            timestamps.append(packet.pts)
    return sorted(timestamps)


def _is_decord_installed() -> bool:
    return find_spec("decord") is not None


def _open_with_decord(path: Path) -> Any:
    """Return a new single-threaded reader. Long-lived readers leak memory and deadlock."""
    import decord  # imported late: importing torch after decord can crash the process

    try:
        return decord.VideoReader(str(path), num_threads=1)
    except (RuntimeError, decord.DECORDError) as error:
        raise FramerError(INVALID_VIDEO_MESSAGE) from error


def _read_frames_with_decord(path: Path, indices: Sequence[int]) -> Iterator[np.ndarray]:
    reader = _open_with_decord(path)
    for index in indices:
        frame = reader[index].asnumpy()
        # decord reports the row padding of a narrow frame as additional channels.
        height, width = frame.shape[:2]
        yield frame.reshape(height, -1)[:, : 3 * width].reshape(height, width, 3)


def _read_timestamps(path: Path) -> list[int]:
    return _scan_timestamps(path, _get_file_version(path)) or []


def _read_frames_with_pyav(path: Path, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Read frames with decord's conversion to RGB: FFmpeg's default one, followed by the display rotation.

    `VideoSource` upsamples chroma differently and converts color spaces, which would make samples depend on the reader.
    """
    timestamps = _read_timestamps(path)
    if indices[-1] >= len(timestamps):
        raise FramerError(f"frame {indices[-1]} is out of range: the video has {len(timestamps)} frames")
    try:
        with open_video(path) as container:
            stream = get_video_stream(container)
            container.seek(timestamps[indices[0]], stream=stream)  # to the preceding keyframe
            decoded_frames = container.decode(stream)
            for index in indices:
                frame = next((frame for frame in decoded_frames if frame.pts == timestamps[index]), None)
                if frame is None:
                    raise FramerError(f"cannot decode frame {index}")
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))
    except av.FFmpegError as error:
        raise FramerError(f"cannot decode the video: {format_error(error)}") from error


class _SequentialReader:
    """Continues decoding from the previous clip where possible, since many formats cannot seek to an exact frame."""

    def __init__(self, path: Path) -> None:
        self.source = VideoSource(path)
        self.frame_iterator: Iterator[SourceFrame] = iter(())
        self.buffer: dict[int, SourceFrame] = {}  # the most recently decoded frames, by index

    def read_frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the frames at the increasing `indices`, as uint8 sRGB [H, W, 3]."""
        first_index, last_index = indices[0], indices[-1]
        can_continue = self.buffer and min(self.buffer) <= first_index <= max(self.buffer) + 1
        if not can_continue:
            start_time = self.source.times[min(first_index, len(self.source.times) - 1)]
            self.frame_iterator = self.source.iter_frames(start_time)
            self.buffer = {}
        self.buffer = {index: frame for index, frame in self.buffer.items() if index >= first_index}
        while last_index not in self.buffer:
            frame = next(self.frame_iterator, None)
            if frame is None:
                raise FramerError(f"the video ends before frame {last_index}")
            if frame.index >= first_index:
                self.buffer[frame.index] = frame
        for index in indices:
            pixels = convert_color_space(self.buffer[index].get_pixels(), self.source.color_metadata, SRGB)
            yield composite_on_white(convert_bit_depth(pixels, high_bit_depth=False))


@lru_cache(maxsize=1)
def _get_sequential_reader(path: Path) -> _SequentialReader:
    return _SequentialReader(path)
