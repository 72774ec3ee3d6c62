"""Time remapping: the mapping between source time and output time for a constant speed or a speed ramp."""

from fractions import Fraction
from itertools import pairwise

import numpy as np

from framer.control.trajectories import interpolate_pchip
from framer.control.video_edits import VideoEdit
from framer.media.timeline import Seconds

INTEGRATION_STEPS = 512  # between two points of a speed ramp
EXTRAPOLATION_SECONDS = 1e7  # longer than any video


class TimeRemap:
    """The `TimeMapping` of an edit. Output time is `edit.factor` times the integral of 1 / speed from `edit.start`.

    A speed ramp is the PCHIP curve through its points, and is constant before the first point and after the last.
    """

    def __init__(self, edit: VideoEdit) -> None:
        self.start = edit.start or Fraction(0)
        self.end = edit.end
        self.stretch_factor: Fraction | None = None
        factor = edit.factor or Fraction(1)
        times, speeds = np.array(edit.speed or [(0.0, 1.0)]).T
        if np.ptp(speeds) == 0:
            self.stretch_factor = factor / Fraction(speeds[0]).limit_denominator(1001)
            return
        self._source_times, durations = _integrate_speed_ramp(times, speeds)
        self._output_times = float(factor) * durations
        self._output_times -= np.interp(float(self.start), self._source_times, self._output_times)

    def to_output_time(self, source_time: Seconds) -> Seconds:
        if self.stretch_factor is not None:
            return (source_time - self.start) * self.stretch_factor
        return float(np.interp(float(source_time), self._source_times, self._output_times))

    def to_source_time(self, output_time: Seconds) -> Seconds:
        if self.stretch_factor is not None:
            return self.start + output_time / self.stretch_factor
        return float(np.interp(float(output_time), self._output_times, self._source_times))


def _integrate_speed_ramp(times: np.ndarray, speeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a lookup table: source times, and the integral of 1 / speed from `times[0]` to each of them."""
    from scipy.integrate import cumulative_simpson  # SciPy is slow to import, and only ramps need it

    segments = [np.linspace(start, end, INTEGRATION_STEPS, endpoint=False) for start, end in pairwise(times)]
    grid = np.concatenate([*segments, times[-1:]])
    integral = cumulative_simpson(1 / interpolate_pchip(times, speeds, grid), x=grid, initial=0)
    margin = EXTRAPOLATION_SECONDS
    source_times = np.array([grid[0] - margin, *grid, grid[-1] + margin])
    durations = np.array([-margin / speeds[0], *integral, integral[-1] + margin / speeds[-1]])
    return source_times, durations
