"""Retiming controls: trim, size, drags, protect mask, shutter, duplicate removal and batches."""

import json
import re
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import framer
from framer import FramerError
from framer.cli.main import main
from framer.control.video_edits import VideoEdit, parse_edit
from framer.interpolators.model_spec import ModelSpec
from framer.media.source import VideoSource
from framer.retiming.duplicate_frames import drop_duplicate_frames, drop_static_duplicates
from framer.retiming.stream import make_source_frames
from tests.retiming.multistream_videos import (
    make_indexed_frames,
    read_frame_indices,
    retime_with_crossfade,
    write_multistream_video,
)
from tests.retiming.videos import find_pan_offsets, make_panning_frames, read_video, write_video
from tests.scenes import make_texture


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.ts"])
def test_slowmo_trims_to_start_and_end(tmp_path, name):
    video = write_multistream_video(tmp_path / name, make_indexed_frames(50), 5, first_pts=3, options={"g": "7"})
    np.testing.assert_allclose(
        read_frame_indices(retime_with_crossfade(video, tmp_path / "out.mp4", start=8.03, end="0:08.6", factor=2))[0],
        np.arange(40, 43, 0.5),
        atol=0.4,
    )
    assert VideoSource(video).get_frame(41).get_pixels().mean() == pytest.approx(40 + 4 * 41, abs=1.5)


def test_slowmo_letterboxes_other_aspect_ratio(tmp_path):
    video = write_video(tmp_path / "in.mp4", make_indexed_frames(2))
    output = retime_with_crossfade(video, tmp_path / "out.mp4", factor=2, size=(96, 32))
    frame = read_video(output)[0][1]
    assert frame.shape == (32, 96, 3)
    assert np.flatnonzero(frame[16, :, 0] > 20).tolist() == list(range(32, 64))


def test_slowmo_applies_drags_file_to_selected_gap(tmp_path):
    video = write_video(tmp_path / "in.mp4", make_panning_frames(range(0, 48, 8), (128, 96)))
    accelerating_trajectory = [[64, 48], [62, 48], [56, 48]]
    edit = {"start": 0.1, "end": 0.4, "factor": 2, "gaps": [{"frame": 2, "tracks": [accelerating_trajectory]}]}
    drags_path, output = tmp_path / "edit.json", tmp_path / "out.mp4"
    drags_path.write_text(json.dumps(edit))
    assert main(["slowmo", str(video), "--drags", str(drags_path), "-o", str(output), "--model", "draft"]) == 0
    assert find_pan_offsets(read_video(output)[0]) == [8, 12, 16, 18, 24, 28]


def test_slowmo_copies_protected_region(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, :32] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    video = write_video(tmp_path / "in.mp4", make_indexed_frames(6)[::5])
    output = retime_with_crossfade(video, tmp_path / "out.mp4", factor=2, protect=tmp_path / "mask.png")
    frame = read_video(output)[0][1]
    assert (frame[32, 10, 0], frame[32, 50, 0]) == pytest.approx((40, 50), abs=3)


@pytest.mark.parametrize("shutter_angle", [180, 360])
def test_shutter_blur_length_follows_angle(shutter_angle):
    scene = make_texture(400, 96, blob_size=10) // 4
    scene[:, 150:152] = 255
    frames = [scene[:, offset : offset + 192].copy() for offset in range(0, 48, 4)]
    blurred = list(framer.load("draft").stream(frames, factor=0.25, shutter=shutter_angle))[1]
    streak = np.flatnonzero(blurred.mean((0, 2)) > 70)
    assert np.all(np.diff(streak) == 1)
    assert (streak.mean(), len(streak)) == pytest.approx((150.5 - 16, 16 * shutter_angle / 360 + 1), abs=2)


def test_shutter_does_not_blend_across_scene_cut():
    first, second = make_texture(96, 64, 1, blob_size=6), make_texture(96, 64, 2, blob_size=6)
    outputs = list(framer.load("draft").stream([first] * 5 + [second] * 6, factor=0.25, shutter=360))
    np.testing.assert_allclose(outputs[1:3], [first, second], atol=1)


def list_kept_indices(frames):
    return [frame.index for frame in drop_duplicate_frames(frames)]


