import numpy as np
import pytest

from framer.perception.point_tracking import sample_tracks_by_length, track_clip, track_points_with_opencv
from tests.scenes import make_texture


def test_track_with_opencv_follows_pan_and_detects_occlusion():
    scene = make_texture(200, 96)
    frames = np.stack([scene[:, 2 * index : 2 * index + 160] for index in range(6)])
    frames[3:, :, 100:] = make_texture(60, 96, seed=5)
    tracks, visibility = track_points_with_opencv(frames, np.float32([[50, 40], [130, 50], [3, 40]]))
    np.testing.assert_allclose(tracks[:, 0], [(50 - 2 * index, 40) for index in range(6)], atol=0.1)
    assert visibility[:, 0].all()
    assert visibility[:, 1].tolist() == [True] * 3 + [False] * 3
    assert not visibility[2:, 2].any()  # The third point leaves the frame.


def test_track_clip_queries_jittered_grid_and_drops_mostly_occluded_tracks():
    def track_static_points(frames, points):
        """A point is visible for one more frame per 30 pixels of its x coordinate."""
        return np.stack([points] * 4), np.arange(4)[:, None] <= points[:, 0] // 30

    tracks = track_clip(np.zeros((4, 61, 121, 3), np.uint8), track_static_points, np.random.default_rng(0))
    cells = {(x // 10, y // 5) for x, y in tracks[0]}
    assert cells == {(column, row) for column in range(3, 12) for row in range(12)}
    assert len(np.unique(tracks[0, :, 0])) > 100
    assert (np.isnan(tracks[3, :, 0]) == (tracks[0, :, 0] < 90)).all()


def test_sample_tracks_by_length_is_proportional_to_arc_length():
    tracks = np.array([[[0, 0], [0, 0], [0, 0]], [[1, 0], [0, 3], [0, 0]]], np.float32)
    rng = np.random.default_rng(0)
    frequencies = np.mean([sample_tracks_by_length(tracks, 1, rng)[1, 0] > 0 for _ in range(2000)], axis=0)
    assert frequencies.tolist() == pytest.approx([0.25, 0.75], abs=0.03)
