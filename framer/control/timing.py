"""Timing curves, which map time to distance: the fraction of its displacement that a point has covered."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from framer.control.trajectories import interpolate_pchip, is_list_like
from framer.utils.errors import FramerError, is_number

NAMED_CURVES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda time: time,
    "in": lambda time: time**2,
    "out": lambda time: time * (2 - time),
    "in-out": lambda time: time**2 * (3 - 2 * time),
}
MIN_KNOT_SPACING = 1e-6  # in time


@dataclass(frozen=True)
class TimingCurve:
    """A curve from (0, 0) to (1, 1), defined by a key of `NAMED_CURVES` or by (time, distance) PCHIP knots."""

    definition: str | tuple[tuple[float, float], ...] = "linear"

    def __call__(self, times: Any) -> Any:
        """Return the distances in [0, 1] at `times`, a number or an array in [0, 1]."""
        if isinstance(self.definition, str):
            return NAMED_CURVES[self.definition](times)
        knots = np.array(self.definition)
        return interpolate_pchip(knots[:, 0], knots[:, 1], times).clip(0, 1)


def parse_curve(value: Any) -> TimingCurve:
    """Parse a name, a list of [time, distance] knots, or text such as "0.5:0.1,0.8:0.9". The endpoints are implied."""
    if isinstance(value, TimingCurve):
        return value
    points = value
    if isinstance(value, str):
        name = value.removeprefix("ease-")
        if name in NAMED_CURVES:
            return TimingCurve(name)
        try:
            points = [[float(number) for number in point.split(":")] for point in value.split(",")]
        except ValueError:
            points = None
    if not (is_list_like(points) and all(map(_is_knot, points))):
        expected = f"{', '.join(NAMED_CURVES)}, or (time, distance) points from 0 to 1"
        raise FramerError(f"a timing curve must be {expected}, not {reprlib.repr(value)}")
    interior_knots = [
        (float(time), float(distance)) for time, distance in points if (time, distance) not in ((0, 0), (1, 1))
    ]
    knots = ((0.0, 0.0), *interior_knots, (1.0, 1.0))
    if np.diff([time for time, _ in knots]).min() < MIN_KNOT_SPACING:
        raise FramerError(
            f"a timing curve must run from (0, 0) to (1, 1) with increasing times, not {reprlib.repr(value)}"
        )
    return TimingCurve(knots) if interior_knots else TimingCurve()


def _is_knot(point: Any) -> bool:
    return is_list_like(point) and len(point) == 2 and all(is_number(value) and 0 <= value <= 1 for value in point)
