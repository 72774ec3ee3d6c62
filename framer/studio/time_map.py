"""The timing of a video's take, from the same plan that renders it."""

import math
from bisect import bisect_right
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

from framer.control.video_edits import build_edit
from framer.media.decoding import demux_packets, open_video
from framer.media.timeline import to_fraction
from framer.retiming.plan import RetimePlan
from framer.retiming.schedule import TIMESTAMP_TOLERANCE
from framer.studio.images import open_cached_video
from framer.studio.projects import Project
from framer.studio.state import State
from framer.utils.errors import FramerError


class TimeMap:
    """The mapping between the frames of `state.video` and those of a take that is rendered from `state`."""

    def __init__(self, project: Project, state: State) -> None:
        if not state.video:
            raise FramerError("a time map needs a video, and the project has images")
        self.edited_gaps = sorted(state.video.gaps)
        self.source = open_cached_video(project.get_media_path(state.video))
        # Motion controls and masks do not affect the timing, and are slow to resolve.
        edit = build_edit(state.to_drags_document() | {"gaps": [], "protect": None}, state.size)
        self.plan = RetimePlan(self.source, Path("take.mp4"), edit)

    def compute_duration(self) -> float:
        """Return the take's duration in seconds. Without an out point, it includes audio that outlasts the video."""
        plan = self.plan
        video_duration = float(plan.expected_frame_count / plan.rate)
        audio_end = _read_audio_end_time(self.source.path)
        if plan.edit.end is not None or audio_end is None:
            return video_duration
        return max(video_duration, float(plan.time_remap.to_output_time(audio_end - self.source.start_time)))

    def find_gap(self, output_time: float) -> int:
        """Return the index of the source interval that contains the frame displayed at `output_time` seconds."""
        plan = self.plan
        output_index = min(math.floor(output_time * plan.rate + 1e-3), plan.expected_frame_count - 1)
        source_time = plan.time_remap.to_source_time(output_index / plan.rate)
        frame_index = bisect_right(self.source.times, source_time + 1e-6) - 1
        return max(0, min(frame_index, len(self.source.times) - 2))

    def list_unused_gaps(self) -> list[int]:
        """Return the edited intervals that cannot affect the take, because none of its frames lies inside them."""
        return [index for index in self.edited_gaps if not self._is_interpolated(index)]

    def _is_interpolated(self, gap_index: int) -> bool:
        plan = self.plan
        if not 0 <= gap_index < len(self.source.times) - 1:
            return False
        start, end = self.source.times[gap_index : gap_index + 2]
        # An output frame this close to a source frame snaps to it.
        tolerance = min(TIMESTAMP_TOLERANCE, (end - start) / 8)
        first_position = plan.time_remap.to_output_time(start + tolerance) * plan.rate
        last_position = plan.time_remap.to_output_time(end - tolerance) * plan.rate
        if plan.edit.shutter or plan.edit.skip_repeats:  # These sample the interval at other times too.
            return bool(last_position > 0 and first_position < plan.expected_frame_count)
        first_index = max(0, math.floor(first_position) + 1)
        return bool(first_index < min(last_position, plan.expected_frame_count))


@lru_cache(maxsize=4)
def _read_audio_end_time(path: Path) -> Fraction | None:
    """Return the last audio timestamp of a file in seconds. Not every container stores its streams' durations."""
    with open_video(path) as container:
        stream_count = len(container.streams.audio)
    end_times = []
    for stream_index in range(stream_count):
        with open_video(path) as container:
            for packet in demux_packets(container, container.streams.audio[stream_index]):
                if packet.pts is not None and packet.time_base:
                    end_times.append((packet.pts + (packet.duration or 0)) * to_fraction(packet.time_base))
    return max(end_times, default=None)
