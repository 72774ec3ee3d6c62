"""The stages "lora" and "distill", and sampling with the adapters that they export."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import framer
from framer import FramerError, FramerPipeline
from framer.diffusion.lora import LORA_WEIGHTS_FILE, LoraWeights
from framer.diffusion.settings import MIN_SIGMA, TURBO_SIGMAS
from framer.interpolators.model_spec import ModelSpec
from framer.training.config import load_config
from framer.training.trainer import train
from tests.diffusion.helpers import compute_relative_error, sample_clip
from tests.scenes import make_texture
from tests.training.runs import ROOT, SMALL_RUN_OVERRIDES, TINY_DIRECTORY, make_objective_and_batch

KEYFRAMES = make_texture(32, 32, 0), make_texture(32, 32, 1)


def make_adapter_config(stage, output_directory, *overrides):
    all_overrides = [*SMALL_RUN_OVERRIDES, f"output_dir={output_directory}", "adapter.rank=2", *overrides]
    return load_config(ROOT / f"configs/{stage}.yaml", all_overrides)


def sample_frames(pipeline, **settings):
    return sample_clip(pipeline, *KEYFRAMES, width=32, height=32, autopilot=False, **settings).frames


@pytest.fixture(scope="module")
def adapter_directories(tmp_path_factory):
    """The directory of a trained adapter for each stage."""
    root = tmp_path_factory.mktemp("adapters")
    overrides = ["optimizer.lr=3e-2", "optimizer.warmup_steps=0", "validation={every: 2, clips: 1, steps: 1}"]
    directories = {}
    for stage in ("lora", "distill"):
        train(make_adapter_config(stage, root / stage, *overrides))
        directories[stage] = root / stage / "model"
    return directories


def test_loaded_adapter_matches_peft_and_unloads_exactly(tmp_path):
    objective, _ = make_objective_and_batch(make_adapter_config("lora", tmp_path, "adapter.convolutions=true"), 1)
    parameters = {name: weight for name, weight in objective.network.named_parameters() if weight.requires_grad}
    assert all(name.startswith("unet.") and ".lora_" in name for name in parameters)
    for weight in parameters.values():
        weight.data = (torch.randn_like(weight) / 30).half().float()
    objective.export_model({name: weight.detach() for name, weight in parameters.items()}, tmp_path)

    pipeline = FramerPipeline.from_checkpoint("tiny")
    peft_frames = sample_frames(FramerPipeline(**pipeline.components | {"unet": objective.network.unet}))
    base_frames = sample_frames(pipeline)
    pipeline.load_lora_weights(tmp_path)
    assert compute_relative_error(sample_frames(pipeline), peft_frames) < 1e-4
    assert compute_relative_error(base_frames, peft_frames) > 0.01
    pipeline.unload_lora_weights()
    assert torch.equal(sample_frames(pipeline), base_frames)


def test_lora_stage_exports_only_adapter_for_lora_option(adapter_directories):
    directory = adapter_directories["lora"]
    assert [path.name for path in directory.iterdir()] == [LORA_WEIGHTS_FILE]
    assert (directory / LORA_WEIGHTS_FILE).stat().st_size < 300_000
    model = framer.load("tiny", lora=directory, steps=2, work_size=(32, 32), detail=False)
    assert not np.array_equal(model.interpolate(*KEYFRAMES, 3), model.interpolate(*KEYFRAMES, 3, lora=None))


def test_save_pretrained_preserves_adapters(adapter_directories, tmp_path):
    pipeline = FramerPipeline.from_checkpoint("tiny")
    for directory in adapter_directories.values():
        pipeline.load_lora_weights(directory)
    pipeline.save_pretrained(tmp_path)
    reloaded_pipeline = FramerPipeline.from_checkpoint(tmp_path)
    settings = {"preset": "turbo", "num_inference_steps": None}
    assert torch.equal(sample_frames(reloaded_pipeline, **settings), sample_frames(pipeline, **settings))


def test_distilled_adapter_requires_turbo_and_takes_four_unguided_steps(adapter_directories):
    model = framer.load("tiny", lora=adapter_directories["distill"], work_size=(32, 32))
    batch_sizes = []
    with model.model.base_model.pipeline.unet.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    ):
        model.interpolate(*KEYFRAMES, 3, preset="turbo")
    assert batch_sizes == [1, 1, 1, 1]
    with pytest.raises(FramerError, match="use it with --preset turbo"):
        model.interpolate(*KEYFRAMES, 3)


def test_turbo_without_adapter_is_rejected_before_download(monkeypatch):
    monkeypatch.setattr(FramerPipeline, "from_checkpoint", None)
    with pytest.raises(FramerError, match="needs a distilled adapter"):
        framer.load("diffusion", preset="turbo")


def test_distillation_target_is_guided_teacher_estimate(tmp_path):
    """If the conditional estimate is 1 and the unconditional one is 0, the target equals the guidance scale."""
    objective, batch = make_objective_and_batch(make_adapter_config("distill", tmp_path), 8)
    adapted_layer = objective.network.unet.time_embedding.linear_1
    guidance_scales = torch.tensor([1.0, 2, 3]).view(3, 1, 1, 1)
    student_sigmas = []

    def run_stub_network(scaled_latents, timestep, conditioning, heatmap, control_scale):
        sigma = (4 * timestep).exp().view(-1, 1, 1, 1, 1)
        is_teacher = adapted_layer.disable_adapters
        if is_teacher:
            denoised = conditioning.encoder_hidden_states.flatten(1).any(1).float().view_as(sigma)
        else:
            student_sigmas.extend(sigma.flatten().tolist())
            denoised = guidance_scales + student_error * sigma / (sigma**2 + 1).sqrt()
        return (scaled_latents - denoised * (sigma**2 + 1).sqrt()) / sigma  # the inverse of the preconditioning

    for student_error in (0, 0.5):
        assert objective.compute_loss(run_stub_network, batch).item() == pytest.approx(student_error**2, abs=1e-3)
    for student_sigma in student_sigmas:
        assert any(student_sigma == pytest.approx(sigma, rel=1e-4) for sigma in TURBO_SIGMAS)
    assert min(student_sigmas) > MIN_SIGMA


def test_model_signature_depends_on_adapter_content_not_path(adapter_directories, tmp_path):
    def get_signature(directory):
        return ModelSpec("tiny", options={"lora": directory}).get_signature()

    copied_directory = shutil.copytree(adapter_directories["lora"], tmp_path / "copy")
    assert get_signature(copied_directory) == get_signature(adapter_directories["lora"])
    assert get_signature(copied_directory) != get_signature(adapter_directories["distill"])


def test_invalid_adapter_is_rejected(pipeline, adapter_directories, tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "unrelated.safetensors")
    adapter_bytes = (adapter_directories["lora"] / LORA_WEIGHTS_FILE).read_bytes()
    (tmp_path / "truncated.safetensors").write_bytes(adapter_bytes[:-9])
    LoraWeights({"conv_in": (torch.ones(2, 5), torch.ones(3, 2))}, False).write(tmp_path / "wrong_shape")
    expected_messages = {
        tmp_path / "unrelated.safetensors": "not a Framer adapter",
        tmp_path / "truncated.safetensors": "cannot load the adapter",
        TINY_DIRECTORY: "cannot load the adapter",
        tmp_path / "wrong_shape": "trained on another model",
    }
    for path, message in expected_messages.items():
        with pytest.raises(FramerError, match=message):
            pipeline.load_lora_weights(path)
    with pytest.raises(FramerError, match="does not exist"):
        framer.load("tiny", lora=tmp_path / "missing")


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["lora", "distill"])
def test_adapter_trains_on_gpu_in_bf16(tmp_path, stage):
    train(make_adapter_config(stage, tmp_path, "precision=bf16"))
    up_weights = torch.cat([up.flatten() for _, up in LoraWeights.read(tmp_path / "model").factors.values()])
    assert up_weights.any()
    assert up_weights.isfinite().all()
