"""Each config key has the effect that the manual gives it. A new key fails the last test until one here covers it."""

import logging
import shutil
import threading
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framer.data import prepared_dataset
from framer.data.clip_dataset import SceneDataset
from framer.perception.vgg import VGG
from framer.training.accelerator import split_batch
from framer.training.config import TrainConfig, load_config
from framer.training.objectives.base import Preview
from framer.training.objectives.flow import BackboneObjective
from framer.training.stages import make_dataset
from framer.training.trainer import get_learning_rate
from framer.training.validation import Validator
from framer.utils import download
from framer.utils.errors import FramerError
from tests.evaluation.reference_inputs import make_synthetic_vgg_weights
from tests.scenes import make_texture
from tests.training.runs import (
    CPU,
    FLOW_OVERRIDES,
    ROOT,
    TINY_DIRECTORY,
    get_checkpoint_path,
    list_saved_steps,
    make_batch,
    make_objective_and_batch,
    make_stage_config,
)

COVERED_KEYS = {
    "stage",  # test_diffusion_stages.py, as are the next three
    "init",
    "noise.log_sigma_mean",
    "architecture",
}


def cover_keys(*keys):
    COVERED_KEYS.update(keys)
    return lambda test: test


def get_samples(tmp_path, *overrides, count=1):
    with closing(make_dataset(make_stage_config(2, tmp_path, *overrides), CPU)) as dataset:
        return [dataset.get_sample(index) for index in range(count)]


@pytest.fixture(scope="module")
def vgg_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vgg")
    save_file(make_synthetic_vgg_weights(), directory / VGG.filename)
    return directory


@pytest.fixture
def make_flow_config(video_directory):
    common_overrides = [f"data.path={video_directory}", "precision=fp32", *FLOW_OVERRIDES.split()]
    return lambda *overrides: load_config(ROOT / "configs/flow.yaml", [*common_overrides, *overrides])


@cover_keys("steps", "batch_size", "micro_batch_size", "output_dir")
def test_run_consumes_batches_in_micro_batches(tmp_path, linear_objective):
    linear_objective.train(tmp_path, "steps=3", "batch_size=6", "micro_batch_size=2")
    assert [len(call["batch"]["seed"]) for call in linear_objective.calls] == [2] * 9


@pytest.mark.parametrize(
    ("batch_size", "micro_batch_size", "process_count", "expected"),
    [(16, 16, 2, (8, 1)), (16, 2, 2, (2, 4)), (12, 4, 2, (3, 2)), (3, 2, 1, (1, 3))],
)
def test_micro_batch_is_capped_to_divide_local_batch(batch_size, micro_batch_size, process_count, expected):
    assert split_batch(TrainConfig(batch_size=batch_size, micro_batch_size=micro_batch_size), process_count) == expected


def test_batch_size_must_divide_among_processes():
    with pytest.raises(FramerError, match="batch_size=3 must be a multiple of the process count 2"):
        split_batch(TrainConfig(batch_size=3), 2)


@cover_keys("checkpoint_every", "keep_checkpoints", "keep_every")
def test_latest_and_milestone_checkpoints_are_kept(tmp_path, linear_objective):
    linear_objective.train(tmp_path, "steps=15", "checkpoint_every=2", "keep_checkpoints=3", "keep_every=5")
    assert list_saved_steps(tmp_path) == [5, 10, 12, 14, 15]
    linear_objective.train(tmp_path, "steps=20", "checkpoint_every=2", "keep_checkpoints=1")
    assert list_saved_steps(tmp_path) == [5, 10, 15, 20]


@cover_keys("ema_decay")
def test_ema_is_validated_and_exported_and_leaves_training_unchanged(tmp_path, linear_objective):
    """With a constant gradient, each step of Adam subtracts the learning rate."""
    overrides = ("steps=4", "optimizer={lr: 0.1, weight_decay: 0}", "validation={every: 2, clips: 1}")
    exported = linear_objective.train(tmp_path, *overrides, "ema_decay=0.25")
    averages = [1.0]
    for step, decay in enumerate((1 / 10, 2 / 11, 0.25, 0.25), start=1):
        averages.append(decay * averages[-1] + (1 - decay) * (1 - 0.1 * step))
    validated = [call["weight"][0, 0].item() for call in linear_objective.calls if not call["is_training"]]
    assert validated == pytest.approx([averages[2], averages[4]])
    assert exported[0, 0].item() == pytest.approx(averages[4])
    assert load_file(get_checkpoint_path(tmp_path, 4))["weight/weight"][0, 0].item() == pytest.approx(0.6)


