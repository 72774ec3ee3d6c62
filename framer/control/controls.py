"""The motion control of one keyframe interval: trajectories to follow, and regions with their own timing curves."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framer.control.timing import TimingCurve, parse_curve
from framer.control.trajectories import evaluate_trajectory, is_list_like, parse_trajectory, starts_inside_image
from framer.ops.arrays import sample_nearest
from framer.utils.errors import FramerError

MAX_REGIONS, MAX_CLICKS = 32, 64
REGION_KEYS = {"curve", "mask", "points", "exclude"}


@dataclass(frozen=True)
class Region:
    """A part of the start keyframe with its own timing curve.

    Attributes:
        curve: The region's timing.
        mask: After parsing, an image input or None. After `resolve_masks`, a bool array [H, W].
        points: Positive point prompts [N, 2] for segmentation, used if there is no mask.
        exclude: Negative point prompts [M, 2].
    """

    curve: TimingCurve
    mask: Any
    points: np.ndarray
    exclude: np.ndarray


@dataclass(frozen=True)
class MotionControl:
    trajectories: Sequence[np.ndarray] = ()  # each [K, 2]
    regions: Sequence[Region] = ()  # where they overlap, the last takes precedence

    def sample_tracks(self, times: np.ndarray) -> np.ndarray:
        """Return tracks [T, N, 2] at `times` [T]. A trajectory is timed by the region that contains its first point."""
        tracks = np.empty((len(times), len(self.trajectories), 2))
        for index, trajectory in enumerate(self.trajectories):
            curve = TimingCurve()
            for region in self.regions:
                if sample_nearest(region.mask, trajectory[0]):
                    curve = region.curve
            tracks[:, index] = evaluate_trajectory(trajectory, curve(times))
        return tracks


def parse_regions(regions: Any, size: tuple[int, int]) -> list[Region]:
    """Validate a list of {"curve": ..., "mask": ...} or {"curve": ..., "points": ..., "exclude": ...}."""
    if not is_list_like(regions) or len(regions) > MAX_REGIONS:
        raise FramerError(f"regions must be a list of at most {MAX_REGIONS} entries, not {reprlib.repr(regions)}")
    parsed_regions = []
    for number, region in enumerate(regions, start=1):
        try:
            parsed_regions.append(_parse_region(region, size))
        except FramerError as error:
            raise FramerError(f"region {number}: {error}") from error
    return parsed_regions


def parse_clicks(clicks: Any, name: str, size: tuple[int, int]) -> np.ndarray:
    """Validate the point prompts under the key `name`, and return them as [N, 2]."""
    if is_list_like(clicks) and len(clicks) == 0:
        return np.empty((0, 2))
    points = parse_trajectory(clicks, f'"{name}"')
    if len(points) > MAX_CLICKS or not all(starts_inside_image(point[None], size) for point in points):
        expected = f"at most {MAX_CLICKS} points inside the {size[0]}x{size[1]} image"
        raise FramerError(f'"{name}" must be {expected}, not {reprlib.repr(points.tolist())}')
    return points


def _parse_region(region: Any, size: tuple[int, int]) -> Region:
    if not isinstance(region, Mapping) or not {"curve"} < region.keys() <= REGION_KEYS:
        actual = f"the keys {reprlib.repr(list(region))}" if isinstance(region, Mapping) else reprlib.repr(region)
        raise FramerError(f'expected "curve" with "mask", or with "points" and optionally "exclude", not {actual}')
    points = parse_clicks(region.get("points", []), "points", size)
    exclude = parse_clicks(region.get("exclude", []), "exclude", size)
    if region.get("mask") is None and len(points) == 0:
        raise FramerError('expected a "mask" or a non-empty list of "points"')
    return Region(parse_curve(region["curve"]), region.get("mask"), points, exclude)
