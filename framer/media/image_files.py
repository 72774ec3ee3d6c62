"""Decoding of image files at their own bit depth, with their color space, alpha and EXIF orientation.

Pillow reads every header, and the pixels of 8-bit images. `image_decoders` reads the others.
"""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from framer.media.alpha import has_alpha, unpremultiply_alpha
from framer.media.arrays import to_frame
from framer.media.color import convert_bit_depth
from framer.media.color_metadata import (
    EXTENDED_SRGB,
    SRGB,
    UNSPECIFIED,
    ColorMetadata,
    get_frame_side_data,
    get_orientation,
)
from framer.media.icc import classify_icc_profile, evaluate_curves
from framer.media.image_decoders import (
    decode_first_frame,
    decode_high_bit_depth,
    expand_gray,
    frame_to_array,
    open_image_container,
)
from framer.media.linear_light import encode_linear
from framer.media.resizing import get_size
from framer.utils.errors import FramerError, format_error

logger = logging.getLogger(__name__)

type ImageFileInput = str | os.PathLike[str] | io.BytesIO | Image.Image

MAX_PIXELS = 120_000_000
MAX_SIDE = 16_383  # WebP's limit
SIZE_LIMIT_MESSAGE = f"the limit is {MAX_PIXELS // 10**6} megapixels and {MAX_SIDE} pixels per side"
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, av.FFmpegError)  # from corrupt files
# The files that Pillow may not identify: EXR, and float or 16-bit gray-and-alpha TIFF.
FFMPEG_SIGNATURES = {b"v/1\x01": "EXR", b"II*\0": "TIFF", b"MM\0*": "TIFF"}
PNG_CICP_CHUNK = b"\0\0\0\4cICP"
MAX_PNG_HEADER_BYTES = 2**20
EXR_METADATA = ColorMetadata(transfer=EXTENDED_SRGB, codec="exr")


def decode_image(source: ImageFileInput) -> tuple[np.ndarray, ColorMetadata]:
    """Return uint8 or uint16 [H, W, 3 or 4] in display orientation, and metadata with its color space."""
    name = get_image_name(source)
    with _open_image(source) as image:
        if isinstance(image, av.VideoFrame):
            return _convert_frame(image, name)
        header = _read_header(image, source, name)
        if not header.high_bit_depth:
            return _decode_with_pillow(image, name), header
        if isinstance(source, Image.Image) or _is_high_bit_depth_gray(image):
            pixels = _read_gray_pixels(ImageOps.exif_transpose(image))
        else:
            pixels = _decode_with_other_decoder(image, _read_bytes(source), header.bit_depth)
        if Image.getmodebase(image.mode) == "L":
            pixels = _apply_gray_profile(pixels, image.info.get("icc_profile"))
        return pixels, header


def read_frame_header(file: Path) -> ColorMetadata:
    """Return the color space, bit depth and declared alpha of one frame of a sequence, if possible without decoding."""
    with _open_image(file) as image:
        if isinstance(image, av.VideoFrame):
            has_alpha_channel = any(component.is_alpha for component in image.format.components)
            return replace(_get_frame_metadata(image, str(file)), bit_depth=16, has_alpha=has_alpha_channel)
        header = _read_header(image, file, None)
        if _has_several_frames(image):
            raise FramerError(f"{file} has several frames: expected one frame per file in an image sequence")
        return replace(header, has_alpha=image.has_transparency_data)


def check_size(name: str, width: int, height: int) -> None:
    """Raise a FramerError that mentions `name` if the size exceeds MAX_PIXELS or MAX_SIDE."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise FramerError(f"{name} is too large at {width}x{height}: {SIZE_LIMIT_MESSAGE}")


def get_image_name(source: object, default: str = "the image") -> str:
    """Return the name that identifies `source` in messages."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "name", default)


@contextmanager
def _open_image(source: ImageFileInput) -> Iterator[Image.Image | av.VideoFrame]:
    """Yield the image as Pillow opens it, or else as FFmpeg decodes it. Decoding errors become FramerErrors."""
    name = get_image_name(source)
    try:
        # Pillow warns about sizes that `check_size` allows, and about malformed metadata that viewers ignore.
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                check_size(name, *source.size)
                yield source
                return
            try:
                image = Image.open(source, formats=_get_pillow_formats())
            except UnidentifiedImageError:
                yield _decode_unidentified(source, name)
                return
            with image:
                check_size(name, *image.size)  # from the header, before any pixel is decoded
                yield image
    except FramerError:
        raise
    except Image.DecompressionBombError as error:
        raise FramerError(f"{name} is too large: {SIZE_LIMIT_MESSAGE}") from error
    except DECODING_ERRORS as error:
        raise FramerError(f"cannot read {name}: {format_error(error)}") from error


