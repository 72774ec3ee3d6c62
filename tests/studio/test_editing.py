"""End-to-end tests of the image editor in headless Chromium."""

import threading
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy.interpolate import PchipInterpolator

from framer.cli.main import main
from framer.media import image_files
from framer.studio.suggestions import PairCorrespondence
from tests.retiming.videos import read_video
from tests.scenes import locate_template
from tests.studio.page_actions import (
    DISC_TEXTURE,
    IMAGE_SIZE,
    PHONE,
    add_pin,
    add_straight_trajectory,
    click_menu_item,
    click_point,
    convert_to_screen,
    decode_data_url,
    download_file,
    drag_mouse,
    draw_stroke,
    expect_last_step,
    expect_save_status,
    expect_toast,
    expect_trajectory_count,
    export_drags,
    get_state,
    get_trajectories,
    open_project,
    press_keys,
    read_middle_preview_frame,
    reload_page,
    render_and_wait,
    type_value,
    upload_files,
    wait_for_fine_preview,
    write_test_image,
)
from tests.studio.servers import ARC, DISC_RADIUS

EXIF_ORIENTATION_TAG = 0x0112


def get_keyframe_names(page):
    return [image["name"] for image in get_state(page)["images"]]


def measure_preview_error(page, expected_center):
    """Return the largest coordinate error of the disc in the middle frame of the preview."""
    center = locate_template(read_middle_preview_frame(page), DISC_TEXTURE)
    return np.abs(center - expected_center).max()


def create_project_from_dialog(page):
    page.click("#open-project-dialog")
    page.click("#new-project")
    expect(page.locator("#empty-state")).to_be_visible()


@pytest.mark.slow
def test_rendered_loop_matches_cli_and_exported_drags_round_trip(page, keyframe_paths, tmp_path, real_previews):
    draw_stroke(page, ARC)
    assert measure_preview_error(page, ARC[2]) < 8
    page.get_by_label("FPS").first.fill("10")
    page.get_by_label("Loop back").check()
    render_and_wait(page)
    frames, times = read_video(download_file(page, "MP4"))
    assert len(frames) == 8
    assert times[1] == pytest.approx(0.1)
    assert Image.open(download_file(page, "GIF")).n_frames == 8

    archive = zipfile.ZipFile(download_file(page, "PNGs"))
    drags_path = download_file(page, "Save drags")
    arguments = [*keyframe_paths, "--model", "flow", "--drags", drags_path, "-o", tmp_path / "cli"]
    assert main(["interpolate", *map(str, arguments)]) == 0
    cli_frames = {path.name: path.read_bytes() for path in (tmp_path / "cli").glob("*.png")}
    assert {name: archive.read(name) for name in archive.namelist()} == cli_frames

    expected_drags = export_drags(page)
    create_project_from_dialog(page)
    upload_files(page, *keyframe_paths, drags_path)
    expect_trajectory_count(page, 1)
    assert export_drags(page) == expected_drags


def test_reordering_keyframes_reverses_hides_and_restores_trajectories(page, tmp_path):
    assert get_keyframe_names(page) == ["start.png", "end.png"]
    add_straight_trajectory(page, ARC[0], ARC[-1])
    (trajectory,) = get_trajectories(page)
    page.click("#reverse-keyframes")
    expect_last_step(page, "swapping the images")
    assert get_keyframe_names(page) == ["end.png", "start.png"]
    assert get_trajectories(page) == [trajectory[::-1]]

    upload_files(page, write_test_image(tmp_path / "more.png"), expected_keyframe_count=3)
    add_straight_trajectory(page, (30, 30), (50, 50))
    upload_files(page, write_test_image(tmp_path / "fourth.png", ARC[1]), expected_keyframe_count=4)
    expected_state = get_state(page)
    click_menu_item(page, "more.png", "Move earlier")
    expect_toast(page, "2 paths are hidden")
    assert get_keyframe_names(page) == ["end.png", "more.png", "start.png", "fourth.png"]
    expect_save_status(page)
    reload_page(page)
    click_menu_item(page, "more.png", "Move later")
    expect_trajectory_count(page, 2)
    assert get_state(page) == expected_state


