"""Morphs between objects of different appearance have one contour and no tearing."""

import cv2
import numpy as np
import pytest

import framer
from tests.scenes import compute_radial_distance, make_texture


def draw_polygon_on_white(vertices, seed):
    mask = cv2.fillPoly(np.zeros((200, 320), np.uint8), [np.int32(vertices)], 255)
    return np.where(mask[..., None] > 0, make_texture(320, 200, seed) // 2, np.uint8(255))


def draw_gaussian_blob(center, radius):
    intensity = np.exp(-((compute_radial_distance(center, (200, 320)) / radius) ** 2))
    return np.uint8(intensity[..., None] * (250, 160, 60))


@pytest.mark.parametrize("drags", [[], [[(130, 60), (180, 40)]]])
def test_morph_on_uniform_background_has_single_contour(drags):
    square = draw_polygon_on_white([(90, 60), (170, 60), (170, 140), (90, 140)], seed=1)
    triangle = draw_polygon_on_white([(180, 40), (250, 170), (110, 170)], seed=2)
    channel_min = framer.load("flow").interpolate(square, triangle, 3, drags)[1].min(2)
    opaque_mask = channel_min < 130
    translucent_mask = (channel_min >= 130) & (channel_min < 245)
    label_count, _ = cv2.connectedComponents(np.uint8(opaque_mask))
    assert label_count == 2  # The background and one object.
    assert 5500 < opaque_mask.sum() < 9500
    assert cv2.erode(np.uint8(translucent_mask), np.ones((4, 4))).sum() < 30  # A cross-dissolve gives thousands.


def test_dragged_gaussian_blob_does_not_tear():
    start = draw_gaussian_blob((100, 100), 30)
    end = draw_gaussian_blob((210, 90), 40)
    frame = framer.load("flow").interpolate(start, end, 3, [[(100, 100), (210, 90)]])[1]
    assert np.abs(frame.astype(int) - draw_gaussian_blob((155, 95), 35)).max() < 40
    assert np.abs(cv2.Laplacian(frame[..., 0].astype(float), -1)).max() < 32  # Tearing gives more than 100.
