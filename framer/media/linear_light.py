"""Conversion between frames and linear light: float32 [H, W, 3 or 4] with premultiplied alpha, where white is 1.

EXR is stored in frames as EXTENDED_SRGB. Its transfer function is that of sRGB in [0, 1], so that models get an
ordinary image, and logarithmic outside. Unlike all other frames it is premultiplied, because a pixel can emit light
where alpha is 0. A value up to alpha is stored as alpha times its encoded straight color, so that interpolating a soft
edge keeps its color, and the emission between alpha and 1 is stored linearly.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

from framer.media.alpha import get_max_value, has_alpha, premultiply_alpha, unpremultiply_alpha
from framer.media.color_metadata import EXTENDED_SRGB, ColorMetadata, ColorSpace
from framer.media.icc import evaluate_curves, parse_colorants

FLOAT16_MAX = 65_504.0
# The uint16 codes of 0.0 and 1.0 in EXTENDED_SRGB. Each of the 16 stops above 1.0 has the 1024 steps of a float16.
BLACK_CODE = 4096
WHITE_CODE = 49_152
HDR_WHITE_NITS = 203  # the reference white of ITU-R BT.2408, which HLG has at the signal 0.75
ENCODING_LUT_SIZE = 2**20
D65 = (0.3127, 0.3290)
D50_XYZ = (0.9642, 1, 0.8249)  # the white of the ICC's connection space
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
BT709_CHROMATICITIES = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06), D65)
CHROMATICITIES: dict[int, tuple[tuple[float, float], ...]] = {  # (x, y) of red, green, blue and white, from H.273
    ColorPrimaries.BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046), D65),
    ColorPrimaries.SMPTE431: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06), (0.314, 0.351)),
    ColorPrimaries.SMPTE432: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06), D65),
}


class ColorModel(NamedTuple):
    """A color space as curves and a matrix."""

    curves: np.ndarray  # float32 [1 or 3, 65536]: the linear value of each uint16 code, for all channels or for each
    to_xyz: np.ndarray  # 3x3, from linear RGB to XYZ under D50

    @property
    def peak(self) -> float:
        return float(self.curves[:, -1].max())


@lru_cache(8)
def get_color_model(color_space: ColorSpace | None) -> ColorModel | None:
    """Return the model of `color_space`, or None for an ICC profile that is based on lookup tables."""
    primaries, transfer, icc_profile = color_space or (ColorPrimaries.BT709, ColorTrc.IEC61966_2_1, None)
    signal = np.linspace(0, 1, 2**16)
    if icc_profile is None:
        curve = _get_extended_decoding_lut() if transfer == EXTENDED_SRGB else _linearize_signal(signal, transfer)
        return ColorModel(curve[None].astype(np.float32), _compute_xyz_matrix(primaries))
    curves, to_xyz = evaluate_curves(icc_profile, signal), parse_colorants(icc_profile)
    return None if curves is None or to_xyz is None else ColorModel(curves.astype(np.float32), to_xyz)


def decode_linear(image: np.ndarray, color_metadata: ColorMetadata) -> np.ndarray:
    """Convert a uint8 or uint16 frame to linear light, with the same primaries."""
    if color_metadata.is_premultiplied:
        return _decode_extended_srgb(image)
    curves = _get_curves(color_metadata.color_space)[:, :: 257 if image.dtype == np.uint8 else 1]
    linear = curves[0][image]
    for channel in range(1, len(curves)):
        linear[..., channel] = curves[channel][image[..., channel]]
    if has_alpha(image):
        linear[..., 3] = image[..., 3] / get_max_value(image)
    return premultiply_alpha(linear)


def encode_linear(linear: np.ndarray, color_metadata: ColorMetadata) -> np.ndarray:
    """Invert `decode_linear`, to uint16. Values outside the range of the color space are clipped."""
    if color_metadata.is_premultiplied:
        return _encode_extended_srgb(linear)
    luts, peak = _get_encoding_luts(color_metadata.color_space)
    fourth_root = np.sqrt(np.sqrt((unpremultiply_alpha(linear) / np.float32(peak)).clip(0, 1)))
    indices = np.rint(fourth_root * np.float32(ENCODING_LUT_SIZE - 1)).astype(np.int32)
    codes = luts[0][indices]
    for channel in range(1, len(luts)):
        codes[..., channel] = luts[channel][indices[..., channel]]
    if has_alpha(linear):
        codes[..., 3] = _quantize_alpha(linear[..., 3])
    return codes


def _get_curves(color_space: ColorSpace | None) -> np.ndarray:
    """Return the curves of `color_space`. Those of sRGB approximate a profile without any."""
    model = get_color_model(color_space) or get_color_model(None)
    assert model is not None
    return model.curves


@lru_cache(4)
def _get_encoding_luts(color_space: ColorSpace | None) -> tuple[list[np.ndarray], float]:
    """Return the inverse of each curve, and the peak value. The index is the fourth root, which resolves shadows."""
    curves = _get_curves(color_space)
    peak = float(curves.max()) or 1
    linear = peak * np.linspace(0, 1, ENCODING_LUT_SIZE) ** 4
    return [_find_nearest_codes(curve, linear) for curve in curves], peak


def _find_nearest_codes(curve: np.ndarray, linear: np.ndarray) -> np.ndarray:
    midpoints = (curve[:-1].astype(np.float64) + curve[1:]) / 2
    return np.searchsorted(midpoints, linear).astype(np.uint16)


def _quantize_alpha(alpha: np.ndarray) -> np.ndarray:
    return np.rint(alpha.clip(0, 1) * np.float32(65_535))


def _linearize_signal(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Apply the inverse of an H.273 transfer function. SDR video curves are treated as sRGB's, as browsers do."""
    if transfer == ColorTrc.LINEAR:
        return signal
    if transfer == ColorTrc.SMPTE2084:  # PQ, with the constants of ITU-R BT.2100
        power = signal ** (32 / 2523)
        nits = 10_000 * ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        return nits / HDR_WHITE_NITS
    if transfer == ColorTrc.ARIB_STD_B67:  # HLG, as scene light
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return scene / np.interp(0.75, signal, scene)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compute_xyz_matrix(primaries: int) -> np.ndarray:
    """Return the matrix from linear RGB to XYZ, with Bradford adaptation to D50."""
    x, y = np.array(CHROMATICITIES.get(primaries, BT709_CHROMATICITIES)).T
    xyz = np.array([x, y, 1 - x - y]) / y
    colorants, white = xyz[:, :3], xyz[:, 3]
    to_xyz = colorants * np.linalg.solve(colorants, white)
    cone_gains = (BRADFORD @ D50_XYZ) / (BRADFORD @ white)
    return np.linalg.inv(BRADFORD) @ np.diag(cone_gains) @ BRADFORD @ to_xyz


