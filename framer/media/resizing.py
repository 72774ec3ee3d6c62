"""Resizing, padding and cropping that preserve the aspect ratio. Sizes are (width, height), and points are (x, y)."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from framer.media.alpha import premultiply_alpha, unpremultiply_alpha

Size = tuple[int, int]


def get_size(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize [H, W, C] with premultiplied alpha: by area averaging to shrink, and by Lanczos to enlarge."""
    if get_size(image) == size:
        return image
    interpolation = cv2.INTER_AREA if math.prod(size) < math.prod(get_size(image)) else cv2.INTER_LANCZOS4
    return unpremultiply_alpha(cv2.resize(premultiply_alpha(image), size, interpolation=interpolation))


def downscale_to_fit(image: np.ndarray, bounds: Size) -> np.ndarray:
    """Downscale `image` to fit within `bounds`. A smaller image is returned unchanged."""
    size = get_size(image)
    return resize_image(image, min(size, _fit_size(size, bounds)))


def rescale_points(points: np.ndarray, size: Size, new_size: Size) -> np.ndarray:
    """Map `points` [..., 2] in an image of `size` to that image resized to `new_size`. Integers are pixel centers."""
    return (points + 0.5) * new_size / size - 0.5


@dataclass(frozen=True)
class ResizeTransform:
    """Center-crops an image of `source_size` to `crop_size`, resizes it to `scaled_size`, and pads to `canvas_size`."""

    source_size: Size
    crop_size: Size
    scaled_size: Size
    canvas_size: Size

    @classmethod
    def from_padding(cls, source_size: Size, canvas_size: Size) -> Self:
        """Fit the whole image inside the canvas, and pad it by replicating its edge pixels."""
        return cls(source_size, source_size, _fit_size(source_size, bounds=canvas_size), canvas_size)

    @classmethod
    def from_cropping(cls, source_size: Size, canvas_size: Size) -> Self:
        """Cover the canvas with the image, and crop the excess."""
        return cls(source_size, _fit_size(canvas_size, bounds=source_size), canvas_size, canvas_size)

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        return _crop_center(image, self.crop_size)

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        content = resize_image(self.crop_image(image), self.scaled_size)
        top, bottom, left, right = compute_padding(self.canvas_size, self.scaled_size)
        return cv2.copyMakeBorder(content, top, bottom, left, right, cv2.BORDER_REPLICATE)

    def remove_padding(self, frame: np.ndarray) -> np.ndarray:
        """Crop a frame of `canvas_size` to `scaled_size`."""
        return np.ascontiguousarray(_crop_center(frame, self.scaled_size))

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Map `points` [..., 2] from source to canvas coordinates."""
        cropped = points - _compute_center_offset(self.source_size, self.crop_size)
        scaled = rescale_points(cropped, self.crop_size, self.scaled_size)
        return scaled + _compute_center_offset(self.canvas_size, self.scaled_size)

    def restore_points(self, points: np.ndarray) -> np.ndarray:
        """Invert `transform_points`."""
        scaled = points - _compute_center_offset(self.canvas_size, self.scaled_size)
        cropped = rescale_points(scaled, self.scaled_size, self.crop_size)
        return cropped + _compute_center_offset(self.source_size, self.crop_size)


def compute_padding(outer: Size, inner: Size) -> tuple[int, int, int, int]:
    """Return the (top, bottom, left, right) padding that centers `inner` in `outer`."""
    left, top = _compute_center_offset(outer, inner)
    return top, outer[1] - inner[1] - top, left, outer[0] - inner[0] - left


def choose_canvas_size(source_size: Size, area: int, multiple: int) -> Size:
    """Return the size, with sides divisible by `multiple`, that best matches the source's aspect ratio and `area`."""
    cell_count = max(1, round(area / multiple**2))
    max_cell_count = math.ceil(1.25 * cell_count)

    def compute_cost(grid: Size) -> float:
        columns, rows = grid
        aspect_ratio_error = math.log(columns / rows * source_size[1] / source_size[0])
        area_error = math.log(columns * rows / cell_count)
        return 2 * abs(aspect_ratio_error) + abs(area_error)

    grids = [
        (columns, rows) for columns in range(1, cell_count + 1) for rows in range(1, max_cell_count // columns + 1)
    ]
    columns, rows = min(grids, key=compute_cost)
    return columns * multiple, rows * multiple


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Return whether the smaller size is the larger one scaled down, within one pixel of rounding."""
    small, large = sorted([first, second], key=math.prod)
    return abs(small[0] * large[1] - small[1] * large[0]) <= max(large)


def _fit_size(size: Size, bounds: Size) -> Size:
    """Return the largest size within `bounds` that has the aspect ratio of `size`."""
    scale = min(bounds[0] / size[0], bounds[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _compute_center_offset(outer: Size, inner: Size) -> np.ndarray:
    return np.subtract(outer, inner) // 2


def _crop_center(image: np.ndarray, size: Size) -> np.ndarray:
    left, top = _compute_center_offset(get_size(image), size)
    return image[top : top + size[1], left : left + size[0]]
