"""The contract that the flow and diffusion models share."""

import numpy as np
import pytest
from PIL import Image

import framer
from tests.checkpoints import make_diffusion_interpolator
from tests.scenes import compute_pixel_error, make_texture

FAST_OPTIONS = {"steps": 1, "work_size": (128, 64), "progress": False}


@pytest.fixture(params=["flow", "diffusion"])
def model(request):
    return (
        framer.load("flow")
        if request.param == "flow"
        else make_diffusion_interpolator(request.getfixturevalue("pipeline"))
    )


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (2001, 3), (333, 201), (801, 1203)])
def test_output_has_input_size_and_exact_keyframes(model, size):
    start, end = make_texture(*size, seed=1), make_texture(*size, seed=2)
    corner_to_outside = [(0, 0), (-40, 5000)]
    frames = model.interpolate(start, end, frames=3, tracks=[corner_to_outside, [np.subtract(size, 1)]], **FAST_OPTIONS)
    assert (frames.shape, frames.dtype) == ((3, size[1], size[0], 3), np.uint8)
    np.testing.assert_array_equal(frames[[0, -1]], [start, end])


def test_file_pil_and_array_inputs_give_same_frames(model, tmp_path):
    start, end = make_texture(90, 60, seed=1), make_texture(90, 60, seed=2)
    Image.fromarray(start).save(tmp_path / "start.png")
    from_files = model.interpolate(str(tmp_path / "start.png"), Image.fromarray(end), 3, **FAST_OPTIONS)
    np.testing.assert_array_equal(from_files, model.interpolate(start, end, 3, **FAST_OPTIONS))


def test_alpha_is_kept_only_if_requested_and_supported(model):
    sprite = np.zeros((40, 40, 4), np.uint8)
    sprite[10:30, 10:30] = (200, 0, 0, 255)
    assert model.interpolate(sprite, sprite, 3, **FAST_OPTIONS)[0, 0, 0].tolist() == [255, 255, 255]
    frames = model.interpolate(sprite, sprite, 3, alpha=True, **FAST_OPTIONS)
    assert frames[:, 0, 0, 3].tolist() == [0 if model.model.supports_alpha else 255] * 3


@pytest.mark.parametrize(
    "settings", [{"frames": 2}, {"frames": 3.5}, {"tracks": [[(99, 0)]]}, {"steps": 0}, {"seed": -1}]
)
def test_invalid_settings_are_rejected(model, settings):
    with pytest.raises(framer.FramerError):
        model.interpolate(make_texture(20, 20), make_texture(20, 20), **settings)


def test_diffusion_pads_input_and_restores_size(pipeline, monkeypatch):
    """The mocked decoder returns the start image, so any stretch or shift would appear in the middle frame."""
    captured = {}
    monkeypatch.setattr(pipeline, "decode", lambda *_: [[captured["image"] / 255] * 3])

    def capture_image(_, inputs):
        captured["image"] = ((inputs[0][0].permute(1, 2, 0) + 1) * 127.5).clamp(0, 255).byte().numpy()

    image = make_texture(800, 320, blob_size=80)
    with (
        pipeline.vae.encoder.register_forward_pre_hook(capture_image),
        pipeline.controlnet.controlnet_cond_embedding.register_forward_pre_hook(
            lambda _, x: captured.update(heatmap=x[0])
        ),
    ):
        frames = make_diffusion_interpolator(pipeline).interpolate(
            image, image, 3, [[(199.5, 79.5)]], detail=False, **FAST_OPTIONS
        )
    assert captured["image"].shape == (64, 128, 3)  # the image is 128x51, below 6 rows of padding
    assert divmod(captured["heatmap"][0, 0].argmax().item(), 128) == (
        18,
        31,
    )  # at a quarter of the image's width and height
    assert compute_pixel_error(frames[1], image).mean() < 5
