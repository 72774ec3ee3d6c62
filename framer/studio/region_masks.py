"""Interactive editing of a region's mask with point prompts to SAM 2."""

from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np

from framer.media.masks import encode_mask_data_url, read_mask
from framer.media.resizing import Size, get_size, rescale_points
from framer.ops.arrays import compute_squared_distance, sample_nearest
from framer.studio.images import EDITOR_SIZE, ImageReference
from framer.utils.errors import FramerError

if TYPE_CHECKING:
    from framer.perception.segmentation import Sam2Segmenter

SelectionMode = Literal["new", "add", "subtract"]

# The fraction of a mask that one click may subtract. Less is not noticeable, and more is rarely intended.
MIN_SUBTRACTED_FRACTION = 0.02
MAX_SUBTRACTED_FRACTION = 0.6
# The radius of the disk that is subtracted if no candidate is in that range, relative to sqrt(mask area).
FALLBACK_RADIUS = 0.12
# Two masks of the same contour differ by a few pixels. Dilating the subtracted one avoids leaving a thin outline.
DILATION_KERNEL = np.ones((5, 5), np.uint8)


def update_mask(
    image: ImageReference, size: Size, point: np.ndarray, mode: SelectionMode, mask_url: str | None, device: str | None
) -> str:
    """Apply one click to a region's mask.

    Args:
        image: The image that was clicked.
        size: The (width, height) that `point` refers to.
        point: The click as [x, y].
        mode: Whether the object at `point` becomes a new mask, or is added to or subtracted from the existing one.
        mask_url: The existing mask as a PNG data URL, or None.
        device: The device for SAM 2.

    Returns:
        The resulting mask as a PNG data URL, at the editor's resolution.
    """
    editor_size = get_size(image.load_pixels(EDITOR_SIZE))
    click = rescale_points(point, size, editor_size)
    candidates = _get_segmenter(image, device).predict_candidates(click)
    best_candidate = candidates[0]
    x, y = point
    if mode != "subtract" and not best_candidate.any():
        raise FramerError(f"no object was found at point ({x:.0f}, {y:.0f}): click closer to the object's center")
    if mode == "new" or mask_url is None:
        return encode_mask_data_url(best_candidate)
    mask = read_mask(mask_url, editor_size, None)
    if mode == "add":
        return encode_mask_data_url(mask | best_candidate)
    if not sample_nearest(mask, click):
        raise FramerError(f"point ({x:.0f}, {y:.0f}) is outside the object's mask: click on the part to subtract")
    return encode_mask_data_url(mask & ~_select_part_to_subtract(mask, click, candidates))


def _select_part_to_subtract(mask: np.ndarray, click: np.ndarray, candidates: list[np.ndarray]) -> np.ndarray:
    """Return the first candidate at `click` that covers a plausible fraction of `mask`, or else a disk."""
    for candidate in candidates:
        if not sample_nearest(candidate, click):
            continue
        part = cv2.dilate(candidate.astype(np.uint8), DILATION_KERNEL) > 0
        if MIN_SUBTRACTED_FRACTION <= part[mask].mean() <= MAX_SUBTRACTED_FRACTION:
            return part
    return compute_squared_distance(click, mask.shape) <= FALLBACK_RADIUS**2 * mask.sum()


@lru_cache(maxsize=8)
def _get_segmenter(image: ImageReference, device: str | None) -> "Sam2Segmenter":
    """A segmenter holds the image embedding, so later clicks on the same image are fast."""
    from framer.perception.segmentation import Sam2Segmenter

    return Sam2Segmenter(image.load_pixels(EDITOR_SIZE), device)