@cover_keys("optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "optimizer.max_grad_norm")
def test_adamw_step_matches_closed_form(tmp_path, linear_objective):
    optimizer = "optimizer={lr: 0.1, weight_decay: 0.5, betas: [0.6, 0.7], max_grad_norm: 2.5}"
    weights = linear_objective.train(tmp_path, "steps=1", optimizer)
    state = load_file(get_checkpoint_path(tmp_path, 1))
    clipped_gradient = torch.tensor([[1.5, 2.0]])
    torch.testing.assert_close(weights, torch.full((1, 2), 1 - 0.1 * 0.5 - 0.1))
    torch.testing.assert_close(state["exp_avg/weight"], 0.4 * clipped_gradient)
    torch.testing.assert_close(state["exp_avg_sq/weight"], 0.3 * clipped_gradient**2)


@cover_keys("optimizer.kind")
def test_muon_steps_along_gradient_direction(tmp_path, linear_objective):
    update = 1 - linear_objective.train(tmp_path, "optimizer={kind: muon, lr: 0.1, weight_decay: 0}")
    assert (update[0, 0] / update[0, 1]).item() == pytest.approx(3 / 4, abs=0.03)  # Adam's ratio would be 1


@cover_keys("optimizer.warmup_steps", "optimizer.cosine_decay")
def test_learning_rate_has_warmup_and_cosine_decay(tmp_path, linear_objective):
    weights = linear_objective.train(tmp_path, "steps=5", "optimizer={lr: 0.1, warmup_steps: 3, weight_decay: 0}")
    assert weights[0, 0].item() == pytest.approx(1 - 0.1 * (0.25 + 0.5 + 0.75 + 1 + 1))
    config = make_stage_config(1, tmp_path, "steps=100", "optimizer={lr: 1.0, cosine_decay: true}")
    assert [get_learning_rate(config, step) for step in (0, 50)] == pytest.approx([1, 0.5])


@cover_keys("precision")
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_precision_sets_dtype_of_activations(tmp_path, linear_objective, precision, dtype, caplog):
    dtypes = set()
    with (
        caplog.at_level(logging.INFO, "framer"),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: dtypes.add(tensor.dtype) or tensor, lambda x: x),
    ):
        linear_objective.train(tmp_path, f"precision={precision}")
    assert dtypes - {torch.float32} == {getattr(torch, dtype)} - {torch.float32}
    assert f"precision: {precision}" in caplog.messages[0]


@cover_keys("log_with", "log_every", "validation.every", "validation.clips")
def test_logging_and_validation_intervals(tmp_path, linear_objective):
    overrides = ("steps=5", "log_every=2", "validation={every: 3, clips: 2}")
    linear_objective.train(tmp_path / "none", *overrides)
    assert not (tmp_path / "none/logs").exists()
    linear_objective.train(tmp_path, *overrides, "log_with=tensorboard")
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [2, 4, 5]
    assert [event.step for event in events.Scalars("validation_loss")] == [3, 5]
    assert len(list(tmp_path.glob("validation/*.gif"))) == 2 * 2


@cover_keys("validation.steps")
def test_validation_steps_set_number_of_denoising_steps(tmp_path):
    objective, batch = make_objective_and_batch(make_stage_config(1, tmp_path, "validation.steps=2"), 1)
    calls = []
    objective.network.unet.register_forward_hook(lambda *_: calls.append(None))
    objective.render_previews([batch])
    assert len(calls) == 2


@cover_keys("validation.lpips", "validation.weights")
def test_lpips_uses_local_weights_and_is_skipped_without_any(tmp_path, vgg_directory, monkeypatch, caplog):
    def fail_download(*_):
        raise download.DownloadError("no network")

    def score(prediction, *overrides):
        config = make_stage_config(1, tmp_path, *overrides)
        validator = Validator(config, SceneDataset(config), None, SimpleNamespace(device=torch.device("cpu:0")))
        return validator.score_preview(Preview(clip, prediction, np.zeros((3, 0, 2)))).get("lpips")

    monkeypatch.setattr(download, "fetch_file", fail_download)
    clip = np.stack([make_texture(32, 32, seed) for seed in range(3)])
    overrides = ("validation.lpips=true", f"validation.weights={vgg_directory}")
    assert score(clip[:, ::-1].copy(), *overrides) > score(clip, *overrides) == 0
    assert score(clip, *overrides, "validation.lpips=false") is None
    assert score(clip, "validation.lpips=true") is None
    assert "validating without LPIPS" in caplog.text


