"""Alpha channel operations.

Every function takes an image [H, W, 3 or 4] of uint8, uint16 or float32. Alpha is straight (not premultiplied) unless
stated otherwise. For frames that can be EXR or HDR, use the functions in `framer.media.color`.
"""

import cv2
import numpy as np


def get_max_value(image: np.ndarray) -> int:
    """Return the value of white, and of full opacity, in the dtype of `image`."""
    return 1 if image.dtype.kind == "f" else np.iinfo(image.dtype).max


def has_alpha(image: np.ndarray) -> bool:
    return image.shape[-1] == 4


def is_transparent(image: np.ndarray) -> bool:
    """Return whether any pixel is less than fully opaque."""
    return has_alpha(image) and bool(image[..., 3].min() < get_max_value(image))


def add_alpha(image: np.ndarray) -> np.ndarray:
    """Return `image` as RGBA. An RGB image gets an opaque alpha channel."""
    return image if has_alpha(image) else cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)


def premultiply_alpha(image: np.ndarray) -> np.ndarray:
    """Multiply RGB by alpha, so that resampling cannot leak the color of transparent pixels."""
    if not has_alpha(image):
        return image
    return cv2.multiply(image, _broadcast_alpha(image), scale=1 / get_max_value(image))


def unpremultiply_alpha(image: np.ndarray) -> np.ndarray:
    """Invert `premultiply_alpha`. Integer values saturate where resampling has left RGB above alpha."""
    if not has_alpha(image):
        return image
    alpha = _broadcast_alpha(image)
    if image.dtype.kind == "f":
        return np.divide(image, alpha, out=image.copy(), where=alpha > 0)
    return cv2.divide(image, alpha, scale=get_max_value(image))


def composite_on_white(image: np.ndarray) -> np.ndarray:
    """Return `image` composited over a white background, as RGB."""
    if not has_alpha(image):
        return image
    background = get_max_value(image) - image[..., 3:]
    return premultiply_alpha(image)[..., :3] + background


def _broadcast_alpha(image: np.ndarray) -> np.ndarray:
    """Return [H, W, 4] with alpha in the RGB channels and the maximum value in the alpha channel."""
    return cv2.cvtColor(cv2.extractChannel(image, 3), cv2.COLOR_GRAY2RGBA)
