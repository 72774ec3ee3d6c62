from dataclasses import replace

import cv2
import numpy as np
import pytest

from framer.data.disc_scenes import DiscScene


def generate_scene(seed, style="varied"):
    return DiscScene.generate_random(np.random.default_rng(seed), (64, 64), style)


@pytest.mark.parametrize("style", ["plain", "varied", "hanging"])
@pytest.mark.parametrize("seed", range(12))
def test_metrics_report_no_error_on_ground_truth(seed, style):
    scene = generate_scene(seed, style)
    for frame, points in zip(scene.render_frames(5), scene.compute_tracks(5)[:, : len(scene.radii)], strict=True):
        if len(points) == 2 and np.linalg.norm(points[0] - points[1]) < 2.3 * scene.radii[0]:
            continue  # the discs overlap
        np.testing.assert_allclose(scene.locate_discs(frame, points), points, atol=0.5)
        assert scene.compute_color_error(frame, points) < 10
        assert scene.count_spurious_objects(frame, points) == 0


def test_metrics_detect_displaced_disc_wrong_color_and_spurious_object():
    scene = next(scene for scene in map(generate_scene, range(99)) if len(scene.radii) == 1)
    scene = replace(scene, colors=np.float32([[255, 0, 0]]))
    frame, expected = np.zeros((64, 64, 3), np.uint8), np.array([[50.0, 50]])
    cv2.circle(frame, (20, 30), 8, (200, 0, 0), -1)
    np.testing.assert_allclose(scene.locate_discs(frame, expected), [[20, 30]], atol=0.1)
    assert scene.compute_color_error(frame[..., ::-1], expected) == pytest.approx(255 * 2**0.5)
    cv2.circle(frame, (50, 10), 3, (0, 0, 200), -1)
    assert scene.count_spurious_objects(frame, expected) == 1


def test_scene_has_floor_exactly_when_ballistic():
    for scene in map(generate_scene, range(20)):
        start, middle, end = scene.waypoints.swapaxes(0, 1)
        has_floor = scene.render_frames(3)[0, -1].std(0).max() == 0
        assert has_floor == np.allclose((start + end) / 2 - middle, [0, 0.22 * 64])


def test_with_midpoints_preserves_keyframes():
    scene = generate_scene(0)
    other = scene.with_midpoints(np.full((len(scene.radii), 2), 20.0))
    assert np.array_equal(scene.render_frames(3)[::2], other.render_frames(3)[::2])
    assert other.compute_tracks(3)[1, 0].tolist() == [20, 20]
