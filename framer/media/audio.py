"""Audio tracks of a retimed video: stream-copied if possible, and otherwise time-stretched and re-encoded."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, count, groupby
from typing import Any

import av
import numpy as np

from framer.media.decoding import open_video
from framer.media.formats import Container
from framer.media.source import VideoSource
from framer.media.time_stretch import AudioBuffer, stretch_audio
from framer.media.timeline import TimeMapping, to_fraction

MAX_DRIFT = 0.01  # seconds between samples and their timestamps, above which silence is inserted or samples are dropped
PRE_ROLL = 0.1  # seconds of audio before the first video frame, which prime the decoder
BIT_RATE_PER_CHANNEL = 96_000
LOSSY_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}  # by channel count; other counts round up
MAX_LOSSY_CHANNELS = max(LOSSY_LAYOUTS)
ENCODER_NAMES = {"opus": "libopus"}  # where the encoder's name differs from the codec's


class AudioTrack:
    """Stream `stream_index` of `source`, and the settings with which it is written to `container`.

    Attributes:
        is_empty: Whether no frame decodes. An empty track cannot be written.
        losses: Descriptions of what the output will not contain.
    """

    def __init__(self, source: VideoSource, stream_index: int, time_mapping: TimeMapping, container: Container) -> None:
        self.source = source
        self.stream_index = stream_index
        self.time_mapping = time_mapping
        self.losses: list[str] = []
        layouts, lead_seconds = self._probe_stream()
        self.is_empty = not layouts
        if self.is_empty:
            return
        if lead_seconds > PRE_ROLL and not time_mapping.start:
            self.losses.append(f"the {lead_seconds:.1f} s of audio before the first frame")
        with open_video(source.path) as file:
            decoder: Any = file.streams[stream_index].codec_context
            codec = decoder.codec
            is_float = decoder.format is not None and decoder.format.name.startswith(("flt", "dbl"))
        is_trimmed = bool(time_mapping.start) or time_mapping.end is not None
        keeps_timing = time_mapping.stretch_factor == 1 and not is_trimmed and not source.has_rate_override
        self.is_copied = keeps_timing and len(layouts) == 1 and codec.canonical_name in container.audio_codecs
        (channel_count, _), self.layout = max(layouts.items())
        self.sample_rate = max(sample_rate for _, sample_rate in layouts)

        exceeds_lossy_channels = channel_count > MAX_LOSSY_CHANNELS
        is_lossless = codec.lossless and not codec.lossy
        if container.lossless_audio_codec and (is_lossless or exceeds_lossy_channels):
            self.encoder = "pcm_s24le" if exceeds_lossy_channels else container.lossless_audio_codec
            if is_float:  # its samples can exceed full scale, which an integer format would clip
                self.encoder = "pcm_f32le"
            if "channels" in self.layout and not exceeds_lossy_channels:
                self.layout = f"{channel_count}c"  # FFmpeg's default layout, in place of an unspecified one
            return
        self.encoder = ENCODER_NAMES.get(container.audio_codecs[0], container.audio_codecs[0])
        self.layout = next((name for capacity, name in LOSSY_LAYOUTS.items() if channel_count <= capacity), "7.1")
        if self.encoder != "aac" or self.sample_rate not in (44_100, 96_000):
            self.sample_rate = 48_000
        if exceeds_lossy_channels and not self.is_copied:
            self.losses.append(f"more than {MAX_LOSSY_CHANNELS} audio channels")

    def add_stream(self, output: Any, template: Any, duration: Fraction) -> tuple[Any, Iterator[av.Packet]]:
        """Add a stream to the container `output`, and return it with its packets.

        `template` is the source stream. Re-encoded audio is padded with silence to at least `duration` seconds.
        """
        if self.is_copied:
            output_stream = output.add_stream_from_template(template)
            return output_stream, self._copy_packets(output_stream)
        output_stream = output.add_stream(self.encoder, self.sample_rate, layout=self.layout)
        encoder = output_stream.codec_context
        if self.encoder == "flac":
            encoder.format = "s32"  # FLAC stores the top 24 bits
        elif self.encoder in ("aac", "libopus"):
            encoder.format = "flt" if self.encoder == "libopus" else "fltp"  # the default of libopus, s16, clips
            encoder.bit_rate = BIT_RATE_PER_CHANNEL * encoder.channels
        frames = chain(self._retime_frames(duration), [None])  # None flushes the encoder
        return output_stream, (packet for frame in frames for packet in output_stream.encode(frame))

    def _probe_stream(self) -> tuple[dict[tuple[int, int], str], float]:
        """Decode the whole track, because a broadcast can change its channel layout midstream.

        Returns:
            The layout names by (channel count, sample rate), and the seconds by which non-silent audio precedes the
            first video frame.
        """
        layouts: dict[tuple[int, int], str] = {}
        lead_seconds = 0.0
        video_start = self.source.start_time
        for frame in self._decode_frames():
            layouts.setdefault((frame.layout.nb_channels, frame.sample_rate), frame.layout.name)
            if frame.time is not None and video_start - frame.time > lead_seconds and frame.to_ndarray().any():
                lead_seconds = float(video_start) - frame.time
        return layouts, lead_seconds

    def _read_packets(self) -> Iterator[av.Packet]:
        assert self.source.timeline is not None
        with open_video(self.source.path) as file:
            yield from self.source.timeline.read_packets(file, file.streams[self.stream_index])

    def _copy_packets(self, output_stream: Any) -> Iterator[av.Packet]:
        """Yield the packets with increasing timestamps, offset so that the first video frame is at time 0."""
        video_start = self.source.start_time
        previous_pts = -math.inf
        for packet in self._read_packets():
            if packet.pts is None or packet.pts <= previous_pts:
                continue
            previous_pts = packet.pts
            time_base = to_fraction(packet.time_base)
            end_time = (packet.pts + (packet.duration or 0)) * time_base
            if end_time >= video_start - PRE_ROLL:
                packet.pts = packet.dts = packet.pts - round(video_start / time_base)
                packet.stream = output_stream
                yield packet

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        assert self.source.timeline is not None
        with open_video(self.source.path) as file:
            stream = file.streams[self.stream_index]
            for packet in chain(self.source.timeline.read_packets(file, stream), [None]):
                try:
                    for frame in stream.decode(packet):
                        frame.time_base = stream.time_base
                        yield frame
                except av.FFmpegError:
                    continue  # `_read_samples` fills the gap with silence

    def _resample_frames(self) -> Iterator[av.AudioFrame]:
        """Yield frames of planar float32, in the output's layout and sample rate."""
        runs = groupby(self._decode_frames(), lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate))
        for _, frames in runs:
            resampler = av.AudioResampler("fltp", self.layout, self.sample_rate)
            for frame in chain(frames, [None]):
                yield from resampler.resample(frame)

    def _read_samples(self) -> Iterator[np.ndarray]:
        """Yield contiguous chunks of float32 [channels, samples], starting at the first video frame."""
        sample_rate = self.sample_rate
        position = 0
        tolerance = 0.0  # in samples; the first chunk is aligned exactly
        for frame in self._resample_frames():
            samples = frame.to_ndarray()
            drift = 0 if frame.time is None else round((frame.time - self.source.start_time) * sample_rate) - position
            if drift > tolerance:
                for offset in range(0, drift, sample_rate):
                    yield np.zeros((len(samples), min(sample_rate, drift - offset)), np.float32)
                position += drift
            elif drift < -tolerance:
                samples = samples[:, -drift:]
            if samples.size:
                position += samples.shape[1]
                tolerance = MAX_DRIFT * sample_rate
                yield samples

    def _retime_frames(self, duration: Fraction) -> Iterator[av.AudioFrame]:
        mapping, speed, sample_rate = self.time_mapping, self.source.playback_speed, self.sample_rate
        buffer = AudioBuffer(self._read_samples(), av.AudioLayout(self.layout).nb_channels)
        chunks: Iterator[np.ndarray]
        if mapping.stretch_factor == speed:  # the audio keeps its speed, and is only trimmed
            first_sample = round(mapping.start * speed * sample_rate)
            chunks = (buffer.read_samples(start, start + sample_rate) for start in count(first_sample, sample_rate))
        else:
            chunks = stretch_audio(buffer, sample_rate, lambda time: float(mapping.to_source_time(time) * speed))
        position = 0
        for chunk in chunks:
            if mapping.end is not None:
                chunk = chunk[:, : max(0, round(duration * sample_rate) - position)]
            elif buffer.sample_count is not None:  # an untrimmed track may outlast the video
                track_end = mapping.to_output_time(buffer.sample_count / (sample_rate * speed))
                chunk = chunk[:, : max(0, round(max(duration, track_end) * sample_rate) - position)]
            if not chunk.size:
                return
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(chunk), "fltp", self.layout)
            frame.sample_rate = sample_rate
            frame.pts = position
            frame.time_base = Fraction(1, sample_rate)
            position += chunk.shape[1]
            yield frame