def _encode_extended_srgb(linear: np.ndarray) -> np.ndarray:
    linear = np.nan_to_num(linear).clip(-FLOAT16_MAX, FLOAT16_MAX)
    lut = _get_extended_encoding_lut()
    if not has_alpha(linear):
        return lut[linear.astype(np.float16).view(np.uint16)]
    rgb, alpha_codes = linear[..., :3], _quantize_alpha(linear[..., 3:])
    coverage = _compute_coverage(rgb, alpha_codes)
    straight_codes = lut[(rgb / coverage).astype(np.float16).view(np.uint16)]
    rgb_codes = np.rint(BLACK_CODE + coverage * (straight_codes - np.float32(BLACK_CODE)))
    return np.dstack([rgb_codes, alpha_codes]).astype(np.uint16)


def _decode_extended_srgb(codes: np.ndarray) -> np.ndarray:
    lut = _get_extended_decoding_lut()
    if not has_alpha(codes):
        return lut[codes]
    offsets = codes[..., :3] - np.float32(BLACK_CODE)
    coverage = _compute_coverage(offsets / np.float32(WHITE_CODE - BLACK_CODE), codes[..., 3:])
    rgb = coverage * lut[np.rint(BLACK_CODE + offsets / coverage).astype(np.uint16)]
    return np.dstack([rgb, codes[..., 3:] / np.float32(65_535)])


def _compute_coverage(rgb: np.ndarray, alpha_codes: np.ndarray) -> np.ndarray:
    """Return the divisor that makes each value straight: alpha, or more if the value exceeds it, up to 1."""
    coverage = np.maximum(np.minimum(rgb, 1), alpha_codes / np.float32(65_535))
    return np.where(rgb > 0, coverage, np.float32(1))


@cache
def _get_extended_decoding_lut() -> np.ndarray:
    negative = -np.geomspace(40, 1e-5, BLACK_CODE)  # the brightest cyan of PQ has a red of -33
    unit_range = _linearize_signal(np.linspace(0, 1, WHITE_CODE - BLACK_CODE, endpoint=False), ColorTrc.IEC61966_2_1)
    float16_bits = np.arange(np.float16(1).view(np.uint16), np.float16(np.inf).view(np.uint16), dtype=np.uint16)
    highlights = np.pad(float16_bits, (0, 2**16 - WHITE_CODE - len(float16_bits)), "edge").view(np.float16)
    return np.concatenate([negative, unit_range, highlights]).astype(np.float32)


@cache
def _get_extended_encoding_lut() -> np.ndarray:
    """Return the nearest code for each float16 bit pattern."""
    float16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    return _find_nearest_codes(_get_extended_decoding_lut(), np.nan_to_num(float16_values))
