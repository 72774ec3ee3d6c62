"""Operations on frames that depend on their color space: conversion, flattening and resizing.

Every frame is uint8 or uint16 [H, W, 3 or 4].
"""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial

import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from framer.media.alpha import composite_on_white, has_alpha
from framer.media.color_metadata import HDR_TRANSFERS, SRGB, ColorMetadata, ColorSpace, to_video_frame
from framer.media.icc import convert_with_icc
from framer.media.linear_light import ColorModel, decode_linear, encode_linear, get_color_model
from framer.media.resizing import Size, get_size, resize_image

BAND_PIXELS = 2**16  # floating-point operations run on horizontal bands of this size, which fit in the CPU cache
GAMUT_TOLERANCE = 0.01  # in linear light; the red of P3 is just outside BT.2020
# For frames whose color spaces do not contain each other.
ENCLOSING_COLOR_SPACES = (
    ColorMetadata(primaries=ColorPrimaries.BT2020),
    ColorMetadata(primaries=ColorPrimaries.BT2020, transfer=ColorTrc.SMPTE2084),
)


def convert_bit_depth(image: np.ndarray, high_bit_depth: bool) -> np.ndarray:
    """Return `image` as uint16 if `high_bit_depth`, and otherwise as uint8."""
    if high_bit_depth == (image.dtype == np.uint16):
        return image
    if high_bit_depth:
        return np.multiply(image, 257, dtype=np.uint16)
    return cv2.convertScaleAbs(image, alpha=1 / 257)


def make_srgb_metadata(color_metadata: ColorMetadata) -> ColorMetadata:
    """Return the metadata that frames with `color_metadata` have after conversion to sRGB."""
    return replace(
        color_metadata,
        primaries=SRGB.primaries,
        transfer=SRGB.transfer,
        matrix=SRGB.matrix,
        icc_profile=None,
        hdr_params="",
    )


def merge_color_metadata(frame_metadata: Sequence[ColorMetadata]) -> ColorMetadata:
    """Return metadata whose color space, bit depth and alpha can represent every frame of a sequence."""
    distinct = list({metadata.color_space: metadata for metadata in reversed(frame_metadata)}.values())[::-1]
    candidates = (*distinct, *ENCLOSING_COLOR_SPACES)
    enclosing = (outer for outer in candidates if all(_contains_colors(outer, inner) for inner in distinct))
    widest = next(enclosing, None) or next(metadata for metadata in distinct if metadata.color_space)
    return replace(
        widest,
        bit_depth=max(metadata.bit_depth for metadata in frame_metadata),
        has_alpha=any(metadata.has_alpha for metadata in frame_metadata),
    )


def _contains_colors(outer: ColorMetadata, inner: ColorMetadata) -> bool:
    """Return whether the gamut and the dynamic range of `outer` contain those of `inner`."""
    if outer.color_space == inner.color_space or outer.is_premultiplied:
        return True
    outer_model, inner_model = get_color_model(outer.color_space), get_color_model(inner.color_space)
    if outer_model is None or inner_model is None:
        return False
    contains_gamut = _compute_rgb_matrix(inner_model, outer_model).min() >= -GAMUT_TOLERANCE
    return contains_gamut and outer_model.peak >= inner_model.peak - GAMUT_TOLERANCE