def test_sort_files_orders_by_position_words_and_numbers(empty_page):
    script = """async (names) => {
        const { sortFiles } = await import("./files.js");
        return sortFiles(names.map((name) => ({ name }))).map((file) => file.name);
    }"""
    for expected in (["catBefore.jpg", "catAfter.jpg"], ["first.png", "middle.png", "last.png"], ["9.png", "10.png"]):
        assert empty_page.evaluate(script, expected[::-1]) == expected


def test_stroke_into_end_pane_creates_straight_trajectory(page):
    stroke = [convert_to_screen(page, ARC[0]), convert_to_screen(page, (230, 250))]
    drag_mouse(page, [*stroke, convert_to_screen(page, (170, 270), "end")])
    np.testing.assert_allclose(get_trajectories(page), [[ARC[0], (170, 270)]], atol=1.5)


def test_stroke_snaps_to_match_unless_overridden_or_static(page):
    stroke = [*ARC[:4], (205, 250)]
    draw_stroke(page, stroke)
    expect_toast(page, "where that thing is in the end image")
    np.testing.assert_allclose(get_trajectories(page)[0][-1], ARC[-1], atol=2)
    page.get_by_text("Keep my end").click()
    np.testing.assert_allclose(get_trajectories(page)[0][-1], stroke[-1], atol=1.5)
    page.click("#delete-selection")

    page.keyboard.down("Alt")
    draw_stroke(page, stroke)
    page.keyboard.up("Alt")
    draw_stroke(page, [(30, 30), (90, 50)])  # on the static background
    end_points = [trajectory[-1] for trajectory in export_drags(page)["tracks"]]  # The export waits for any snap.
    np.testing.assert_allclose(end_points, [stroke[-1], (90, 50)], atol=1.5)


def test_keyboard_creates_edits_and_deletes_trajectories(page):
    press_keys(page, "d", "Shift+ArrowLeft", "Enter", "Shift+ArrowRight", "Shift+ArrowRight", "Enter")
    press_keys(page, "Enter", "Shift+ArrowUp", "Shift+ArrowUp", "p", "ArrowDown", "Enter")
    (start, middle, end), (pin,) = get_trajectories(page)
    assert start[0] < 90 < 150 < end[0] == pin[0]
    np.testing.assert_allclose(middle, (120, 160), atol=0.2)

    press_keys(page, "d", "Tab", "Tab", "Delete")
    assert get_trajectories(page)[0] == [start, end]
    expect(page.get_by_label("Point 1 of path 1").first).to_be_focused()
    press_keys(page, "Delete")
    expect(page.locator("#start")).to_be_focused()
    press_keys(page, *["Control+z"] * 4)
    expect(page.locator("#toast")).to_have_text("Undid moving a point.")
    np.testing.assert_allclose(get_trajectories(page)[0][1], (120, 180), atol=0.2)


def test_first_click_is_discarded_after_edit_or_pair_or_project_change(page, keyframe_paths, tmp_path):
    upload_files(page, write_test_image(tmp_path / "third.png"), expected_keyframe_count=3)
    add_straight_trajectory(page, ARC[0], ARC[-1])
    click_point(page, (30, 30))
    draw_stroke(page, [ARC[-1], (180, 200)])
    click_point(page, (60, 60), "end")
    np.testing.assert_allclose(get_trajectories(page), [[ARC[0], (180, 200)]], atol=2)

    click_point(page, (30, 30))
    page.get_by_title("end.png").click()
    click_point(page, (60, 60), "end")
    assert get_trajectories(page, 1) == []
    page.click("#undo")  # Undo returns to the pair that it changes.
    expect_trajectory_count(page, 1)

    click_point(page, (30, 30))
    create_project_from_dialog(page)
    upload_files(page, *keyframe_paths, expected_keyframe_count=2)
    click_point(page, (60, 60), "end")
    assert get_trajectories(page) == []


