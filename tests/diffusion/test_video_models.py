"""Wan and LTX, against diffusers' own pipelines with the same random weights."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition
from PIL import Image
from safetensors.torch import save_file

import framer
from framer.cli.main import main
from framer.control.controls import MotionControl
from framer.diffusion import text_encoding
from framer.diffusion.base_model import ClipRequest
from framer.diffusion.dual_clock import Draft
from framer.diffusion.flow_matching import to_video
from framer.diffusion.memory_plan import plan_memory
from framer.interpolators import registry
from framer.interpolators.clip_conditions import draw_object_masks
from framer.interpolators.clip_diffusion import plan_clips
from framer.interpolators.interface import KeyframeInterval
from tests.scenes import make_texture, paste_disc
from tests.video_checkpoints import make_first_last_frame_pipeline, make_ltx_pipeline, make_vace_pipeline

START, MIDDLE, END = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
PROMPTS = {"prompt": "a  red &amp; round ball", "negative_prompt": "blur"}
OPTIONS = {"work_size": (32, 32), "steps": 3, "seed": 5, "detail": False, "progress": False, "dtype": "float32"}
PIPELINES = {"vace": make_vace_pipeline, "flf": make_first_last_frame_pipeline, "ltx": make_ltx_pipeline}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """For each pipeline class: the stock pipeline, its directory, and the model that Framer loads from it."""
    root = tmp_path_factory.mktemp("video_models")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(text_encoding, "user_cache_path", lambda _: root / "cache")
        results = {}
        for name, make_pipeline in PIPELINES.items():
            stock = make_pipeline()
            stock.set_progress_bar_config(disable=True)
            stock.save_pretrained(root / name)
            results[name] = SimpleNamespace(stock=stock, path=root / name, model=framer.load(root / name, **OPTIONS))
        yield results


def make_stock_conditioning(name, keyframes):
    images = {index: Image.fromarray(keyframe) for index, keyframe in keyframes.items()}
    if name == "flf":
        return {"image": images[0], "last_image": images[8]}
    if name == "ltx":
        return {"conditions": [LTXVideoCondition(image=image, frame_index=index) for index, image in images.items()]}
    return {
        "video": [images.get(index, Image.new("RGB", (32, 32), (128, 128, 128))) for index in range(9)],
        "mask": [Image.new("L", (32, 32), 0 if index in images else 255) for index in range(9)],
    }


def record_calls(module):
    """Return the list that receives the keyword arguments of each call of `module`, and the hook's handle."""
    calls = []
    return calls, module.register_forward_pre_hook(lambda _, __, kwargs: calls.append(kwargs), with_kwargs=True)


@pytest.mark.parametrize(
    ("name", "keyframes"),
    [
        ("vace", {0: START, 8: END}),
        ("vace", {0: START, 4: MIDDLE, 8: END}),
        ("flf", {0: START, 8: END}),
        ("ltx", {0: START, 4: MIDDLE, 8: END}),
    ],
    ids=["vace", "vace-middle", "flf", "ltx-middle"],
)
def test_frames_and_conditioning_equal_stock_pipeline(checkpoints, name, keyframes):
    checkpoint = checkpoints[name]
    expected_calls, stock_hook = record_calls(checkpoint.stock.transformer)
    calls, hook = record_calls(checkpoint.model.model.base_model.pipeline.transformer)
    with stock_hook, hook:
        expected = checkpoint.stock(
            **PROMPTS,
            **make_stock_conditioning(name, keyframes),
            width=32,
            height=32,
            num_frames=9,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(5),
            output_type="np",
        ).frames[0]
        images = [keyframe.astype(np.uint16) * 257 for keyframe in keyframes.values()]
        frames = checkpoint.model.interpolate(images, frames=8 // (len(images) - 1) + 1, **PROMPTS)

    generated_indices = [index for index in range(9) if index not in keyframes]
    assert np.abs(frames[generated_indices] / 65535 - expected[generated_indices]).max() < 1e-4
    np.testing.assert_array_equal(frames[list(keyframes)], images)
    for call, expected_call in zip(calls, expected_calls, strict=True):
        for key, value in expected_call.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(call[key], value, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["vace", "ltx"])
def test_dual_clock_holds_masked_latents_on_noised_draft_until_release(checkpoints, name):
    model = checkpoints[name].model.model
    frames = np.random.default_rng(1).integers(0, 256, (9, 32, 64, 3), np.uint8)
    masks = np.zeros((9, 32, 64), bool)
    masks[..., :32] = True
    latents = {}
    options = model.with_options(steps=10, guidance=1, on_step=latents.__setitem__).options
    request = ClipRequest({0: frames[0], 8: frames[8]}, draft=Draft(frames, masks, strength=0.8, release=0.6))
    model.base_model.sample_clip(request, options)

    assert list(latents) == list(range(2, 10))
    with torch.no_grad():
        clean = model.base_model.encode_video(to_video(frames))
    sigmas = model.base_model.get_sigmas(10)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(5))
    for step, actual in latents.items():
        if name == "ltx":  # tokens, after those of the end keyframe
            actual = actual[:, 2:].transpose(1, 2).reshape(clean.shape)
        noised_draft = (1 - sigmas[step + 1]) * clean + sigmas[step + 1] * noise
        inside, outside = (actual - noised_draft)[:, :, 1:].abs().chunk(2, dim=-1)
        assert (inside.max() < 1e-4) == (step < 6)
        assert outside.max() > 1e-3


