"""ICC profiles: recognition, the curves and colorants of matrix/TRC profiles (ICC.1:2022), and 8-bit transforms."""

import io
import struct
from functools import lru_cache
from itertools import product

import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries
from PIL import Image, ImageCms

from framer.media.color_metadata import SRGB, UNSPECIFIED, ColorMetadata

P3_COLORANTS = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))  # XYZ under D50
PROFILE_TOLERANCE = 2  # 8-bit levels by which a profile may differ from sRGB and still be treated as sRGB
HEADER_SIZE = 128
PARAMETER_COUNTS = (1, 3, 4, 5, 7)  # of a parametric curve, by function type


@lru_cache(16)
def classify_icc_profile(icc_profile: bytes) -> ColorMetadata:
    """Return the metadata for an ICC profile, recognizing sRGB and Display P3. Raises PyCMSError unless it is RGB."""
    test_colors = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    errors = cv2.absdiff(convert_with_icc(test_colors, icc_profile, None), test_colors)[0].max(1)
    if errors.max() <= PROFILE_TOLERANCE:
        return SRGB
    colorants = parse_colorants(icc_profile)
    is_gray = np.ptp(test_colors[0], axis=1) == 0
    has_srgb_transfer = errors[is_gray].max() <= PROFILE_TOLERANCE
    is_display_p3 = colorants is not None and np.allclose(colorants.T, P3_COLORANTS, atol=0.003) and has_srgb_transfer
    return ColorMetadata(primaries=ColorPrimaries.SMPTE432 if is_display_p3 else UNSPECIFIED, icc_profile=icc_profile)


def convert_with_icc(rgb: np.ndarray, source_profile: bytes | None, target_profile: bytes | None) -> np.ndarray:
    """Convert uint8 [H, W, 3] between ICC profiles, where None is sRGB. Pillow converts only 8 bits."""
    return np.array(_get_transform(source_profile, target_profile).apply(Image.fromarray(rgb)))


@lru_cache(4)
def _get_transform(source_profile: bytes | None, target_profile: bytes | None) -> ImageCms.ImageCmsTransform:
    """Return a transform that threads can share: it has no pixel cache, which is the only state of Little CMS's."""
    source, target = (
        io.BytesIO(profile) if profile else ImageCms.createProfile("sRGB")
        for profile in (source_profile, target_profile)
    )
    return ImageCms.buildTransform(source, target, "RGB", "RGB", flags=ImageCms.Flags.NOCACHE)


def parse_colorants(icc_profile: bytes) -> np.ndarray | None:
    """Return the 3x3 matrix from linear RGB to XYZ under D50, or None if the profile has no valid one."""
    try:
        tags = _parse_tags(icc_profile)
        matrix = np.array([struct.unpack_from(">3i", tags[name], 8) for name in (b"rXYZ", b"gXYZ", b"bXYZ")]).T / 2**16
    except (KeyError, struct.error):
        return None
    return matrix if abs(np.linalg.det(matrix)) > 1e-4 else None


def evaluate_curves(icc_profile: bytes, signal: np.ndarray) -> np.ndarray | None:
    """Linearize `signal` [N] in [0, 1] with the profile's tone reproduction curves (TRC).

    Returns:
        [3, N] for an RGB profile or [1, N] for a grayscale one. None if the profile is based on lookup tables.
    """
    try:
        tags = _parse_tags(icc_profile)
        names = [b"kTRC"] if b"kTRC" in tags else [b"rTRC", b"gTRC", b"bTRC"]
        with np.errstate(all="ignore"):
            curves = np.array([_evaluate_curve(tags[name], signal) for name in names])
    except (LookupError, ValueError, ZeroDivisionError, struct.error):
        return None
    return curves.clip(0, 1) if np.isfinite(curves).all() else None


def _parse_tags(icc_profile: bytes) -> dict[bytes, bytes]:
    (tag_count,) = struct.unpack_from(">I", icc_profile, HEADER_SIZE)
    entries = struct.iter_unpack(">4sII", icc_profile[HEADER_SIZE + 4 :][: 12 * tag_count])
    return {name: icc_profile[offset : offset + size] for name, offset, size in entries}


def _evaluate_curve(tag: bytes, signal: np.ndarray) -> np.ndarray:
    if tag.startswith(b"curv"):
        (entry_count,) = struct.unpack_from(">I", tag, 8)
        table = np.frombuffer(tag, ">u2", entry_count, 12)
        if entry_count < 2:
            return signal ** (table[0] / 256 if entry_count else 1)
        return np.interp(signal, np.linspace(0, 1, entry_count), table / 65_535)
    (function_type,) = struct.unpack_from(">H", tag, 8)
    parameters = (np.frombuffer(tag, ">i4", PARAMETER_COUNTS[function_type], 12) / 2**16).tolist()
    # The names are the specification's: (a x + b)^gamma + e from x = d, and c x + f below.
    gamma, a, b, c, d, e, f = parameters + [1, 1, 0, 0, 0, 0, 0][len(parameters) :]
    if function_type in (1, 2):
        c, d, e, f = 0, -b / a, c, c
    return np.where(signal >= d, (a * signal + b).clip(0) ** gamma + e, c * signal + f)
