"""A drag sets the correspondence and trajectory of the object under it, and affects nothing else."""

from typing import NamedTuple

import cv2
import numpy as np
import pytest

import framer
from tests.scenes import (
    compute_pixel_error,
    compute_radial_distance,
    load_photograph,
    locate_template,
    make_texture,
    paste_disc,
)

MODEL = framer.load("flow")
TIMES = np.linspace(0, 1, 9)
MIDDLE = 4  # the index of time 0.5


class Disc(NamedTuple):
    trajectory: np.ndarray
    texture: np.ndarray


def make_arc(start, end, height):
    return np.rint(np.linspace(start, end, len(TIMES)) - np.outer(np.sin(np.pi * TIMES), (0, height)))


def make_checkerboard(size):
    squares = (np.indices((size, size)) // 9).sum(0) % 2
    return np.uint8([(230, 30, 30), (250, 230, 40)])[squares] + make_texture(size, size, blob_size=20) // 64


def render_keyframes(background, *discs):
    start = end = background
    for trajectory, texture in discs:
        start = paste_disc(start, trajectory[0], texture)
        end = paste_disc(end, trajectory[-1], texture)
    return start, end


def assert_discs_follow_trajectories(frames, background, *discs, tolerance=3):
    """Also assert that the background is unchanged away from the discs: no ghosting, tearing or drift."""
    for index, frame in enumerate(frames):
        margin = 0.012 * np.hypot(*frame.shape[:2])
        background_mask = np.ones(frame.shape[:2], bool)
        for trajectory, texture in discs:
            assert np.linalg.norm(locate_template(frame, texture) - trajectory[index]) <= tolerance
            background_mask &= compute_radial_distance(trajectory[index], frame.shape) > len(texture) / 2 + margin
        background_error = compute_pixel_error(frame, background)[background_mask]
        assert (background_error > 24).sum() < 0.02 * len(discs[0].texture) ** 2
        assert background_error.mean() < 0.1


@pytest.mark.parametrize(
    ("size", "texture"),
    [
        ((256, 256), make_texture(41, 41)),
        ((512, 320), make_checkerboard(55)),
        ((1280, 720), make_texture(121, 121, blob_size=12)),
    ],
    ids=["small", "checkerboard", "720p"],
)
def test_drag_moves_disc_along_long_arc(size, texture):
    background = load_photograph(*size)
    disc = Disc(make_arc(np.multiply(size, (0.25, 0.75)), np.multiply(size, 0.75), 0.45 * size[1]), texture)
    frames = MODEL.interpolate(*render_keyframes(background, disc), len(TIMES), [disc.trajectory])
    assert_discs_follow_trajectories(frames, background, disc)


def test_drag_tolerates_off_center_and_imprecise_endpoints():
    background = load_photograph(512, 320)
    disc = Disc(make_arc((120, 240), (380, 230), 130), make_texture(61, 61))
    imprecise_drag = disc.trajectory + np.linspace((12, -9), (17, -5), len(TIMES))
    frames = MODEL.interpolate(*render_keyframes(background, disc), len(TIMES), [imprecise_drag])
    assert_discs_follow_trajectories(frames, background, disc, tolerance=1.5)


@pytest.mark.parametrize("other_end", [(200, 50), (360, 50)], ids=["different displacement", "same displacement"])
def test_undragged_object_moves_linearly(other_end):
    background = load_photograph(512, 320)
    dragged = Disc(make_arc((120, 260), (380, 260), 110), make_texture(61, 61, seed=1))
    other = Disc(make_arc((100, 50), other_end, 0), make_texture(61, 61, seed=2))
    frames = MODEL.interpolate(*render_keyframes(background, dragged, other), len(TIMES), [dragged.trajectory])
    assert_discs_follow_trajectories(frames, background, dragged, other)


def test_drags_disambiguate_identical_objects():
    texture = make_texture(51, 51)
    upper_arc = make_arc((120, 160), (380, 160), 90)
    lower_arc = make_arc((380, 160), (120, 160), -90)
    start, end = render_keyframes(load_photograph(512, 320), Disc(upper_arc, texture), Disc(lower_arc, texture))
    np.testing.assert_array_equal(start, end)
    middle = MODEL.interpolate(start, end, len(TIMES), [upper_arc, lower_arc])[MIDDLE]
    assert np.abs(locate_template(middle[:160], texture) - upper_arc[MIDDLE]).max() <= 1
    assert np.abs(locate_template(middle[160:], texture) + np.array([0, 160]) - lower_arc[MIDDLE]).max() <= 1
    vacated_mask = compute_radial_distance(upper_arc[0], middle.shape) < 20
    assert compute_pixel_error(middle, start)[vacated_mask].mean() > 40


def test_drag_morphs_between_different_objects():
    background = load_photograph(512, 320)
    trajectory = make_arc((120, 240), (380, 240), 130)
    start_texture, end_texture = make_texture(61, 61, seed=1), make_texture(61, 61, seed=2)
    start = paste_disc(background, trajectory[0], start_texture)
    end = paste_disc(background, trajectory[-1], end_texture)
    middle = MODEL.interpolate(start, end, len(TIMES), [trajectory])[MIDDLE]
    expected = paste_disc(background, trajectory[MIDDLE], start_texture // 2 + end_texture // 2)
    error_mask = compute_pixel_error(middle, expected) > 24
    assert error_mask[compute_radial_distance(trajectory[MIDDLE], middle.shape) < 26].mean() < 0.05
    assert error_mask.mean() < 0.01


def test_drag_on_background_moves_camera():
    panorama = make_texture(400, 300, blob_size=10)
    start, end = panorama[30:230, 60:360], panorama[30:230, 20:320]
    middle = MODEL.interpolate(start, end, 3, [[(150, 100), (170, 88), (190, 100)]])[1]
    assert compute_pixel_error(middle, panorama[42:242, 40:340])[:180].mean() < 1


def test_single_point_drag_stays_fixed():
    image = make_texture(320, 200, blob_size=10)
    middle = MODEL.interpolate(image, image, 3, [[(60, 100), (60, 88), (60, 100)], [(260, 100)]])[1]
    assert locate_template(middle, image[90:111, 50:71]).tolist() == [60, 88]
    assert locate_template(middle, image[90:111, 250:271]).tolist() == [260, 100]


def test_unrelated_images_cross_dissolve_and_warp_along_drags():
    texture = make_texture(41, 41, seed=3, blob_size=40)
    drag = [(200, 160), (300, 150)]
    start = paste_disc(load_photograph(512, 320), drag[0], texture)
    end = paste_disc(make_texture(512, 320), drag[1], texture)
    without_drag = MODEL.interpolate(start, end, 3)[1]
    assert compute_pixel_error(without_drag, start // 2 + end // 2).mean() < 2
    with_drag = MODEL.interpolate(start, end, 3, [drag])[1]
    assert np.abs(locate_template(with_drag, texture) - (250, 155)).max() <= 2


def test_line_drawing_rotates_without_fading_or_ghosting():
    def draw_figure(hand):
        canvas = cv2.circle(np.full((240, 400, 3), 250, np.uint8), (330, 60), 30, (20, 20, 20), 3, cv2.LINE_AA)
        return cv2.polylines(canvas, [np.int32([(100, 200), (100, 120), hand])], False, (20, 20, 20), 3, cv2.LINE_AA)

    drags = [[(180, 140), (170, 80)], [(100, 120)]]
    middle = MODEL.interpolate(draw_figure((180, 140)), draw_figure((170, 80)), 3, drags)[1]
    expected = draw_figure((175, 110))
    kernel = np.ones((5, 5), np.uint8)
    assert (cv2.erode(middle, kernel)[expected < 60] < 100).mean() > 0.97  # every stroke is present and dark
    assert (middle[cv2.erode(expected, kernel) > 240] < 200).sum() < 60  # there are no extra strokes
