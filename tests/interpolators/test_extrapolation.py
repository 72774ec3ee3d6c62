"""The frames between the last frame of a shot and a scene cut."""

from functools import partial

import numpy as np
import pytest

import framer
from framer.interpolators.interface import ContextFrame, KeyframeInterval
from framer.interpolators.render import FrameRequest, render_frames
from tests.scenes import compute_pixel_error, make_texture

PANORAMA = make_texture(260, 128, blob_size=8)
NEXT_SHOT = make_texture(192, 128, seed=1, blob_size=8)


def crop_frame(x):
    return PANORAMA[:, x : x + 192].copy()


def render_before_cut(previous, start, time, time_offset=1):
    before = None if previous is None else ContextFrame(partial(np.asarray, previous), time_offset)
    interval = KeyframeInterval(lambda: start, lambda: NEXT_SHOT, in_video=True, before=before)
    (frame,) = render_frames(framer.load("draft").model, [FrameRequest(interval, time)], 1)
    return frame


@pytest.mark.parametrize(("time", "time_offset", "expected_x"), [(0.25, 1, 20), (0.75, 1, 28), (0.5, 2, 20)])
def test_pan_keeps_its_velocity_until_cut(time, time_offset, expected_x):
    frame = render_before_cut(crop_frame(0), crop_frame(16), time, time_offset)
    assert compute_pixel_error(frame, crop_frame(expected_x))[:, :-16].mean() < 3


@pytest.mark.parametrize("previous", [None, crop_frame(16), make_texture(192, 128, seed=2, blob_size=8)])
def test_frame_is_held_without_earlier_motion_in_its_shot(previous):
    np.testing.assert_array_equal(render_before_cut(previous, crop_frame(16), 0.5), crop_frame(16))
