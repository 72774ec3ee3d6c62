"""End-to-end tests that no edit is lost to another tab, an outage, a damaged file or a reordering."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from playwright.sync_api import expect

from framer.studio.projects import ProjectStore
from tests.studio.page_actions import (
    add_object,
    add_pin,
    add_straight_trajectory,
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
    upload_files,
    write_test_image,
)
from tests.studio.servers import ARC, create_project
from tests.test_stored_formats import COMMIT_C88AFFD, FIXTURE_DIRECTORY

RANDOM_EDITS_SCRIPT = Path(__file__).with_name("random_edits.js")
WAIT_CURVE = [[0, 0], [0.5, 0], [1, 1]]


def get_project_directory(page, server):
    return server.root / urlsplit(page.url).fragment


def get_object_curves(page):
    return {region["number"]: region["curve"] for region in get_state(page)["segments"][0]["regions"]}


def time_object(page, number, preset):
    page.get_by_text(f"Object {number}", exact=True).click()
    page.get_by_text(preset, exact=True).click()
    expect_save_status(page)


def test_random_edits_outages_and_restarts_lose_nothing(empty_page):
    totals = empty_page.evaluate(RANDOM_EDITS_SCRIPT.read_text(), list(range(1, 13)))
    assert totals.pop("failures") == []
    assert min(totals.values()) > 5, f"the sequences must exercise every case: {totals}"


def test_conflicting_object_edits_are_named_and_keep_numbers(page, fake_segmenter):
    add_object(page, ARC[0], number=1)
    add_object(page, (150, 60), number=2)
    other_page = open_second_tab(page, is_polling=False)
    time_object(page, 1, "Wait")
    time_object(other_page, 1, "Ease")
    for tab in (other_page, page):
        expect_notice(tab, "conflicting changes to the timing of object 1")
    assert get_object_curves(page) == {1: "in-out", 2: "linear"}

    page.get_by_label("Delete object 1").click()
    expect_save_status(page)
    assert get_object_curves(page) == {2: "linear"}
    time_object(other_page, 1, "Wait")
    expect_notice(other_page, "conflicting changes to object 1")
    assert get_object_curves(other_page) == {1: WAIT_CURVE, 2: "linear"}


def test_offline_edits_of_closed_tab_survive_edits_in_another(page):
    other_page = open_second_tab(page)
    page.context.set_offline(True)
    add_pin(page, (30, 30))
    expect_save_status(page, "Not saved")
    page.close()
    page.context.set_offline(False)
    add_pin(other_page, (200, 60))
    expect_notice(other_page, "Recovered the unsaved edits")
    expect_save_status(other_page)
    reload_page(other_page)
    np.testing.assert_allclose(sorted(get_trajectories(other_page)), [[(30, 30)], [(200, 60)]], atol=1.5)
    assert urlsplit(other_page.url).fragment not in other_page.evaluate("Object.keys(localStorage).join()")


def test_errors_clear_and_images_load_when_server_returns(page):
    page.context.set_offline(True)
    page.click("#reverse-keyframes")  # The images get other URLs.
    expect_save_status(page, "Not saved")
    page.click("#render")
    expect_toast(page, "not responding")
    with page.expect_response(lambda response: "/images/" in response.url and "small" not in response.url):
        page.context.set_offline(False)
    expect_save_status(page)
    expect(page.locator(".toast.error, .toast.notice")).to_have_count(0)
    for thumbnail in page.locator("#keyframes img").all():
        expect(thumbnail).not_to_have_js_property("naturalWidth", 0)


def test_damaged_files_affect_only_their_own_step_or_project(page, server):
    add_pin(page, (30, 30))
    add_pin(page, (200, 60))
    expect_save_status(page)
    directory = get_project_directory(page, server)
    step_path = directory / "steps" / f"{json.loads((directory / 'project.json').read_text())['current']}.json"
    step_path.write_text(step_path.read_text()[:50])
    nested_project = create_project(server.root)
    (nested_project.directory / "project.json").write_text("[" * 200_000)

    reload_page(page)
    expect_notice(page, "The last saved edit is corrupt")
    expect_trajectory_count(page, 1)
    add_pin(page, (100, 100))
    expect_save_status(page)
    page.click("#open-project-dialog")
    expect(page.locator("#project-list li", has_text=nested_project.id)).to_contain_text("cannot read project.json")


def test_loop_paths_survive_reversing_while_loop_is_off(page, tmp_path):
    upload_files(page, write_test_image(tmp_path / "third.png"), expected_keyframe_count=3)
    page.get_by_label("Loop back").check()
    page.get_by_title("third.png", exact=True).click()
    add_straight_trajectory(page, ARC[0], ARC[-1])
    expected_state = get_state(page)
    page.get_by_label("Loop back").uncheck()
    for first_name in ("third.png", "start.png"):
        page.click("#reverse-keyframes")
        expect(page.locator("#keyframes img").first).to_have_attribute("alt", first_name)
    page.get_by_label("Loop back").check()
    assert get_state(page) == expected_state


def test_unreadable_file_leaves_open_project_and_list_unchanged(page, server, tmp_path):
    url = page.url
    project_count = len(ProjectStore(server.root).list_summaries())
    (tmp_path / "broken.mp4").write_text("not a video")
    upload_files(page, tmp_path / "broken.mp4")
    expect_toast(page, "broken.mp4")
    assert page.url == url
    assert len(ProjectStore(server.root).list_summaries()) == project_count


def test_version_1_project_opens_with_history_and_take(create_page, server, tmp_path):
    shutil.unpack_archive(FIXTURE_DIRECTORY / f"{COMMIT_C88AFFD}.tar.xz", tmp_path, filter="data")
    (project_file,) = tmp_path.glob("studio/*/project.json")
    shutil.copytree(project_file.parent, server.root / project_file.parent.name)
    page = open_url(create_page(), f"{server.login_url}#{project_file.parent.name}")
    assert get_trajectories(page) == [[[40, 30], [32, 30]]]
    expect(page.locator("#render-jobs video")).to_have_count(1)
    page.click("#undo")
    page.locator("#render-jobs").get_by_text("Edit").click()
    expect_last_step(page, "bringing back Take 1")
    expect_save_status(page)
    reload_page(page)
    assert get_trajectories(page) == [[[40, 30], [32, 30]]]
