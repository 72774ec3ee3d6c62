"""The `flow` and `draft` models on scenes with known motion."""

import cv2
import numpy as np
import pytest

import framer
from framer.flow.classical.potts import solve_potts
from tests.scenes import (
    compute_pixel_error,
    compute_radial_distance,
    load_photograph,
    locate_template,
    make_texture,
    paste_disc,
)


@pytest.fixture(params=["flow", "draft"])
def render_at_distance(request):
    def render_frame(start, end, distance):
        if np.ndim(distance) == 0:
            return framer.load(request.param).interpolate(start, end, times=[distance])[0]
        regions = [
            {"mask": distance == value, "curve": [[0.5, float(value)]]} for value in np.setdiff1d(distance, [0.5])
        ]
        return framer.load(request.param).interpolate(start, end, 3, regions=regions)[1]

    return render_frame


def test_static_scene_is_reproduced_exactly(render_at_distance):
    image = load_photograph(801, 533)
    np.testing.assert_array_equal(render_at_distance(image, image, 0.4), image)


@pytest.mark.parametrize(("exposure", "max_error"), [(1, 1), (0.6, 4)])
def test_large_pan_is_interpolated(render_at_distance, exposure, max_error):
    panorama = make_texture(480, 240, blob_size=10)
    frame = render_at_distance(panorama[:, :360], (exposure * panorama[:, 120:]).astype(np.uint8), 0.25)
    error = compute_pixel_error(frame, (0.75 + 0.25 * exposure) * panorama[:, 30:390])
    assert error[:, 95:325].mean() < 1.5  # the area that both keyframes show
    assert error.mean() < max_error  # including the borders, which only one shows


def test_zoom_is_interpolated(render_at_distance):
    start = make_texture(320, 320, blob_size=16)
    expected, end = (
        cv2.warpAffine(start, cv2.getRotationMatrix2D((160, 160), 0, zoom), (320, 320)) for zoom in (1.2, 1.4)
    )
    assert compute_pixel_error(render_at_distance(start, end, 0.5), expected).mean() < 3


def test_small_fast_object_is_matched_and_occludes_background(render_at_distance):
    background = load_photograph(512, 320)
    texture = make_texture(61, 61)
    start, expected, end = (paste_disc(background, (x, 200), texture) for x in (100, 175, 400))
    error_mask = compute_pixel_error(render_at_distance(start, end, 0.25), expected) > 24
    away_from_outline = np.abs(compute_radial_distance((175, 200), error_mask.shape) - 32) > 4
    assert error_mask[away_from_outline].sum() < 20


def test_distance_map_retimes_objects_independently(render_at_distance):
    background = load_photograph(800, 500)
    slow_texture = make_texture(81, 81, seed=1, blob_size=9)
    fast_texture = make_texture(81, 81, seed=2, blob_size=9)

    def render_discs(slow_x, fast_x):
        return paste_disc(paste_disc(background, (slow_x, 120), slow_texture), (fast_x, 370), fast_texture)

    distance = np.full((500, 800), 0.5, np.float32)
    distance[compute_radial_distance((200, 120), distance.shape) < 50] = 0.2
    distance[compute_radial_distance((600, 370), distance.shape) < 50] = 0.9
    frame = render_at_distance(render_discs(200, 600), render_discs(500, 200), distance)
    assert np.abs(locate_template(frame, slow_texture) - (260, 120)).max() <= 1
    assert np.abs(locate_template(frame, fast_texture) - (240, 370)).max() <= 1
    assert (compute_pixel_error(frame, render_discs(260, 240)) > 24).mean() < 0.006  # allows outlines, but no ghost


def test_alpha_channel_moves_with_object():
    sprite = np.dstack([make_texture(61, 61), np.full((61, 61), 255, np.uint8)])
    background = np.full((160, 300, 4), (0, 255, 0, 0), np.uint8)  # transparent green, which must not bleed
    start, expected, end = (paste_disc(background, (x, 80), sprite) for x in (80, 150, 220))
    middle = framer.load("flow").interpolate(start, end, 3, alpha=True)[1]
    assert (np.abs(middle[..., 3].astype(int) - expected[..., 3]) > 24).sum() < 20
    assert compute_pixel_error(middle, expected)[expected[..., 3] > 0].mean() < 2


def test_potts_labels_ignore_noise_and_switch_at_image_edges():
    image = np.zeros((40, 60, 3), np.uint8)
    image[:, 33:] = 200
    costs = np.random.default_rng(0).uniform(0, 0.5, (2, 40, 60)).astype(np.float32)
    costs[1, :, :20] += 0.4  # the data term only places the boundary between columns 20 and 45
    costs[0, :, 45:] += 0.4
    np.testing.assert_array_equal(solve_potts(list(costs), image), image[..., 0] > 0)


@pytest.mark.parametrize("seed", range(12))
def test_flow_model_accepts_random_sizes_and_drags(seed):
    rng = np.random.default_rng(seed)
    size = np.exp(rng.uniform(0, 6.5, 2)).astype(int)
    start = make_texture(*size, seed=seed, blob_size=int(rng.integers(1, 40)))
    end = make_texture(*size, seed=seed + seed % 2, blob_size=int(rng.integers(1, 40)))
    drags = [
        np.vstack([rng.uniform(0, size), rng.normal(0, 10 ** rng.uniform(0, 5), (rng.integers(3), 2))])
        for _ in range(rng.integers(6))
    ]
    with np.errstate(invalid="raise", divide="raise", over="raise"):
        frames = framer.load("flow").interpolate(start, end, 4, drags)
    assert frames.shape == (4, size[1], size[0], 3)
    assert frames[1:-1].mean() > 0.3 * min(start.mean(), end.mean())  # not black
