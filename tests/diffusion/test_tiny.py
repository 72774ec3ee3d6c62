"""The shipped tiny model."""

import numpy as np
import pytest

import framer
from framer.data.disc_scenes import DiscScene


@pytest.fixture(scope="module")
def tiny_model():
    return framer.load("tiny", dtype="float32", steps=6, guidance=1, detail=False, progress=False)


def find_scene(disc_count, is_ballistic):
    scenes = (DiscScene.generate_random(np.random.default_rng(seed), (64, 64), "varied") for seed in range(999))
    return next(
        s
        for s in scenes
        if len({*map(tuple, s.colors)}) == len(s.radii) == disc_count and s.is_ballistic == is_ballistic
    )


def measure_drag_error(model, target_y, **options):
    """Return the distance in pixels between the disc in the middle frame and its drag's target, (32, `target_y`)."""
    scene = find_scene(1, is_ballistic=False)
    scene.waypoints[0] = [(12, 32), (32, target_y), (52, 32)]
    frames = model.interpolate(*scene.render_frames(2), 9, [scene.compute_tracks(9)[:, 0]], **options)
    return np.linalg.norm(scene.locate_discs(frames[4], scene.waypoints[:, 1]) - (32, target_y))


@pytest.mark.parametrize("target_y", [16, 48], ids=["over", "under"])
@pytest.mark.parametrize("options", [{}, {"preset": "turbo", "steps": None}], ids=["paper", "turbo"])
def test_tiny_follows_drag_16_pixels_off_straight_line(tiny_model, target_y, options):
    assert measure_drag_error(tiny_model, target_y, **options) < 3


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"preset": "fast"}, {"preset": "turbo"}, {"from_draft": 0.5}], ids=str)
def test_tiny_follows_drag_on_gpu_in_half_precision(options):
    assert measure_drag_error(framer.load("tiny", progress=False), 16, **options) < 4


def test_sdedit_follows_drag_without_controlnet(tiny_model):
    assert measure_drag_error(tiny_model, 16, from_draft=0.3, control_scale=0, drag_release=0) < 4


def test_dual_clock_follows_drag_from_noise_level_at_which_sdedit_does_not(tiny_model):
    options = {"control_scale": 0, "from_draft": 1, "matcher": "sift"}
    assert measure_drag_error(tiny_model, 16, **options, drag_release=0) > 8
    assert measure_drag_error(tiny_model, 16, **options, drag_release=0.7) < 3


def test_tiny_generates_ballistic_motion_and_preserves_colors(tiny_model):
    scene = find_scene(2, is_ballistic=True)
    scene.waypoints[:] = [[(10, 50), (16, 34), (22, 46)], [(54, 30), (48, 26), (42, 50)]]
    middle, expected_centers = (
        tiny_model.interpolate(*scene.render_frames(2), 9, autopilot=False)[4],
        scene.waypoints[:, 1],
    )
    assert np.abs(scene.locate_discs(middle, expected_centers) - expected_centers).max() < 3
    assert scene.compute_color_error(middle, expected_centers) < 40  # the two colors are at least 130 levels apart
    assert scene.count_spurious_objects(middle, expected_centers) == 0
