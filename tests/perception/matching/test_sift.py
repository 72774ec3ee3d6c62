import numpy as np

from framer.perception.matching.sift import match_sift_features
from tests.scenes import make_texture


def test_sift_matches_are_accurate_unique_and_sorted():
    scene = make_texture(280, 160)
    start, end = scene[:, 24:], scene[:, :256].copy()
    noise = np.random.default_rng(0).normal(0, 25, end[80:].shape)
    end[80:] = (end[80:] + noise).clip(0, 255)
    matches = match_sift_features(start, end).points
    assert np.median(np.abs(matches[:, 1] - matches[:, 0] - (24, 0))) < 0.1
    assert len(np.unique(matches[:, 0].round(), axis=0)) == len(matches)
    assert (matches[:20, 0, 1] < 80).all()  # Matches in the noise-free half rank first.
    assert (matches[:, 0, 1] > 80).any()


def test_sift_returns_no_matches_for_constant_image():
    assert match_sift_features(make_texture(64, 64), np.zeros((64, 64, 3), np.uint8)).points.shape == (0, 2, 2)
