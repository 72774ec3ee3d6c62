"""Resolving the regions that users specify, by mask image or by point prompts, to bool masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from framer.control.controls import MotionControl
from framer.control.drags import Drags
from framer.media.masks import read_mask
from framer.media.resizing import get_size
from framer.utils.errors import FramerError

if TYPE_CHECKING:
    from framer.perception.segmentation import Sam2Segmenter


def resolve_masks(drags: Drags, keyframes: Sequence[np.ndarray], directory: Path | None, device: Any = None) -> Drags:
    """Apply `resolve_regions` to each segment of `drags`, with the segment's start keyframe."""
    segments = [
        resolve_regions(motion_control, start, directory, device)
        for motion_control, start in zip(drags.segments, keyframes, strict=False)
    ]
    return replace(drags, segments=segments)


def resolve_regions(
    motion_control: MotionControl, start: np.ndarray, directory: Path | None, device: Any = None
) -> MotionControl:
    """Return a copy of `motion_control` in which each region's mask is a bool array [H, W].

    Args:
        motion_control: Its regions have a mask in any input form, or point prompts.
        start: The start keyframe [H, W, C].
        directory: The base of relative mask paths. With None, mask paths are rejected.
        device: The device for SAM 2, which is loaded only if a region has no mask.
    """

    @cache
    def load_segmenter() -> "Sam2Segmenter":
        from framer.perception.segmentation import Sam2Segmenter

        return Sam2Segmenter(start, device)

    regions = list(motion_control.regions)
    # Regions with masks come first, so that an invalid file is reported before SAM 2 is loaded.
    for index, region in sorted(enumerate(regions), key=lambda item: item[1].mask is None):
        try:
            mask = load_segmenter().predict_mask(region.points, region.exclude) if region.mask is None else region.mask
            regions[index] = replace(region, mask=read_mask(mask, get_size(start), directory))
        except FramerError as error:
            raise FramerError(f"region {index + 1}: {error}") from error
    return replace(motion_control, regions=regions)
