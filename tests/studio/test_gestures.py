"""End-to-end tests of strokes, snapping, touch and interrupted drags in headless Chromium."""

import json
import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from framer.studio.match_refinement import refine_match
from framer.studio.suggestions import PairCorrespondence
from tests.scenes import load_photograph, paste_disc
from tests.studio.page_actions import (
    DISC_TEXTURE,
    IMAGE_SIZE,
    PHONE,
    add_object,
    add_straight_trajectory,
    convert_to_screen,
    drag_mouse,
    draw_stroke,
    expect_trajectory_count,
    export_drags,
    get_center,
    get_state,
    get_trajectories,
    open_project,
    press_keys,
)
from tests.studio.servers import ARC


def send_touches(page, *steps):
    """Each step lists the screen positions of the fingers that are down. All are lifted after the last step."""
    session = page.context.new_cdp_session(page)
    finger_count = 0
    for positions in [*steps, []]:
        points = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(positions)]
        event_type = "touchStart" if len(points) > finger_count else "touchMove" if points else "touchEnd"
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        finger_count = len(points)


def test_stray_stroke_stays_smooth_and_stroke_in_end_pane_is_reversed(page):
    page.click("#toggle-snap")
    excursion = [convert_to_screen(page, (0, y), "end") for y in (100, 200)]
    drag_mouse(page, [convert_to_screen(page, (30, 100)), *excursion, convert_to_screen(page, (30, 200))])
    drag_mouse(page, [convert_to_screen(page, point, "end") for point in ((200, 300), (120, 330), (50, 300))])
    stray, backwards = map(np.array, get_trajectories(page))
    turning_index = stray[:, 0].argmax()
    assert (np.diff(stray[: turning_index + 1, 0]) >= 0).all()
    assert (np.diff(stray[turning_index:, 0]) <= 0).all()
    np.testing.assert_allclose(backwards[[0, -1]], [(50, 300), (200, 300)], atol=1.5)


@pytest.mark.parametrize("estimate_error", [(8, 0), (-5, 6), (0.4, 0)])
def test_match_is_refined_to_a_pixel_and_exact_end_is_kept(estimate_error):
    start, end = (paste_disc(load_photograph(*IMAGE_SIZE), center, DISC_TEXTURE) for center in ARC[[0, -1]])
    source, target = ARC[[0, -1]] + (12.3, -9.0)
    estimate = target + estimate_error
    np.testing.assert_allclose(refine_match(start, end, source, estimate), target, atol=0.5)
    np.testing.assert_allclose(refine_match(start, end, source, estimate, np.add(target, (20, 5))), target, atol=0.5)
    assert refine_match(start, end, source, estimate, drawn_end=target) is None


def test_snap_keeps_exact_end_and_finishes_before_render(page, server, monkeypatch):
    draw_stroke(page, ARC)
    np.testing.assert_allclose(export_drags(page)["tracks"][0][-1], ARC[-1], atol=1)
    page.click("#delete-selection")

    unblocked = threading.Event()
    match_point = PairCorrespondence.match_point
    monkeypatch.setattr(PairCorrespondence, "match_point", lambda *args: unblocked.wait(60) and match_point(*args))
    draw_stroke(page, [*ARC[:4], (205, 250)])
    page.get_by_label("Model").select_option("offline")
    with page.expect_request("**/takes") as request_info:
        page.click("#render")
        unblocked.set()
    (trajectory,) = json.loads(request_info.value.post_data)["segments"][0]["tracks"]
    np.testing.assert_allclose(np.subtract(trajectory[-1], trajectory[0]), ARC[-1] - ARC[0], atol=1)


def test_touch_draws_over_unselected_path_and_pinch_keeps_first_tap(create_page, server, keyframe_paths):
    page = open_project(create_page(**PHONE), server, keyframe_paths)
    page.tap("#toggle-snap")
    for point in ARC[[0, -1]]:
        page.touchscreen.tap(*convert_to_screen(page, point))
    page.tap("[data-tool=draw]")  # This deselects the path.
    (first_trajectory,) = get_trajectories(page)
    send_touches(page, *[[convert_to_screen(page, np.add(point, (0, -8)))] for point in ARC[:3]])
    expect_trajectory_count(page, 2)
    assert get_trajectories(page)[0] == first_trajectory

    page.touchscreen.tap(*convert_to_screen(page, (120, 60)))
    left, right = np.array([convert_to_screen(page, (x, 90)) for x in (60, 180)])
    width = page.locator("#start > image").first.bounding_box()["width"]
    # The first finger moves before the second lands.
    send_touches(page, [np.add(left, (20, 0))], [left], [left, right], [left - (10, 0), np.add(right, (10, 0))])
    assert page.locator("#start > image").first.bounding_box()["width"] > width
    page.touchscreen.tap(*convert_to_screen(page, (170, 100)))
    expect_trajectory_count(page, 3)
    np.testing.assert_allclose(get_trajectories(page)[2], [(120, 60), (170, 100)], atol=3)


def test_zoomed_view_follows_keyboard_cursor(page):
    press_keys(page, "d", "ArrowUp", "+", "+", "+", *["Shift+ArrowUp"] * 8)
    pane_box = page.locator("#start").bounding_box()
    assert pane_box["y"] < get_center(page.locator("#start .cursor").first)[1] < pane_box["y"] + pane_box["height"]


def test_undo_or_delete_during_drag_is_safe_and_delete_removes_object(page, fake_segmenter):
    add_straight_trajectory(page, ARC[0], ARC[-1])
    expected_trajectories = get_trajectories(page)
    page.mouse.move(*convert_to_screen(page, ARC[0]))
    page.mouse.down()
    for key, point in (("Delete", ARC[1]), ("Control+z", ARC[2])):
        page.mouse.move(*convert_to_screen(page, point))
        page.keyboard.press(key)
    page.mouse.move(*convert_to_screen(page, ARC[3]))
    page.mouse.up()
    assert get_trajectories(page) == expected_trajectories

    add_object(page, ARC[0], number=1)
    page.get_by_text("Wait", exact=True).click()
    position = get_center(page.locator("#timing-curve .point"))
    page.mouse.click(*np.add(position, (60, -40)), button="right")
    page.mouse.click(*position)
    drag_mouse(page, [position, np.add(position, (0, -30))])  # immediately after a click
    (_, knot, _) = get_state(page)["segments"][0]["regions"][0]["curve"]
    assert knot[1] > 0.1

    page.get_by_text("Object 1", exact=True).click()
    page.keyboard.press("Delete")
    expect(page.get_by_text("Object 1", exact=True)).to_be_hidden()
    assert get_trajectories(page) == expected_trajectories
