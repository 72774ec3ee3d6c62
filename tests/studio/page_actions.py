"""Playwright helpers that operate the studio's page through its user interface."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.scenes import load_photograph, make_texture, paste_disc
from tests.studio.servers import create_project

IMAGE_SIZE = (240, 360)
DISC_TEXTURE = make_texture(61, 61, blob_size=8)
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}

TIMEOUT_MS = 120_000

expect.set_options(timeout=TIMEOUT_MS)


def write_test_image(path, disc_center=None, scale=1):
    """Write a photograph, with a textured disc at `disc_center` if that is given."""
    pixels = load_photograph(*IMAGE_SIZE)
    if disc_center is not None:
        pixels = paste_disc(pixels, disc_center, DISC_TEXTURE)
    Image.fromarray(pixels).resize((IMAGE_SIZE[0] * scale, IMAGE_SIZE[1] * scale)).save(path)
    return path


def open_url(page, url):
    page.goto(url)
    page.wait_for_selector("body[data-ready]")
    return page


def open_project(page, server, keyframe_paths=()):
    return open_url(page, f"{server.login_url}#{create_project(server.root, keyframe_paths).id}")


def open_second_tab(page, is_polling=True):
    """A tab that does not poll learns of other tabs' edits only when its own save conflicts."""
    expect_save_status(page)
    other_page = open_url(page.context.new_page(), page.url)
    if not is_polling:
        other_page.route("**/status", lambda route: route.abort())
    return other_page


def open_video(page, video_path):
    upload_files(page, video_path)
    expect(page.locator("#name")).to_contain_text(video_path.stem)
    expect(page.locator("#play-video")).to_have_text("Pause")
    page.click("#play-video")


def seek_video(page, time):
    page.evaluate("time => import('./video-player.js').then(({ seekVideo }) => seekVideo(time))", time)


def type_value(page, label, text):
    """Replace a field's text with key presses, since a field may filter them, and leave the field."""
    field = page.get_by_label(label, exact=True).locator("visible=true")
    field.clear()
    field.press_sequentially(text)
    field.blur()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_center(locator):
    box = locator.bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def add_object(page, point, number):
    page.click("[data-tool=select]")
    click_point(page, point)
    expect(page.get_by_text(f"Object {number}", exact=True)).to_be_visible()


def expect_notice(page, text):
    expect(page.locator(".notice", has_text=text)).to_be_visible()


def reload_page(page):
    page.reload()
    page.wait_for_selector("body[data-ready]")


def upload_files(page, *paths, expected_keyframe_count=None):
    page.set_input_files("#files", paths)
    if expected_keyframe_count:
        expect(page.locator("#keyframes img")).to_have_count(expected_keyframe_count)


def get_state(page):
    return page.evaluate("import('./store.js').then(({ project }) => project)")


def get_trajectories(page, pair_index=0):
    return get_state(page)["segments"][pair_index]["tracks"]


def expect_trajectory_count(page, count):
    expect(page.locator("#start [data-trajectory]")).to_have_count(count)


def expect_save_status(page, text="Saved"):
    expect(page.locator("#save-status")).to_have_text(text)


def expect_last_step(page, label):
    expect(page.locator("#undo")).to_have_attribute("title", f"Undo {label}")


def expect_toast(page, text):
    expect(page.locator("#toast")).to_contain_text(text)


def convert_to_screen(page, point, pane="start", image_size=IMAGE_SIZE):
    """Map image pixels to the screen through the image's bounding box, independently of the page's own transform."""
    box = page.locator(f"#{pane} > image").first.bounding_box()
    offset = np.add(point, 0.5) * (box["width"], box["height"]) / image_size
    return np.add(offset, (box["x"], box["y"])).tolist()


def click_point(page, point, pane="start", image_size=IMAGE_SIZE):
    page.mouse.click(*convert_to_screen(page, point, pane, image_size))


def drag_mouse(page, screen_points):
    page.mouse.move(*screen_points[0])
    page.mouse.down()
    for screen_point in screen_points[1:]:
        page.mouse.move(*screen_point, steps=2)
    page.mouse.up()


def draw_stroke(page, points):
    drag_mouse(page, [convert_to_screen(page, point) for point in points])


def add_straight_trajectory(page, start, end, image_size=IMAGE_SIZE):
    click_point(page, start, "start", image_size)
    click_point(page, end, "end", image_size)


def add_pin(page, point):
    page.click("[data-tool=pin]")
    click_point(page, point)


def click_menu_item(page, owner_name, label):
    page.get_by_label(f"More for {owner_name}", exact=True).click()
    page.locator(".menu").get_by_text(label).click()


def render_and_wait(page):
    videos = page.locator("#render-jobs video")
    previous_count = videos.count()
    page.click("#render")
    expect(videos).to_have_count(previous_count + 1)


def download_file(page, label):
    """Click the element with the text `label`, and return the downloaded file under its suggested name."""
    with page.expect_download() as download_info:
        page.get_by_text(label, exact=True).first.click()
    path = Path(download_info.value.path())
    directory = path.with_name(f"{path.name}-named")
    directory.mkdir()
    return path.rename(directory / download_info.value.suggested_filename)


def export_drags(page):
    return json.loads(download_file(page, "Save drags").read_text())


def decode_data_url(url):
    return Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))


def read_canvas(page, selector, image_size):
    url = page.locator(selector).evaluate("canvas => canvas.toDataURL()")
    return np.array(decode_data_url(url).convert("RGB").resize(image_size))


def wait_for_fine_preview(page):
    expect(page.locator("#preview-status")).to_have_text("Full quality")


def read_middle_preview_frame(page):
    wait_for_fine_preview(page)
    page.locator("#preview-time").fill("0.5")
    return read_canvas(page, "#preview", IMAGE_SIZE)
