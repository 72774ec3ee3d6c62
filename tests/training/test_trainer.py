"""The training loop: distributed runs, signals, non-finite steps, mixed precision and logging."""

import os
import signal
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framer.training import metrics_logger, trainer
from framer.training.checkpoints import read_checkpoint_metadata
from framer.training.objectives.diffusion import DiffusionObjective
from framer.utils.devices import resolve_training_dtype
from framer.utils.errors import FramerError
from tests.training.processes import start_processes, wait_for_processes
from tests.training.runs import (
    COMMON_OVERRIDES,
    FLOW_OVERRIDES,
    TINY_DIRECTORY,
    find_changed_keys,
    get_checkpoint_path,
    list_saved_steps,
    load_model_weights,
    make_train_arguments,
    run_train_command,
    train_stage,
)


def wait_for_checkpoint(output_directory, process):
    while not list_saved_steps(output_directory):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def compute_l1_distance(weights, other_weights):
    return sum((weights[key] - other_weights[key]).abs().sum() for key in other_weights)


def assert_updates_close(expected, actual):
    """Compare in aggregate: Adam amplifies the rounding error of a near-zero gradient to a full step."""
    update_size = compute_l1_distance(expected, load_model_weights(TINY_DIRECTORY))
    assert compute_l1_distance(expected, actual) < 0.002 * update_size


def test_ddp_matches_single_process_at_same_batch_size(tmp_path):
    overrides = ["batch_size=4", "steps=3", "ema_decay=0.9", "validation={every: 3, clips: 3, steps: 1}"]
    processes = start_processes(["scripts/train.py", *make_train_arguments(2, tmp_path / "ddp", *overrides)], 2)
    expected = train_stage(2, tmp_path / "single", *overrides, "micro_batch_size=4", "validation.every=0")
    wait_for_processes(processes)
    assert_updates_close(expected, load_model_weights(tmp_path / "ddp/model"))
    assert len(list(tmp_path.glob("ddp/validation/*.gif"))) == 3


def test_tiny_stage_1_trains_on_two_processes_and_logs_setup_first(tmp_path):
    overrides = "steps=1 precision=fp32 log_with=none validation.every=0 data.scene_size=16 data.scene_frames=3"
    command = ["-m", "framer", "train", "tiny/stage1", f"output_dir={tmp_path}", *overrides.split()]
    main_log, _ = wait_for_processes(start_processes(command, 2))
    assert next(line for line in main_log.splitlines() if line.startswith("framer: ")) == (
        "framer: processes: 2, strategy: DDP, devices: 2 x cpu, precision: fp32, effective batch size: 16 "
        "(micro-batch size: 8, accumulation steps: 1)"
    )
    assert read_checkpoint_metadata(get_checkpoint_path(tmp_path, 1))["progress"]["samples"] == 16


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.slow
def test_fsdp_with_ema_and_validation_resumes_and_matches_single_process(tmp_path, stage):
    """One process trains the first step, so FSDP has to shard that checkpoint. It validates between the others."""
    overrides = ("steps=3", "ema_decay=0.9")
    train_stage(stage, tmp_path / "fsdp", *overrides, "steps=1")
    arguments = make_train_arguments(stage, tmp_path / "fsdp", *overrides, "validation={every: 2, clips: 1, steps: 1}")
    processes = start_processes(["-m", "tests.training.fsdp_on_cpu", *arguments], 2)
    expected = train_stage(stage, tmp_path / "single", *overrides)
    assert "strategy: FSDP" in wait_for_processes(processes)[0]
    assert any((tmp_path / "fsdp/validation").iterdir())
    assert_updates_close(expected, load_model_weights(tmp_path / "fsdp/model"))


