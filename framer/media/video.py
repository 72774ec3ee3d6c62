"""Writing frames as a video file, an animation, an image sequence or a single image."""

import os
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import av.filter
import cv2
import numpy as np

from framer.media.alpha import has_alpha
from framer.media.color import convert_bit_depth, convert_color_space, flatten_alpha, make_srgb_metadata, resize_frame
from framer.media.color_metadata import EXTENDED_SRGB, ColorMetadata, rgb_to_frame
from framer.media.formats import CONTAINERS, Encoding, choose_encoding
from framer.media.image_sequences import encode_image, write_sequence
from framer.media.resizing import Size
from framer.media.yuv import view_planes
from framer.utils.errors import FramerError, format_error
from framer.utils.files import write_atomically

MAX_GIF_PIXELS = 500_000_000  # computing the global palette buffers the whole clip in memory
# Two H.273 codes for the BT.601 matrix. ProRes supports only the second.
BT470_MATRIX = 5
SMPTE170_MATRIX = 6
WEBP_ICC_FLAG = 0x20

os.environ.setdefault("SVT_LOG", "0")  # otherwise SVT-AV1 prints its configuration


def write_frames(
    path: Path,
    frames: Iterable[Any],
    fps: Fraction,
    color_metadata: ColorMetadata | None = None,
    encoding: Encoding | None = None,
) -> None:
    """Encode a stream of frames to `path`, which is replaced atomically.

    Frames are converted to what the encoding supports. If it has no alpha, they are composited on white.

    Args:
        path: A video or animation file, or a directory for an image sequence.
        frames: At least one uint8 or uint16 array [H, W, 3 or 4]. If `color_metadata.reversible_yuv` is set, an item
            can also be a decoded `av.VideoFrame`, which is encoded without conversion.
        fps: The frame rate.
        color_metadata: The metadata of `frames`. By default sRGB, with the bit depth and alpha of the first frame.
        encoding: By default, the one that `choose_encoding` selects for `path`.
    """
    frames = iter(frames)
    first_frame = next(frames)
    if color_metadata is None:
        color_metadata = ColorMetadata(bit_depth=8 * first_frame.itemsize, has_alpha=has_alpha(first_frame))
    encoding = encoding or choose_encoding(path, fps, color_metadata)
    output_metadata = _get_output_metadata(color_metadata, encoding)
    converted_frames = (
        _convert_for_encoding(frame, color_metadata, output_metadata, encoding)
        for frame in chain([first_frame], frames)
    )
    del first_frame  # so that it is freed once it is encoded
    if encoding.is_image_sequence:
        write_sequence(path, converted_frames, output_metadata, encoding)
        return
    with write_atomically(path) as temp_path:
        try:
            _write_video(temp_path, converted_frames, fps, output_metadata, encoding)
        except av.FFmpegError as error:
            raise FramerError(f"cannot encode {path} as {encoding.codec_name}: {format_error(error)}") from error
        if encoding.codec_name == "webp" and output_metadata.icc_profile:
            temp_path.write_bytes(_add_webp_icc_profile(temp_path.read_bytes(), output_metadata.icc_profile))


def write_image(path: Path, image: np.ndarray, color_metadata: ColorMetadata, encoding: Encoding) -> None:
    """Write one uint8 or uint16 `image` [H, W, 3 or 4] atomically, converted as in `write_frames`."""
    output_metadata = _get_output_metadata(color_metadata, encoding)
    with write_atomically(path) as temp_path:
        converted = _convert_for_encoding(image, color_metadata, output_metadata, encoding)
        temp_path.write_bytes(encode_image(converted, output_metadata, encoding))


def check_output_size(encoding: Encoding, size: Size, frame_count: int) -> None:
    """Raise a FramerError if the clip is a GIF of more than MAX_GIF_PIXELS."""
    width, height = size
    if encoding.codec_name == "gif" and width * height * frame_count > MAX_GIF_PIXELS:
        raise FramerError(
            f"{frame_count} frames of {width}x{height} exceed the GIF limit of {MAX_GIF_PIXELS // 10**6} megapixels"
        )


def _get_output_metadata(color_metadata: ColorMetadata, encoding: Encoding) -> ColorMetadata:
    """Return `color_metadata`, with the values that `encoding` does not support replaced."""
    if encoding.is_image_sequence or encoding.is_animation:
        color_metadata = replace(color_metadata, pixel_aspect_ratio=Fraction(1))
    if encoding.codec_name.startswith("prores") and color_metadata.matrix == BT470_MATRIX:
        color_metadata = replace(color_metadata, matrix=SMPTE170_MATRIX)
    if encoding.codec_name == "exr":
        return replace(make_srgb_metadata(color_metadata), transfer=EXTENDED_SRGB)
    return color_metadata if encoding.supports_color_space(color_metadata) else make_srgb_metadata(color_metadata)


