"""Reversible conversion between YUV and RGB, so that interpolated frames match source frames that bypass conversion.

Chroma is upsampled by replication and downsampled by averaging, which are inverses. The RGB values keep the YUV range,
so levels below black and above white are not clipped. swscale does neither, and its round trip is off by 1 or 2 levels.
"""

from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import DTypeLike

# (Kr, Kb) by H.273 matrix code: BT.709, the two codes of BT.601, and BT.2020.
LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


def get_planar_format(chroma_subsampling: str, bit_depth: int, has_alpha: bool = False) -> str:
    """Return an FFmpeg pixel format name, such as "yuv420p10le"."""
    prefix = "yuva" if has_alpha else "yuv"
    depth_suffix = f"{bit_depth}le" if bit_depth > 8 else ""
    return f"{prefix}{chroma_subsampling}p{depth_suffix}"


def has_pixel_format(frame: av.VideoFrame, pixel_format: str) -> bool:
    """Return whether `frame` is in `pixel_format` or in its full-range "yuvj" variant, which has the same layout."""
    return frame.format.name.replace("yuvj", "yuv") == pixel_format


def view_plane(plane: Any, dtype: DTypeLike) -> np.ndarray:
    """Return an [H, W] view of one plane of a frame, without its row padding."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]


def view_planes(frame: av.VideoFrame) -> list[np.ndarray]:
    dtype = np.uint16 if _get_bit_depth(frame) > 8 else np.uint8
    return [view_plane(plane, dtype) for plane in frame.planes]


def yuv_to_rgb(frame: av.VideoFrame, matrix: int) -> np.ndarray:
    """Convert a planar YUV frame to uint8 or uint16 [H, W, 3]. `matrix` is a key of LUMA_COEFFICIENTS."""
    luma, *chroma = view_planes(frame)
    upsampled = [cv2.resize(plane, (frame.width, frame.height), interpolation=cv2.INTER_NEAREST) for plane in chroma]
    transform = np.linalg.inv(_make_rgb_to_yuv_matrix(matrix, _get_bit_depth(frame)))[:3]
    return cv2.transform(cv2.merge([luma, *upsampled]), transform)


def rgb_to_yuv(image: np.ndarray, matrix: int, pixel_format: str) -> av.VideoFrame:
    """Invert `yuv_to_rgb`."""
    frame = av.VideoFrame(image.shape[1], image.shape[0], pixel_format)
    bit_depth = _get_bit_depth(frame)
    transform = _make_rgb_to_yuv_matrix(matrix, bit_depth)[:3]
    planes = view_planes(frame)
    downsampled = cv2.resize(image, planes[1].shape[::-1], interpolation=cv2.INTER_AREA)
    for plane, rgb, row in zip(planes, (image, downsampled, downsampled), transform, strict=True):
        np.minimum(cv2.transform(rgb, row[None]), 2**bit_depth - 1, out=plane)
    return frame


def _make_rgb_to_yuv_matrix(matrix: int, bit_depth: int) -> np.ndarray:
    """Return a 4x4 affine transform. Above a `bit_depth` of 8, its RGB input is scaled to 16 bits."""
    red_weight, blue_weight = LUMA_COEFFICIENTS[matrix]
    y_row = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
    u_row = ((0, 0, 1) - y_row) / (2 - 2 * blue_weight)
    v_row = ((1, 0, 0) - y_row) / (2 - 2 * red_weight)
    rgb_scale = 2 ** (16 - bit_depth) if bit_depth > 8 else 1
    affine = np.eye(4)
    affine[:3, :3] = np.array([y_row, u_row, v_row]) / rgb_scale
    affine[1:3, 3] = 2 ** (bit_depth - 1)
    return affine


def _get_bit_depth(frame: av.VideoFrame) -> int:
    return frame.format.components[0].bits
