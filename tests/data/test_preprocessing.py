import csv
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from framer.cli.main import main
from framer.data.encoding import Encoders
from framer.data.prepared_dataset import PreparedClipDataset
from framer.data.prepared_format import PreparedDirectory
from framer.diffusion.repository import ModelRepository
from framer.utils.errors import FramerError
from tests.training.processes import start_processes, wait_for_processes
from tests.training.runs import (
    PREPARE_OPTIONS,
    TINY_DIRECTORY,
    find_changed_keys,
    load_model_weights,
    make_panning_clip,
    make_stage_config,
    train_stage,
)

# A clip spans 7 frames. In the second video, the one from frame 7 would cross the cut.
EXPECTED_INDEX = {"-slide.mp4": [0, 7], "more/cüt.mp4": [0, 10]}


def open_dataset(prepared_directory, output_directory, *settings):
    return closing(
        PreparedClipDataset(make_stage_config(2, output_directory, f"data.path={prepared_directory}", *settings))
    )


def list_clip_files(directory):
    return {file.relative_to(directory): file for file in directory.glob("clips/*/*/*.safetensors")}


def test_prepare_avoids_scene_cuts_and_lists_invalid_videos(prepared_directory):
    assert json.loads((prepared_directory / "index.json").read_text()) == EXPECTED_INDEX
    with (prepared_directory / "skipped.csv").open(encoding="utf-8") as stream:
        assert {row["video"]: row["problem"] for row in csv.DictReader(stream)} == {
            "'=empty.mov": "the file is not a video, or is corrupt",  # escaped as a formula
            "damaged.mp4": "the file is not a video, or is corrupt",
            "short.mp4": "too short: 3 frames",
        }


@pytest.mark.slow
def test_prepare_gives_same_clips_with_two_processes(video_directory, prepared_directory, tmp_path):
    wait_for_processes(
        start_processes(["-m", "framer", "prepare", video_directory, "-o", tmp_path, *PREPARE_OPTIONS], processes=2)
    )
    assert json.loads((tmp_path / "index.json").read_text()) == EXPECTED_INDEX
    assert list_clip_files(tmp_path).keys() == list_clip_files(prepared_directory).keys()


def test_prepare_rerun_writes_only_missing_clips(video_directory, prepared_directory, tmp_path):
    directory = shutil.copytree(prepared_directory, tmp_path / "copy")
    shutil.rmtree(PreparedDirectory(directory).get_record_file("-slide.mp4").parent)
    mtimes = {file: file.stat().st_mtime_ns for file in list_clip_files(directory).values()}
    assert main(["prepare", str(video_directory), "-o", str(directory), *PREPARE_OPTIONS]) == 0
    assert {file: file.stat().st_mtime_ns for file in mtimes} == mtimes
    assert [file.read_bytes() for _, file in sorted(list_clip_files(directory).items())] == [
        file.read_bytes() for _, file in sorted(list_clip_files(prepared_directory).items())
    ]


def test_prepare_rerun_rejects_other_options(video_directory, prepared_directory, capsys):
    assert (
        main(["prepare", str(video_directory), "-o", str(prepared_directory), *PREPARE_OPTIONS, "--frames", "4"]) == 1
    )
    assert "frames=3" in capsys.readouterr().err


def test_dataset_center_crops_frames_and_flips_tracks_with_them(prepared_directory, tmp_path):
    clips = [
        make_panning_clip(20, 1)[:7],
        make_panning_clip(20, 1)[7:14],
        make_panning_clip(10, 2)[:7],
        make_panning_clip(10, 3)[:7],
    ]
    expected_frames = np.array(clips, float)[:, ::3, :, 16:80].mean(-1)
    observed_clips, track_counts = set(), set()
    with open_dataset(prepared_directory, tmp_path, "data.cache=false") as dataset:
        for sample in map(dataset.get_sample, range(48)):
            errors = np.abs(np.stack([expected_frames, expected_frames[..., ::-1]]) - sample["frames"].mean(-1)).mean(
                (2, 3, 4)
            )
            flipped, clip = np.unravel_index(errors.argmin(), errors.shape)
            assert errors.min() < 8  # compression error; the error of any other clip is about 40
            assert np.nanmedian(np.diff(sample["tracks"][..., 0], axis=0)) == pytest.approx(
                3 if flipped else -3, abs=0.5
            )
            observed_clips.add((flipped, clip))
            track_counts.add(np.isfinite(sample["tracks"][0, :, 0]).sum())
    assert len(observed_clips) == 8
    assert track_counts == set(range(1, 11))


def test_cached_latents_match_encoded_frames(prepared_directory, tmp_path):
    encoders = Encoders.load(ModelRepository("tiny", "base"), torch.float32, torch.device("cpu"))
    with (
        open_dataset(prepared_directory, tmp_path) as cached,
        open_dataset(prepared_directory, tmp_path, "data.cache=false") as uncached,
    ):
        for index in range(6):
            frames = torch.from_numpy(uncached.get_sample(index)["frames"].copy())
            encoded = encoders.encode_clips(frames[None], [torch.Generator()])
            for key in ("latents", "context"):
                np.testing.assert_allclose(cached.get_sample(index)[key], encoded[key][0], atol=0.01)


def test_training_from_cache_needs_no_encoder_or_video(prepared_directory, tmp_path, monkeypatch):
    monkeypatch.delattr(Encoders, "load")
    assert find_changed_keys(
        load_model_weights(TINY_DIRECTORY),
        train_stage(2, tmp_path, f"data.path={prepared_directory}", f"data.videos={tmp_path / 'gone'}"),
    )


def test_training_rejects_cache_of_other_encoders(prepared_directory, checkpoint, tmp_path):
    with pytest.raises(FramerError, match="other encoders"):
        train_stage(
            1,
            tmp_path,
            f"data.path={prepared_directory}",
            f"init={checkpoint / 'framer'}",
            f"base={checkpoint / 'svd'}",
        )


def test_training_skips_and_lists_video_corrupted_after_prepare(video_directory, prepared_directory, tmp_path):
    moved = shutil.copytree(video_directory, tmp_path / "moved")
    (moved / "more/cüt.mp4").write_bytes(b"gone")
    train_stage(1, tmp_path, f"data.path={prepared_directory}", f"data.videos={moved}", "data.cache=false")
    assert 'more/cüt.mp4,"from frame 10' in (tmp_path / "skipped.csv").read_text(encoding="utf-8")
