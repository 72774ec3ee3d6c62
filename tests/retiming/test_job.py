"""Retiming jobs: bounded memory, resuming, distribution across processes, and invalid input."""

import time
import weakref

import numpy as np
import pytest

from framer.cli.main import main
from framer.media import source
from framer.retiming import job
from tests.retiming.videos import find_pan_offsets, make_panning_frames, read_video, run_slowmo_cli, write_video
from tests.training.processes import start_processes, wait_for_processes

SMALL_CHUNKS_SCRIPT = """
import framer.cli.main as cli
import framer.retiming.job as job
job.CHUNK_FRAMES = 6
raise SystemExit(cli.main())
"""


def test_job_keeps_bounded_number_of_frames_in_memory(tmp_path, monkeypatch):
    live_frames = weakref.WeakValueDictionary()
    live_counts = []
    frame_to_rgb = source.frame_to_rgb

    def record_conversion(*arguments):
        live_frames[len(live_counts)] = pixels = frame_to_rgb(*arguments)
        live_counts.append(len(live_frames))
        return pixels

    monkeypatch.setattr(source, "frame_to_rgb", record_conversion)
    video = write_video(tmp_path / "in.mp4", make_panning_frames([0] * 300))
    run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2")
    assert len(live_counts) >= 300
    assert max(live_counts) < 25


@pytest.mark.slow
def test_resumed_and_distributed_jobs_match_uninterrupted_job(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(job, "CHUNK_FRAMES", 6)
    video = write_video(tmp_path / "in.mp4", make_panning_frames(range(0, 200, 4)))

    def make_command(name):
        return ["-c", SMALL_CHUNKS_SCRIPT, "slowmo", video, "-o", tmp_path / name, "--model", "flow", "--factor", "2"]

    (process,) = start_processes(make_command("killed.mp4"))
    while process.poll() is None and not any(tmp_path.glob(".killed*/*/2.mp4")):
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert not (tmp_path / "killed.mp4").exists()
    resumed = run_slowmo_cli(video, tmp_path / "killed.mp4", "--factor 2")
    assert any(message.startswith("resuming after") for message in caplog.messages)

    wait_for_processes(start_processes(make_command("distributed.mp4"), processes=2))
    uninterrupted, _ = read_video(run_slowmo_cli(video, tmp_path / "uninterrupted.mp4", "--factor 2"))
    np.testing.assert_array_equal(read_video(resumed)[0], uninterrupted)
    np.testing.assert_array_equal(read_video(tmp_path / "distributed.mp4")[0], uninterrupted)


def test_job_keeps_decodable_frames_of_truncated_file(tmp_path, caplog):
    video = write_video(tmp_path / "in.mkv", make_panning_frames(range(0, 80, 4)), options={"g": "1"})
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    frames, _ = read_video(run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2"))
    assert 24 <= len(frames) < 40
    assert find_pan_offsets(frames)[:23] == list(range(0, 46, 2))
    assert any("ends early" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.mp4 -o in.mp4 --factor 2", "would overwrite the input"),
        ("in.mp4 -o link.mp4 --factor 2", "would overwrite the input"),
        ("missing.mp4 -o out.mp4 --factor 2", "No such file"),
        ("text.mp4 -o out.mp4 --factor 2", "it is not a video"),
        ("empty -o out.mp4 --factor 2", "has no images"),
        ("in.mp4 -o out.gif --fps 60", "--fps must be from 0.01 to 50"),
        ("in.mp4 -o in.mp4/out.mp4 --factor 2", "cannot write"),
        ("in.mp4 -o out.mp4 --factor 0", "the factor must be"),
        ("in.mp4 -o out.mp4 --fps 1e9", "the frame rate must be"),
    ],
)
def test_slowmo_reports_invalid_input_without_changing_files(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    content = write_video(tmp_path / "in.mp4", make_panning_frames([0, 4])).read_bytes()
    (tmp_path / "link.mp4").symlink_to("in.mp4")
    (tmp_path / "text.mp4").write_text("ffconcat version 1.0\nfile in.mp4\n")
    (tmp_path / "empty").mkdir()
    assert main(["slowmo", "--model", "flow", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "in.mp4").read_bytes() == content
    assert len(list(tmp_path.iterdir())) == 4