def test_object_masks_follow_drag_only_in_its_interval():
    background = make_texture(96, 64, seed=1)
    texture = make_texture(21, 21, seed=2, blob_size=4)
    first, second, third = (partial(paste_disc, background, np.array([x, 40]), texture) for x in (20, 60, 80))
    drag = MotionControl([np.array([(20.0, 40.0), (40, 16), (60, 40)])])
    masks = draw_object_masks([KeyframeInterval(first, second, 3, drag), KeyframeInterval(second, third, 3)])
    assert masks[[0, 1, 2], [40, 16, 40], [20, 40, 60]].all()
    assert masks[1].mean() < 0.25
    assert not masks[3:].any()


def test_fast_preset_skips_blocks_and_leaves_no_state(checkpoints):
    model = checkpoints["vace"].model
    expected = model.interpolate(START, END, 5)
    calls, hook = record_calls(model.model.base_model.pipeline.transformer.vace_blocks[0].ffn)
    with hook:
        model.interpolate(START, END, 5, preset="fast", steps=None)
    # Of 18 steps, the first two, every second one and the last run: 10. Four of them are among the 6 guided steps.
    assert len(calls) == 14
    np.testing.assert_array_equal(model.interpolate(START, END, 5), expected)


def test_command_line_passes_control_video_for_any_size_and_frame_count(checkpoints, tmp_path, monkeypatch):
    (tmp_path / "depth").mkdir()
    for index in range(17):
        Image.new("L", (20, 20), 10 * index).save(tmp_path / f"depth/{index:02}.png")
    for name, image in (("a", START), ("b", END)):
        Image.fromarray(image[:27, :30]).save(tmp_path / f"{name}.png")
    pipeline_class = type(checkpoints["vace"].stock)
    preprocess_conditions = pipeline_class.preprocess_conditions
    videos = []

    def record_video(self, video, *args):
        videos.append(np.stack(video))
        return preprocess_conditions(self, video, *args)

    monkeypatch.setattr(pipeline_class, "preprocess_conditions", record_video)
    monkeypatch.chdir(tmp_path)
    options = "--frames 6 --steps 1 --work-size 32x32 --prompt ball --control depth --matcher sift"
    assert (
        main(["interpolate", "a.png", "b.png", "-o", "out", "--model", str(checkpoints["vace"].path), *options.split()])
        == 0
    )
    assert [Image.open(file).size for file in tmp_path.glob("out/*.png")] == [(30, 27)] * 6
    assert videos[0][1:-1, 16, 16, 0].tolist() == [20, 40, 60, 80, 100, 120, 140]


def test_prompt_is_encoded_once_across_loads(checkpoints, monkeypatch):
    checkpoint = checkpoints["vace"]
    expected = checkpoint.model.interpolate(START, END, 5, prompt="cached", steps=1)
    monkeypatch.delattr(text_encoding.PromptEncoder, "_run_encoder")
    model = framer.load(checkpoint.path, **OPTIONS)
    assert model.model.base_model.pipeline.text_encoder is None
    np.testing.assert_array_equal(model.interpolate(START, END, 5, prompt="cached", steps=1), expected)