def convert_color_space(image: np.ndarray, source: ColorMetadata, target: ColorMetadata) -> np.ndarray:
    """Convert an image between two color spaces. It is thread-safe.

    PQ and HLG are tone-mapped to an SDR target. Otherwise colors are preserved, or clipped if the target lacks them.

    Args:
        image: uint8 or uint16 [H, W, 3 or 4].
        source: The metadata of `image`.
        target: The metadata whose color space the result has. Its bit depth is ignored.

    Returns:
        An image of the same shape, with the same alpha. It is uint16 if `image` is, or if the target is HDR.
    """
    if source.color_space == target.color_space:
        return image
    if source.transfer in HDR_TRANSFERS and not target.is_hdr:
        return convert_color_space(_map_rgb(image, partial(_tone_map_to_srgb, source)), SRGB, target)
    source_model, target_model = get_color_model(source.color_space), get_color_model(target.color_space)
    if source_model is None:
        return convert_color_space(_map_rgb(image, partial(_apply_profiles, source.icc_profile, None)), SRGB, target)
    if target_model is None:
        return _map_rgb(convert_color_space(image, source, SRGB), partial(_apply_profiles, None, target.icc_profile))
    matrix = np.eye(4)
    matrix[:3, :3] = _compute_rgb_matrix(source_model, target_model)

    def convert_band(band: np.ndarray) -> np.ndarray:
        channel_count = band.shape[2]
        linear = cv2.transform(decode_linear(band, source), matrix[:channel_count, :channel_count])
        return convert_bit_depth(encode_linear(linear, target), image.dtype == np.uint16 or target.is_hdr)

    if source.is_premultiplied or target.is_premultiplied:
        return _map_bands(convert_band, image)
    return _map_rgb(image, partial(_map_bands, convert_band))


def flatten_alpha(image: np.ndarray, color_metadata: ColorMetadata) -> np.ndarray:
    """Composite `image` over white, and return RGB. HDR is composited in linear light, over its reference white."""
    if not (has_alpha(image) and color_metadata.is_hdr):
        return composite_on_white(image)

    def flatten_band(band: np.ndarray) -> np.ndarray:
        linear = decode_linear(band, color_metadata)
        flattened = encode_linear(linear[..., :3] + (1 - linear[..., 3:]), color_metadata)
        return convert_bit_depth(flattened, image.dtype == np.uint16)

    return _map_bands(flatten_band, image)


def resize_frame(image: np.ndarray, size: Size, color_metadata: ColorMetadata) -> np.ndarray:
    """Resize as `resize_image` does, but EXR in linear light, where Lanczos would ring around highlights."""
    if not color_metadata.is_premultiplied or get_size(image) == size:
        return resize_image(image, size)
    interpolation = cv2.INTER_AREA if math.prod(size) < math.prod(get_size(image)) else cv2.INTER_LINEAR
    resized = cv2.resize(decode_linear(image, color_metadata), size, interpolation=interpolation)
    return encode_linear(resized, color_metadata)


def _compute_rgb_matrix(source: ColorModel, target: ColorModel) -> np.ndarray:
    return np.linalg.solve(target.to_xyz, source.to_xyz).round(12)  # exactly the identity for the same primaries


def _map_bands(function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    band_height = max(1, BAND_PIXELS // image.shape[1])
    return np.concatenate([function(image[top : top + band_height]) for top in range(0, len(image), band_height)])


def _map_rgb(image: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply `function` to the RGB channels, and keep alpha. The result has the higher of the two bit depths."""
    rgb = function(np.ascontiguousarray(image[..., :3]))
    high_bit_depth = np.uint16 in (image.dtype, rgb.dtype)
    rgb = convert_bit_depth(rgb, high_bit_depth)
    return np.dstack([rgb, convert_bit_depth(image, high_bit_depth)[..., 3]]) if has_alpha(image) else rgb


def _apply_profiles(source_profile: bytes | None, target_profile: bytes | None, rgb: np.ndarray) -> np.ndarray:
    return convert_with_icc(convert_bit_depth(rgb, high_bit_depth=False), source_profile, target_profile)


def _tone_map_to_srgb(source: ColorMetadata, rgb: np.ndarray) -> np.ndarray:
    frame = to_video_frame(rgb)
    frame.color_primaries = source.primaries
    frame.color_trc = source.transfer
    reformatter, lock = _get_reformatter(source.color_space)
    with lock:
        converted = reformatter.reformat(frame, dst_color_trc=SRGB.transfer, dst_color_primaries=SRGB.primaries)
    return converted.to_ndarray()


@lru_cache(4)
def _get_reformatter(color_space: ColorSpace | None) -> tuple[VideoReformatter, AbstractContextManager[bool]]:
    """Return one reformatter per `color_space`, and the lock that its callers must hold.

    It is shared because its lookup table is slow to compute. Concurrent use of its SwsContext aborts the process.
    """
    return VideoReformatter(), threading.Lock()