@cache
def _get_pillow_formats() -> list[str]:
    """Return the allowed formats. They are raster formats only, because Pillow runs an interpreter for PostScript."""
    formats = ["JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "TGA"]
    if find_spec("pillow_heif"):
        from pillow_heif import register_heif_opener

        register_heif_opener()
        formats.append("HEIF")
    return formats


def _read_bytes(source: Any, limit: int | None = None) -> bytes:
    if isinstance(source, io.BytesIO):
        return source.getvalue()[:limit]
    with Path(source).open("rb") as file:
        return file.read(limit)


def _decode_unidentified(source: ImageFileInput, name: str) -> av.VideoFrame:
    if Path(name).suffix.lower() in (".heic", ".heif") and "HEIF" not in _get_pillow_formats():
        raise FramerError(f"cannot read {name}: HEIC needs the `heic` extra (pip install pillow-heif)")
    if image_format := FFMPEG_SIGNATURES.get(_read_bytes(source, 4)):
        with suppress(av.FFmpegError, EOFError), open_image_container(_read_bytes(source), image_format) as container:
            decoder = container.streams.video[0].codec_context
            check_size(name, decoder.width, decoder.height)
            frame = decode_first_frame(container)
            frame.opaque = decoder.name
            return frame
    raise FramerError(f"cannot read {name}: it is not an image, or it is damaged")


def _get_frame_metadata(frame: av.VideoFrame, name: str) -> ColorMetadata:
    if frame.opaque == "exr":
        return EXR_METADATA
    is_gray = len(frame.format.components) < 3
    return SRGB if is_gray else _classify_rgb_profile(get_frame_side_data(frame, "ICC_PROFILE"), name)


def _convert_frame(frame: av.VideoFrame, name: str) -> tuple[np.ndarray, ColorMetadata]:
    pixels, color_metadata = frame_to_array(frame), _get_frame_metadata(frame, name)
    if color_metadata.is_premultiplied:
        return encode_linear(pixels, color_metadata), color_metadata
    pixels = get_orientation(frame).transform_image(_quantize_to_16_bits(pixels))
    if len(frame.format.components) < 3:
        pixels = _apply_gray_profile(pixels, get_frame_side_data(frame, "ICC_PROFILE"))
    return pixels, color_metadata


def _quantize_to_16_bits(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f" and not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
        raise ValueError(f"its float values range from {pixels.min():g} to {pixels.max():g}: use EXR outside 0 to 1")
    return convert_bit_depth(to_frame(pixels), high_bit_depth=True)


def _read_header(image: Any, source: ImageFileInput, name: str | None) -> ColorMetadata:
    """Return the color space and the bit depth. An invalid profile is reported with `name`, unless that is None."""
    is_file = not isinstance(source, Image.Image)
    bit_depth = 16 if _is_high_bit_depth_gray(image) else 8
    tags = None  # H.273 primaries and transfer function
    if nclx := image.info.get("nclx_profile"):
        tags = nclx["color_primaries"], nclx["transfer_characteristics"]
    if is_file and image.format == "HEIF":
        bit_depth = image.info["bit_depth"]
    elif is_file and image.format in ("AVIF", "JPEG2000"):
        with suppress(av.FFmpegError, ValueError), open_image_container(_read_bytes(source), image.format) as container:
            decoder = container.streams.video[0].codec_context
            tags = decoder.color_primaries, decoder.color_trc
            bit_depth = decoder.format.components[0].bits if decoder.format else bit_depth
    elif is_file and image.format == "PNG":
        bit_depth = 16 if image.tile and ";16" in str(image.tile[0].args) else 8
        header = _read_bytes(source, MAX_PNG_HEADER_BYTES).partition(b"IDAT")[0]
        if cicp := header.partition(PNG_CICP_CHUNK)[2][:2]:  # it takes precedence over a profile
            return replace(_classify_tags(*cicp), bit_depth=bit_depth)
    elif is_file and image.format == "TIFF" and image.mode != "CMYK":
        bit_depth = max(8, *image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,)))
    elif is_file and image.format == "PPM":
        arguments = image.tile[0].args  # the raw mode, and the maximum value unless that is 255
        is_deep = isinstance(arguments, tuple) and isinstance(arguments[-1], int) and arguments[-1] > 255
        bit_depth = 16 if is_deep else bit_depth
    color_metadata = _classify_tags(*tags) if tags else SRGB
    icc_profile = image.info.get("icc_profile")
    if icc_profile and not color_metadata.is_hdr:  # gray and CMYK are converted to sRGB when they are decoded
        is_rgb = image.mode == "P" or (image.mode != "CMYK" and Image.getmodebase(image.mode) != "L")
        color_metadata = _classify_rgb_profile(icc_profile, name) if is_rgb else SRGB
    return replace(color_metadata, bit_depth=bit_depth)