def test_lora_in_original_wan_format_applies_to_one_call(checkpoints, tmp_path):
    model = checkpoints["vace"].model.model
    layers = [f"diffusion_model.blocks.{index}.self_attn.v" for index in range(2)]
    factors = {"lora_A": (2, 12), "lora_B": (12, 2)}
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{layer}.{name}.weight": torch.randn(shape, generator=generator)
        for layer in layers
        for name, shape in factors.items()
    }
    save_file(tensors, tmp_path / "style.safetensors")
    request = ClipRequest({0: START, 4: END})
    before, adapted, after = (
        model.base_model.sample_clip(request, model.with_options(lora=lora, steps=1).options).frames
        for lora in (None, tmp_path / "style.safetensors", None)
    )
    assert np.abs(adapted - before).max() > 1e-3
    np.testing.assert_array_equal(after, before)

    save_file({"unet.conv.lora_A.weight": torch.ones(1, 1)}, tmp_path / "other.safetensors")
    with pytest.raises(framer.FramerError, match=r"cannot load .*other"):
        model.base_model.sample_clip(request, model.with_options(lora=tmp_path / "other.safetensors").options)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("model_index.json", {"expand_timesteps": True}),
        ("model_index.json", {"_class_name": "CogVideoXImageToVideoPipeline"}),
        ("transformer/config.json", {"pos_embed_seq_len": None}),
    ],
)
def test_checkpoint_that_ignores_end_frame_is_refused_without_its_weights(checkpoints, tmp_path, file, change):
    shutil.copytree(checkpoints["flf"].path, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    path = tmp_path / "model" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(framer.FramerError, match="would ignore the end frame"):
        framer.load(tmp_path / "model")


@pytest.mark.parametrize("option", ["prompt", "negative_prompt"])
def test_models_without_text_encoder_refuse_prompt(option):
    with pytest.raises(framer.FramerError, match=f"takes no {option}"):
        framer.load("diffusion", **{option: "a ball"})
    with pytest.raises(framer.FramerError, match=f"takes no {option}"):
        framer.load("draft").interpolate(START, END, 3, **{option: "a ball"})


@pytest.mark.parametrize(
    ("interval_count", "frame_count", "expected"),
    [
        (1, 14, [(1, 16)]),
        (1, 200, [(1, 80)]),
        (2, 14, [(2, 14)]),
        (4, 14, [(4, 13)]),
        (7, 14, [(5, 16), (2, 14)]),
        (2, 50, [(1, 52)] * 2),
    ],
)
def test_clips_have_4n_plus_1_frames_and_at_most_81(interval_count, frame_count, expected):
    base_model = SimpleNamespace(frame_stride=4, trained_frames=81, supports_middle_keyframes=True)
    plans = plan_clips([KeyframeInterval(None, None, frame_count)] * interval_count, base_model)
    assert [(len(plan.intervals), plan.keyframe_spacing) for plan in plans] == expected


@pytest.mark.parametrize(
    ("transformer_bytes", "gpu_bytes", "offload", "is_tiled"),
    [
        (4.3e9, 24e9, "none", False),
        (4.3e9, 11.5e9, "none", True),
        (4.3e9, 7.5e9, "model", True),
        (33e9, 11.5e9, "sequential", False),
    ],
)
def test_memory_plan_at_480p(transformer_bytes, gpu_bytes, offload, is_tiled):
    plan = plan_memory([transformer_bytes, 0.5e9], gpu_bytes, host_bytes=64e9)
    assert (plan.offload, plan.max_untiled_area < 832 * 480) == (offload, is_tiled)


def test_memory_plan_refuses_weights_larger_than_host_memory():
    with pytest.raises(framer.FramerError, match=r"need 33\.5 GB"):
        plan_memory([33e9, 0.5e9], 11.5e9, host_bytes=16e9)


def test_entry_points_register_models_and_base_models(checkpoints, tmp_path, monkeypatch, caplog):
    (tmp_path / "framer_test_plugin.py").write_text(
        "from framer.diffusion.wan.vace import WanVace\n"
        "from framer.interpolators.registry import VIDEO_MODEL_TYPE, RegistryEntry\n"
        "class Custom(WanVace): pass\n"
        f"ENTRY = RegistryEntry('custom', VIDEO_MODEL_TYPE, {str(tmp_path / 'model')!r})\n"
    )
    metadata_directory = tmp_path / "framer_test_plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: framer-test-plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[framer.models]\ncustom = framer_test_plugin:ENTRY\nbroken = framer_test_plugin:MISSING\n"
        "[framer.base_models]\nCustomPipeline = framer_test_plugin:Custom\n"
    )
    shutil.copytree(checkpoints["vace"].path, tmp_path / "model")
    index_file = tmp_path / "model/model_index.json"
    index_file.write_text(index_file.read_text().replace("WanVACEPipeline", "CustomPipeline"))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        registry.register_entry_points()
        assert type(framer.load("custom").model.base_model).__name__ == "Custom"
        assert "cannot register the model broken" in caplog.text
    finally:
        registry.MODELS.pop("custom", None)
        registry.BASE_MODELS.pop("CustomPipeline", None)
