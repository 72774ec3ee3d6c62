"""The retiming settings of a video, and the drags file that stores them. docs/drags.md specifies the format."""

import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from framer.control.controls import MotionControl
from framer.control.drags import parse_document, parse_motion_control, read_document
from framer.control.trajectories import is_list_like
from framer.utils.errors import FramerError, check_number, is_number
from framer.utils.options import parse_quotient

MIN_RATIO, MAX_RATIO = 0.01, 1000  # for factors, frame rates and speeds
MAX_SECONDS, MAX_RAMP_POINTS = 10**6, 1000
TIMESTAMP_PATTERN = re.compile(r"(?:(?:(\d{1,3}):)?(\d{1,4}):)?(\d{1,7}(?:\.\d{0,20})?|\.\d{1,20})")  # [[H:]M:]S

SpeedRamp = tuple[tuple[float, float], ...]  # (time, speed) points


@dataclass(frozen=True)
class VideoEdit:
    """How to retime a video. The fields are named after the file's keys, and times are seconds of the source."""

    factor: Fraction | None = None  # the output's duration divided by the source's
    fps: Fraction | None = None  # the output's frame rate; by default the source's
    speed: SpeedRamp = ()
    start: Fraction | None = None
    end: Fraction | None = None
    shutter: float = 0  # the shutter angle in degrees: 360 blurs over a frame's whole duration
    skip_repeats: bool = False  # whether to interpolate across duplicate frames
    protect: Any = None  # a mask, in the same forms as a region's, of pixels that are not interpolated
    gaps: Mapping[int, MotionControl] = field(default_factory=dict)  # by the index of the interval's first frame

    def __post_init__(self) -> None:
        start = self.start or 0
        if self.end is not None and self.end <= start:
            raise FramerError(f"end ({float(self.end):g} s) must come after the start ({float(start):g} s)")

    def with_values(self, **values: Any) -> Self:
        """Return a copy with `values`, which are parsed from any form that users may write. None is ignored."""
        parsed_values = {name: _PARSERS[name](value) for name, value in values.items() if value is not None}
        return replace(self, **parsed_values)


def parse_ratio(name: str, value: Any) -> Fraction:
    """Parse the parameter `name` from a number, or from text such as "29.97" or "30000/1001"."""
    if isinstance(value, str):
        try:
            value = parse_quotient(value)
        except (ValueError, ZeroDivisionError):
            raise FramerError(f"{name} must be a number or a ratio such as 30000/1001, not {value!r}") from None
    if isinstance(value, Fraction) and abs(value) < sys.float_info.max:
        value = float(value)  # Fraction(1, 100) is less than the float 0.01
    check_number(name, value, MIN_RATIO, MAX_RATIO)
    return Fraction(float(value)).limit_denominator(1001)


def parse_time(value: Any) -> Fraction:
    """Parse seconds from a number, or from text such as "83.5", "1:23.5" or "0:01:23.5"."""
    if isinstance(value, str):
        match = TIMESTAMP_PATTERN.fullmatch(value.strip())
        if not match:
            raise FramerError(f"a time must have the form 83.5, 1:23.5 or 0:01:23.5, not {reprlib.repr(value)}")
        hours, minutes, seconds = match.groups("0")
        value = 3600 * int(hours) + 60 * int(minutes) + float(seconds)
    check_number("a time in seconds", value, 0, MAX_SECONDS)
    return Fraction(float(value)).limit_denominator(10**6)


def parse_speed_ramp(value: Any) -> SpeedRamp:
    """Parse a constant speed, a list of (time, speed) points, or text such as "0:1,2:0.25,3:1"."""
    points = [(0, value)] if is_number(value) else value
    if isinstance(value, str):
        split_points = (point.rpartition(":") for point in value.split(","))
        points = [(time or 0, speed) for time, _, speed in split_points]
    is_point_list = is_list_like(points) and all(is_list_like(point) and len(point) == 2 for point in points)
    if not is_point_list or len(points) > MAX_RAMP_POINTS:
        expected = f"at most {MAX_RAMP_POINTS} (seconds, speed) points"
        raise FramerError(f"a speed ramp must be {expected}, not {reprlib.repr(value)}")
    ramp = tuple((float(parse_time(time)), float(parse_ratio("a speed", speed))) for time, speed in points)
    if any(later <= earlier for (earlier, _), (later, _) in pairwise(ramp)):
        raise FramerError(f"the times of a speed ramp must increase, as in 0:1,2:0.25,3:1, not {reprlib.repr(value)}")
    return ramp


def _parse_shutter_angle(value: Any) -> float:
    check_number("the shutter angle", value, 0, 360)
    return float(value)


def _parse_skip_repeats(value: Any) -> bool:
    if value not in (True, False):
        raise FramerError(f"skip_repeats must be true or false, not {reprlib.repr(value)}")
    return bool(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "factor": lambda value: parse_ratio("the factor", value),
    "fps": lambda value: parse_ratio("the frame rate", value),
    "speed": parse_speed_ramp,
    "start": parse_time,
    "end": parse_time,
    "shutter": _parse_shutter_angle,
    "skip_repeats": _parse_skip_repeats,
    "protect": lambda mask: mask,  # read later, together with the regions' masks
}


def read_edit(file: Path, size: tuple[int, int]) -> VideoEdit:
    """Read the drags file of a video whose frames have `size` (width, height)."""
    return parse_edit(read_document(file), str(file), size)


def parse_edit(content: bytes, name: str, size: tuple[int, int]) -> VideoEdit:
    """Parse the `content` of a video's drags file. Errors start with `name`."""
    return parse_document(content, name, lambda document: build_edit(document, size))


def build_edit(document: Any, size: tuple[int, int]) -> VideoEdit:
    """Validate the decoded drags file of a video."""
    expected = 'for a video, expected {"gaps": [{"frame": 41, "tracks": [[[x, y], ...]]}, ...]}'
    if isinstance(document, Mapping) and (unknown_keys := document.keys() - {"version", "gaps", *_PARSERS}):
        raise FramerError(f"{expected}, but found the key {min(unknown_keys)!r}")
    if not isinstance(document, Mapping) or not is_list_like(document.get("gaps", [])):
        raise FramerError(f"{expected}, not {reprlib.repr(document)}")
    gaps: dict[int, MotionControl] = {}
    for number, gap in enumerate(document.get("gaps", []), start=1):
        frame_index: Any = gap.get("frame") if isinstance(gap, Mapping) else None
        check_number(f'the "frame" of gap {number}', frame_index, 0, integer=True)
        if frame_index in gaps:
            raise FramerError(f"the gap after frame {frame_index} appears twice")
        try:
            gaps[frame_index] = parse_motion_control({key: gap[key] for key in gap if key != "frame"}, size)
        except FramerError as error:
            raise FramerError(f"the gap after frame {frame_index}: {error}") from error
    return VideoEdit(gaps=gaps).with_values(**{name: document.get(name) for name in _PARSERS})
