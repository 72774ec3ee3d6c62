"""Checkpoints and run directories as `--model` and `init=`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import framer
from framer.interpolators.model_spec import ModelSpec
from framer.training import export
from framer.utils.errors import FramerError
from tests.scenes import make_texture
from tests.training.runs import (
    FLOW_OVERRIDES,
    TINY_DIRECTORY,
    find_changed_keys,
    get_checkpoint_path,
    load_model_weights,
    run_train_command,
    train_stage,
)

KEYFRAMES = make_texture(32, 32, 0), make_texture(32, 32, 1)
RUN_OVERRIDES = "checkpoint_every=1 optimizer.lr=0.01 optimizer.warmup_steps=0 optimizer.cosine_decay=false"
SCENE_OVERRIDES = "data.path=scenes data.scene_size=16 data.scene_frames=3 data.scene_count=0"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "user_cache_path", lambda _: tmp_path / "cache")


def interpolate(model, **options):
    return framer.load(model, device="cpu", steps=1, work_size=(32, 32), detail=False, **options).interpolate(
        *KEYFRAMES, 3
    )


def load_exported_weights(directory):
    return {str(path.relative_to(directory)): load_file(path) for path in directory.rglob("*.safetensors")}


@pytest.mark.parametrize("config_name", ["tiny/stage1", "tiny/lora", "draft"])
def test_checkpoint_loads_as_model_of_run_that_ended_there(config_name, video_directory, tmp_path):
    overrides = f"{RUN_OVERRIDES} ema_decay=0.9 batch_size=1 optimizer.kind=adamw "
    overrides += SCENE_OVERRIDES if "tiny" in config_name else f"{FLOW_OVERRIDES} data.path={video_directory}"
    run_directory = tmp_path / "run"
    assert run_train_command(config_name, run_directory, f"{overrides} steps=1") == 0
    first_model = shutil.copytree(run_directory / "model", tmp_path / "first")
    assert run_train_command(config_name, run_directory, f"{overrides} steps=2") == 0
    assert not (run_directory / "exports").exists()

    frames = interpolate(get_checkpoint_path(run_directory, 1))
    expected = interpolate("tiny", lora=first_model) if config_name == "tiny/lora" else interpolate(first_model)
    assert np.array_equal(frames, expected)
    [exported_directory] = run_directory.glob("exports/step-*")
    expected_weights = load_exported_weights(first_model)
    torch.testing.assert_close(load_exported_weights(exported_directory), expected_weights, rtol=0, atol=0)

    latest = export.export_checkpoint(run_directory)
    assert (latest.lora or latest.model) == str(run_directory / "model")  # which is not exported again


def test_unfinished_run_is_init_from_another_working_directory(prepared_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TINY_DIRECTORY, "initial")
    shutil.copytree(prepared_directory, "clips")
    expected = train_stage(1, tmp_path / "stage1", "init=initial", "data.path=clips", "checkpoint_every=1")
    shutil.rmtree("stage1/model")
    shutil.rmtree("clips")

    monkeypatch.chdir(tmp_path / "stage1")
    actual = train_stage(2, tmp_path / "stage2", f"init={tmp_path / 'stage1'}", "steps=1")
    assert all(torch.equal(actual[key], expected[key]) for key in expected if key.startswith("unet."))
    # The run resumes, because this is the same model. Without model/, its checkpoint has to be exported too.
    train_stage(2, tmp_path / "stage2", "init=checkpoints/step-00000002.safetensors", "steps=1")
    shutil.rmtree(tmp_path / "stage2/model")
    exported = load_model_weights(Path(export.export_checkpoint(tmp_path / "stage2").model))
    assert not find_changed_keys(actual, exported)

    with pytest.raises(FramerError, match="would overwrite init"):
        train_stage(1, tmp_path / "stage1", "init=checkpoints/step-00000001.safetensors")
    (tmp_path / "initial/unet/config.json").write_text("{}")
    with pytest.raises(FramerError, match=r"frozen weights of init=.*initial, which has changed"):
        framer.load("checkpoints/step-00000001.safetensors")


def test_backbone_checkpoint_is_self_contained(video_directory, tmp_path):
    overrides = f"{RUN_OVERRIDES} {FLOW_OVERRIDES} data.path={video_directory} validation.every=2 validation.clips=1"
    assert run_train_command("finetune", tmp_path / "run", f"{overrides} steps=2") == 0
    expected = interpolate(tmp_path / "run/model")
    assert np.array_equal(interpolate(tmp_path / "run/checkpoints/best.safetensors"), expected)
    signatures = [ModelSpec(str(get_checkpoint_path(tmp_path / "run", step))).get_signature() for step in (1, 2)]
    assert signatures[0]["weights"] != signatures[1]["weights"]

    copy = shutil.copyfile(get_checkpoint_path(tmp_path / "run", 2), tmp_path / "copy.safetensors")
    get_checkpoint_path(tmp_path / "run", 2).write_bytes(b"truncated")
    with pytest.raises(FramerError, match=r"cannot load .*step-00000002"):
        framer.load(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert np.array_equal(interpolate(copy), expected)
