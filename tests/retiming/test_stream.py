"""Retiming of in-memory frame streams."""

from fractions import Fraction

import numpy as np
import pytest

import framer
from framer.control.video_edits import VideoEdit
from framer.media.source import SourceFrame
from framer.retiming.schedule import iter_intervals
from framer.retiming.stream import make_source_frames, retime_frames
from tests.retiming.videos import make_panning_frames

RATE = Fraction(10)


@pytest.fixture(scope="module")
def model():
    return framer.load("draft").model


def retime_images(model, images, should_render=lambda index: True, **controls):
    """Return the rendered frames, keyed by output index."""
    edit = VideoEdit().with_values(**controls)
    return dict(retime_frames(model, make_source_frames(images, RATE), RATE, edit, 2, should_render))


def test_iter_intervals_omits_context_frames_across_pause():
    names_by_time = {0: "a", 1: "b", 3: "c", 30: "d", 31: "e"}
    frames = [SourceFrame(Fraction(time), Fraction(time + 1), name) for time, name in names_by_time.items()]
    contexts = [(interval.before, interval.after) for interval in iter_intervals(frames, Fraction(1))]
    assert contexts == [(None, ("c", 2)), (("a", 0.5), None), (None, None), (None, None), (None, None)]


@pytest.mark.parametrize("controls", [{"factor": 2}, {"speed": "0:2,1:0.5", "shutter": 180}])
def test_retime_frames_subset_matches_full_render(model, controls):
    images = make_panning_frames(np.arange(12) ** 2)
    all_frames = retime_images(model, images, **controls)
    subset = retime_images(model, images, lambda index: index % 3 == 1, **controls)
    assert list(subset) == list(all_frames)[1::3]
    np.testing.assert_array_equal(list(subset.values()), list(all_frames.values())[1::3])
