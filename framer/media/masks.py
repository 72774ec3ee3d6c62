"""Binary masks stored as images, in which white or opaque pixels are inside the mask."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from framer.media.alpha import has_alpha
from framer.media.arrays import is_tensor
from framer.media.images import read_image
from framer.media.resizing import Size, get_size, has_same_aspect_ratio
from framer.ops.arrays import compute_channel_max
from framer.utils.errors import FramerError

DATA_URL_PREFIX = "data:image/png;base64,"
MIN_OPAQUE_FRACTION = 0.98  # above this, the alpha of a black and white image is treated as accidental


def read_mask(source: Any, size: Size, directory: Path | None) -> np.ndarray:
    """Read a mask, and threshold it at half of its maximum.

    Args:
        source: An array or tensor [H, W], any `ImageInput`, a PNG data URL, or a file name as a string.
        size: The (width, height) of the result. The mask must have the same aspect ratio.
        directory: The base directory for file names. If None, file names are rejected.

    Returns:
        bool [H, W].
    """
    if is_tensor(source) and source.ndim == 2:
        source = source.detach().cpu().float().numpy()
    if isinstance(source, np.ndarray) and source.ndim == 2:
        values = source.astype(np.float32)
    else:
        image = read_image(_resolve_mask_source(source, directory) if isinstance(source, str) else source)
        values = _extract_mask_channel(image)
    if not values.any():
        raise FramerError("mask is empty: expected at least one nonzero pixel")
    width, height = get_size(values)
    if not has_same_aspect_ratio((width, height), size):
        raise FramerError(
            f"mask is {width}x{height}, but the image is {size[0]}x{size[1]}: expected the same aspect ratio"
        )
    return cv2.resize(values, size) > values.max() / 2


def list_mask_files(sources: Iterable[Any], directory: Path | None) -> list[Path]:
    """Return the files that `read_mask` would read for `sources`."""
    names = [name for name in sources if isinstance(name, str | Path) and not str(name).startswith(DATA_URL_PREFIX)]
    return [name if isinstance(name, Path) else (directory or Path()) / name for name in names]


def encode_mask_data_url(mask: np.ndarray) -> str:
    png = io.BytesIO()
    Image.fromarray(mask).save(png, "PNG")
    return DATA_URL_PREFIX + base64.b64encode(png.getvalue()).decode()


def _extract_mask_channel(image: np.ndarray) -> np.ndarray:
    """Return [H, W]: the alpha of a cutout, or the brightness of a white-on-black image."""
    brightness = compute_channel_max(image[..., :3])
    if not has_alpha(image):
        return brightness
    alpha = image[..., 3]
    is_opaque = alpha > alpha.max() / 2
    is_bright = brightness[is_opaque] >= 128
    if is_opaque.mean() > MIN_OPAQUE_FRACTION and is_bright.any() and not is_bright.all():
        return np.where(is_opaque, brightness, 0)
    return brightness if is_opaque.all() else alpha


def _resolve_mask_source(source: str, directory: Path | None) -> Path | io.BytesIO:
    if source.startswith(DATA_URL_PREFIX):
        try:
            return io.BytesIO(base64.b64decode(source.removeprefix(DATA_URL_PREFIX)))
        except ValueError as error:
            raise FramerError("mask data URL is not valid base64") from error
    if directory is None:
        raise FramerError(
            f"mask must be embedded as a data URL ({DATA_URL_PREFIX}...), not the file name {source[:80]!r}"
        )
    return directory / source
