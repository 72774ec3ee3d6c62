import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from framer import FramerError, FramerPipeline
from framer.diffusion.heatmap import draw_heatmap
from framer.diffusion.settings import AutopilotSettings
from framer.perception.matching import Matches
from tests.diffusion.helpers import DRAG, END, PANORAMA, START, sample_clip


@pytest.fixture
def controlnet_calls(pipeline):
    """The (controlnet_cond, conditioning_scale) of every call to the ControlNet."""
    calls = []
    with pipeline.controlnet.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[4:])):
        yield calls


def test_autopilot_update_changes_next_controlnet_condition(pipeline, controlnet_calls):
    updated = sample_clip(pipeline)
    fixed = sample_clip(pipeline, autopilot=AutopilotSettings(update=False))
    conditions = [condition for condition, _ in controlnet_calls]
    assert torch.equal(conditions[0], conditions[3])
    assert not torch.equal(conditions[0], conditions[1])
    assert not torch.equal(conditions[1], conditions[2])
    assert torch.equal(conditions[3], conditions[5])
    assert (updated.frames - fixed.frames).abs().max() > 0.01
    reported = pipeline.controlnet.embed_heatmap(draw_heatmap(torch.from_numpy(updated.tracks), 64, 128)[None])
    assert torch.equal(reported, conditions[2])


def test_default_control_scale_is_1_for_drags_and_half_for_autopilot(pipeline, controlnet_calls):
    for settings in ({"tracks": DRAG}, {}, {"tracks": DRAG, "control_scale": 0.7}):
        sample_clip(pipeline, num_inference_steps=1, **settings)
    assert [scale for _, scale in controlnet_calls] == [1, 0.5, 0.7]


def test_small_control_scale_has_small_effect(pipeline):
    uncontrolled = sample_clip(pipeline, autopilot=False).frames
    weak_effect, full_effect = (
        (sample_clip(pipeline, tracks=DRAG, control_scale=scale).frames - uncontrolled).norm() for scale in (1e-3, 1)
    )
    assert 0 < weak_effect < full_effect / 50


@pytest.mark.parametrize("tracks", [DRAG, None])
def test_control_steps_limit_controlnet_calls(pipeline, controlnet_calls, tracks):
    call_counts = []
    sample_clip(
        pipeline,
        tracks=tracks,
        num_inference_steps=4,
        control_steps=(1, 3),
        on_step=lambda *_: call_counts.append(len(controlnet_calls)),
    )
    assert call_counts == [0, 1, 2, 2]


def test_autopilot_without_matches_warns_and_disables_control(pipeline, controlnet_calls, caplog):
    blank = np.full_like(START, 128)
    output = sample_clip(pipeline, blank, blank)
    assert "no matching points" in caplog.text
    assert controlnet_calls == []
    assert output.tracks.shape == (4, 0, 2)
    assert torch.equal(output.frames, sample_clip(pipeline, blank, blank, autopilot=False).frames)


@pytest.mark.parametrize("tracks", [DRAG, None])
def test_guidance_scale_1_skips_unconditional_branch(pipeline, tracks):
    batch_sizes = []
    with pipeline.unet.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        unguided = sample_clip(pipeline, tracks=tracks, max_guidance_scale=1).frames
        minimally_guided = sample_clip(pipeline, tracks=tracks, max_guidance_scale=1 + 1e-6).frames
    assert batch_sizes == [1, 1, 1, 2, 2, 2]
    torch.testing.assert_close(unguided, minimally_guided, atol=1e-3, rtol=0)


def test_autopilot_uses_matcher_and_falls_back_to_sift(pipeline):
    points = np.array([[(10.0, 20), (70, 40)]])
    matched, unmatched, default = (
        sample_clip(pipeline, num_inference_steps=1, matcher=matcher).tracks
        for matcher in (lambda *_: Matches(points, np.ones(1)), lambda *_: Matches(points[:0], np.ones(0)), None)
    )
    np.testing.assert_allclose(matched[[0, -1], 0], points[0])
    np.testing.assert_array_equal(unmatched, default)


