"""The stages "wan-lora" and "wan-autoencoder"."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import framer
from framer.cli.main import main
from framer.diffusion import text_encoding
from framer.diffusion.base_model import ClipRequest
from framer.diffusion.video_settings import VideoOptions
from framer.diffusion.wan.vace import WanVace
from framer.training.config import load_config
from framer.training.trainer import train
from tests.training.runs import ROOT, make_objective_and_batch, make_panning_clip, save_video
from tests.video_checkpoints import make_vace_pipeline

SMALL_RUN = ["steps=1", "batch_size=1", "micro_batch_size=1", "precision=fp32", "log_with=none", "validation.every=0"]
SMALL_SCENES = ["data.path=scenes", "data.scene_size=16", "data.scene_frames=5", "data.workers=1"]
START, END = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def isolate_prompt_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoding, "user_cache_path", lambda _: tmp_path / "user_cache")


@pytest.fixture(scope="module")
def vace_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vace")
    make_vace_pipeline().save_pretrained(directory)
    return directory


def make_config(name, output_directory, *overrides):
    return load_config(ROOT / f"configs/{name}.yaml", [*SMALL_RUN, f"output_dir={output_directory}", *overrides])


def test_loss_is_velocity_error_and_context_equals_that_of_sampling(vace_directory, tmp_path):
    config = make_config("wan-lora", tmp_path, f"init={vace_directory}", *SMALL_SCENES)
    objective, batch = make_objective_and_batch(config)
    latents = batch["latents"].float()

    def predict_velocity_plus_half(hidden_states, timestep, **_):
        sigma = timestep.view(-1, 1, 1, 1, 1) / 1000
        noise = (hidden_states - (1 - sigma) * latents) / sigma
        assert 0.8 < noise.std() < 1.2
        return (noise - latents + 0.5,)

    assert objective.compute_loss(predict_velocity_plus_half, batch).item() == pytest.approx(0.25, abs=1e-3)

    frames = np.stack([START, END, END, START, END])
    request = ClipRequest({0: START, 2: END, 4: END}, tracks=np.linspace([[4.0, 4.0]], [[20.0, 28.0]], 5))
    calls = []
    objective.network.register_forward_pre_hook(lambda _, __, kwargs: calls.append(kwargs), with_kwargs=True)
    objective.model.sample_clip(request, VideoOptions(steps=1, progress=False))
    _, context = objective.model.encode_training_clip(frames, request)
    torch.testing.assert_close(context, calls[0]["control_hidden_states"][0], atol=1e-4, rtol=0)


def test_adapter_trains_on_captioned_clips_with_cache_and_enables_heatmaps(vace_directory, tmp_path, monkeypatch):
    save_video(tmp_path / "videos/pan.mp4", make_panning_clip(6, seed=1))
    (tmp_path / "videos/list.csv").write_text('video,caption\npan.mp4,"a pan, leftwards"\n')
    options = f"--videos {tmp_path}/videos --tracker opencv --size 64x64 --frames 6 --interval 1".split()
    assert main(["prepare", str(tmp_path / "videos/list.csv"), "-o", str(tmp_path / "data"), *options]) == 0
    overrides = [f"init={vace_directory}", f"data.path={tmp_path}/data", "data.workers=1", "adapter.rank=2"]
    config = make_config("wan-lora", tmp_path / "run", *overrides, "optimizer.lr=0.1", "optimizer.warmup_steps=0")
    train(config)
    weights = load_file(tmp_path / "run/model/pytorch_lora_weights.safetensors")
    assert {name.split(".")[1] for name in weights} == {"vace_blocks"}

    with monkeypatch.context() as patch:
        patch.delattr(WanVace, "encode_training_clip")
        patch.delattr(text_encoding.PromptEncoder, "_run_encoder")
        objective, batch = make_objective_and_batch(config, sample_count=1)
        objective.dataset.close()
    assert batch["prompt_embeds"][0].any(-1).sum() == len("a pan, leftwards") + 1  # its bytes, and the end token

    model = framer.load(vace_directory, work_size=(32, 32), steps=1, guidance=1, detail=False, progress=False)
    adapted_frames = model.interpolate(START, END, 5, lora=tmp_path / "run/model")
    assert not np.array_equal(adapted_frames, model.interpolate(START, END, 5))
    requests = []
    make_conditioning = WanVace.make_conditioning
    monkeypatch.setattr(
        WanVace, "make_conditioning", lambda _, *args: requests.append(args) or make_conditioning(*args)
    )
    model.interpolate(START, END, 5, [[(4, 8), (28, 24)]], lora=tmp_path / "run/model")
    assert requests[0][0].draft is None
    heatmap = np.array(make_conditioning(*requests[0])["video"][1])[..., 0]
    assert np.unravel_index(heatmap.argmax(), heatmap.shape) == (12, 10)


def test_tiny_configs_train_a_loadable_model_from_random_weights(tmp_path):
    train(make_config("tiny/wan-autoencoder", tmp_path / "base", *SMALL_SCENES))
    validation = ["validation.every=1", "validation.clips=1", "validation.steps=1", "validation.lpips=false"]
    train(make_config("tiny/wan", tmp_path / "run", f"base={tmp_path}/base/model", *SMALL_SCENES, *validation))
    assert json.loads((tmp_path / "run/model/framer.json").read_text())["trained_frames"] == 5
    assert any((tmp_path / "run/validation").iterdir())
    model = framer.load(tmp_path / "run/model", steps=1, detail=False, progress=False)
    assert model.model.base_model.pipeline.transformer.proj_out.weight.any()  # it is initialized to zero
    assert model.interpolate(START, END, 5).shape == (5, 32, 32, 3)
