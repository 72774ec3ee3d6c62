"""A run resumes only with the same run signature, matches an uninterrupted run, and overwrites only its own files."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from framer.training.checkpoints import CheckpointManager
from framer.training.objectives.draft import DraftObjective
from framer.utils.errors import FramerError
from framer.utils.fingerprints import compute_file_digest
from tests.training.runs import FLOW_OVERRIDES, TINY_DIRECTORY, run_train_command, train_stage


class SimulatedCrash(BaseException):
    pass


@pytest.mark.parametrize(
    "config_name",
    ["stage2", "tiny/lora", "draft", "flow"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("stage1", "tiny/distill", "tiny/autoencoder")],
)
def test_resumed_run_equals_uninterrupted_run_across_epochs(
    config_name, prepared_directory, video_directory, tmp_path, monkeypatch
):
    overrides = "steps=3 checkpoint_every=1 ema_decay=0.9 "  # an epoch of the four prepared clips has two steps
    if config_name in ("draft", "flow"):
        overrides += f"data.path={video_directory} {FLOW_OVERRIDES}"
    elif config_name == "tiny/autoencoder":
        overrides += f"data.path={prepared_directory} data.cache=false "
        overrides += "architecture.vae.block_out_channels=[32,32,32,32]"
    else:
        overrides += f"data.path={prepared_directory} init=tiny adapter.teacher_steps=1"
    assert run_train_command(config_name, tmp_path / "uninterrupted", overrides) == 0

    save = CheckpointManager.save

    def crash_at_step_2(manager, state):
        if state.step == 2:
            raise SimulatedCrash
        save(manager, state)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "save", crash_at_step_2)
        with pytest.raises(SimulatedCrash):
            run_train_command(config_name, tmp_path / "resumed", overrides)
    assert run_train_command(config_name, tmp_path / "resumed", overrides) == 0

    expected = load_file(tmp_path / "uninterrupted/checkpoints/step-00000003.safetensors")
    actual = load_file(tmp_path / "resumed/checkpoints/step-00000003.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_resume_rejects_changed_signature_and_accepts_more_steps(tmp_path):
    init_directory = shutil.copytree(TINY_DIRECTORY, tmp_path / "init")
    output_directory = tmp_path / "run"
    train_stage(2, output_directory, f"init={init_directory}", "steps=1")
    original_digest = compute_file_digest(output_directory)
    messages = {"seed=5": "seed=0", "optimizer.lr=1e-6": "lr=0.001", "data.scene_size=64": "size=32"}
    for override, message in messages.items():
        with pytest.raises(FramerError, match=message):
            train_stage(2, output_directory, f"init={init_directory}", "steps=1", override)
    assert compute_file_digest(output_directory) == original_digest

    user_file = output_directory / "model/user.pt"
    user_file.write_text("user data")
    moved_directory = init_directory.rename(tmp_path / "moved")
    train_stage(2, output_directory, f"init={moved_directory}", "steps=2", "log_every=7")
    assert user_file.read_text() == "user data"
    with pytest.raises(FramerError, match="step 2 exceeds steps=1"):
        train_stage(2, output_directory, f"init={moved_directory}", "steps=1")

    unet_path = moved_directory / "unet/diffusion_pytorch_model.safetensors"
    save_file({key: tensor + 1 for key, tensor in load_file(unet_path).items()}, unet_path)
    with pytest.raises(FramerError, match=r"the content of init=.* differs"):
        train_stage(2, output_directory, f"init={moved_directory}", "steps=3")
    shutil.rmtree(output_directory / "checkpoints")
    with pytest.raises(FramerError, match="finished model"):
        train_stage(2, output_directory)


def test_resume_rejects_and_keeps_incompatible_or_truncated_checkpoint(tmp_path):
    train_stage(1, tmp_path)
    with pytest.raises(FramerError, match="stage=unet"):
        train_stage(2, tmp_path, "steps=3")
    [path] = tmp_path.glob("checkpoints/*")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(FramerError, match="cannot resume"):
        train_stage(1, tmp_path, "steps=3")
    assert path.exists()


@pytest.mark.parametrize("name", ["model/weights.pt", "config.yaml"])
def test_train_does_not_overwrite_user_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user data")
    with pytest.raises(FramerError, match="--overwrite"):
        train_stage(1, tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["user data"]


def test_overwrite_restarts_run_only_with_valid_config(tmp_path):
    overrides = "steps=1 data.scene_size=32 data.scene_frames=3"
    train_stage(1, tmp_path)
    assert run_train_command("stage2", tmp_path, f"{overrides} init=tiny data.path=scenes architecture.x=1 --overwrite")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000002.safetensors"]
    assert run_train_command("stage2", tmp_path, f"{overrides} init=tiny data.path=scenes --overwrite") == 0
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000001.safetensors"]


def test_best_checkpoint_is_not_exported_after_unvalidated_steps(video_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(DraftObjective, "compute_validation_losses", lambda *_: [0.1])
    overrides = f"data.path={video_directory} {FLOW_OVERRIDES}"
    assert run_train_command("draft", tmp_path, f"{overrides} steps=1 validation.every=1 validation.clips=1") == 0
    assert run_train_command("draft", tmp_path, f"{overrides} steps=2") == 0
    last_weight = load_file(tmp_path / "checkpoints/step-00000002.safetensors")["weight/head.weight"]
    assert torch.equal(load_file(tmp_path / "model/flow.safetensors")["head.weight"], last_weight)
