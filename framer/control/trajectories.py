"""Parsing, validation and sampling of trajectories.

A *trajectory* is what a user draws: [K, 2] control points (x, y), evenly spaced in time. A single point is a pin.
*Tracks* are N trajectories sampled at each of T frames: [T, N, 2].
Coordinates are in pixels, with integers at pixel centers. Sizes are (width, height).
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framer.utils.errors import FramerError, is_number

TrajectoriesInput = Sequence[Any] | np.ndarray

MAX_TRAJECTORIES = 256
MAX_COORDINATE = 1_000_000


def parse_trajectories(trajectories: TrajectoriesInput | None) -> list[np.ndarray]:
    """Validate a list, array or tensor of trajectories, and return each as float64 [K, 2]."""
    if trajectories is None:
        return []
    trajectories = _convert_tensor_to_list(trajectories)
    if not is_list_like(trajectories):
        raise FramerError(f"tracks must be a list of trajectories, not {reprlib.repr(trajectories)}")
    if len(trajectories) > MAX_TRAJECTORIES:
        raise FramerError(f"tracks has {len(trajectories)} trajectories, but the limit is {MAX_TRAJECTORIES}")
    return [parse_trajectory(points, f"track {number}") for number, points in enumerate(trajectories, start=1)]


def parse_trajectory(control_points: Any, name: str) -> np.ndarray:
    """Validate points that are (x, y), or {"x": x, "y": y} as in ComfyUI's spline editor. `name` is for errors."""
    control_points = _convert_tensor_to_list(control_points)
    if not is_list_like(control_points) or len(control_points) == 0:
        raise FramerError(f"{name} must be a list of one or more [x, y] points, not {reprlib.repr(control_points)}")
    parsed_points = []
    for number, point in enumerate(control_points, start=1):
        coordinates = (point.get("x"), point.get("y")) if isinstance(point, Mapping) else point
        if not (is_list_like(coordinates) and len(coordinates) == 2 and all(map(_is_coordinate, coordinates))):
            raise FramerError(f"point {number} of {name} must be [x, y] in pixels, not {reprlib.repr(point)}")
        parsed_points.append(coordinates)
    return np.array(parsed_points, dtype=np.float64)


def is_list_like(value: Any) -> bool:
    """Return whether `value` is a list, a tuple, or an array with at least one dimension."""
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _convert_tensor_to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "detach") else value


def _is_coordinate(value: Any) -> bool:
    return is_number(value) and abs(value) <= MAX_COORDINATE


def starts_inside_image(trajectory: np.ndarray, size: tuple[int, int]) -> bool:
    """Return whether the first point is in [-0.5, size], which covers both pixel-center and pixel-corner origins."""
    return bool(np.all((trajectory[0] >= -0.5) & (trajectory[0] <= size)))


def check_start_points(trajectories: Sequence[np.ndarray], size: tuple[int, int]) -> None:
    """Raise a FramerError if a trajectory starts outside the image. Its later points may be outside."""
    for number, trajectory in enumerate(trajectories, start=1):
        if not starts_inside_image(trajectory, size):
            x, y = trajectory[0]
            raise FramerError(f"track {number} starts at ({x:g}, {y:g}), outside the {size[0]}x{size[1]} image")


def interpolate_pchip(knot_times: np.ndarray, knot_values: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Evaluate the PCHIP spline through the knots at `query_times`. It is smooth and never overshoots them."""
    if len(knot_values) == 1:
        return np.repeat(knot_values, len(query_times), axis=0)
    from scipy.interpolate import PchipInterpolator  # takes 0.5 s to import, and many runs have no trajectories

    return PchipInterpolator(knot_times, knot_values)(query_times)


def evaluate_trajectory(trajectory: np.ndarray, times: float | np.ndarray) -> np.ndarray:
    """Return the positions [..., 2] of `trajectory` [K, 2] at `times` [...] in [0, 1]."""
    query_times = np.asarray(times, np.float64)
    knot_times = np.linspace(0, 1, len(trajectory))
    return interpolate_pchip(knot_times, trajectory, query_times.ravel()).reshape(*query_times.shape, 2)


def sample_trajectories(trajectories: Sequence[np.ndarray], frame_count: int) -> np.ndarray:
    """Return tracks [frame_count, N, 2]: the N `trajectories` at evenly spaced times from 0 to 1."""
    times = np.linspace(0, 1, frame_count)
    tracks = np.empty((frame_count, len(trajectories), 2))
    for index, trajectory in enumerate(trajectories):
        tracks[:, index] = evaluate_trajectory(trajectory, times)
    return tracks
