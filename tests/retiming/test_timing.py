"""Output frame timing and audio synchronization."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import framer
from framer.control.video_edits import VideoEdit
from framer.media.source import SourceFrame, VideoSource
from framer.retiming import job
from framer.retiming.schedule import FrameSchedule
from framer.retiming.time_remap import TimeRemap
from tests.retiming.multistream_videos import make_indexed_frames, read_frame_indices, retime_with_crossfade
from tests.retiming.videos import (
    analyze_tone,
    find_pan_offsets,
    make_panning_frames,
    read_video,
    run_slowmo_cli,
    write_video,
)

FILM_RATE = Fraction(24000, 1001)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm"])
def test_chunk_boundaries_keep_frame_count_and_timestamps(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(job, "CHUNK_FRAMES", 5)
    video = write_video(tmp_path / "in.mp4", make_panning_frames(range(0, 42, 6)))
    frames, times = read_video(run_slowmo_cli(video, tmp_path / f"out{suffix}", "--factor 3"))
    assert find_pan_offsets(frames) == [*range(0, 38, 2), 36, 36]
    np.testing.assert_allclose(times, np.arange(21) / 10, atol=1e-3)
    with av.open(tmp_path / f"out{suffix}") as container:
        assert container.duration == pytest.approx(2.1 * av.time_base, abs=1000)
    assert {path.name for path in tmp_path.iterdir()} == {"in.mp4", f"out{suffix}"}


def test_frame_schedule_does_not_drift_over_20_minutes():
    # Matroska rounds timestamps to milliseconds.
    timestamps = (Fraction(round(1000 * index / FILM_RATE), 1000) for index in range(28_800))
    frames = (SourceFrame(time, time + 1 / FILM_RATE, None) for time in timestamps)
    schedule = FrameSchedule(frames, 1 / FILM_RATE, TimeRemap(VideoEdit()), Fraction(60))
    locations = [schedule.locate_frame(index) for index in schedule.iter_output_indices()]
    assert len(locations) == 72_072
    source_times = [
        float(interval.start.time) + time * float(interval.end.time - interval.start.time)
        for interval, time in locations[:-3]
    ]
    np.testing.assert_allclose(source_times, np.arange(72_069) / 60, atol=0.0021)


def test_slowmo_follows_variable_rate_and_syncs_late_audio(tmp_path):
    times = [300, 400, 450, 700, 800, 1000]
    video = write_video(
        tmp_path / "in.mkv", make_panning_frames([(time - 300) // 25 for time in times]), times=times, tone_onset=0.6
    )
    output = run_slowmo_cli(video, tmp_path / "out.mp4", "--fps 20")
    assert find_pan_offsets(read_video(output)[0])[:15] == list(range(0, 30, 2))
    assert analyze_tone(output)[0] == pytest.approx(analyze_tone(video)[0] - read_video(video)[1][0], abs=0.005)


@pytest.mark.parametrize(
    ("options", "suffix", "stretch"), [("--fps 60", ".mp4", 1), ("--fps 60", ".webm", 1), ("--factor 5", ".mp4", 5)]
)
def test_slowmo_keeps_audio_sync_and_pitch(tmp_path, options, suffix, stretch):
    video = write_video(tmp_path / "in.mp4", make_panning_frames([0] * 48), FILM_RATE, tone_onset=1.5)
    output = run_slowmo_cli(video, tmp_path / f"out{suffix}", options)
    onset, frequency, end = analyze_tone(output)
    assert len(read_video(output)[0]) == (120 if stretch == 1 else 240)
    assert onset / stretch == pytest.approx(1.5, abs=0.017 if stretch == 1 else 1 / 24)
    assert frequency == pytest.approx(440, abs=5)
    assert end == pytest.approx(2.002 * stretch, abs=1 / 24)


def test_slowmo_continues_fast_pan_up_to_scene_cut(tmp_path):
    video = write_video(
        tmp_path / "in.mp4", make_panning_frames([0, 60], (192, 128)) + make_panning_frames([0], (192, 128), seed=1)
    )
    frames, _ = read_video(run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2"))
    assert find_pan_offsets(frames[:4]) == [0, 30, 60, 90]


def test_slowmo_interpolates_fade_to_black(tmp_path):
    (image,) = make_panning_frames([0])
    video = write_video(tmp_path / "in.mp4", [np.uint8(image * level) for level in np.linspace(1, 0, 11)])
    frames, _ = read_video(run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2"))
    np.testing.assert_allclose(np.mean(frames[:21], (1, 2, 3)), image.mean() * np.linspace(1, 0, 21), atol=2.5)


def test_skip_repeats_interpolates_twos_and_keeps_long_hold(tmp_path):
    video = write_video(tmp_path / "in.mp4", make_panning_frames([0, 0, 8, 8, *[16] * 6, 24, 24]))
    frames, _ = read_video(run_slowmo_cli(video, tmp_path / "out.mp4", "--fps 10 --skip-repeats"))
    assert find_pan_offsets(frames) == pytest.approx(
        [0, 4, 8, 12, *[16] * 6, 24, 24], abs=1
    )  # the motion decelerates into the hold


def test_slowmo_reads_image_sequence_in_natural_order(tmp_path):
    (tmp_path / "in").mkdir()
    for number, frame in zip((8, 9, 10), make_panning_frames([0, 8, 16]), strict=True):
        Image.fromarray(frame).save(tmp_path / f"in/shot{number}.png")
    framer.slowmo(tmp_path / "in", tmp_path / "out", "flow", fps=4, input_fps=2)
    frames = [np.array(Image.open(file)) for file in sorted((tmp_path / "out").glob("*.png"))]
    assert find_pan_offsets(frames) == [0, 4, 8, 12, 16, 16]
    np.testing.assert_array_equal(frames[2], make_panning_frames([8])[0])


def test_slowmo_supports_diffusion_model(tmp_path):
    video = write_video(tmp_path / "in.mp4", make_panning_frames([0, 4]))
    frames, _ = read_video(run_slowmo_cli(video, tmp_path / "out.mp4", "--fps 25 --model tiny --steps 2"))
    assert len(frames) == 5


@pytest.mark.parametrize("burst_length", [2, 4])
def test_slowmo_keeps_every_frame_of_short_burst(tmp_path, burst_length):
    times = [*range(0, 4500, 100), *(4400 + round(index * 1000 / 60) for index in range(1, burst_length + 1))]
    video = write_video(tmp_path / "in.mkv", make_indexed_frames(len(times), (32, 32)), times=times)
    indices, _ = read_frame_indices(
        retime_with_crossfade(video, tmp_path / "out.mkv", factor=1, start=4.3, codec="ffv1")
    )
    np.testing.assert_allclose(indices[: 7 + burst_length], [*np.linspace(43, 44, 7), *range(45, len(times))], atol=0.4)


def test_single_misplaced_timestamp_does_not_raise_frame_rate(tmp_path):
    times = [time + 80 * (time == 1000) for time in range(0, 3000, 100)]
    assert VideoSource(write_video(tmp_path / "in.mkv", make_indexed_frames(30, (32, 32)), times=times)).rate == 10


@pytest.mark.parametrize(("source_count", "expected_count"), [(24, 6), (25, 6), (27, 7)])
@pytest.mark.parametrize("shutter", [180, 360])
def test_shutter_does_not_change_frame_count(tmp_path, monkeypatch, source_count, expected_count, shutter):
    monkeypatch.setattr(job, "CHUNK_FRAMES", 6)
    monkeypatch.setattr("framer.retiming.shutter._estimate_max_displacement", lambda _: 0)
    video = write_video(tmp_path / "in.mp4", make_indexed_frames(source_count, (32, 32)))
    output = retime_with_crossfade(video, tmp_path / "out.mp4", speed=4, shutter=shutter)
    assert len(read_video(output)[0]) == expected_count


@pytest.mark.parametrize("options", ["--factor 0.01", "--fps 1/100"])
def test_slowmo_accepts_minimum_ratio(tmp_path, options):
    video = write_video(tmp_path / "in.mp4", make_indexed_frames(2))
    assert len(read_video(run_slowmo_cli(video, tmp_path / "out.mp4", options))[0]) == 1
