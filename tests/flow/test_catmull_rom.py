"""Trajectories are smooth across keyframes."""

import numpy as np
import pytest

import framer
from framer.control.controls import MotionControl
from framer.control.drags import Drags
from framer.interpolators.stills import FrameSequence
from tests.scenes import compute_pixel_error, load_photograph, locate_template, make_texture, paste_disc

BACKGROUND = load_photograph(400, 320)
DISC_TEXTURE = make_texture(51, 51)


def interpolate_sequence(keyframes, model="flow", loop=False, controls=None):
    """Return the keyframes with one new frame in each interval."""
    controls = controls or [MotionControl()] * (len(keyframes) - 1 + loop)
    return list(FrameSequence(framer.load(model).model, keyframes, 3, Drags(controls), loop=loop))


def locate_disc(frame):
    return locate_template(frame, DISC_TEXTURE)


def make_disc_frames(centers):
    return [paste_disc(BACKGROUND, center, DISC_TEXTURE) for center in centers]


@pytest.mark.parametrize(("model", "loop"), [("flow", True), ("flow", False), ("draft", True)])
def test_spline_follows_circle_through_six_keyframes(model, loop):
    angles = np.arange(6) * np.pi / 3
    keyframes = make_disc_frames((200, 160) + 110 * np.stack([np.cos(angles), np.sin(angles)], axis=1))
    centers = np.array([locate_disc(frame) for frame in interpolate_sequence(keyframes, model, loop)])
    radii = np.linalg.norm(centers - (200, 160), axis=1)
    assert np.abs(radii / 110 - 1).max() < 0.05  # Linear trajectories give 0.13.


def test_spline_reproduces_camera_acceleration():
    scene = make_texture(420, 200, blob_size=9)
    expected = [scene[:, shift : shift + 320] for shift in 2 * np.arange(7) ** 2]
    frames = interpolate_sequence(expected[::2])
    errors = [compute_pixel_error(frames[index], expected[index])[:, 45:-45].mean() for index in (1, 3, 5)]
    assert max(errors) < 3  # Linear trajectories are 2 pixels off, which gives 25.


def test_spline_does_not_overshoot_in_static_interval():
    frames = interpolate_sequence(make_disc_frames([(100, 160), (100, 160), (260, 160)]))
    np.testing.assert_array_equal(frames[1], frames[0])


def test_spline_ignores_keyframe_after_scene_cut():
    frames = interpolate_sequence([*make_disc_frames([(100, 160), (220, 160)]), make_texture(400, 320, seed=5)])
    assert np.abs(locate_disc(frames[1]) - (160, 160)).max() <= 1


def test_drag_overrides_spline():
    controls = [MotionControl([np.array([(80.0, 240), (200, 80)])]), MotionControl()]
    frames = interpolate_sequence(make_disc_frames([(80, 240), (200, 80), (320, 240)]), controls=controls)
    assert np.abs(locate_disc(frames[1]) - (140, 160)).max() <= 2
    assert np.abs(locate_disc(frames[3]) - (260, 120)).max() <= 3  # The interval without a drag follows the parabola.
