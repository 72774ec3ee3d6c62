"""Frame timestamps, frame rate and timestamp discontinuities, from a scan of a video's packets."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import av
from av.container import InputContainer
from av.format import Flags

from framer.media.color_metadata import ColorMetadata
from framer.media.decoding import demux_packets, get_video_stream, open_video

STANDARD_RATES = [Fraction(rate) for rate in (10, 12, 15, 20, 24, 25, 30, 48, 50, 60, 90, 100, 120, 144, 240)]
STANDARD_RATES += [Fraction(1000 * rate, 1001) for rate in (24, 30, 60, 120)]
DEFAULT_RATE = Fraction(24)
MAX_ESTIMATED_RATE = Fraction(240)
DISCONTINUITY_THRESHOLD = 10  # seconds; in a broadcast stream, a larger DTS step is a discontinuity, as in FFmpeg
MAX_INTERLEAVE_OFFSET = 2  # seconds by which other streams' packets may be stored before or after the video's
VARIABLE_RESOLUTION_CODECS = ("h264", "hevc", "mpeg2video", "vp8", "vp9", "libdav1d")
KEYFRAME_SAMPLE_COUNT = 8
MAX_BURST_PERIOD = 0.8  # relative to the nominal frame period; a smaller deviation is jitter

Seconds = Fraction | float  # a Fraction at constant speed, so that timestamps do not drift


class TimeMapping(Protocol):
    """A monotonic mapping between source and output time. Source time counts from the first frame."""

    start: Fraction  # the source time at output time 0
    end: Fraction | None  # the source time at which the output ends; None is the end of the source
    stretch_factor: Fraction | None  # output duration / source duration; None if the speed varies

    def to_output_time(self, source_time: Seconds) -> Seconds: ...

    def to_source_time(self, output_time: Seconds) -> Seconds: ...


@dataclass
class TimestampSegment:
    """A part of a file with continuous timestamps. Concatenated recordings have several."""

    byte_position: int
    first_time: Fraction  # in seconds, as stored
    last_time: Fraction
    offset: Fraction = Fraction(0)  # added to its timestamps, so that it follows the previous segment


def to_fraction(rational: Any) -> Fraction:
    """Convert a PyAV rational to a Fraction. None becomes 0."""
    return Fraction(rational.numerator, rational.denominator) if rational else Fraction(0)


class Timeline:
    """The timing of the video stream in the file at `path`.

    Attributes:
        nominal_rate: The frame rate. For a variable rate it is that of the fastest tenth of the frames.
        rate: The constant rate that keeps every frame: `nominal_rate`, or the rate of a faster burst.
        coded_size: The largest (width, height) among evenly spaced keyframes.
        keyframe_metadata: The color metadata of those keyframes, except the first.
    """

    def __init__(self, path: Path) -> None:
        self.segments: list[TimestampSegment] = []
        self.times: list[Fraction] = []  # sorted, in seconds, of the frames that have a timestamp
        self.frame_count = 0
        self.last_duration = Fraction(0)  # of the last frame
        with open_video(path) as container:
            stream = get_video_stream(container)
            self.time_base = to_fraction(stream.time_base)
            keyframes, end_time = self._scan_packets(container, stream)
            self.nominal_rate, self.rate = self._estimate_rates(stream)
            self.coded_size, self.keyframe_metadata = _probe_keyframes(stream, keyframes)
            declared_duration = container.duration if container.duration_estimation_method == "stream" else None
            ends_early = end_time < 0.9 * (declared_duration or 0) / av.time_base and self.has_timestamps
            self.is_truncated = ends_early or _is_index_past_end(container, stream)
            self.supports_exact_seek = self.has_timestamps and container.format.name.startswith(("mov", "matroska"))

    @property
    def has_timestamps(self) -> bool:
        """Whether every frame has a timestamp."""
        return len(self.times) == self.frame_count

    def read_packets(self, container: InputContainer, stream: av.stream.Stream) -> Iterator[av.Packet]:
        """Yield the packets of `stream`, with timestamp discontinuities removed."""
        byte_position = 0
        for packet in demux_packets(container, stream):
            byte_position = packet.pos or byte_position  # of packets stored together, only the first has a position
            if len(self.segments) > 1 and packet.pts is not None:
                time_base = to_fraction(packet.time_base)
                segment = self._find_segment(byte_position, packet.pts * time_base)
                offset_ticks = round(segment.offset / time_base)
                packet.pts += offset_ticks
                if packet.dts is not None:
                    packet.dts += offset_ticks
            yield packet

    def _find_segment(self, byte_position: int, time: Fraction) -> TimestampSegment:
        """Return the segment at `byte_position`, or an adjacent one if only that one contains `time`."""
        index = max(0, bisect_right(self.segments, byte_position, key=lambda segment: segment.byte_position) - 1)
        for candidate in (index, index + 1, index - 1):
            if 0 <= candidate < len(self.segments):
                segment = self.segments[candidate]
                if segment.first_time - MAX_INTERLEAVE_OFFSET <= time <= segment.last_time + MAX_INTERLEAVE_OFFSET:
                    return segment
        return self.segments[index]

    def _scan_packets(self, container: InputContainer, stream: av.VideoStream) -> tuple[list[av.Packet], float]:
        """Set `segments`, `times`, `frame_count` and `last_duration`.

        Returns:
            Evenly spaced keyframe packets, and the end time of the longest stream in seconds.
        """
        allows_discontinuities = Flags.ts_discont in Flags(container.format.flags)
        keyframes: list[av.Packet] = []
        keyframe_count = 0
        keyframe_stride = 1
        end_time = 0.0
        previous_decode_time = None
        for packet in demux_packets(container):
            if packet.pts is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * to_fraction(packet.time_base)))
            if packet.stream_index != stream.index or packet.is_discard:
                continue
            self.frame_count += 1
            if packet.is_keyframe and stream.codec_context.name in VARIABLE_RESOLUTION_CODECS:
                if keyframe_count % keyframe_stride == 0:
                    keyframes.append(packet)
                keyframe_count += 1
                if len(keyframes) == 2 * KEYFRAME_SAMPLE_COUNT:
                    keyframes = keyframes[::2]
                    keyframe_stride *= 2
            if packet.pts is None:
                continue

            time = packet.pts * self.time_base
            decode_time = time if packet.dts is None else packet.dts * self.time_base
            if previous_decode_time is None:
                self.segments.append(TimestampSegment(0, time, time))
            elif allows_discontinuities and packet.pos is not None:
                is_continuous = -self.time_base <= decode_time - previous_decode_time <= DISCONTINUITY_THRESHOLD
                if not is_continuous:
                    previous_end = self.segments[-1].last_time + self.segments[-1].offset + self._get_period(stream)
                    self.segments.append(TimestampSegment(packet.pos, time, time, previous_end - time))
            previous_decode_time = decode_time
            segment = self.segments[-1]
            if time >= segment.last_time:
                segment.last_time = time
                self.last_duration = (packet.duration or 0) * self.time_base
            self.times.append(time + segment.offset)
        self.times.sort()
        return keyframes, end_time

    def _get_period(self, stream: av.VideoStream) -> Fraction:
        return self.last_duration or 1 / (to_fraction(stream.guessed_rate) or DEFAULT_RATE)

    def _estimate_rates(self, stream: av.VideoStream) -> tuple[Fraction, Fraction]:
        """Return `nominal_rate` and `rate`. The mean of a variable rate would drop frames."""
        declared_rates = [rate for rate in map(to_fraction, (stream.guessed_rate, stream.average_rate)) if rate]
        periods = [later - earlier for earlier, later in pairwise(self.times) if later > earlier]
        if not periods or not self.has_timestamps:
            rate = next(iter(declared_rates), DEFAULT_RATE)
            return rate, rate
        short_period = sorted(periods)[len(periods) // 10]  # the 10th percentile
        # The range includes jitter, and telecine's alternation of 2 and 3 fields.
        similar_periods = [period for period in periods if 0.6 * short_period <= period <= 1.6 * short_period]
        nominal_rate = self._fit_rate(similar_periods, declared_rates)
        # A burst has at least two short periods in a row. A single one is a misplaced timestamp.
        burst_period = min((max(pair) for pair in pairwise(periods)), default=short_period)
        max_burst_period = MAX_BURST_PERIOD * min(short_period, 1 / nominal_rate)
        if burst_period >= max_burst_period:
            return nominal_rate, nominal_rate
        burst_periods = [period for period in periods if 0.8 * burst_period <= period <= 1.2 * burst_period]
        return nominal_rate, max(nominal_rate, self._fit_rate(burst_periods, declared_rates))

    def _fit_rate(self, periods: list[Fraction], declared_rates: list[Fraction]) -> Fraction:
        """Return the rate of the similar `periods`, snapped to a declared or standard rate if one is close."""
        total_duration = sum(periods, Fraction(0))
        measured_rate = len(periods) / total_duration
        rounding_error = self.time_base / total_duration if self.time_base < min(periods) / 2 else Fraction(0)
        for rate in declared_rates:
            if abs(rate / measured_rate - 1) <= rounding_error + 1e-4:
                return rate
        standard_rate = min(STANDARD_RATES, key=lambda rate: abs(rate / measured_rate - 1))
        if abs(standard_rate / measured_rate - 1) < max(0.01, min(float(rounding_error), 0.03)):
            return standard_rate
        return min(measured_rate.limit_denominator(1001), MAX_ESTIMATED_RATE)


def _probe_keyframes(stream: av.VideoStream, keyframes: list[av.Packet]) -> tuple[tuple[int, int], list[ColorMetadata]]:
    """Return the largest (width, height) and the metadata of `keyframes`. The format can change at any keyframe."""
    decoder = stream.codec_context
    sizes = [(decoder.width, decoder.height)]
    keyframe_metadata = []
    for packet in keyframes[1:]:
        with suppress(av.FFmpegError):
            decoder.flush_buffers()
            for frame in (*decoder.decode(packet), *decoder.decode(None)):
                sizes.append((frame.width, frame.height))
                keyframe_metadata.append(ColorMetadata.from_frame(frame))
    return max(sizes, key=math.prod), keyframe_metadata


def _is_index_past_end(container: InputContainer, stream: av.VideoStream) -> bool:
    """Return whether the index lists a frame beyond the end of the file.

    This detects truncation even if another track, such as a timecode track, still spans the declared duration.
    """
    if not container.size or not len(stream.index_entries):
        return False
    last_entry = stream.index_entries[-1]
    return last_entry.pos + last_entry.size > container.size
