"""Typical interpolation artifacts in video: overlays, repetitive patterns, small objects, grain and exposure."""

from functools import partial

import cv2
import numpy as np
import pytest

import framer
from framer.control.controls import MotionControl
from framer.interpolators.interface import ContextFrame, KeyframeInterval
from tests.scenes import compute_pixel_error, compute_radial_distance, load_photograph, make_texture, paste_disc

SCENE = cv2.addWeighted(load_photograph(640, 360), 0.7, make_texture(640, 360, blob_size=5), 0.3, 0)


def crop_frame(x, y=0, scene=SCENE):
    """Return the 400x240 frame of a camera that has panned by (x, y) over `scene`."""
    return scene[40 + y : 280 + y, 40 + x : 440 + x].copy()


def interpolate_frame(frames, time=0.5):
    """Interpolate between two video frames, or between the middle two of four."""
    keyframes = [partial(np.asarray, frame) for frame in frames]
    if len(frames) == 4:
        before, start, end, after = keyframes
        context = (ContextFrame(before), ContextFrame(after))
    else:
        start, end = keyframes
        context = (None, None)
    interval = KeyframeInterval(start, end, 3, MotionControl(), True, *context)
    return framer.load("flow").model.prepare_interval(interval).render_frame(time)


def draw_subtitle(frame, text):
    for color, thickness in (((0, 0, 0), 4), ((255, 255, 255), 2)):
        cv2.putText(frame, text, (40, 210), cv2.FONT_HERSHEY_SIMPLEX, 0.7, color, thickness, cv2.LINE_AA)
    return frame