@pytest.mark.slow
def test_trainer_resumes_to_identical_weights_after_sigkill(tmp_path):
    overrides = ["steps=5", "checkpoint_every=1", "batch_size=1", "optimizer={cosine_decay: true, warmup_steps: 3}"]
    killed_directory = tmp_path / "killed"
    [process] = start_processes(["scripts/train.py", *make_train_arguments(2, killed_directory, *overrides)])
    wait_for_checkpoint(killed_directory, process)
    process.kill()
    process.communicate()
    assert list_saved_steps(killed_directory)[-1] < 5

    expected = train_stage(2, tmp_path / "uninterrupted", *overrides)
    assert not find_changed_keys(expected, train_stage(2, killed_directory, *overrides))
    assert list_saved_steps(killed_directory) == [3, 4, 5]


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_sigterm_to_process_group_saves_checkpoint_with_loader_workers(video_directory, tmp_path):
    overrides = f"{COMMON_OVERRIDES} {FLOW_OVERRIDES} data.path={video_directory} output_dir={tmp_path}"
    command = ["-m", "framer", "train", "flow", *overrides.split(), "data.workers=2", "log_every=1"]
    [process] = start_processes(command)
    while "step 2/" not in process.read_stderr():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGTERM)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 130, stderr
    assert len(list_saved_steps(tmp_path)) == 1


def test_sigterm_saves_checkpoint(tmp_path, monkeypatch):
    compute_loss = DiffusionObjective.compute_loss

    def compute_loss_after_sigterm(*args):
        signal.raise_signal(signal.SIGTERM)
        return compute_loss(*args)

    monkeypatch.setattr(DiffusionObjective, "compute_loss", compute_loss_after_sigterm)
    with pytest.raises(KeyboardInterrupt):
        train_stage(1, tmp_path, "steps=100")
    assert list_saved_steps(tmp_path) == [1]
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "corrupt_loss",
    [lambda loss: loss * torch.nan, lambda loss: loss + torch.inf, lambda loss: (0 * loss).sqrt()],
    ids=["nan_loss", "infinite_loss", "nan_gradient"],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_non_finite_step_leaves_weights_unchanged(tmp_path, monkeypatch, linear_objective, corrupt_loss, precision):
    compute_loss = linear_objective.compute_loss
    monkeypatch.setattr(linear_objective, "compute_loss", lambda *args: corrupt_loss(compute_loss(*args)))
    weights = linear_objective.train(tmp_path, f"precision={precision}")
    assert torch.equal(weights, torch.ones(1, 2))
    scaler_state = read_checkpoint_metadata(get_checkpoint_path(tmp_path, 2))["scaler"]
    assert (scaler_state and scaler_state["scale"]) == {"fp32": None, "fp16": 2**16}[precision]


def test_trainer_fails_after_consecutive_non_finite_steps(tmp_path, monkeypatch, linear_objective):
    compute_loss = linear_objective.compute_loss
    monkeypatch.setattr(linear_objective, "compute_loss", lambda *args: compute_loss(*args) * torch.nan)
    with pytest.raises(FramerError, match="not been finite for 20 steps"):
        linear_objective.train(tmp_path, "steps=50")


@pytest.mark.parametrize(
    ("capability", "name", "expected"),
    [((7, 0), "Tesla V100", torch.float16), ((7, 5), "GTX 1660", torch.float32), ((8, 0), "A100", torch.bfloat16)],
)
def test_auto_precision_avoids_emulated_bfloat16(mock_gpus, capability, name, expected):
    mock_gpus(1, capability=capability, name=name)
    assert resolve_training_dtype(torch.device("cuda")) == expected


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("loss_factor", [1e-8, 1e3], ids=["underflow", "overflow"])
def test_float16_scales_gradients_without_losing_steps(tmp_path, monkeypatch, linear_objective, loss_factor, kind):
    """Unscaled, a gradient of 1e-8 is zero in float16. At the initial scale of 65536, one of 1e3 is infinite."""
    monkeypatch.setattr(linear_objective, "loss_factor", loss_factor)
    overrides = (f"optimizer.kind={kind}", "optimizer.lr=0.1", "optimizer.weight_decay=0")
    expected = linear_objective.train(tmp_path / "fp32", *overrides)
    linear_objective.train(tmp_path / "fp16", *overrides, "precision=fp16", "steps=1")
    actual = linear_objective.train(tmp_path / "fp16", *overrides, "precision=fp16")
    assert expected.max() < 0.99
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
    scaler_state = read_checkpoint_metadata(get_checkpoint_path(tmp_path / "fp16", 2))["scaler"]
    assert scaler_state["_growth_tracker"] == 2  # restored from the first step
    assert (scaler_state["scale"] < 2**16) == (loss_factor > 1)