def test_autopilot_shows_progress_and_adds_trajectories_to_the_requesting_pair(page, tmp_path, monkeypatch):
    unblocked = threading.Event()
    suggest_trajectories = PairCorrespondence.suggest_trajectories

    def suggest_when_unblocked(correspondence):
        assert unblocked.wait(60)
        return suggest_trajectories(correspondence)

    monkeypatch.setattr(PairCorrespondence, "suggest_trajectories", suggest_when_unblocked)
    upload_files(page, write_test_image(tmp_path / "third.png"), expected_keyframe_count=3)
    page.click("#suggest-trajectories")
    expect(page.locator(".in-progress")).to_contain_text("Autopilot")
    page.get_by_title("end.png").click()
    unblocked.set()
    expect_last_step(page, "autopilot's paths")

    assert get_trajectories(page, 1) == []
    starts, ends = np.array(get_trajectories(page, 0)).swapaxes(0, 1)
    assert np.linalg.norm(starts - ARC[0], axis=1).max() < DISC_RADIUS
    np.testing.assert_allclose(ends - starts, [ARC[-1] - ARC[0]] * len(starts), atol=2)


def test_first_trajectory_replaces_example_trajectory(empty_page):
    empty_page.click("#open-example")
    expect(empty_page.locator("#editor-hint")).to_contain_text("The example comes with this path")
    add_straight_trajectory(empty_page, (440, 130), (540, 150), image_size=(960, 640))
    expect_toast(empty_page, "replaces the example's own path")
    np.testing.assert_allclose(get_trajectories(empty_page), [[(440, 130), (540, 150)]], atol=3)


def test_regions_support_timing_selection_subtraction_and_merging(page, fake_segmenter, real_previews):
    page.keyboard.press("s")
    click_point(page, ARC[0])
    expect(page.get_by_text("Object 1")).to_be_visible()
    page.get_by_text("Wait", exact=True).click()
    assert measure_preview_error(page, ARC[0]) < 4

    page.get_by_text("Whole clip").click()
    click_point(page, ARC[0] + 10)
    expect(page.get_by_text("Object 1")).to_have_attribute("aria-pressed", "true")
    page.keyboard.down("Alt")
    click_point(page, ARC[0] - 12)
    page.keyboard.up("Alt")
    expect_last_step(page, "taking away from object 1")
    (region,) = get_state(page)["segments"][0]["regions"]
    mask = np.array(decode_data_url(region["mask"]))
    assert (mask[268, 48], mask[290, 70]) == (False, True)
    assert region["curve"] == [[0, 0], [0.5, 0], [1, 1]]

    click_point(page, (150, 60))
    expect(page.get_by_text("Object 2")).to_be_visible()
    page.get_by_text("Merge").click()
    expect(page.get_by_text("Object 1")).to_be_hidden()
    (region,) = get_state(page)["segments"][0]["regions"]
    mask = np.array(decode_data_url(region["mask"]).convert("1"))
    assert mask[290, 70] == mask[60, 150] != mask[0, 0]


def test_edit_button_restores_state_of_render_job(page, tmp_path):
    add_straight_trajectory(page, ARC[0], ARC[-1])
    render_and_wait(page)
    expected_state = get_state(page)
    page.locator("#render-jobs").get_by_text("Edit").click()
    expect(page.locator("#toast")).to_have_text("The project has not changed since Take 1.")  # and offers no Undo
    expect_last_step(page, "drawing a path")

    upload_files(page, write_test_image(tmp_path / "other.png"), expected_keyframe_count=3)
    click_menu_item(page, "start.png", "Remove")
    expect_trajectory_count(page, 0)
    page.locator("#render-jobs").get_by_text("Edit").click()
    expect_trajectory_count(page, 1)
    assert get_state(page) == expected_state
    page.locator("#toast").get_by_text("Undo").click()
    assert get_keyframe_names(page) == ["end.png", "other.png"]


def test_upload_error_shows_file_name_and_cause(empty_page, tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "_get_pillow_formats", lambda: ["JPEG", "PNG"])
    (tmp_path / "<b>.png").write_text("not an image")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    upload_files(empty_page, tmp_path / "<b>.png", tmp_path / "phone.HEIC")
    expect_toast(empty_page, "<b>.png: it is not an image, or it is damaged.")
    expect_toast(empty_page, "phone.HEIC: HEIC needs the `heic` extra")


