"""Real video, held in memory as JPEG frames, because seeking in a video file would take longer than a training step."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from framer.data.shots.random_motion import sample_affine_motion, sample_log_uniform
from framer.media.decoding import decode_video
from framer.perception.scene_cuts import is_scene_cut

MAX_SHORT_SIDE = 540  # pixels
MAX_FRAMES_PER_VIDEO = 2000  # about 150 MB
JPEG_QUALITY = 95
KEYFRAME_STRIDES = (2, 2, 2, 3, 4, 4, 6, 8, 8, 10, 12)  # in frames; sampled uniformly, so duplicates act as weights
PREVIEW_SCALE = 8  # the downsampling factor of cv2.IMREAD_REDUCED_GRAYSCALE_8
STATIC_PIXEL_WEIGHT = 0.5  # added to the squared frame difference when the crop center is sampled
BORDER_MARGIN = 0.025  # the fraction of the frame at each border that a crop excludes
MAX_UNFILTERED_SCALE = 1.5  # a crop that is downsampled by more is blurred first, to prevent aliasing

EncodedShot = list[np.ndarray]  # the JPEG-encoded frames between two scene cuts


def read_shots(video_path: Path) -> Iterator[EncodedShot]:
    """Decode the start of a video, downscale it, and split it at scene cuts."""
    shot: EncodedShot = []
    previous_frame = None
    for decoded in islice(decode_video(video_path), MAX_FRAMES_PER_VIDEO):
        scale = min(1, MAX_SHORT_SIDE / min(decoded.width, decoded.height))
        width, height = round(decoded.width * scale), round(decoded.height * scale)
        frame = decoded.to_ndarray(format="rgb24", width=width, height=height)
        if previous_frame is not None and is_scene_cut(previous_frame, frame):
            yield shot
            shot = []
        _, jpeg = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        shot.append(jpeg)
        previous_frame = frame
    yield shot


def sample_crop(
    rng: np.random.Generator, shot: EncodedShot, size: int
) -> tuple[Callable[[float], np.ndarray], np.ndarray]:
    """Sample a keyframe interval of `shot` and a square crop, with synthetic camera motion.

    Returns:
        A function from a time in [0, 1] to a uint8 RGB frame [size, size, 3], and the times strictly between 0 and 1 at
        which a frame exists.
    """
    stride = min(rng.choice(KEYFRAME_STRIDES), len(shot) - 1)
    start_index = rng.integers(len(shot) - stride)
    start_preview = cv2.imdecode(shot[start_index], cv2.IMREAD_REDUCED_GRAYSCALE_8)
    end_preview = cv2.imdecode(shot[start_index + stride], cv2.IMREAD_REDUCED_GRAYSCALE_8)
    difference = cv2.absdiff(start_preview, end_preview)
    frame_size = PREVIEW_SCALE * np.array(difference.shape[::-1])
    crop_size = frame_size.min() * sample_log_uniform(rng, 0.4, 0.95)

    # Most of a typical frame is static, so the crop is importance-sampled by the squared frame difference.
    weights = difference.ravel() ** 2.0 + STATIC_PIXEL_WEIGHT
    row, column = np.unravel_index(rng.choice(difference.size, p=weights / weights.sum()), difference.shape)
    corner = PREVIEW_SCALE * np.array([column, row]) - crop_size * rng.uniform(0.3, 0.7, 2)
    left, top = np.clip(corner, BORDER_MARGIN * frame_size, (1 - BORDER_MARGIN) * frame_size - crop_size)
    crop_to_frame = np.array([[crop_size / size, 0, left], [0, crop_size / size, top], [0, 0, 1]])

    translation_std = rng.choice([0, 0, 0.02, 0.08]) * size
    rotation_std = rng.choice([0, 0.03])
    camera_motion = sample_affine_motion(rng, np.full(2, size / 2), translation_std, rotation_std)

    def get_frame(time: float) -> np.ndarray:
        frame = cv2.imdecode(shot[start_index + round(time * stride)], cv2.IMREAD_COLOR)
        if crop_size > MAX_UNFILTERED_SCALE * size:
            frame = cv2.GaussianBlur(frame, (3, 3), 0.6)
        transform = (crop_to_frame @ camera_motion(time))[:2]
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(frame, transform, (size, size), None, flags, cv2.BORDER_REFLECT)

    return get_frame, np.arange(1, stride) / stride