@cover_keys("seed")
def test_seed_determines_samples(tmp_path):
    first, repeated, other = (get_samples(tmp_path, f"seed={seed}")[0] for seed in (1, 1, 2))
    assert all(np.array_equal(first[key], repeated[key], equal_nan=True) for key in first)
    assert not np.array_equal(first["frames"], other["frames"])
    assert first["seed"] % 2**32 != other["seed"] % 2**32  # torch's CPU generator uses the low 32 bits


@cover_keys("base")
def test_base_supplies_encoders(tmp_path):
    base_directory = shutil.copytree(TINY_DIRECTORY, tmp_path / "base")
    weights_path = next(base_directory.glob("vae/*.safetensors"))
    save_file({name: torch.zeros_like(tensor) for name, tensor in load_file(weights_path).items()}, weights_path)
    objective, _ = make_objective_and_batch(make_stage_config(1, tmp_path, f"base={base_directory}"), 1)
    assert not any(weight.any() for weight in objective.encoders.vae.parameters())


@cover_keys("gradient_checkpointing")
def test_gradient_checkpointing_saves_fewer_activations_for_same_gradients(tmp_path):
    gradients, saved_sizes = [], []
    for enabled in ("true", "false"):
        objective, batch = make_objective_and_batch(make_stage_config(2, tmp_path, f"gradient_checkpointing={enabled}"))
        saved_sizes.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes[-1].append(x.numel()) or x, lambda x: x):
            loss = objective.compute_loss(objective.network, batch)
        loss.backward()
        gradients.append(objective.network.controlnet.conv_in.weight.grad)
    torch.testing.assert_close(*gradients)
    assert 2 * sum(saved_sizes[0]) < sum(saved_sizes[1])


@cover_keys("noise.log_sigma_std", "noise.dropout")
def test_noise_keys_set_distribution_of_network_inputs(tmp_path, prepared_directory):
    noise = "noise={log_sigma_mean: 1, log_sigma_std: 0.5, dropout: 0.3}"
    objective, batch = make_objective_and_batch(
        make_stage_config(1, tmp_path, noise, f"data.path={prepared_directory}"), 300
    )
    recorded = {}

    def record_inputs(scaled_latents, timestep, conditioning, *_):
        recorded.update(log_sigma=4 * timestep, latents=conditioning.keyframe_latents)
        return scaled_latents

    objective.compute_loss(record_inputs, batch)
    assert (recorded["log_sigma"].mean().item(), recorded["log_sigma"].std().item()) == pytest.approx((1, 0.5), abs=0.1)
    assert recorded["latents"].flatten(1).any(1).float().mean().item() == pytest.approx(1 - 2 * 0.3, abs=0.1)


@cover_keys("adapter.rank", "adapter.convolutions", "adapter.teacher_steps", "adapter.guidance")
@pytest.mark.parametrize(("rank", "convolutions", "teacher_steps", "guidance"), [(2, False, 1, 1), (3, True, 2, 3)])
def test_adapter_keys_set_layers_and_teacher_passes(tmp_path, rank, convolutions, teacher_steps, guidance):
    adapter = {"rank": rank, "convolutions": convolutions, "teacher_steps": teacher_steps, "guidance": guidance}
    objective, batch = make_objective_and_batch(
        make_stage_config(1, tmp_path, "stage=distill", f"adapter={adapter}"), 1
    )
    factors = [weight for name, weight in objective.network.named_parameters() if ".lora_A." in name]
    assert {len(factor) for factor in factors} == {rank}
    assert any(factor.ndim > 2 for factor in factors) == convolutions
    batch_sizes = []
    objective.compute_loss(lambda latents, *_: batch_sizes.append(len(latents)) or latents, batch)
    assert batch_sizes == [2 if guidance > 1 else 1] * teacher_steps + [1]


@cover_keys("data.scene_size", "data.scene_frames", "data.scene_look", "data.scene_count", "data.max_tracks")
def test_scene_keys_set_samples(tmp_path):
    [sample] = get_samples(tmp_path, "data.scene_size=48", "data.scene_frames=5", "data.max_tracks=2")
    assert (sample["frames"].shape, sample["tracks"].shape) == ((5, 48, 48, 3), (5, 2, 2))
    plain, swapped = (get_samples(tmp_path, f"data.scene_look={look}")[0]["frames"] for look in ("plain", "swapped"))
    assert not np.array_equal(plain, swapped)
    first, second, _, _, fifth = (sample["latents"] for sample in get_samples(tmp_path, "data.scene_count=2", count=5))
    assert np.array_equal(first, fifth)
    assert not np.array_equal(first, second)


@cover_keys("data.path", "data.cache", "data.flip")
def test_cache_and_flip_select_stored_latents(tmp_path, prepared_directory):
    for flip, variant_count in ((False, 4), (True, 8)):
        samples = get_samples(tmp_path, f"data.path={prepared_directory}", f"data.flip={flip}", count=60)
        assert len({sample["latents"].tobytes() for sample in samples}) == variant_count


