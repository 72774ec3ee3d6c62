"""Retiming preserves every frame, and the audio, subtitles, chapters and tags."""

from fractions import Fraction

import av
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.interpolate import PchipInterpolator

from framer.media.timed_metadata import shift_timecode
from tests.retiming.multistream_videos import (
    analyze_audio_track,
    make_indexed_frames,
    read_cue_times,
    read_frame_indices,
    retime_with_crossfade,
    write_multistream_video,
)
from tests.retiming.videos import make_tone, write_video

SOURCE_FORMATS = [  # (suffix, video codec, pixel formats, audio codec)
    (".mp4", "libx264", ["yuv420p", "yuv444p", "yuv420p10le"], "aac"),
    (".mov", "prores_ks", ["yuv422p10le", "yuv444p10le"], "pcm_s16le"),
    (".mkv", "libx264", ["yuv420p", "yuvj420p", "yuv422p"], "flac"),
    (".mkv", "ffv1", ["yuv420p", "bgr0", "gray", "yuv444p12le"], "ac3"),
    (".webm", "libvpx-vp9", ["yuv420p"], "libopus"),
    (".ts", "libx264", ["yuv420p"], "aac"),
    (".ts", "mpeg2video", ["yuv420p", "yuv422p"], "ac3"),
    (".avi", "mjpeg", ["yuvj420p"], "pcm_s16le"),
]
CREATION_TIME = "2020-01-01T00:00:00.000000Z"