def test_drop_static_duplicates_tolerates_heavy_compression(tmp_path):
    background = make_texture(400, 90, blob_size=5)
    frames = [background[:, 4 * (index // 2) :][:, :160].copy() for index in range(20)]
    source = VideoSource(write_video(tmp_path / "in.mp4", frames, 30, options={"crf": "30", "g": "5"}))
    assert [frame.index for frame in drop_static_duplicates(source)] == [*range(0, 20, 2), 19]


@pytest.mark.parametrize("follows_pan", [False, True])
def test_drop_duplicate_frames_detects_held_foreground_over_pan(follows_pan):
    background, foreground = make_texture(500, 180, blob_size=8), make_texture(40, 60, seed=5, blob_size=6) // 2

    def make_scene(hold):
        for index in range(13):
            frame = background[:, 3 * index :][:, :320].copy()
            left = 100 + 6 * (index - index % hold) - (3 * index if follows_pan else 0)
            frame[60:120, left : left + 40] = foreground
            yield frame

    assert list_kept_indices(make_source_frames(make_scene(3), Fraction(24))) == [0, 3, 6, 9, 12]
    assert list_kept_indices(make_source_frames(make_scene(1), Fraction(24))) == list(range(13))


def test_slowmo_batch_loads_model_once_and_reports_failure(tmp_path, monkeypatch, capsys):
    loads, load_model = [], ModelSpec.load
    monkeypatch.setattr(ModelSpec, "load", lambda self: loads.append(self) or load_model(self))
    (tmp_path / "in").mkdir()
    for name in ("a.mp4", "c.ts"):
        write_video(tmp_path / "in" / name, make_panning_frames([0, 4]))
    (tmp_path / "in/b.mov").write_text("not a video")
    assert main(["slowmo", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--factor", "2", "--model", "draft"]) == 1
    assert "b.mov" in capsys.readouterr().err.splitlines()[-1]
    assert {file.name: len(read_video(file)[0]) for file in (tmp_path / "out").iterdir()} == {"a.mp4": 4, "c.mp4": 4}
    assert len(loads) == 1


def test_interpolate_pairs_writes_one_frame_per_pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in zip("ab", make_panning_frames([0, 20]), strict=True):
        Image.fromarray(frame).save(f"{name}.png")
    (tmp_path / "pairs.csv").write_text("start;end;name\na.png;b.png\nb.png;missing.png\nb.png;a.png;back\n")
    assert main(["interpolate", "--pairs", "pairs.csv", "--at", "0.3", "-o", "out", "--model", "draft"]) == 1
    outputs = {file.name: find_pan_offsets([np.array(Image.open(file))]) for file in (tmp_path / "out").iterdir()}
    assert outputs == {"a-b.png": [6], "back.png": [14]}


@pytest.mark.parametrize("seed", range(5))
def test_parse_edit_matches_keyword_values(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.integers(1, 9, 3) / 4).tolist()
    speeds = (rng.integers(1, 40, 3) / 10).tolist()
    values = {
        "fps": "30000/1001",
        "speed": list(zip(times, speeds, strict=True)),
        "start": int(rng.integers(1, 99)) / 25,
        "end": "1:02:03.5",
        "shutter": 90,
    }
    edit = VideoEdit().with_values(**values)
    assert (edit.fps, edit.end) == (Fraction(30000, 1001), 3723.5)
    assert parse_edit(json.dumps(values).encode(), "edit.json", (64, 64)) == edit


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({}, "no retiming option"),
        ({"speed": "2:1,1:2"}, "must increase"),
        ({"speed": "0:0"}, "a speed must be"),
        ({"start": "1m"}, "a time must have the form"),
        ({"start": 9}, "start must be less than the duration"),
        ({"start": 0.1, "end": 0.1}, "after the start"),
        ({"factor": 2, "codec": "prores"}, r"codec must be one of .* for \.mp4, not prores"),
        ({"factor": 2, "quality": 0}, "quality must be"),
        ({"drags": {"gaps": [{"frame": 1, "tracks": []}]}}, "no gap after frame 1"),
        ({"drags": {"tracks": []}}, "for a video"),
    ],
)
def test_slowmo_rejects_invalid_controls_without_output(tmp_path, controls, message):
    with pytest.raises(FramerError, match=message):
        retime_with_crossfade(
            write_video(tmp_path / "in.mp4", make_indexed_frames(2)), tmp_path / "out.mp4", **controls
        )
    assert [file.name for file in tmp_path.iterdir()] == ["in.mp4"]


def test_video_source_seek_keeps_encoder_version(tmp_path):
    """FFmpeg's 4:4:4 decoding depends on the x264 version in the first packet, which a seek must not skip."""
    video = write_video(
        tmp_path / "in.mp4", make_panning_frames(range(0, 120, 3)), pixel_format="yuv444p", options={"g": "5"}
    )
    video.write_bytes(re.sub(rb"x264 - core \d{3}", b"x264 - core 142", video.read_bytes()))
    sequential_frames = [frame.get_pixels() for frame in VideoSource(video)]
    np.testing.assert_array_equal(VideoSource(video).get_frame(30).get_pixels(), sequential_frames[30])
