"""Retiming of subtitles, chapters and SMPTE timecode."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from framer.media.formats import Container
from framer.media.source import VideoSource
from framer.media.timeline import TimeMapping, to_fraction

MILLISECOND = Fraction(1, 1000)
TIMECODE_PATTERN = re.compile(r"(\d+):(\d+):(\d+)([:;.])(\d+)")


def can_store_subtitles(container: Container, stream: Any) -> bool:
    """Return whether `container` can store `stream`. Text subtitles can be transcoded, but bitmap subtitles cannot."""
    codec = stream.codec_context and stream.codec_context.codec
    if not codec or not container.subtitle_codecs:
        return False
    return bool(codec.canonical_name in container.subtitle_codecs or codec.text_sub)


def add_subtitle_stream(
    output: Any, stream: Any, source: VideoSource, time_mapping: TimeMapping, container: Container
) -> tuple[Any, Iterator[av.Packet]]:
    """Add a retimed copy of `stream` to `output`, and return the new stream with its packets.

    The packets are demuxed lazily, so nothing else may read from the container of `stream`.
    """
    decoder = stream.codec_context
    is_copied = decoder.codec.canonical_name in container.subtitle_codecs
    if is_copied:
        output_stream = output.add_stream_from_template(stream)
    else:
        decoder.open(strict=False)
        output_stream = output.add_stream(container.subtitle_codecs[0])
        output_stream.codec_context.time_base = MILLISECOND
        output_stream.codec_context.subtitle_header = decoder.subtitle_header

    def retime_packets() -> Iterator[av.Packet]:
        assert source.timeline is not None
        pts = -1
        for source_packet in source.timeline.read_packets(stream.container, stream):
            if source_packet.pts is None:
                continue
            time_base = to_fraction(source_packet.time_base)
            start = source_packet.pts * time_base
            end = start + (source_packet.duration or 0) * time_base
            time_range = _retime_range(start, end, source, time_mapping)
            packet: av.Packet | None = source_packet
            if not is_copied:
                subtitle = decoder.decode2(source_packet)
                packet = output_stream.codec_context.encode_subtitle(subtitle) if subtitle else None
            if time_range and packet is not None:
                pts = max(time_range[0], pts + 1)  # muxers require increasing timestamps
                packet.stream = output_stream
                packet.time_base = MILLISECOND
                packet.pts = packet.dts = pts
                packet.duration = max(0, time_range[1] - pts)
                yield packet

    return output_stream, retime_packets()


def retime_chapters(chapters: list[Any], source: VideoSource, time_mapping: TimeMapping) -> list[Any]:
    """Return the chapters that overlap the trimmed range, with output times."""
    retimed = []
    for chapter in chapters:
        time_base = to_fraction(chapter["time_base"])
        if time_range := _retime_range(chapter["start"] * time_base, chapter["end"] * time_base, source, time_mapping):
            retimed.append(chapter | {"start": time_range[0], "end": time_range[1], "time_base": MILLISECOND})
    return retimed


def _retime_range(start: Fraction, end: Fraction, source: VideoSource, mapping: TimeMapping) -> tuple[int, int] | None:
    """Map a range of file timestamps in seconds to output milliseconds, or to None if it is trimmed away."""
    start, end = ((time - source.start_time) / source.playback_speed for time in (start, end))
    is_before_range = start < mapping.start and end <= mapping.start
    is_after_range = mapping.end is not None and start >= mapping.end
    if is_before_range or is_after_range:
        return None
    start = max(start, mapping.start)
    if mapping.end is not None:
        end = min(end, mapping.end)
    return round(1000 * mapping.to_output_time(start)), round(1000 * mapping.to_output_time(end))


def shift_timecode(timecode: str, rate: Fraction, offset_seconds: Fraction, new_rate: Fraction) -> str | None:
    """Advance `timecode` by `offset_seconds`, and convert its frame field from `rate` to `new_rate`.

    Returns None if `timecode` is malformed or a rate is below 1.
    """
    match = TIMECODE_PATTERN.fullmatch(timecode)
    if not match or min(rate, new_rate) < 1:
        return None
    hours, minutes, seconds, frames = map(int, match.group(1, 2, 3, 5))
    nominal_rate = round(rate)
    # To match NTSC rates, drop-frame timecode skips the first frame numbers of each minute except every tenth.
    drops_per_minute = nominal_rate // 15 if match[4] != ":" else 0
    total_minutes = 60 * hours + minutes
    frame_number = (60 * total_minutes + seconds) * nominal_rate + frames
    frame_number -= drops_per_minute * (total_minutes - total_minutes // 10)
    frame_number += round(offset_seconds * rate)
    if drops_per_minute:
        ten_minute_blocks, remainder = divmod(frame_number, 600 * nominal_rate - 9 * drops_per_minute)
        remaining_minutes = max(0, remainder - drops_per_minute) // (60 * nominal_rate - drops_per_minute)
        frame_number += drops_per_minute * (9 * ten_minute_blocks + remaining_minutes)
    total_seconds, frames = divmod(frame_number, nominal_rate)
    total_minutes, seconds = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    frames = frames * round(new_rate) // nominal_rate
    is_drop_frame = drops_per_minute and new_rate.denominator == 1001 and round(new_rate) % 30 == 0
    separator = ";" if is_drop_frame else ":"
    return f"{hours % 24:02d}:{minutes:02d}:{seconds:02d}{separator}{frames:02d}"
