"""Concatenation of encoded video chunks, muxed with the source's other streams. The video is not re-encoded."""

import heapq
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av

from framer.media.audio import AudioTrack
from framer.media.decoding import demux_packets, get_video_stream, open_video
from framer.media.formats import Encoding
from framer.media.side_data import LAYOUT_NAMES, add_side_data_boxes, open_template
from framer.media.source import VideoSource
from framer.media.timed_metadata import add_subtitle_stream, can_store_subtitles, retime_chapters, shift_timecode
from framer.media.timeline import TimeMapping, to_fraction
from framer.utils.errors import FramerError, format_error
from framer.utils.files import write_atomically

# Tags that describe the source's encoding, and would be wrong for the output.
STALE_TAGS = re.compile(
    "encoder|duration|bps|number_of|_stat|major|minor|compatible|vendor_|alpha_mode|timecode|rotate"
)
DRY_RUN_PACKET_COUNT = 16  # per stream


class Muxer:
    """Writes the output file of a retiming job.

    Args:
        source: The video that supplies audio, subtitles, chapters and tags.
        time_mapping: The mapping between source and output time.
        rate: The output frame rate.
        encoding: The encoding of the chunks.
        suffix: The suffix of the output file.
        pixel_aspect_ratio: That of the output.

    Attributes:
        losses: Descriptions of what the output will not contain, available after construction.
    """

    def __init__(
        self,
        source: VideoSource,
        time_mapping: TimeMapping,
        rate: Fraction,
        encoding: Encoding,
        suffix: str,
        pixel_aspect_ratio: Fraction,
    ) -> None:
        self.source = source
        self.time_mapping = time_mapping
        self.rate = rate
        self.encoding = encoding
        self.suffix = suffix.lower()
        self.pixel_aspect_ratio = pixel_aspect_ratio
        self.audio_tracks: list[AudioTrack] = []
        self.subtitle_indices: list[int] = []
        self.losses = [] if source.timeline is None else self._select_streams()

    def _select_streams(self) -> list[str]:
        """Select the source streams to keep, and return the distinct losses."""
        with open_video(self.source.path) as file:
            video_stream = get_video_stream(file)
            losses = [loss for stream in file.streams if (loss := self._select_stream(stream, video_stream))]
            if not self.encoding.container.audio_codecs:  # an animation or an image sequence
                if file.chapters():
                    losses.append("chapters")
                if _find_timecode(file):
                    losses.append("timecode")
        losses += [loss for track in self.audio_tracks for loss in track.losses]
        return list(dict.fromkeys(losses))

    def _select_stream(self, stream: Any, video_stream: Any) -> str | None:
        """Register `stream` for the output if it can be kept, and otherwise return a description of the loss."""
        container = self.encoding.container
        if stream.index == video_stream.index:
            return "Dolby Vision metadata" if "dovi_conf" in stream.codec_context.coded_side_data else None
        if stream.type == "audio":
            if not container.audio_codecs:
                return "audio"
            if stream.codec_context is None:  # phones add tracks for which FFmpeg has no decoder
                return "an audio track with an unsupported codec"
            track = AudioTrack(self.source, stream.index, self.time_mapping, container)
            if not track.is_empty:
                self.audio_tracks.append(track)
        elif stream.type == "subtitle":
            if not can_store_subtitles(container, stream):
                return "bitmap subtitles" if container.subtitle_codecs else "subtitles"
            self.subtitle_indices.append(stream.index)
        elif stream.type == "attachment":
            return None if self.suffix == ".mkv" else "attached fonts"
        elif stream.type == "video":
            return "cover art or other video tracks"
        elif "timecode" not in stream.metadata and stream.name != "bin_data":  # bin_data is QuickTime's chapter track
            return "data tracks"
        return None

    def write_output(self, chunks: Mapping[int, Path], frame_count: int, path: Path, dry_run: bool = False) -> None:
        """Write `path` atomically.

        Args:
            chunks: Video files, keyed by the index of their first frame.
            frame_count: The total number of frames in `chunks`.
            path: The output file.
            dry_run: Write only the first DRY_RUN_PACKET_COUNT packets of each stream.
        """
        side_data = self.source.side_data
        layout = {name: side_data[name] for name in LAYOUT_NAMES if name in side_data}
        adds_layout_boxes = bool(layout) and self.suffix == ".mov"
        muxer_options = self.encoding.container.muxer_options
        if layout:  # the MP4 muxer writes them only as an "unofficial" feature, and adding them excludes faststart
            muxer_options = {} if adds_layout_boxes else muxer_options | {"strict": "unofficial"}
        try:
            with write_atomically(path) as temp_path, ExitStack() as open_files:
                output = open_files.enter_context(av.open(temp_path, "w", container_options=muxer_options))
                first_chunk = open_files.enter_context(open_video(chunks[0]))
                template = first_chunk
                if side_data:
                    template = open_files.enter_context(open_template(first_chunk, side_data))
                video_stream = self._add_video_stream(output, template.streams[0])
                chunk_tags = first_chunk.streams[0].metadata
                video_stream.metadata.update(
                    {key: chunk_tags[key] for key in chunk_tags if key.lower() == "alpha_mode"}
                )
                packet_sources = [self._read_chunk_packets(chunks, video_stream)]
                if self.source.timeline is not None:
                    duration = frame_count / self.rate
                    packet_sources += self._add_source_streams(output, video_stream, duration, open_files)
                if dry_run:
                    packet_sources = [islice(packets, DRY_RUN_PACKET_COUNT) for packets in packet_sources]
                for packet in heapq.merge(*packet_sources, key=_get_decode_time):
                    output.mux(packet)
                output.close()
                if adds_layout_boxes:
                    add_side_data_boxes(open_files.enter_context(temp_path.open("rb+")), layout)
        except av.FFmpegError as error:
            raise FramerError(
                f"cannot write the streams of {self.source.path} as {self.suffix}: {format_error(error)}"
            ) from error

    def _add_video_stream(self, output: Any, template: Any) -> Any:
        stream = output.add_stream_from_template(template, opaque=True)
        stream.time_base = 1 / self.rate
        stream.codec_context.framerate = self.rate
        stream.codec_context.sample_aspect_ratio = self.pixel_aspect_ratio
        if codec_tag := self.encoding.get_codec_tag(self.suffix):
            stream.codec_context.codec_tag = codec_tag
        elif self.encoding.codec_name.startswith("prores"):
            stream.codec_context.codec_tag = template.codec_context.codec_tag
        return stream

    def _read_chunk_packets(self, chunks: Mapping[int, Path], output_stream: Any) -> Iterator[av.Packet]:
        """Yield the video packets with frame indices as timestamps, which undoes Matroska's rounding."""
        for first_index, chunk in chunks.items():
            with open_video(chunk) as file:
                for packet in demux_packets(file, file.streams[0]):
                    frames_per_tick = to_fraction(packet.time_base) * self.rate
                    pts = first_index + round((packet.pts or 0) * frames_per_tick)
                    dts = first_index + round((packet.dts or 0) * frames_per_tick)
                    packet.stream = output_stream
                    packet.time_base = 1 / self.rate
                    packet.pts, packet.dts, packet.duration = pts, dts, 1
                    yield packet

    def _add_source_streams(
        self, output: Any, video_stream: Any, duration: Fraction, open_files: ExitStack
    ) -> list[Iterator[av.Packet]]:
        """Add the source's tags, chapters, audio, subtitles and attachments, and return the new streams' packets."""
        source, time_mapping = self.source, self.time_mapping
        assert source.timeline is not None
        file = open_files.enter_context(open_video(source.path))
        output.metadata.update(_drop_stale_tags(file.metadata))
        video_stream.metadata.update(_drop_stale_tags(get_video_stream(file).metadata))
        output.set_chapters(retime_chapters(file.chapters(), source, time_mapping))
        trimmed_seconds = time_mapping.start * source.playback_speed
        if timecode := shift_timecode(_find_timecode(file), source.timeline.nominal_rate, trimmed_seconds, self.rate):
            video_stream.metadata["timecode"] = timecode

        added_streams = {
            track.stream_index: track.add_stream(output, file.streams[track.stream_index], duration)
            for track in self.audio_tracks
        }
        for index in self.subtitle_indices:
            stream = open_files.enter_context(open_video(source.path)).streams[index]
            added_streams[index] = add_subtitle_stream(output, stream, source, time_mapping, self.encoding.container)
        for index, (output_stream, _) in added_streams.items():
            output_stream.metadata.update(_drop_stale_tags(file.streams[index].metadata))
            output_stream.disposition = file.streams[index].disposition
        if self.suffix == ".mkv":
            for attachment in file.streams.attachments:
                mimetype = attachment.mimetype or "application/octet-stream"
                output.add_attachment(attachment.name or "attachment", mimetype, attachment.data)
        return [packets for _, packets in added_streams.values()]


def _get_decode_time(packet: av.Packet) -> Fraction:
    return (packet.dts or 0) * to_fraction(packet.time_base)


def _drop_stale_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not STALE_TAGS.match(key.lower())}


def _find_timecode(file: Any) -> str:
    """Return the first timecode tag of the container or of a stream, or "" if there is none."""
    tag_sets = [file.metadata, *(stream.metadata for stream in file.streams)]
    return next((value for tags in tag_sets for key, value in tags.items() if key.lower() == "timecode"), "")
