"""Running `framer prepare` again updates a dataset after its videos or options have changed."""

import json

from framer.cli.main import main
from framer.data.prepared_format import PreparedDirectory
from framer.utils.fingerprints import compute_file_digest
from framer.utils.subprocess_worker import SubprocessWorker
from tests.training.runs import make_panning_clip, save_video


def test_prepare_rerun_handles_new_limit_corrupt_clip_and_changed_videos(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(SubprocessWorker, "call", lambda _, function, *arguments: function(*arguments))
    prepared = PreparedDirectory(tmp_path / "prepared")

    def run_prepare(source, *options):
        arguments = ["--tracker", "opencv", "--size", "64x64", "--frames", "3", "--interval", "1", *options]
        status = main(["prepare", str(tmp_path / source), "-o", str(prepared.path), *arguments])
        return status, json.loads(prepared.index_file.read_text())

    save_video(tmp_path / "a/1.mp4", make_panning_clip(9, seed=1))
    save_video(tmp_path / "b/2.mp4", make_panning_clip(3, seed=2))
    assert run_prepare("a", "--max-clips", "1") == (0, {"1.mp4": [0]})
    assert run_prepare("a") == (0, {"1.mp4": [0, 3, 6]})

    first_clip_file = prepared.get_clip_file("1.mp4", 0)
    original_digest = compute_file_digest(first_clip_file)
    first_clip_file.write_bytes(first_clip_file.read_bytes()[:-9])
    run_prepare("a")
    assert compute_file_digest(first_clip_file) == original_digest
    save_video(tmp_path / "a/1.mp4", make_panning_clip(6, seed=3)[::-1])
    assert run_prepare("a") == (0, {"1.mp4": [0, 3]})
    assert compute_file_digest(first_clip_file) != original_digest

    assert run_prepare("b") == (1, {"1.mp4": [0, 3]})
    assert "was prepared from" in capsys.readouterr().err
    (tmp_path / "a").rename(tmp_path / "moved")
    assert run_prepare("moved") == (0, {"1.mp4": [0, 3]})
    assert run_prepare("b", "--overwrite") == (0, {"2.mp4": [0]})