@pytest.mark.parametrize("pan", [(4, 0), (20, 0), (6, 12)])
def test_static_subtitle_has_no_ghost_under_pan(pan):
    start, expected, end = (
        draw_subtitle(crop_frame(*np.multiply(pan, step) // 2), "Nothing moves here") for step in range(3)
    )
    error = compute_pixel_error(interpolate_frame([start, end]), expected)
    assert (error[170:, 20:-20] > 60).mean() < 0.01  # Allows for the antialiased boundary. A ghost gives 0.08.


@pytest.mark.parametrize(("time", "text"), [(0.25, "The first line"), (0.75, "and one after it")])
def test_changing_subtitle_is_copied_from_nearest_keyframe(time, text):
    subtitles = ["The first line"] * 2 + ["and one after it"] * 2
    frames = [draw_subtitle(crop_frame(0, 16 * step), subtitle) for step, subtitle in enumerate(subtitles)]
    expected = draw_subtitle(crop_frame(0, round(16 + 16 * time)), text)
    error = compute_pixel_error(interpolate_frame(frames, time), expected)
    assert (error[170:225] > 60).mean() < 0.01


def test_letterbox_edge_is_preserved():
    frames = [crop_frame(3 * step, 7 * step) for step in range(3)]
    for frame in frames:
        frame[:30] = frame[-30:] = 16
    error = compute_pixel_error(interpolate_frame(frames[::2]), frames[1])
    assert error[:30].max() == error[-30:].max() == 0
    assert (error[:, 10:-10] > 24).mean() < 0.002


@pytest.mark.parametrize("pan", [4, 16, 26])
def test_repetitive_pattern_follows_camera_motion(pan):
    # The frames exceed the analysis resolution, so that the true motion is not a whole number of pixels there.
    scene = cv2.resize(SCENE, None, fx=1.5, fy=1.5)
    scene[200:] = (60, 70, 90)
    scene[200:, np.arange(960) % 12 < 6] = 235
    start, expected, end = (scene[:360, pan * step // 2 :][:, :640].copy() for step in range(3))
    assert cv2.PSNR(interpolate_frame([start, end])[210:, 40:-40], expected[210:, 40:-40]) > 40


@pytest.mark.parametrize("displacement", [(18, 0), (50, -20)])
def test_small_fast_object_is_not_duplicated(displacement):
    frames = [crop_frame(2 * step) // 2 for step in range(3)]
    for step, frame in enumerate(frames):
        center = 150 + np.multiply(displacement, step / 2)
        frame[compute_radial_distance(center, frame.shape) < 5] = (255, 240, 60)
    error = compute_pixel_error(interpolate_frame(frames[::2]), frames[1])
    assert (error > 80).sum() < 20  # The object has 69 pixels.


@pytest.mark.parametrize(
    ("size", "displacement", "pan"), [((320, 240), 8, 0), ((320, 240), 24, 2), ((1280, 720), 8, 0)]
)
def test_three_pixel_dot_keeps_its_brightness(size, displacement, pan):
    background = load_photograph(*size) // 2
    frames = [np.roll(background, pan * step // 2, axis=1) for step in range(3)]
    for step, frame in enumerate(frames):
        left = 201 + displacement * step // 2
        frame[121:124, left : left + 3] = 255
    frame = interpolate_frame(frames[::2])
    assert frame[frames[1] == 255].min() > 240
    assert frame[frames[1] < 255].max() < 150  # The background is at most 127, so there is no second dot.


def test_interpolation_preserves_grain_and_sharpness():
    def measure_detail(frame):
        return cv2.Laplacian(frame[20:-20, 20:-20].mean(2), -1).std()

    rng = np.random.default_rng(0)
    photograph = load_photograph(640, 360)
    grainy = [np.uint8((crop_frame(x, 0, photograph) + rng.normal(0, 4, (240, 400, 1))).clip(0, 255)) for x in (0, 4)]
    assert 0.88 < measure_detail(interpolate_frame(grainy)) / measure_detail(grainy[0]) < 1.1  # Averaging gives 0.72.
    sharp = [crop_frame(offset, offset, make_texture(640, 360, blob_size=2)) for offset in (0, 1)]
    assert 0.9 < measure_detail(interpolate_frame(sharp)) / measure_detail(sharp[0]) < 1.1


def test_exposure_change_is_interpolated_uniformly():
    dark_scene = SCENE // 2
    frame = interpolate_frame([crop_frame(0, 0, dark_scene), crop_frame(8, 0, 2 * dark_scene)])
    expected = 1.5 * crop_frame(4, 0, dark_scene)
    assert np.abs(cv2.blur(frame - expected, (9, 9))).max() < 16


def test_overlay_of_previous_interval_is_ignored_when_flow_explains_it():
    scene = draw_subtitle(SCENE.copy(), "     A sign in the scene")
    before, start, expected, end, after = (crop_frame(0, y, scene) for y in (-12, 0, 6, 12, 24))
    before[150:180] = start[150:180]
    # The text accelerates from rest, so it lags slightly. Treating it as an overlay gives 16 dB.
    assert cv2.PSNR(interpolate_frame([before, start, end, after])[140:185], expected[140:185]) > 22


@pytest.mark.parametrize(("amplitude", "grain_size", "pan"), [(3, 0, 4), (8, 0, 4), (8, 0.7, 0), (4, 0.7, 3)])
def test_new_frame_keeps_grain_power(amplitude, grain_size, pan):
    rng = np.random.default_rng(0)
    scene = 0.7 * cv2.GaussianBlur(load_photograph(640, 360), (0, 0), 1) + 35

    def render_clean_frame(time):
        return crop_frame(0, 0, cv2.warpAffine(scene, np.float32([[1, 0, -pan * time], [0, 1, 0]]), (640, 360)))

    def add_grain(frame):
        noise = rng.normal(0, 1, frame.shape[:2])
        noise = cv2.GaussianBlur(noise, (0, 0), grain_size) if grain_size else noise
        return np.uint8((frame + amplitude * (noise / noise.std())[..., None] + 0.5).clip(0, 255))

    grain = interpolate_frame([add_grain(render_clean_frame(time)) for time in (0, 1)]) - render_clean_frame(0.5)
    assert 0.9 < grain[16:-16, 16:-16].std() / amplitude < 1.15  # Averaging gives 0.71 or less.


@pytest.mark.parametrize("time", [0.25, 0.5])
def test_frame_beside_flash_is_evenly_lit_around_moving_object(time):
    def render_frame(step):
        frame = paste_disc(crop_frame(round(16 * step)), (150 + 40 * step, 120), make_texture(71, 71, blob_size=12))
        return np.uint8((frame / 4 + 30) * (1 + 1.5 * step))

    expected = render_frame(time)
    brightness_ratio = cv2.blur(
        interpolate_frame([render_frame(0), render_frame(1)], time).mean(2) / expected.mean(2), (9, 9)
    )
    is_off_outline = np.abs(compute_radial_distance((150 + 40 * time, 120), expected.shape) - 35) > 12
    assert np.abs(brightness_ratio - 1)[is_off_outline].max() < 0.12  # One keyframe alone is off by at least 0.27.


@pytest.mark.parametrize("speed", [70, 110])
def test_object_beyond_estimator_range_moves_without_ghosts(speed):
    texture = make_texture(51, 51, seed=3, blob_size=10)
    start, expected, end = (
        paste_disc(crop_frame(2 * step), (200 + speed * (step - 1) / 2, 120), texture) for step in range(3)
    )
    is_wrong = compute_pixel_error(interpolate_frame([start, end]), expected) > 40
    is_off_outline = np.abs(compute_radial_distance((200, 120), expected.shape) - 25) > 12
    assert is_wrong[is_off_outline].sum() < 20  # The disc has 2000 pixels.


def test_marking_on_moving_object_is_not_moved_apart_from_it():
    def render_frame(step):
        frame = crop_frame(0)
        frame[40:200, 60 + 6 * step : 300 + 6 * step] = make_texture(240, 160, seed=4, blob_size=10) // 8
        return frame

    start, expected, end = map(render_frame, range(3))
    start[100:106, 110:116] = end[130:136, 240:246] = 255  # two unrelated highlights
    assert compute_pixel_error(interpolate_frame([start, end]), expected)[108:128, 160:196].max() < 40


@pytest.mark.parametrize("start_blur", [1, 41])
def test_large_pan_with_motion_blur_is_aligned(start_blur):
    scene = cv2.GaussianBlur(load_photograph(640, 360), (0, 0), 2)
    start, expected, end = (
        crop_frame(x, 0, cv2.blur(scene, (blur, 1))) for x, blur in ((0, start_blur), (80, 21), (160, 41))
    )
    frame = framer.load("flow").interpolate(start, end, 3)[1]
    assert cv2.PSNR(frame, expected) > 27
