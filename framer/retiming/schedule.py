"""The mapping from each output frame to a pair of source frames and an interpolation time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, count

from framer.interpolators.interface import ContextFrame
from framer.media.source import SourceFrame
from framer.media.timeline import Seconds
from framer.retiming.time_remap import TimeRemap

TIMESTAMP_TOLERANCE = Fraction(1, 500)  # seconds; some containers round timestamps to milliseconds
MAX_MOTION_PERIODS = 8  # frame periods; the excess of a longer interval is a pause, and is not interpolated


@dataclass(frozen=True, eq=False)
class SourceInterval:
    """The interval between two consecutive source frames. After the last frame, `start` and `end` are that frame."""

    start: SourceFrame
    end: SourceFrame
    motion_start_time: Fraction  # `start.time`, or later if the interval begins with a pause
    before: ContextFrame | None = None
    after: ContextFrame | None = None

    @property
    def is_last(self) -> bool:
        return self.start is self.end

    def normalize_time(self, source_time: Seconds, tolerance: Seconds = 0) -> float:
        """Return the interpolation time in [0, 1]. It is 0 until `tolerance` seconds after the motion starts."""
        if self.is_last or source_time <= self.motion_start_time + tolerance:
            return 0
        return float((source_time - self.motion_start_time) / (self.end.time - self.motion_start_time))


def iter_intervals(frames: Iterable[SourceFrame], period: Fraction) -> Iterator[SourceInterval]:
    """Yield the intervals of `frames`, whose nominal frame period is `period`. Context frames never cross a pause."""
    max_duration = MAX_MOTION_PERIODS * period

    def make_context(neighbor: SourceFrame | None, keyframe: SourceFrame, duration: Fraction) -> ContextFrame | None:
        if neighbor is None:
            return None
        time_offset = abs(neighbor.time - keyframe.time)
        if max(duration, time_offset) > max_duration:
            return None
        return ContextFrame(neighbor.get_pixels, float(time_offset / duration))

    before = start = end = None
    for after in chain(frames, [None]):
        if start is not None and end is not None:
            duration = end.time - start.time
            yield SourceInterval(
                start,
                end,
                motion_start_time=max(start.time, end.time - max_duration),
                before=make_context(before, start, duration),
                after=make_context(after, end, duration),
            )
        before, start, end = start, end, after
    if start is not None:
        yield SourceInterval(start, start, start.time)


class FrameSchedule:
    """A forward-only cursor over the source intervals. The times of successive queries must not decrease.

    Args:
        frames: The source frames.
        source_period: Their nominal frame period, in seconds.
        time_remap: The mapping between source and output time.
        output_rate: The output frame rate.

    Attributes:
        frame_count: The number of indices from `iter_output_indices` that are known to be in the output.
    """

    def __init__(
        self, frames: Iterable[SourceFrame], source_period: Fraction, time_remap: TimeRemap, output_rate: Fraction
    ) -> None:
        self.time_remap = time_remap
        self.output_rate = output_rate
        self.frame_count = 0
        self._intervals = iter_intervals(frames, source_period)
        self._interval = next(self._intervals, None)

    def iter_output_indices(self, lead_frames: float = 0) -> Iterator[int]:
        """Yield each output frame index, with the cursor `lead_frames` output frames before that frame.

        With a lead, the cursor cannot see the end of the source in time, so the last index can be past the end of the
        output. `frame_count` excludes that index.
        """
        if self._interval is None:
            return
        for index in count():
            frame_time = self.get_source_time(index) + self._get_snap_tolerance(index)
            self.advance_to(self.get_source_time(index - lead_frames) if lead_frames else frame_time)
            if self._is_past_end(index, frame_time):
                return
            yield index
            if lead_frames:
                self.advance_to(frame_time)
                if self._is_past_end(index, frame_time):
                    return
            self.frame_count = index + 1

    def get_source_time(self, output_index: float) -> Seconds:
        return self.time_remap.to_source_time(output_index / self.output_rate)

    def locate_frame(self, output_index: int) -> tuple[SourceInterval, float]:
        """Return the source interval of an output frame, and its interpolation time in [0, 1]."""
        source_time = self.get_source_time(output_index)
        tolerance = self._get_snap_tolerance(output_index)
        interval = self.advance_to(source_time + tolerance)
        return interval, interval.normalize_time(source_time, tolerance)

    def advance_to(self, source_time: Seconds) -> SourceInterval:
        """Move the cursor to the interval that contains `source_time`, and return that interval."""
        assert self._interval is not None
        while not self._interval.is_last and source_time >= self._interval.end.time:
            self._interval = next(self._intervals)
        return self._interval

    def _is_past_end(self, output_index: int, source_time: Seconds) -> bool:
        """Return whether an output frame at `source_time` is past the end, as far as the cursor has seen it."""
        interval = self._interval
        assert interval is not None
        source_end = interval.end.end_time if interval.is_last and source_time >= interval.start.time else None
        end_times = [time for time in (self.time_remap.end, source_end) if time is not None]
        return any(output_index >= count_output_frames(time, self.time_remap, self.output_rate) for time in end_times)

    def _get_snap_tolerance(self, output_index: int) -> Seconds:
        """Return the distance in source seconds within which an output frame snaps to a source frame."""
        step = self.get_source_time(output_index + 1) - self.get_source_time(output_index)
        return min(TIMESTAMP_TOLERANCE, step / 4)


def count_output_frames(source_end_time: Seconds, time_remap: TimeRemap, output_rate: Fraction) -> int:
    return max(1, round(time_remap.to_output_time(source_end_time) * output_rate))
