"""End-to-end tests of saving, recovery, concurrent tabs and render jobs in headless Chromium."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from framer.media.masks import encode_mask_data_url
from tests.scenes import compute_radial_distance
from tests.studio.page_actions import (
    IMAGE_SIZE,
    add_pin,
    add_straight_trajectory,
    click_menu_item,
    decode_data_url,
    download_file,
    expect_last_step,
    expect_notice,
    expect_save_status,
    expect_toast,
    expect_trajectory_count,
    get_state,
    get_trajectories,
    open_second_tab,
    open_url,
    reload_page,
    render_and_wait,
    upload_files,
    write_test_image,
)
from tests.studio.servers import ARC, create_project, run_server

# The real command line, patched so that loading `rife` is a download that stalls.
CLI_SCRIPT = """
import sys
from framer.cli.main import main
from framer.interpolators.model_spec import ModelSpec
from tests.studio.servers import simulate_stalled_download
load = ModelSpec.load
ModelSpec.load = lambda spec: simulate_stalled_download() if spec.name == "rife" else load(spec)
sys.exit(main(sys.argv[1:]))
"""


@contextmanager
def run_server_process(root, port=0):
    """Yield the process of `framer studio` and the URL that it prints. The process is killed on exit."""
    arguments = ["studio", "--no-browser", "--model", "flow", "--port", str(port), "--projects", str(root)]
    with subprocess.Popen([sys.executable, "-c", CLI_SCRIPT, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            url_matches = (re.search(r"http\S+:\d+\S+", line) for line in process.stderr)
            yield process, next(match[0] for match in url_matches if match)
        finally:
            process.kill()


def start_render(page, model_name):
    page.get_by_label("Model").select_option(model_name)
    page.click("#render")


def start_stalled_download(page):
    start_render(page, "rife")
    expect(page.locator("#render-jobs")).to_contain_text("Downloading 3 of 10 MB")


@pytest.mark.slow
def test_project_survives_server_kill_and_sigint_interrupts_download(create_page, keyframe_paths, tmp_path):
    root = tmp_path / "projects"
    create_project(root)
    with run_server_process(root) as (_, url):
        page = open_url(create_page(), url)
        upload_files(page, *keyframe_paths, expected_keyframe_count=2)
        add_straight_trajectory(page, ARC[0], ARC[-1])
        render_and_wait(page)
        start_stalled_download(page)
        expect_save_status(page)
    expect(page.locator("#render-jobs")).to_contain_text("The studio server is not responding")
    expect(page.locator("#render-jobs progress")).to_be_hidden()
    add_pin(page, (30, 30))
    expect_save_status(page, "Not saved")

    with run_server_process(root, urlsplit(url).port) as (process, restarted_url):
        assert restarted_url == url
        expect_save_status(page)  # The open tab retries its save.
        upload_files(page, *keyframe_paths)
        expect_toast(page, "The project has start.png and end.png already")
        reload_page(page)
        expect_trajectory_count(page, 2)
        decode_images = "images => Promise.all(images.map(image => image.decode()))"
        assert page.locator("#keyframes img").evaluate_all(decode_images) == [None] * 2
        expect(page.locator("#render-jobs")).to_contain_text("The studio stopped before this take was finished")
        assert download_file(page, "MP4").name == "start - Take 1.mp4"
        page.click("#undo")
        expect(page.locator("#toast")).to_have_text("Undid pinning a point.")

        start_stalled_download(page)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert "Traceback" not in process.stderr.read()


def test_persistent_cookie_restores_access_after_browser_restart(page, create_page, server):
    add_straight_trajectory(page, ARC[0], ARC[-1])
    expect_save_status(page)
    persistent_cookies = [cookie for cookie in page.context.cookies() if cookie["expires"] > 0]
    restarted_page = open_url(create_page(storage_state={"cookies": persistent_cookies}), server.url)
    expect_trajectory_count(restarted_page, 1)
    assert "access token is missing" in create_page(storage_state={"cookies": []}).goto(server.url).text()


def test_concurrent_tabs_merge_edits_and_warn_on_conflict(page):
    other_page = open_second_tab(page, is_polling=False)
    add_pin(page, (30, 30))
    expect_save_status(page)
    add_pin(other_page, (200, 60))
    expect_trajectory_count(other_page, 2)
    expect_trajectory_count(page, 2)
    reload_page(page)
    np.testing.assert_allclose(get_trajectories(page), [[(30, 30)], [(200, 60)]], atol=1.5)

    for tab, preset in ((page, "Wait"), (other_page, "Ease")):
        tab.get_by_text(preset, exact=True).click()
        expect_save_status(tab)
    expect_notice(other_page, "conflicting changes to the clip's timing")
    other_page.click("#undo")
    assert get_state(other_page)["ease"] == [[0, 0], [0.5, 0], [1, 1]]


def test_unsaved_edits_survive_page_reload(page):
    expect_save_status(page)
    page.route("**/projects/*", lambda route: route.abort() if route.request.method == "PUT" else route.fallback())
    add_pin(page, (30, 30))
    expect_save_status(page, "Not saved")
    reload_page(page)
    expect_trajectory_count(page, 1)
    page.unroute("**/projects/*")
    expect_save_status(page)


def test_removing_larger_first_keyframe_rescales_trajectories_and_masks(empty_page, tmp_path):
    paths = [write_test_image(tmp_path / f"{index}.png", ARC[index], scale) for index, scale in enumerate((2, 1, 1))]
    region = {"mask": encode_mask_data_url(compute_radial_distance((160, 384), (720, 480)) < 60), "curve": "in"}
    segments = [{"tracks": []}, {"tracks": [[[160.5, 384.5], [240.5, 320.5]]], "regions": [region]}]
    (tmp_path / "drags.json").write_text(json.dumps({"segments": segments}))
    upload_files(empty_page, *paths, tmp_path / "drags.json", expected_keyframe_count=3)
    expect_last_step(empty_page, "opening drags.json")

    click_menu_item(empty_page, "0.png", "Remove")
    expect_trajectory_count(empty_page, 1)
    assert get_trajectories(empty_page) == [[[80, 192], [120, 160]]]
    mask_url = get_state(empty_page)["segments"][0]["regions"][0]["mask"]
    mask = np.array(decode_data_url(mask_url).convert("L")) > 127
    expected_mask = compute_radial_distance((80, 192), IMAGE_SIZE[::-1]) < 30
    assert np.mean(mask != expected_mask) < 0.002


def test_double_click_deletes_one_job_and_undo_restores_it_for_comparison(page):
    jobs = page.locator("#render-jobs")
    render_and_wait(page)
    render_and_wait(page)
    jobs.get_by_text("Delete").first.dblclick(delay=150)
    expect(jobs).to_contain_text("Take 2 is deleted")
    expect(jobs.locator("video")).to_have_count(1)
    jobs.get_by_text("Undo").click()
    expect(jobs.locator("video")).to_have_count(2)
    reload_page(page)
    expect(jobs.locator("b")).to_have_text(["Take 2", "Take 1"])

    page.click("#open-comparison")
    box = page.locator("#wipe-container").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 4, box["y"] + 20)
    videos = page.locator("#wipe-container video")
    expect(videos.last).to_have_css("clip-path", re.compile(r" 2[45](\.\d+)?%"))
    assert videos.evaluate_all("videos => videos.map(video => video.src.split('/').at(-2))") == ["1", "2"]


def test_polling_resumes_after_failure_and_cancelling_finished_job_keeps_it(page, server):
    jobs = page.locator("#render-jobs")
    page.route("**/status", lambda route: route.abort(), times=2)
    start_render(page, "nonterminating")
    expect(jobs).to_contain_text("Step 3 of 30")
    start_render(page, "flow")
    expect(jobs).to_contain_text("Waiting for its turn")

    # With polling blocked, the second job still shows its Cancel button after it has finished.
    page.route("**/status", lambda route: route.abort())
    jobs.get_by_text("Cancel").last.click()
    status_route = f"projects/{urlsplit(page.url).fragment}/status"
    with server.open_client() as client:
        while client.get(status_route).json()["jobs"][1]["status"] != "done":
            page.wait_for_timeout(100)
    jobs.get_by_text("Cancel").first.click()
    page.unroute("**/status")
    expect(jobs.locator("video")).to_have_count(1)
    expect(jobs).to_contain_text("Cancelled")


def test_model_download_reports_progress_cancellation_and_error(page):
    jobs = page.locator("#render-jobs")
    start_render(page, "stalled")
    expect(jobs.locator("progress")).to_have_attribute("value", "0.3")
    jobs.get_by_text("Cancel").click()
    start_render(page, "offline")
    expect(jobs).to_contain_text("The download failed (no network)")
    assert "--" not in jobs.inner_text()
    page.get_by_label("Model").select_option("draft")
    jobs.get_by_role("button", name="Try again").first.click()
    expect(jobs.locator("li:has(video)")).to_contain_text("draft")


def test_project_dialog_renames_duplicates_deletes_and_opens(page):
    name = "<img src=x onerror=alert(1)>"
    duplicate_name = f"{name} 2"
    add_pin(page, (30, 30))
    page.click("#name")
    page.get_by_label("Name", exact=True).fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text(name)

    page.click("#open-project-dialog")
    click_menu_item(page, name, "Duplicate")
    click_menu_item(page, duplicate_name, "Delete")
    page.locator("#project-list").get_by_text("Undo").click()
    click_menu_item(page, name, "Delete")
    page.locator("#project-list .open-project", has_text=duplicate_name).click()
    expect(page.locator("#project-dialog")).to_be_hidden()
    expect(page.locator("#name")).to_have_text(duplicate_name)
    expect_trajectory_count(page, 1)


def test_version_0_1_local_storage_project_is_migrated(create_page, keyframe_paths, tmp_path):
    legacy_project = {
        "images": [
            {"id": "a" * 16, "width": 240, "height": 360, "name": "start.png", "example": False},
            {"id": "b" * 16, "width": 240, "height": 360, "name": "end.png", "example": False},
        ],
        "segments": [{"tracks": [ARC.tolist()], "regions": []}, {"tracks": [], "regions": []}],
        "ease": "in-out",
        "settings": {"frames": 5, "fps": 10, "loop": False, "model": "tiny", "preset": "fast", "seed": 7},
    }
    with run_server(tmp_path / "projects") as server:
        origin = {"origin": server.url, "localStorage": [{"name": "project", "value": json.dumps(legacy_project)}]}
        page = open_url(create_page(storage_state={"cookies": [], "origins": [origin]}), server.login_url)
        expect(page.locator("#empty-state-text")).to_contain_text("This project needs start.png and end.png")
        upload_files(page, *keyframe_paths, expected_keyframe_count=2)
        expect_save_status(page)
        reload_page(page)
        assert get_trajectories(page) == [ARC.tolist()]
        assert get_state(page)["ease"] == "in-out"
        expect(page.get_by_label("Seed")).to_have_value("7")
        assert len(list(server.root.glob("*/project.json"))) == 1
