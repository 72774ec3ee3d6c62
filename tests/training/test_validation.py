"""The held-out split of prepared clips, and the metrics of sampled previews."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from framer.data.prepared_format import PreparedDirectory
from framer.training.objectives.base import Preview
from framer.training.stages import make_dataset
from framer.training.validation import Validator
from framer.utils.errors import FramerError
from tests.scenes import make_texture
from tests.training.runs import CPU, make_stage_config


@pytest.fixture
def make_numbered_clips(prepared_directory, tmp_path):
    """A factory of prepared data in which each clip's "noise_level" is its index."""

    def make_numbered_clips(clip_count):
        directory = PreparedDirectory(shutil.copytree(prepared_directory, tmp_path / "clips"))
        tensors = load_file(directory.get_clip_file("1.mp4", 0))
        for index in range(clip_count):
            save_file(tensors | {"noise_level": np.float32([index] * 2)}, directory.get_clip_file("1.mp4", index))
        directory.index_file.write_text(json.dumps({"1.mp4": list(range(clip_count))}))
        return directory

    return make_numbered_clips


def list_clip_indices(calls, is_training):
    return [int(call["batch"]["noise_level"]) for call in calls if call["is_training"] == is_training]


@pytest.mark.parametrize(("clip_count", "requested", "expected"), [(11, 32, [10]), (2, 4, [1]), (30, 2, [28, 29])])
def test_validation_uses_only_held_out_clips(
    make_numbered_clips, linear_objective, tmp_path, clip_count, requested, expected
):
    overrides = [f"data.path={make_numbered_clips(clip_count).path}", f"batch_size={clip_count}"]
    linear_objective.train(tmp_path / "run", *overrides, f"validation={{every: 2, clips: {requested}}}")
    assert list_clip_indices(linear_objective.calls, is_training=False) == expected
    assert set(list_clip_indices(linear_objective.calls, is_training=True)) == set(range(expected[0]))


def test_validation_of_single_clip_is_rejected(make_numbered_clips, linear_objective, tmp_path):
    with pytest.raises(FramerError, match=r"validation\.every=0"):
        linear_objective.train(tmp_path / "run", f"data.path={make_numbered_clips(1).path}", "validation.every=1")


def test_unreadable_validation_clip_is_not_replaced_by_training_clip(make_numbered_clips, tmp_path):
    directory = make_numbered_clips(20)
    directory.get_clip_file("1.mp4", 18).write_bytes(b"corrupt")
    config = make_stage_config(1, tmp_path / "run", f"data.path={directory.path}", "validation.every=1")
    with closing(make_dataset(config, CPU)) as dataset:
        assert {int(dataset.get_sample(index, held_out=True)["noise_level"]) for index in range(4)} == {19}


@pytest.mark.parametrize(("first_validation", "expected"), [("{every: 0}", []), ("{every: 1, clips: 1}", [29])])
def test_resumed_run_does_not_validate_on_clips_that_it_trained_on(
    make_numbered_clips, linear_objective, tmp_path, first_validation, expected
):
    data_override = f"data.path={make_numbered_clips(30).path}"
    linear_objective.train(tmp_path / "run", data_override, "steps=1", f"validation={first_validation}")
    for steps in (2, 3):
        linear_objective.train(tmp_path / "run", data_override, f"steps={steps}", "validation={every: 1, clips: 3}")
        assert list_clip_indices(linear_objective.calls, is_training=False) == expected


def test_preview_scores_match_known_errors(tmp_path):
    config = make_stage_config(1, tmp_path)
    validator = Validator(config, make_dataset(config, CPU), None, None)
    still_clip = np.stack([make_texture(64, 64).clip(0, 240)] * 4)
    tracks = np.float32([[[30 + 2 * index, 30], [20, np.nan if index else 20]] for index in range(4)])
    scores = validator.score_preview(Preview(still_clip, still_clip + 10, tracks))
    # The visible track is 2 and 4 pixels from its start in the intermediate frames, where nothing has moved.
    assert scores == pytest.approx({"psnr": 20 * np.log10(255 / 10), "track_error": 3}, abs=0.01)
