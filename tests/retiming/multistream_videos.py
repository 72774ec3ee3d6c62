"""Test videos with audio, subtitles, chapters and tags, and a fast crossfade model to retime them with."""

from fractions import Fraction

import av
import numpy as np

import framer
from framer.api import Interpolator
from framer.interpolators.interface import InterpolationModel, IntervalRenderer
from framer.media.color_metadata import frame_to_rgb, to_video_frame
from framer.utils.options import ModelOptions
from tests.retiming.videos import make_tone

MILLISECOND = Fraction(1, 1000)
SAMPLE_RATE = 48_000


class CrossfadeModel(InterpolationModel):
    supports_alpha = True
    options = ModelOptions()

    def to(self, device):
        pass

    def prepare_interval(self, interval):
        start, end = interval.start(), interval.end()

        def render_frame(time):
            return np.rint((1 - time) * start + time * end).astype(start.dtype)

        return IntervalRenderer(render_frame, interval.motion_control)


def retime_with_crossfade(video, output, **controls):
    framer.slowmo(video, output, Interpolator(CrossfadeModel()), **controls)
    return output


def make_indexed_frames(count, size=(64, 64)):
    """Return uniform frames whose level is 40 + 4 * index."""
    return [np.full((size[1], size[0], 3), 40 + 4 * index, np.uint8) for index in range(count)]


def read_frame_indices(path):
    """Invert `make_indexed_frames`. Return the fractional indices, and the timestamps in seconds."""
    with av.open(path) as file:
        frames = list(file.decode(video=0))
    indices = np.array([(frame_to_rgb(frame).mean() - 40) / 4 for frame in frames])
    return indices, [frame.time for frame in frames]


def write_multistream_video(
    path,
    frames,
    rate=25,
    codec="libx264",
    pixel_format="yuv420p",
    first_pts=0,
    audio_tracks=(),
    cue=None,
    options=None,
    **tags,
):
    """Write `frames` to `path`, and return `path`.

    Each of `audio_tracks` is (codec, layout, duration, tone onset). `cue` is the (start, end) of one subtitle and one
    chapter. Times are in seconds from the first frame, whose timestamp is `first_pts` frames.
    """
    rate = Fraction(rate)
    start_time = first_pts / rate
    with av.open(path, "w") as file:
        video_stream = file.add_stream(codec, rate, options=options or {})
        encoder = video_stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = pixel_format
        encoder.bit_rate = 4_000_000
        if "timecode" in tags:
            video_stream.metadata["timecode"] = tags.pop("timecode")
        file.metadata.update(tags)
        audio_streams = [file.add_stream(name, SAMPLE_RATE, layout=layout) for name, layout, _, _ in audio_tracks]
        packets = []
        if cue:
            start, end = (round(1000 * (time + float(start_time))) for time in cue)
            file.set_chapters([{"id": 1, "start": start, "end": end, "time_base": MILLISECOND}])
            subtitle = av.Packet(b"Hello")
            subtitle.stream = file.add_mux_stream("subrip")
            subtitle.time_base = MILLISECOND
            subtitle.pts, subtitle.dts, subtitle.duration = start, start, end - start
            packets.append(subtitle)
        for index, image in enumerate(frames):
            frame = to_video_frame(image).reformat(format=pixel_format)
            frame.pts = first_pts + index
            frame.time_base = 1 / rate
            packets += video_stream.encode(frame)
        packets += video_stream.encode(None)
        for stream, (_, layout, duration, onset) in zip(audio_streams, audio_tracks, strict=True):
            samples = np.tile(make_tone(duration, onset, 0.1, SAMPLE_RATE), (av.AudioLayout(layout).nb_channels, 1))
            audio_frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            audio_frame.sample_rate = SAMPLE_RATE
            audio_frame.time_base = Fraction(1, SAMPLE_RATE)
            audio_frame.pts = round(SAMPLE_RATE * start_time)
            packets += [*stream.encode(audio_frame), *stream.encode(None)]
        file.mux(sorted(packets, key=lambda packet: packet.dts * float(packet.time_base)))
    return path


def analyze_audio_track(path, track=0):
    """Return the onsets of the tones and the end time of the track, in seconds, and its channel count."""
    with av.open(path) as file:
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE)
        frames = list(file.decode(audio=track))
        chunks = [resampled.to_ndarray()[0] for frame in frames for resampled in resampler.resample(frame)]
    samples = np.concatenate(chunks)
    start_time = frames[0].time
    active_indices = np.flatnonzero(np.abs(samples) > 0.1)
    follows_silence = np.diff(active_indices, prepend=-(10**6)) > SAMPLE_RATE // 10
    onsets = start_time + active_indices[follows_silence] / SAMPLE_RATE
    return onsets.tolist(), start_time + len(samples) / SAMPLE_RATE, frames[0].layout.nb_channels


def read_cue_times(path):
    """Return the (start, end) in seconds of each subtitle, and then of each chapter."""
    with av.open(path) as file:
        packets = [packet for packet in file.demux(subtitles=0) if b"Hello" in bytes(packet)]
        ranges = [(packet.pts, packet.pts + packet.duration, packet.time_base) for packet in packets]
        ranges += [(chapter["start"], chapter["end"], chapter["time_base"]) for chapter in file.chapters()]
    return [(start * float(time_base), end * float(time_base)) for start, end, time_base in ranges]
