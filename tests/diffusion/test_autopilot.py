import itertools

import numpy as np
import pytest
import torch
from scipy.interpolate import PchipInterpolator
from scipy.ndimage import map_coordinates
from torch.nn import functional

from framer.diffusion.autopilot import Autopilot
from framer.diffusion.settings import AutopilotSettings
from tests.scenes import make_texture

SIZE = (128, 96)


def make_translating_features(trajectory, stride=8):
    """Return features at 1/8 resolution of a smooth pattern that translates along `trajectory` [T, 2]."""
    rng = np.random.default_rng(0)
    frequencies, phases = rng.normal(0, 0.05, (64, 2)), rng.uniform(0, 2 * np.pi, 64)
    centers = np.dstack(np.meshgrid(*[(np.arange(side // stride) + 0.5) * stride - 0.5 for side in SIZE]))
    feature = np.sin((centers - trajectory[:, None, None]) @ frequencies.T + phases)
    return torch.from_numpy(feature).float().permute(0, 3, 1, 2)


def test_autopilot_recovers_curved_trajectory():
    time = np.linspace(0, 1, 14)
    trajectory = np.stack([20.3 + 85 * time, 60.6 - 18 * np.sin(np.pi * time)], axis=1)
    autopilot = Autopilot(trajectory[None, [0, -1]], 14, SIZE, AutopilotSettings())
    assert np.abs(autopilot.tracks[:, 0] - trajectory).max() > 15  # three times the search radius
    for _ in range(30):
        autopilot.update_tracks(make_translating_features(trajectory))
    assert np.linalg.norm(autopilot.tracks[:, 0] - trajectory, axis=1).max() <= 1


def run_reference_algorithm_1(matches, features, frames, r1, r2):
    """The paper's pseudocode, one point and one pixel at a time, on features upsampled to the image size."""
    anchors = [{0: start, frames - 1: end} for start, end in matches]

    def interpolate_anchors(track_anchors):
        indices = sorted(track_anchors)
        return PchipInterpolator(indices, [track_anchors[k] for k in indices])(range(frames))

    def list_window_pixels(p, r):
        pixels = itertools.product(range(SIZE[1]), range(SIZE[0]))
        return [(x, y) for y, x in pixels if abs(x - p[0]) < r and abs(y - p[1]) < r]

    def sample_features(image, p):
        return np.array([map_coordinates(channel, [[p[1]], [p[0]]], order=1, mode="nearest")[0] for channel in image])

    def find_nearest_neighbor(image, window, reference):
        return np.array(min(window, key=lambda q: np.abs(image[:, q[1], q[0]] - reference).sum()))

    for coarse_features in features:
        upsampled = functional.interpolate(coarse_features, SIZE[::-1], mode="bilinear").numpy()
        for track_anchors in anchors:
            track = interpolate_anchors(track_anchors)
            start_feature = sample_features(upsampled[0], track_anchors[0])
            end_feature = sample_features(upsampled[-1], track_anchors[frames - 1])
            for k in range(1, frames - 1):
                window = list_window_pixels(track[k], r1)
                forward = find_nearest_neighbor(upsampled[k], window, start_feature)
                backward = find_nearest_neighbor(upsampled[k], window, end_feature)
                if tuple(backward) in list_window_pixels(forward, r2):
                    track_anchors[k] = (forward + backward) / 2
    return np.stack([interpolate_anchors(track_anchors) for track_anchors in anchors], axis=1), sum(map(len, anchors))


@pytest.mark.parametrize(("seed", "r1", "r2"), [(0, 5, 3), (1, 5, 3), (2, 3.5, 2)])
def test_autopilot_matches_reference_algorithm_1(seed, r1, r2):
    rng = np.random.default_rng(seed)
    matches = rng.uniform(0, np.subtract(SIZE, 1), (4, 2, 2))
    matches[0] = [(0.2, 1.7), (126.9, 0.4)]  # along the border, where the search windows are clipped
    features = torch.from_numpy(rng.normal(size=(3, 6, 16, 12, 16))).float()
    autopilot = Autopilot(matches, 6, SIZE, AutopilotSettings(search_radius=r1, consistency_radius=r2))
    for feature in features:
        autopilot.update_tracks(feature)
    tracks, anchor_count = run_reference_algorithm_1(matches, features, 6, r1, r2)
    assert 4 * 2 < anchor_count < 4 * 6  # some updates were accepted, and some never were
    np.testing.assert_allclose(autopilot.tracks, tracks, atol=1e-6)


@pytest.mark.parametrize(
    ("backward_x", "bidirectional", "expected_point"),
    [(44, True, (43, 33)), (39, True, (40, 30)), (39, False, (40.5, 33))],
    ids=["2 apart is accepted", "3 apart is rejected", "unless the check is off"],
)
def test_consistency_check_accepts_only_points_within_radius(backward_x, bidirectional, expected_point):
    feature = torch.zeros(3, 2, SIZE[1], SIZE[0])
    feature[0, 0, 30, 30] = feature[1, 0, 33, 42] = 1  # the start point's feature, and its match
    feature[2, 1, 30, 50] = feature[1, 1, 33, backward_x] = 1  # the end point's
    autopilot = Autopilot(np.array([[(30, 30), (50, 30)]]), 3, SIZE, AutopilotSettings(bidirectional=bidirectional))
    autopilot.update_tracks(feature)
    np.testing.assert_allclose(autopilot.tracks[:, 0], [(30, 30), expected_point, (50, 30)])


@pytest.mark.parametrize("points", [5, 2])
def test_from_images_initializes_straight_tracks(points):
    panorama = make_texture(160, 96)
    autopilot = Autopilot.from_images(panorama[:, 12:140], panorama[:, :128], 4, AutopilotSettings(points=points))
    np.testing.assert_allclose(np.diff(autopilot.tracks, axis=0), np.full((3, points, 2), (4, 0)), atol=0.1)