def test_stage_2_trains_in_float16(tmp_path):
    after = train_stage(2, tmp_path, "steps=1", "batch_size=1", "data.scene_size=16", "precision=fp16")
    assert "controlnet.conv_in.weight" in find_changed_keys(load_model_weights(TINY_DIRECTORY), after)
    assert all(tensor.isfinite().all() for tensor in after.values())


def test_tensorboard_receives_scalars_and_videos(tmp_path):
    overrides = ("steps=1", "batch_size=1", "validation={every: 1, clips: 1, steps: 1}")
    train_stage(2, tmp_path, "log_with=tensorboard", *overrides)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    validation_tags = {"validation_loss", "validation_psnr", "validation_track_error"}
    assert set(events.Tags()["scalars"]) == {"loss", "grad_norm", "lr", "clips_per_second", *validation_tags}
    assert events.Images("validation/0")[0].encoded_image_string.startswith(b"GIF")


def test_throughput_excludes_validation(tmp_path, monkeypatch, linear_objective):
    clock = SimpleNamespace(seconds=0.0)
    compute_loss = linear_objective.compute_loss

    def compute_loss_in_one_second(*args):
        clock.seconds += 1 if torch.is_grad_enabled() else 100
        return compute_loss(*args)

    monkeypatch.setattr(linear_objective, "compute_loss", compute_loss_in_one_second)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    overrides = ("steps=4", "micro_batch_size=2", "log_with=tensorboard", "log_every=2", "validation.every=1")
    linear_objective.train(tmp_path, *overrides)
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.value for event in events.Scalars("clips_per_second")] == [2, 2]


def test_overwrite_removes_logs_of_previous_run(tmp_path, linear_objective):
    overrides = ("log_with=tensorboard", "log_every=1", "validation={every: 1, clips: 1}")
    linear_objective.train(tmp_path, *overrides, "steps=3")
    linear_objective.train(tmp_path, *overrides, "steps=1", "seed=1", overwrite=True)
    assert [event.step for event in EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("loss")] == [1]
    assert [path.name for path in tmp_path.glob("validation/*")] == ["step-00000001-0.gif"]


def test_wandb_run_id_is_kept_on_resume_and_new_after_overwrite(tmp_path, monkeypatch, linear_objective):
    init_trackers = Mock()
    monkeypatch.setattr(metrics_logger, "require_module", Mock())
    monkeypatch.setattr(metrics_logger.Accelerator, "init_trackers", init_trackers)
    for overrides, overwrite in (("steps=1", False), ("steps=2", False), ("seed=1", True)):
        linear_objective.train(tmp_path, "log_with=wandb", overrides, overwrite=overwrite)
    first_id, resumed_id, restarted_id = (call.args[2]["wandb"]["id"] for call in init_trackers.call_args_list)
    assert first_id == resumed_id != restarted_id


@pytest.mark.parametrize(
    ("config_name", "overrides", "message"),
    [
        ("tiny/stage1", "architecture.controlnet.bogus=1", "architecture.controlnet.bogus is not a key"),
        ("tiny/stage1", "architecture.controlnet.conditioning_channels=4", "conditioning_channels=4 cannot be applied"),
        ("tiny/stage1", "architecture.unet.layers_per_blok=2", "layers_per_blok"),
        ("tiny/stage1", "architecture.unet.block_out_channels=[64]", "is invalid"),
        ("tiny/stage1", "init=tiny architecture.unet.layers_per_block=2", "with init=tiny it is 1"),
        ("tiny/stage2", "init=tiny architecture.vae.layers_per_block=2", "architecture.vae is not a key"),
        ("tiny/autoencoder", "architecture.image_encoder.hiden_size=8", "image_encoder.hiden_size is not a key"),
        ("finetune", "architecture.depth=9", "architecture.depth=9 cannot be applied"),
        ("flow", "architecture.iterations=2", "architecture.iterations is not a key"),
        ("draft", "architecture.depth=2", "it takes none"),
    ],
)
def test_unused_architecture_key_is_rejected(video_directory, tmp_path, capsys, config_name, overrides, message):
    if not config_name.startswith("tiny"):
        overrides += f" {FLOW_OVERRIDES} data.path={video_directory}"
    assert run_train_command(config_name, tmp_path / "run", f"steps=1 {overrides}") == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()
