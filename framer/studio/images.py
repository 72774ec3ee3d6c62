"""Cached loading of a project's keyframes and video frames, at the resolutions that the page uses."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from framer.media.alpha import composite_on_white
from framer.media.color import convert_bit_depth, convert_color_space, flatten_alpha
from framer.media.color_metadata import SRGB, ColorMetadata
from framer.media.images import read_keyframes
from framer.media.resizing import Size, downscale_to_fit
from framer.media.source import VideoSource
from framer.studio.projects import Project
from framer.studio.state import State

# Maximum (width, height) for each use of an image.
THUMBNAIL_SIZE = (256, 256)
QUICK_PREVIEW_SIZE = (352, 352)
SMALL_FINE_PREVIEW_SIZE = (640, 640)
FINE_PREVIEW_SIZE = (896, 896)
EDITOR_SIZE = (2048, 2048)


@dataclass(frozen=True)
class ImageReference:
    """Identifies a keyframe or a video frame. Media files are content-addressed, so it is a valid cache key.

    Attributes:
        first_keyframe_path: The keyframe whose size the image is cropped and resized to. Unused for a video.
        path: The image or video file.
        frame_index: The frame's index if `path` is a video.
    """

    first_keyframe_path: Path
    path: Path
    frame_index: int | None = None

    @classmethod
    def from_video(cls, path: Path, frame_index: int) -> "ImageReference":
        return cls(path, path, frame_index)

    def load_pixels(self, max_size: Size) -> np.ndarray:
        """Return the image as uint8 [H, W, 3 or 4], downscaled to fit `max_size`. The array is shared by a cache."""
        return _load_at_editor_size(self) if max_size == EDITOR_SIZE else _load_downscaled_image(self, max_size)


@lru_cache(maxsize=96)
def _load_downscaled_image(image: ImageReference, max_size: Size) -> np.ndarray:
    return downscale_to_fit(_load_at_editor_size(image), max_size)


@lru_cache(maxsize=8)
def _load_at_editor_size(image: ImageReference) -> np.ndarray:
    if image.frame_index is None:
        paths = [image.path] if image.path == image.first_keyframe_path else [image.first_keyframe_path, image.path]
        pixels = read_keyframes(paths, crop=True)[-1]
    else:
        pixels = read_display_frame(open_cached_video(image.path), image.frame_index)
    return downscale_to_fit(pixels, EDITOR_SIZE)


@lru_cache(maxsize=4)
def open_cached_video(path: Path) -> VideoSource:
    """Opening a video scans the whole file for timestamps, so the most recent sources are cached."""
    return VideoSource(path)


def convert_for_display(image: np.ndarray, color_metadata: ColorMetadata) -> np.ndarray:
    """Convert an image to 8-bit sRGB [H, W, 3], composited on white."""
    srgb_image = convert_color_space(flatten_alpha(image, color_metadata), color_metadata, SRGB)
    return convert_bit_depth(srgb_image, high_bit_depth=False)


def read_display_frame(source: VideoSource, frame_index: int) -> np.ndarray:
    return convert_for_display(source.get_frame(frame_index).get_pixels(), source.color_metadata)


def get_image_reference(project: Project, state: State, index: int) -> ImageReference:
    """Return frame `index` of the video, or keyframe `index`. Keyframe indices wrap around, as in a loop."""
    if state.video:
        return ImageReference.from_video(project.get_media_path(state.video), index)
    keyframe = state.images[index % len(state.images)]
    return ImageReference(project.get_media_path(state.images[0]), project.get_media_path(keyframe))


def encode_jpeg(image: np.ndarray, quality: int = 90) -> bytes:
    bgr_image = cv2.cvtColor(composite_on_white(image), cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()
