"""Restoring the keyframes' detail and color in generated frames."""

import cv2
import numpy as np
import pytest

from framer.diffusion.base_model import SampledClip
from framer.diffusion.svd.base_model import SvdModel
from framer.flow.detail import DetailRestorer
from framer.media.resizing import ResizeTransform
from tests.checkpoints import make_diffusion_interpolator
from tests.scenes import compute_pixel_error, compute_radial_distance, locate_template, make_texture, paste_disc

PANORAMA = make_texture(440, 240, blob_size=16) // 2 + make_texture(440, 240, seed=1, blob_size=2) // 4 + 30
START, GROUND_TRUTH, END = (np.ascontiguousarray(PANORAMA[:, left : left + 400]) for left in (0, 15, 40))
GENERATED_SIZE = (200, 120)


def simulate_vae(frame):
    """Downsample `frame`, and add texture noise and a color cast."""
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 8, (120, 200, 3)), (0, 0), 0.7)
    downsampled = cv2.resize(frame, GENERATED_SIZE, interpolation=cv2.INTER_AREA)
    return np.rint(downsampled + noise + (8, 0, -6)).astype(np.uint8)


@pytest.mark.parametrize("value_scale", [np.uint8(1), np.uint16(257)])
def test_restorer_recovers_detail_and_color(value_scale):
    generated = simulate_vae(GROUND_TRUTH)
    restored = DetailRestorer(START * value_scale, END * value_scale, GENERATED_SIZE).restore_frame(generated, 0.375)
    assert restored.dtype == value_scale.dtype
    upsampled = cv2.resize(generated, (400, 240), interpolation=cv2.INTER_LANCZOS4)
    assert np.std(restored / value_scale - GROUND_TRUTH) < np.std(upsampled - GROUND_TRUTH.astype(float)) / 2
    np.testing.assert_allclose((restored / value_scale).mean((0, 1)), GROUND_TRUTH.mean((0, 1)), atol=1)


def test_restorer_preserves_content_absent_from_keyframes():
    expected = paste_disc(GROUND_TRUTH, (200, 120), np.full((21, 21, 3), (240, 20, 20), np.uint8))
    restored = DetailRestorer(START, END, GENERATED_SIZE).restore_frame(simulate_vae(expected), 0.375)
    disc_mask = compute_radial_distance((200, 120), expected.shape) < 7
    assert compute_pixel_error(restored, expected)[disc_mask].mean() < 15


def test_restorer_interpolates_exposure_change():
    generated = simulate_vae(np.uint8(0.75 * GROUND_TRUTH))
    restored = DetailRestorer(START, END // 2, GENERATED_SIZE).restore_frame(generated, 0.5)
    assert restored.mean() == pytest.approx(0.75 * GROUND_TRUTH.mean(), abs=1.5)


def test_diffusion_model_interpolates_beyond_its_native_frame_count(pipeline, monkeypatch):
    texture = make_texture(61, 61, seed=2, blob_size=10)
    requested_frame_counts = []

    def get_position(time):
        return np.rint([70 + 260 * time, 170 - 100 * np.sin(np.pi * time)])

    def render_frame(time):
        return paste_disc(START, get_position(time), texture)

    def sample_clip(self, request, options):
        requested_frame_counts.append(request.frame_count)
        to_canvas = ResizeTransform.from_padding((400, 240), request.size).transform_image
        frames = [to_canvas(render_frame(time)) for time in np.linspace(0, 1, request.frame_count)]
        return SampledClip(np.stack(frames) / 255)

    monkeypatch.setattr(SvdModel, "sample_clip", sample_clip)
    frames = make_diffusion_interpolator(pipeline).interpolate(
        render_frame(0), render_frame(1), 20, work_size=(400, 240)
    )
    assert requested_frame_counts == [14]
    positions = [locate_template(frame, texture) for frame in frames]
    np.testing.assert_allclose(positions, [get_position(time) for time in np.linspace(0, 1, 20)], atol=2)