def _convert_for_encoding(frame: Any, source: ColorMetadata, target: ColorMetadata, encoding: Encoding) -> Any:
    """Convert the color space, pixel aspect ratio, alpha, size and bit depth. An `av.VideoFrame` is passed through."""
    if isinstance(frame, av.VideoFrame):
        return frame
    height = frame.shape[0]
    width = round(frame.shape[1] * source.pixel_aspect_ratio / target.pixel_aspect_ratio)
    frame = resize_frame(frame, (width, height), source)
    if not encoding.supports_alpha:
        frame = flatten_alpha(frame, source)
    frame = convert_color_space(frame, source, target)
    if encoding.codec.requires_even_size and (height % 2 or width % 2):
        frame = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    return convert_bit_depth(frame, encoding.get_bit_depth(source) > 8)


def _write_video(
    path: Path, frames: Iterator[Any], fps: Fraction, color_metadata: ColorMetadata, encoding: Encoding
) -> None:
    video_frames = _make_encoder_frames(frames, fps, color_metadata, encoding.get_pixel_format(color_metadata))
    if encoding.codec_name == "gif":
        video_frames = _quantize_to_global_palette(video_frames)
    frame: av.VideoFrame | None = next(video_frames)
    assert frame is not None
    with av.open(path, "w", container_options=CONTAINERS[path.suffix.lower()].muxer_options) as container:
        options = encoding.get_encoder_options(color_metadata, frame.width * frame.height)
        stream = container.add_stream(encoding.codec.encoder, rate=fps, options=options)
        assert isinstance(stream, av.VideoStream)
        _configure_encoder(stream.codec_context, frame, color_metadata)
        if codec_tag := encoding.get_codec_tag(path.suffix):
            stream.codec_context.codec_tag = codec_tag
        # As root, SVT-AV1 gives the thread that opens it real-time priority, so a temporary thread opens the encoder.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(container.start_encoding).result()
        while frame is not None:
            container.mux(stream.encode(frame))
            frame = next(video_frames, None)
        container.mux(stream.encode(None))


def _configure_encoder(encoder: av.VideoCodecContext, frame: av.VideoFrame, color_metadata: ColorMetadata) -> None:
    encoder.width, encoder.height = frame.width, frame.height
    encoder.pix_fmt = frame.format.name
    encoder.thread_type = "AUTO"
    encoder.sample_aspect_ratio = color_metadata.pixel_aspect_ratio
    encoder.colorspace = frame.colorspace
    encoder.color_range = frame.color_range
    encoder.color_primaries = frame.color_primaries
    encoder.color_trc = frame.color_trc
    if color_metadata.reversible_yuv:
        encoder.chroma_sample_location = color_metadata.chroma_location


def _make_encoder_frames(
    frames: Iterator[Any], fps: Fraction, color_metadata: ColorMetadata, pixel_format: str
) -> Iterator[av.VideoFrame]:
    """Yield tagged frames in `pixel_format`, with timestamps."""
    for index, frame in enumerate(frames):
        if isinstance(frame, av.VideoFrame):
            video_frame = color_metadata.tag_frame(_copy_planes(frame, pixel_format))
        else:
            video_frame = rgb_to_frame(frame, color_metadata, pixel_format)
        video_frame.pts = index
        video_frame.time_base = 1 / fps
        video_frame.duration = 1
        yield video_frame


def _copy_planes(frame: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
    """Copy only the pixels, because an encoder would reuse a decoded frame's picture type and side data."""
    copy = av.VideoFrame(frame.width, frame.height, pixel_format)
    for source, target in zip(view_planes(frame), view_planes(copy), strict=True):
        target[:] = source
    return copy


def _add_webp_icc_profile(webp: bytes, icc_profile: bytes) -> bytes:
    """Insert an ICCP chunk after the VP8X header, and set its flag. A single-frame file has no such header."""
    if webp[12:16] != b"VP8X":
        return webp
    flags = bytes([webp[20] | WEBP_ICC_FLAG])
    header = webp[8:20] + flags + webp[21:30]
    padding = bytes(len(icc_profile) % 2)
    chunk = b"ICCP" + struct.pack("<I", len(icc_profile)) + icc_profile + padding
    body = header + chunk + webp[30:]
    return b"RIFF" + struct.pack("<I", len(body)) + body


def _quantize_to_global_palette(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Quantize a clip to 256 colors. A global palette and ordered dithering prevent flicker in static regions."""
    first = next(frames)
    graph = av.filter.Graph()
    source = graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=first.time_base)
    split = graph.add("split")
    palette = graph.add("palettegen")
    dither = graph.add("paletteuse", "dither=bayer:bayer_scale=4")
    graph.link_nodes(source, split, dither, graph.add("buffersink"))
    split.link_to(palette, 1, 0)
    palette.link_to(dither, 0, 1)
    graph.configure()
    for frame in chain([first], frames, [None]):
        graph.vpush(frame)
    while True:
        try:
            yield graph.vpull()
        except av.EOFError:
            return
