"""Test videos of a panning texture, written and read with PyAV only."""

from fractions import Fraction

import av
import numpy as np

from framer.cli.main import main
from tests.scenes import make_texture

SAMPLE_RATE = 44_100
MAX_PAN_OFFSET = 200


def make_panning_frames(offsets, size=(96, 64), seed=0):
    """Return one crop of a texture for each of the horizontal `offsets`, in pixels."""
    width, height = size
    texture = make_texture(width + MAX_PAN_OFFSET, height, seed, blob_size=12) // 2 + 64
    return [np.ascontiguousarray(texture[:, offset : offset + width]) for offset in offsets]


def find_pan_offsets(frames, seed=0):
    """Invert `make_panning_frames` by exhaustive search."""
    size = frames[0].shape[1::-1]
    candidates = np.stack(make_panning_frames(range(MAX_PAN_OFFSET), size, seed))[:, ::4].astype(np.int16)
    return [int(np.abs(candidates - frame[::4]).mean((1, 2, 3)).argmin()) for frame in frames]


def make_tone(duration, onset, tone_duration, sample_rate):
    """Return `duration` seconds of float32 silence, with a 440 Hz tone from `onset` seconds."""
    times = np.arange(round(duration * sample_rate)) / sample_rate
    is_active = (times > onset) & (times < onset + tone_duration)
    return np.float32(np.sin(2 * np.pi * 440 * times) * is_active / 2)


def write_video(
    path,
    frames,
    rate=10,
    times=None,
    tone_onset=None,
    pixel_format="yuv420p",
    codec="libx264",
    setup=None,
    options=None,
):
    """Write arrays or `av.VideoFrame`s to `path`, and return `path`.

    `times` are timestamps in milliseconds. `tone_onset`, in seconds, adds an audio track that starts at time 0.
    `setup` is called with the video stream before encoding.
    """
    frames = [frame if isinstance(frame, av.VideoFrame) else av.VideoFrame.from_ndarray(frame) for frame in frames]
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, Fraction(rate), options={"crf": "8", **(options or {})})
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].width, frames[0].height
        encoder.pix_fmt = pixel_format
        encoder.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if setup:
            setup(stream)
        audio_stream = container.add_stream("aac", SAMPLE_RATE, layout="mono") if tone_onset else None
        for index, frame in enumerate(frames):
            frame.pts = times[index] if times else index
            frame.time_base = encoder.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if tone_onset:
            duration = times[-1] / 1000 if times else len(frames) / rate
            samples = make_tone(duration, tone_onset, 0.2, SAMPLE_RATE)
            audio_frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            audio_frame.sample_rate = SAMPLE_RATE
            audio_frame.pts = 0
            container.mux([*audio_stream.encode(audio_frame), *audio_stream.encode(None)])
    return path


def set_non_square_pixels(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(4, 3)


def read_video(path):
    """Return the RGB frames and their timestamps in seconds."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return [frame.to_ndarray(format="rgb24") for frame in frames], [frame.time for frame in frames]


def analyze_tone(path):
    """Return the onset of the tone in seconds, its frequency in Hz, and the end time of the audio track."""
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    start_time, sample_rate = frames[0].time, frames[0].sample_rate
    onset = start_time + np.argmax(np.abs(samples) > 0.2) / sample_rate
    frequency = np.abs(np.fft.rfft(samples)).argmax() * sample_rate / len(samples)
    return onset, frequency, start_time + len(samples) / sample_rate


def run_slowmo_cli(video, output, options):
    assert main(["slowmo", str(video), "-o", str(output), "--model", "flow", *options.split()]) == 0
    return output