@cover_keys("data.videos", "data.timeout")
def test_uncached_clips_are_decoded_from_video_directory_with_timeout(tmp_path, prepared_directory, monkeypatch):
    calls = []

    def make_decoder(timeout):
        def read_frames(function, path, *_):
            calls.append((path.parent, timeout))
            return np.zeros((3, 64, 64, 3), np.uint8)

        return SimpleNamespace(call=read_frames, close=lambda: None)

    monkeypatch.setattr(prepared_dataset, "SubprocessWorker", make_decoder)
    overrides = (f"data.path={prepared_directory}", "data.cache=false", f"data.videos={tmp_path}", "data.timeout=7")
    assert "frames" in get_samples(tmp_path, *overrides)[0]
    assert calls == [(tmp_path, 7)]


@cover_keys("data.workers")
def test_workers_load_samples_concurrently(tmp_path):
    barrier = threading.Barrier(3, timeout=60)
    dataset = SceneDataset(make_stage_config(1, tmp_path, "data.workers=3"))
    dataset.get_sample = lambda index: {"arrival": np.array(barrier.wait() if index < 3 else -1)}
    with closing(dataset.iterate_batches(range(100), 3, CPU)) as batches:
        assert sorted(next(batches)["arrival"].tolist()) == [0, 1, 2]


@cover_keys("flow.crop", "flow.generated", "flow.guided", "flow.index", "flow.iterations")
def test_flow_keys_set_triplets(make_flow_config):
    def get_batch(*overrides):
        return make_batch(make_dataset(make_flow_config(*overrides), CPU), range(3))

    real, synthetic = get_batch(), get_batch("flow.generated=1", "flow.crop=96", "flow.iterations=2")
    assert (real["frames"].shape[1:], synthetic["frames"].shape[1:]) == ((3, 3, 64, 64), (4, 3, 96, 96))
    assert real["flows"].isnan().all()  # only synthetic scenes have ground-truth flows
    assert synthetic["flows"].isfinite().any()
    assert real["initial_flow"].any()
    for index, is_uniform in (("time", True), ("distance", False)):
        batch = get_batch("flow.guided=false", f"flow.index={index}")
        assert not batch["initial_flow"].any()
        assert all(len(distances.unique()) == 1 for distances in batch["distances"]) == is_uniform


@cover_keys("flow.photos")
def test_photos_are_textures_of_synthetic_scenes(make_flow_config, tmp_path):
    for name in ("training.png", "validation.png"):
        Image.new("RGB", (80, 70), "red").save(tmp_path / name)
    pool = make_dataset(make_flow_config(f"flow.photos={tmp_path}"), CPU).shot_pool
    assert all(any(photo.shape == (70, 80, 3) for photo in split) for split in pool.photos)


@cover_keys("flow.window", "flow.crops_per_pair")
@pytest.mark.parametrize(("window", "crops_per_pair"), [(1, 4), (6, 2)])
def test_shuffle_buffer_reuses_recent_samples(make_flow_config, monkeypatch, window, crops_per_pair):
    monkeypatch.setattr("framer.data.triplet_dataset.augment_batch", lambda batch, *_, **__: batch)
    dataset = make_dataset(make_flow_config(f"flow.window={window}", f"flow.crops_per_pair={crops_per_pair}"), CPU)
    dataset.get_sample = lambda index: {"index": np.array(index)}
    with closing(dataset.iterate_batches(range(1000), 1, CPU)) as batches:
        ages = {draw // crops_per_pair - int(batch["index"]) for draw, batch in enumerate(islice(batches, 100))}
    assert ages == set(range(window))


@cover_keys("flow.sharpness", "flow.weights")
def test_sharpness_scales_perceptual_loss(make_flow_config, vgg_directory):
    config = make_flow_config("init=flow", f"flow.weights={vgg_directory}")
    batch = make_batch(make_dataset(config, CPU), [0])
    objectives = (BackboneObjective(replace(config, flow=replace(config.flow, sharpness=x)), CPU) for x in (0, 1, 3))
    pixel_loss, single, triple = (objective.compute_validation_losses([batch])[0] for objective in objectives)
    assert single > pixel_loss
    assert triple - pixel_loss == pytest.approx(3 * (single - pixel_loss), rel=1e-3)


def test_every_key_is_covered():
    keys = set()
    for key, value in asdict(TrainConfig()).items():
        keys |= {f"{key}.{subkey}" for subkey in value} if isinstance(value, dict) and value else {key}
    assert keys == COVERED_KEYS
