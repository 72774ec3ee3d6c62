"""Decoders for images with more than 8 bits per channel, which Pillow would reduce to 8.

FFmpeg can decode all of them. libheif and OpenCV's libavif and libtiff come first for their formats, because FFmpeg
does not assemble tiles or attach a separate alpha image.
"""

import io
from contextlib import suppress
from typing import Any

import av
import cv2
import numpy as np
from PIL import ExifTags

from framer.media.color_metadata import ACCURATE_FLAGS
from framer.media.yuv import view_plane

# FFmpeg's demuxers, by Pillow's format names.
DEMUXERS = {
    "PNG": "png_pipe",
    "TIFF": "tiff_pipe",
    "EXR": "exr_pipe",
    "JPEG2000": "j2k_pipe",
    "PPM": "ppm_pipe",
    "AVIF": "mov",
}


def open_image_container(content: bytes, image_format: str) -> av.container.InputContainer:
    """Open an image file with FFmpeg. Its first video stream is the image, or the image's first tile."""
    container = av.open(io.BytesIO(content), "r", DEMUXERS[image_format])
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise ValueError("it has no image")
    return container


def decode_first_frame(container: av.container.InputContainer) -> av.VideoFrame:
    decoder = container.streams.video[0].codec_context
    if decoder.name != "tiff":  # whose decoder would also fail on every unknown tag
        decoder.options = {"err_detect": "explode"}  # instead of concealing damage
    frame = next(container.decode(video=0), None)
    if frame is None:
        raise ValueError("it is damaged")
    return frame


def frame_to_array(frame: av.VideoFrame) -> np.ndarray:
    """Return [H, W, 3 or 4]: float32 for a floating-point pixel format, and otherwise uint16."""
    pixel_format = frame.format
    has_alpha = any(component.is_alpha for component in pixel_format.components)
    if "f16" not in pixel_format.name and "f32" not in pixel_format.name:
        rgb_format = "rgba64le" if has_alpha else "rgb48le"
        return frame.reformat(format=rgb_format, interpolation=ACCURATE_FLAGS, threads=1).to_ndarray()
    # swscale would clip floats to [0, 1].
    dtype = np.dtype((">" if pixel_format.is_big_endian else "<") + f"f{pixel_format.components[0].bits // 8}")
    channel_count = len(pixel_format.components)
    if len(frame.planes) > 1:
        channels = np.dstack([view_plane(frame.planes[part.plane], dtype) for part in pixel_format.components])
    else:
        rows = np.frombuffer(frame.planes[0], dtype).reshape(frame.height, -1)[:, : frame.width * channel_count]
        channels = rows.reshape(frame.height, frame.width, channel_count)
    return expand_gray(channels).astype(np.float32)


def expand_gray(pixels: np.ndarray) -> np.ndarray:
    """Convert [H, W], or [H, W, 1 to 4] with gray or RGB and optional alpha, to [H, W, 3 or 4]."""
    pixels = np.atleast_3d(pixels)
    return pixels if pixels.shape[2] > 2 else pixels[..., [0, 0, 0, 1][: pixels.shape[2] + 2]]


def decode_high_bit_depth(header: Any, content: bytes, bit_depth: int) -> np.ndarray:
    """Decode an image file.

    Args:
        header: The file, opened by Pillow.
        content: Its bytes.
        bit_depth: Its bits per channel.

    Returns:
        uint16 or float32 [H, W, 3 or 4], in display orientation. libheif and libtiff apply that themselves.
    """
    image_format, exif = header.format, header.getexif()
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    is_interleaved = exif.get(ExifTags.Base.PlanarConfiguration, 1) == 1  # OpenCV scrambles a planar TIFF
    if image_format == "HEIF":
        from pillow_heif import open_heif

        heif: Any = open_heif(io.BytesIO(content), convert_hdr_to_8bit=False, hdr_to_16bit=False)
        return _scale_to_16_bits(expand_gray(np.asarray(heif)), bit_depth)
    if image_format == "AVIF" and (pixels := _decode_with_opencv(content)) is not None:
        return _apply_exif_orientation(_scale_to_16_bits(pixels, bit_depth), orientation)
    if image_format == "TIFF" and is_interleaved and (pixels := _decode_with_opencv(content)) is not None:
        return pixels
    with suppress(av.FFmpegError, ValueError), open_image_container(content, image_format) as container:
        return _apply_exif_orientation(frame_to_array(decode_first_frame(container)), orientation)
    raise ValueError(f"it is damaged, or an unsupported variant of {bit_depth}-bit {image_format}")


def _decode_with_opencv(content: bytes) -> np.ndarray | None:
    bgr = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None or bgr.dtype != np.uint16:
        return None
    bgr = expand_gray(bgr)
    return bgr[..., [2, 1, 0, 3][: bgr.shape[2]]]


def _scale_to_16_bits(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Replicate the high bits, so that white and full opacity become 65535. A shift alone would fall short."""
    return pixels << (16 - bit_depth) | pixels >> (2 * bit_depth - 16)


def _apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (2, 4, 5, 7):
        pixels = np.fliplr(pixels)
    quarter_turns = {3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}.get(orientation, 0)
    return np.rot90(pixels, quarter_turns)