@pytest.mark.parametrize(("strength", "first"), [(1, 0), (0.5, 2), (0, 3)])
def test_sdedit_starts_from_noised_draft_latents(pipeline, strength, first):
    draft, calls, steps = [PANORAMA[:, shift : shift + 128] for shift in (12, 8, 4, 0)], [], []
    with pipeline.unet.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        sample_clip(
            pipeline, draft=draft, strength=strength, num_inference_steps=4, on_step=lambda step, _: steps.append(step)
        )
    sigma = pipeline.scheduler.sigmas[first]
    pixels = torch.from_numpy(np.stack(draft)).permute(0, 3, 1, 2) / 127.5 - 1
    latents = pipeline.vae.encode(pixels).latent_dist.mode() * pipeline.vae.config.scaling_factor
    noise = calls[0][0][0, :, :4] * (sigma**2 + 1).sqrt() - latents
    assert noise.std().item() == pytest.approx(sigma.item(), rel=0.1)
    assert steps == list(range(first, 4))


def test_seed_determines_output(pipeline):
    first, again, other = (sample_clip(pipeline, seed=seed, num_inference_steps=1).frames for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)


@pytest.mark.parametrize("frames", [3, 27])
def test_pipeline_supports_other_frame_counts(pipeline, frames):
    assert sample_clip(pipeline, num_frames=frames, num_inference_steps=2).frames.shape == (1, frames, 4, 8, 16)


def test_output_types_are_consistent(pipeline):
    pil, array, tensor = (
        sample_clip(pipeline, num_inference_steps=1, output_type=output_type).frames
        for output_type in ("pil", "np", "pt")
    )
    assert isinstance(pipeline, DiffusionPipeline)
    assert array.shape == (1, 4, 64, 128, 3)
    np.testing.assert_array_equal(tensor.permute(0, 1, 3, 4, 2), array)
    np.testing.assert_array_equal(np.stack(pil[0]), (255 * array[0]).round())


def test_other_aspect_ratio_crops_images_and_transforms_tracks(pipeline):
    tall = [np.pad(image, ((20, 20), (0, 0), (0, 0))) for image in (START, END)]
    shifted_drag = np.add(DRAG, (0, 20))
    output = sample_clip(pipeline, Image.fromarray(tall[0]), tall[1], tracks=shifted_drag)
    assert torch.equal(output.frames, sample_clip(pipeline, tracks=DRAG).frames)
    np.testing.assert_allclose(output.tracks[[0, -1], 0], shifted_drag[0, [0, -1]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_frames": 2}, "frame count"),
        ({"width": 100}, "multiples of 64"),
        ({"height": None}, "multiples of 64"),
        ({"num_inference_steps": 0}, "steps"),
        ({"control_steps": (2, 2)}, "controlled steps"),
        ({"draft": [START, END]}, "num_frames=4 frames, not 2"),
        ({"preset": "turbo", "num_inference_steps": None}, "needs a distilled adapter"),
        ({"preset": "turbo"}, "distilled for 4 steps"),
        ({"output_type": "mp4"}, "output_type"),
        ({"tracks": [[(200, 3)]]}, "outside the 128x64 image"),
        ({"autopilot": AutopilotSettings(feature_block=4)}, "feature_block"),
    ],
)
def test_invalid_argument_raises_error(pipeline, settings, message):
    with pytest.raises(FramerError, match=message):
        sample_clip(pipeline, **settings)


@pytest.mark.parametrize("layer", ["unet.conv_out", "vae.decoder.conv_out"])
def test_non_finite_output_raises_error(pipeline, layer):
    network, name = layer.split(".", 1)
    module = getattr(pipeline, network).get_submodule(name)
    with (
        module.register_forward_hook(lambda *call: call[2] * torch.nan),
        pytest.raises(FramerError, match="non-finite"),
    ):
        sample_clip(pipeline, output_type="pil")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_half_precision_output_is_close_to_float32(checkpoint, pipeline, dtype, device):
    device = torch.accelerator.current_accelerator() if device == "gpu" else device
    half = FramerPipeline.from_checkpoint(checkpoint / "framer", checkpoint / "svd", dtype, device)
    settings = {"num_frames": 3, "num_inference_steps": 2, "output_type": "np"}
    assert np.abs(sample_clip(half, **settings).frames - sample_clip(pipeline, **settings).frames).mean() < 0.05
    assert half.vae.dtype == dtype