@pytest.mark.parametrize("seed", range(32))
def test_slowmo_keeps_duration_frames_and_streams_of_random_video(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def choose_random(*choices):
        return choices[rng.integers(len(choices))]

    suffix, codec, pixel_formats, audio_codec = SOURCE_FORMATS[seed % len(SOURCE_FORMATS)]
    rate = choose_random(Fraction(24000, 1001), Fraction(25), Fraction(30000, 1001), Fraction(50), Fraction(60))
    frame_count = int(rng.integers(24, 40))
    factor = choose_random(1, 2, 3)
    first_pts = choose_random(0, 7, 2500) if suffix != ".avi" else 0
    duration = float(frame_count / rate)
    layouts = [choose_random("mono", "stereo", "5.1") for _ in range(rng.integers(3))]
    audio_tracks = [
        (audio_codec, layout, duration * choose_random(1, 1.5), duration * rng.uniform(0.3, 0.6)) for layout in layouts
    ]
    cue = (0.1, 0.3) if suffix == ".mkv" else None
    video = tmp_path / f"in{suffix}"
    write_multistream_video(
        video,
        make_indexed_frames(frame_count),
        rate,
        codec,
        choose_random(*pixel_formats),
        first_pts,
        audio_tracks,
        cue,
        creation_time=CREATION_TIME,
    )
    output = tmp_path / f"out{choose_random('.mp4', '.mov', '.mkv', '.webm')}"
    retime_with_crossfade(
        video, output, quality=95, **choose_random({"factor": factor}, {"factor": factor, "fps": rate * 2})
    )

    (source_indices, source_times), (indices, times) = read_frame_indices(video), read_frame_indices(output)
    stride = len(indices) // frame_count
    assert len(indices) in (factor * frame_count, 2 * factor * frame_count)
    np.testing.assert_allclose(
        np.subtract(times, times[0]), np.arange(len(times)) * duration * factor / len(times), atol=2e-3
    )
    np.testing.assert_allclose(indices[::stride], source_indices, atol=0.49)
    with av.open(output) as file, av.open(video) as source:
        assert (len(file.streams.audio), len(file.streams.subtitles)) == (len(audio_tracks), bool(cue))
        assert file.metadata.get("creation_time") == source.metadata.get("creation_time")
    for track in range(len(audio_tracks)):
        (source_onset,), source_end, source_channel_count = analyze_audio_track(video, track)
        (onset,), end, channel_count = analyze_audio_track(output, track)
        assert onset - times[0] == pytest.approx(factor * (source_onset - source_times[0]), abs=0.02)
        assert end == pytest.approx(factor * (source_end - source_times[0]), abs=0.05 * factor)
        assert channel_count == source_channel_count
    if cue:
        np.testing.assert_allclose(read_cue_times(output)[0], np.multiply(cue, factor), atol=0.03)


def test_speed_ramp_retimes_all_streams(tmp_path):
    video = write_multistream_video(
        tmp_path / "in.mkv", make_indexed_frames(50), 12.5, audio_tracks=[("flac", "7.1", 4, 2.2)], cue=(1, 3)
    )
    output = retime_with_crossfade(video, tmp_path / "out.mkv", speed="0:1,2:0.25,3:1", start="0:00.4", end=3.6)
    curve = PchipInterpolator([0, 2, 3], [1, 0.25, 1])

    def to_output_time(time):
        breakpoints = [2, 3] if time > 3 else None
        integral, _ = quad(lambda source_time: 1 / curve(min(source_time, 3)), 0.4, time, points=breakpoints)
        return integral

    indices, times = read_frame_indices(output)
    assert len(times) == round(to_output_time(3.6) * 12.5)
    source = read_frame_indices(video)[0]
    expected_indices = np.interp(times, [to_output_time(index / 12.5) for index in range(5, 50)], source[5:])
    np.testing.assert_allclose(indices, expected_indices, atol=0.45)
    assert analyze_audio_track(output) == (
        [pytest.approx(to_output_time(2.2), abs=0.02)],
        pytest.approx(len(times) / 12.5, abs=0.01),
        8,
    )
    np.testing.assert_allclose(read_cue_times(output), [(to_output_time(1), to_output_time(3))] * 2, atol=0.002)


def test_audio_has_no_pre_echo_at_factor_16(tmp_path):
    video = write_multistream_video(
        tmp_path / "in.mov", make_indexed_frames(10), audio_tracks=[("pcm_s16le", "mono", 0.4, 0.2)]
    )
    onsets, _, _ = analyze_audio_track(retime_with_crossfade(video, tmp_path / "out.mov", factor=16))
    assert onsets == [pytest.approx(3.2, abs=0.03)]


@pytest.mark.parametrize(("second_start", "layout"), [(0, "stereo"), (3000, "stereo"), (25, "5.1")])
def test_concatenated_recordings_play_continuously_at_largest_size(tmp_path, second_start, layout):
    first = write_multistream_video(
        tmp_path / "a.ts", make_indexed_frames(25, (32, 32)), audio_tracks=[("ac3", "stereo", 1, 0.5)], first_pts=5
    )
    second = write_multistream_video(
        tmp_path / "b.ts",
        make_indexed_frames(50)[25:],
        audio_tracks=[("ac3", layout, 1, 0.5)],
        first_pts=5 + second_start,
    )
    (tmp_path / "in.ts").write_bytes(first.read_bytes() + second.read_bytes())
    output = retime_with_crossfade(tmp_path / "in.ts", tmp_path / "out.mp4", factor=2)
    np.testing.assert_allclose(read_frame_indices(output)[0][::2], range(50), atol=0.7)
    assert analyze_audio_track(output)[::2] == (pytest.approx([1, 3], abs=0.03), av.AudioLayout(layout).nb_channels)
    with av.open(output) as file:
        assert file.streams.video[0].codec_context.width == 64


def test_variable_rate_keeps_frames_before_long_pause(tmp_path):
    video = write_video(
        tmp_path / "in.mkv", make_indexed_frames(11), times=[*range(0, 400, 40), 3000], options={"bf": "0"}
    )
    indices, times = read_frame_indices(retime_with_crossfade(video, tmp_path / "out.mp4", factor=2))
    np.testing.assert_allclose(indices[:19:2], read_frame_indices(video)[0][:10], atol=0.3)
    assert times[-1] == pytest.approx(6, abs=0.2)


def test_raw_stream_and_late_start_keep_rate_without_warning(tmp_path, caplog):
    for video in (
        write_multistream_video(tmp_path / "in.h264", make_indexed_frames(30), 60),
        write_multistream_video(tmp_path / "in.mkv", make_indexed_frames(30), 60, first_pts=6000),
    ):
        _, times = read_frame_indices(retime_with_crossfade(video, tmp_path / "out.mp4", factor=2, overwrite=True))
        assert times[-1] == pytest.approx(59 / 60, abs=1e-3)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_slowmo_lists_format_losses_in_one_warning(tmp_path, caplog):
    video = write_multistream_video(
        tmp_path / "in.mkv", make_indexed_frames(5), 25, "ffv1", "yuv420p10le", 0, [("flac", "mono", 0.2, 0)], (0, 0.1)
    )
    retime_with_crossfade(video, tmp_path / "out.gif", factor=2)
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert line == "not kept in out.gif (gif): more than 8 bits; audio; subtitles; chapters"


@pytest.mark.parametrize(
    ("timecode", "rate", "seconds", "new_rate", "expected"),
    [
        ("01:00:00:12", 25, 2, 50, "01:00:02:24"),
        ("00:00:59;29", Fraction(30000, 1001), Fraction(1001, 30000), Fraction(30000, 1001), "00:01:00;02"),
        ("00:09:59;29", Fraction(30000, 1001), Fraction(1001, 30000), 25, "00:10:00:00"),
        ("23:59:59:23", 24, Fraction(1, 24), 24, "00:00:00:00"),
    ],
)
def test_shift_timecode_applies_offset_and_new_rate(timecode, rate, seconds, new_rate, expected):
    assert shift_timecode(timecode, Fraction(rate), Fraction(seconds), Fraction(new_rate)) == expected


@pytest.mark.parametrize("suffix", [".mov", ".mkv", ".mp4", ".webm"])
def test_slowmo_does_not_clip_float_audio(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("tests.retiming.multistream_videos.make_tone", lambda *arguments: 4 * make_tone(*arguments))
    tracks = [("pcm_f32le", "mono", 0.2, 0.05)]
    video = write_multistream_video(tmp_path / "in.mov", make_indexed_frames(5), audio_tracks=tracks)
    with av.open(retime_with_crossfade(video, tmp_path / f"out{suffix}", factor=2)) as file:
        peak = max(np.abs(frame.to_ndarray()).max() for frame in file.decode(audio=0))
    assert peak == pytest.approx(2, abs=0.3)
