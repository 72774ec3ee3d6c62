"""Reading images and keyframes, either as 8-bit sRGB or in their own bit depth and color space.

EXIF orientation is always applied.
"""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from framer.media.alpha import has_alpha, is_transparent
from framer.media.arrays import is_tensor, to_frame
from framer.media.color import convert_bit_depth, convert_color_space, flatten_alpha, merge_color_metadata, resize_frame
from framer.media.color_metadata import SRGB, ColorMetadata
from framer.media.image_files import ImageFileInput, check_size, decode_image, get_image_name
from framer.media.resizing import ResizeTransform, get_size, has_same_aspect_ratio
from framer.utils.errors import FramerError

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = ImageFileInput | np.ndarray | Tensor


def read_image(source: ImageInput) -> np.ndarray:
    """Read an image as sRGB uint8 [H, W, 3], or [H, W, 4] if any pixel is not opaque."""
    image, color_metadata = read_image_with_metadata(source)
    return convert_bit_depth(convert_color_space(image, color_metadata, SRGB), high_bit_depth=False)


def read_image_with_metadata(source: ImageInput) -> tuple[np.ndarray, ColorMetadata]:
    """Like `read_image`, but keep the image's color space, and return uint16 if it has more than 8 bits."""
    if isinstance(source, np.ndarray) or is_tensor(source):
        pixels, color_metadata = to_frame(source), SRGB
        check_size("the image", *get_size(pixels))
    elif isinstance(source, Image.Image | io.BytesIO | str | os.PathLike):
        pixels, color_metadata = decode_image(source)
    else:
        raise FramerError(f"an image must be a path, a PIL image, an array or a tensor, not {type(source).__name__}")
    pixels = np.ascontiguousarray(pixels if is_transparent(pixels) else pixels[..., :3])
    bit_depth = color_metadata.bit_depth if color_metadata.high_bit_depth else 8 * pixels.itemsize
    return pixels, replace(color_metadata, bit_depth=bit_depth, has_alpha=has_alpha(pixels))


def read_srgb_image(source: ImageInput, keep_alpha: bool) -> np.ndarray:
    """Like `read_image`, but keep more than 8 bits, and composite over white unless `keep_alpha`."""
    image, color_metadata = read_image_with_metadata(source)
    return convert_color_space(image if keep_alpha else flatten_alpha(image, color_metadata), color_metadata, SRGB)


def read_keyframes(sources: Sequence[ImageInput], crop: bool = False) -> list[np.ndarray]:
    """Read images as `read_image` does, and resize them to the size of the first.

    An image with another aspect ratio is center-cropped if `crop` is true, and is otherwise an error.
    """
    return _resize_to_first_image([read_image(source) for source in sources], sources, crop, SRGB)


def read_srgb_keyframes(sources: Sequence[ImageInput], crop: bool, keep_alpha: bool) -> list[np.ndarray]:
    """Like `read_keyframes`, but read as `read_srgb_image` does, at the highest bit depth among the images."""
    images = [read_srgb_image(source, keep_alpha) for source in sources]
    high_bit_depth = any(image.dtype == np.uint16 for image in images)
    return _resize_to_first_image([convert_bit_depth(image, high_bit_depth) for image in images], sources, crop, SRGB)


def read_keyframes_with_metadata(
    sources: Sequence[ImageInput], crop: bool = False
) -> tuple[list[np.ndarray], ColorMetadata]:
    """Like `read_keyframes`, but convert to a bit depth and a color space that can represent all the images."""
    images, image_metadata = zip(*map(read_image_with_metadata, sources), strict=True)
    common_metadata = merge_color_metadata(image_metadata)
    if common_metadata.is_hdr and not common_metadata.high_bit_depth:  # conversion to HDR gives uint16
        common_metadata = replace(common_metadata, bit_depth=16)
    converted = [
        convert_color_space(convert_bit_depth(image, common_metadata.high_bit_depth), metadata, common_metadata)
        for image, metadata in zip(images, image_metadata, strict=True)
    ]
    return _resize_to_first_image(converted, sources, crop, common_metadata), common_metadata


def _resize_to_first_image(
    images: Sequence[np.ndarray], sources: Sequence[ImageInput], crop: bool, color_metadata: ColorMetadata
) -> list[np.ndarray]:
    keyframes = [images[0]]
    size = get_size(images[0])
    for number, (image, source) in enumerate(zip(images[1:], sources[1:], strict=True), start=2):
        if has_same_aspect_ratio(get_size(image), size):
            keyframes.append(resize_frame(image, size, color_metadata))
        elif crop:
            cropped = ResizeTransform.from_cropping(get_size(image), size).crop_image(image)
            keyframes.append(np.ascontiguousarray(resize_frame(cropped, size, color_metadata)))
        else:
            first_name = get_image_name(sources[0], "image 1")
            name = get_image_name(source, f"image {number}")
            raise FramerError(
                f"{first_name} is {size[0]}x{size[1]} but {name} is {image.shape[1]}x{image.shape[0]}, "
                "another aspect ratio: pass --crop (crop=True in Python) to center-crop it"
            )
    return keyframes