def test_failed_preview_shows_error_clears_stale_frames_and_retries(page, real_previews):
    wait_for_fine_preview(page)
    page.route("**/preview/*", lambda route: route.abort())
    page.click("#reverse-keyframes")
    expect(page.locator("#preview-error")).to_contain_text("The preview is out of date")
    expect(page.locator("#preview")).to_have_attribute("width", "1")
    page.unroute("**/preview/*")
    assert measure_preview_error(page, (120, 280)) < 4
    expect(page.locator("#preview-error")).to_be_hidden()


def test_model_options_are_validated_and_applied(page):
    jobs = page.locator("#render-jobs")
    page.get_by_label("Model").select_option("nonterminating")
    page.get_by_text("Options of nonterminating").click()
    page.get_by_label("Steps", exact=True).fill("many")
    page.click("#render")
    expect_toast(page, "Steps must be a number, not 'many'")
    type_value(page, "Steps", "7")
    expect(page.locator("#toast")).to_be_hidden()
    page.click("#render")
    expect(jobs).to_contain_text("nonterminating · steps 7")
    expect(jobs).to_contain_text("Step 3 of 7")
    jobs.get_by_text("Cancel").click()
    expect(jobs).to_contain_text("Cancelled")


def test_touch_layout_draws_with_taps_and_has_no_keyboard_hints(create_page, server, keyframe_paths):
    page = open_project(create_page(**PHONE), server, keyframe_paths)
    # A tap in the corner of a thumbnail must not remove its keyframe.
    box = page.locator("#keyframes .thumbnail").first.bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] - 6, box["y"] + 6)
    hints = [page.inner_text("#editor-hint"), page.inner_text("#timing-hint")]
    for point in ARC[[0, -1]]:
        page.touchscreen.tap(*convert_to_screen(page, point))
        hints.append(page.inner_text("#editor-hint"))
    page.tap("[data-tool=select]")
    hints.append(page.inner_text("#editor-hint"))

    hint_text = " ".join(hints).lower()
    assert not [word for word in ("key", "click", "shift", "alt", "esc") if word in hint_text]
    np.testing.assert_allclose(get_trajectories(page), [ARC[[0, -1]]], atol=3)
    assert len(get_keyframe_names(page)) == 2
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_editor_coordinates_follow_exif_orientation(empty_page, keyframe_paths):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6  # rotate 90 degrees clockwise for display
    Image.open(keyframe_paths[0]).transpose(Image.Transpose.ROTATE_90).save(keyframe_paths[0], exif=exif)
    upload_files(empty_page, *keyframe_paths, expected_keyframe_count=2)
    empty_page.click("#zoom-in")
    add_pin(empty_page, (100, 200))
    box = empty_page.locator("#start > image").first.bounding_box()
    assert box["height"] / box["width"] == pytest.approx(IMAGE_SIZE[1] / IMAGE_SIZE[0], abs=0.01)
    np.testing.assert_allclose(get_trajectories(empty_page), [[(100, 200)]], atol=1)


def test_javascript_pchip_matches_scipy(empty_page):
    script = "([knots, xs]) => import('./curves.js').then(({ createPchip }) => xs.map(createPchip(knots)))"
    rng = np.random.default_rng(0)
    query_xs = np.linspace(0, 1, 30)
    for knot_count in (2, 3, 3, 4, 6, 9):
        xs = np.linspace(0, 1, knot_count) ** 1.3
        ys = rng.random(knot_count)
        actual = empty_page.evaluate(script, [np.stack([xs, ys], axis=1).tolist(), query_xs.tolist()])
        np.testing.assert_allclose(actual, PchipInterpolator(xs, ys)(query_xs), atol=1e-9)


def test_model_options_come_from_the_registry(page):
    page.get_by_text("Options of flow").click()
    expect(page.get_by_label("Matcher")).to_be_visible()
    expect(page.get_by_label("Iterations")).to_have_count(0)  # The built-in network takes no reference frame.
    page.get_by_label("Model").select_option("wan")
    type_value(page, "Prompt", "A bird, p & s")
    assert get_state(page)["settings"]["options"] == {"prompt": "A bird, p & s"}

    page.get_by_label("Model").select_option("draft")
    page.dblclick("#render")
    expect(page.locator("#render-jobs video")).to_have_count(1)
    expect(page.locator("#render-jobs li")).to_have_count(1)
    expect(page.locator("#render-jobs li .muted")).to_have_text("draft · 5 frames at 16 fps")