def _classify_tags(primaries: int, transfer: int) -> ColorMetadata:
    transfer = SRGB.transfer if transfer == UNSPECIFIED else transfer
    color_metadata = ColorMetadata(primaries=primaries, transfer=transfer)
    if primaries == UNSPECIFIED:
        default_primaries = ColorPrimaries.BT2020 if color_metadata.is_hdr else SRGB.primaries
        color_metadata = replace(color_metadata, primaries=default_primaries)
    return color_metadata if color_metadata.color_space else SRGB


def _classify_rgb_profile(icc_profile: bytes | None, name: str | None) -> ColorMetadata:
    try:
        return classify_icc_profile(icc_profile) if icc_profile else SRGB
    except ImageCms.PyCMSError:
        if name:
            logger.warning("%s has an invalid ICC profile: reading it as sRGB", name)
        return SRGB


def _has_several_frames(image: Any) -> bool:
    """Return whether `image` is an animation or a stack. A smaller second page is a thumbnail."""
    if image.format not in ("GIF", "PNG", "WEBP", "AVIF", "TIFF") or not image.is_animated:
        return False
    if image.format != "TIFF":
        return True
    size = image.size
    image.seek(1)
    is_stack = image.size == size
    image.seek(0)
    return bool(is_stack)


def _is_high_bit_depth_gray(image: Image.Image) -> bool:
    """Return whether Pillow itself decodes `image` with more than 8 bits."""
    return image.mode.startswith(("I", "F")) and image.format != "HEIF"


def _read_gray_pixels(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    gray = values if image.mode == "F" else values.clip(0, 65_535).astype(np.uint16)
    pixels = _quantize_to_16_bits(expand_gray(gray))
    if "transparency" in image.info:
        return np.dstack([pixels, np.where(values == image.info["transparency"], 0, 65_535).astype(np.uint16)])
    return pixels


def _apply_gray_profile(pixels: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    """Convert uint16 [H, W, 3 or 4] from a grayscale profile to sRGB."""
    curves = evaluate_curves(icc_profile, np.linspace(0, 1, 2**16)) if icc_profile else None
    if curves is None:
        return pixels
    lut = encode_linear(expand_gray(curves[:1].astype(np.float32)), SRGB)[0, :, 0]
    return np.dstack([lut[pixels[..., :3]], pixels[..., 3:]])


def _decode_with_other_decoder(image: Any, content: bytes, bit_depth: int) -> np.ndarray:
    is_premultiplied = image.mode == "RGBa" or any("RGBa" in str(tile.args) for tile in image.tile)
    pixels = _quantize_to_16_bits(decode_high_bit_depth(image, content, bit_depth))
    if sorted(get_size(pixels)) != sorted(image.size):
        raise ValueError(f"tiled {image.format} with {bit_depth} bits is not supported on this platform")
    if not image.has_transparency_data:
        pixels = pixels[..., :3]  # a fourth channel with another meaning
    elif not has_alpha(pixels):  # the decoder ignored a separate alpha image
        pixels = np.dstack([pixels, convert_bit_depth(np.array(image.getchannel("A")), high_bit_depth=True)])
    elif is_premultiplied:
        pixels = unpremultiply_alpha(np.ascontiguousarray(pixels))
    return pixels


def _decode_with_pillow(image: Image.Image, name: str) -> np.ndarray:
    """Return uint8 [H, W, 3 or 4]. Grayscale and CMYK are converted from their profile to sRGB."""
    icc_profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode == "RGBa":
        image = image.convert("RGBA")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    rgb = None
    if icc_profile and (mode := {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode)):
        try:
            transform = ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB")
            rgb = transform.apply(image.convert(mode))
        except ImageCms.PyCMSError:
            logger.warning("%s has an invalid ICC profile for mode %s: reading it as sRGB", name, image.mode)
    rgb = rgb or image.convert("RGB")
    if alpha is not None:
        rgb.putalpha(alpha)
    return np.array(rgb)
