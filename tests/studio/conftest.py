import base64
import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from framer.perception import segmentation
from framer.perception.matching import Matches
from framer.studio import previews, region_masks, suggestions
from framer.studio.images import encode_jpeg
from tests.studio.marionette import run_firefox
from tests.studio.page_actions import DESKTOP, TIMEOUT_MS, open_project, write_test_image
from tests.studio.servers import ARC, FakeSegmenter, run_server


@pytest.fixture(autouse=True)
def stub_learned_matcher(monkeypatch):
    """The real matcher would download its weights."""
    no_matches = Matches(np.empty((0, 2, 2)), np.empty(0))
    monkeypatch.setattr(suggestions, "make_learned_matcher", lambda *_: lambda start, end: no_matches)


@pytest.fixture(autouse=True)
def stub_previews(request, monkeypatch):
    """Every edit requests two previews, which would take most of the time of a test that does not look at them."""
    uses_browser = {"browser", "firefox"} & set(request.fixturenames)
    if uses_browser and "real_previews" not in request.fixturenames:
        frames = [base64.b64encode(encode_jpeg(np.zeros((8, 8, 3), np.uint8))).decode()]
        monkeypatch.setattr(previews, "render_quick_preview", lambda *_: frames)
        monkeypatch.setattr(previews, "render_fine_preview", lambda *_: frames)
        monkeypatch.setattr(previews, "render_interval_preview", lambda *arguments: frames * (arguments[4] + 1))


@pytest.fixture
def real_previews():
    """Requesting this fixture disables `stub_previews`."""


@pytest.fixture
def fake_segmenter(monkeypatch):
    monkeypatch.setattr(segmentation, "Sam2Segmenter", FakeSegmenter)
    yield
    region_masks._get_segmenter.cache_clear()


def find_browser(*names):
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        (pytest.fail if os.environ.get("FRAMER_REQUIRE_BROWSER") else pytest.skip)(f"needs {names[0]}")
    return executable


@pytest.fixture(scope="package")
def browser():
    executable = find_browser("chromium", "google-chrome", "chromium-browser")
    with sync_playwright() as playwright:
        # Without a GPU, emulating one costs more than software compositing.
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def firefox(tmp_path_factory):
    with run_firefox(find_browser("firefox-esr", "firefox"), tmp_path_factory.mktemp("profile")) as session:
        yield session


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("projects")) as server:
        yield server


@pytest.fixture(scope="package")
def shared_context(browser):
    """A context opens a browser window, which costs far more than a tab. A blank tab keeps this one open."""
    with browser.new_context(**DESKTOP) as context:
        context.new_page()
        yield context


@pytest.fixture
def create_page(browser, shared_context):
    """A factory of pages. Options create a separate context. An uncaught exception or an alert fails the test."""
    failures = []

    def handle_dialog(dialog):
        if dialog.type != "beforeunload":
            failures.append(dialog)
        dialog.accept()

    def monitor_page(page):
        page.on("pageerror", lambda error: failures.append(error))
        page.on("dialog", handle_dialog)

    def open_page(**context_options):
        context = shared_context
        if context_options:
            context = exit_stack.enter_context(browser.new_context(**DESKTOP | context_options))
            context.on("page", monitor_page)
        context.set_default_timeout(TIMEOUT_MS)
        return context.new_page()

    shared_context.on("page", monitor_page)
    with ExitStack() as exit_stack:
        yield open_page
    shared_context.remove_listener("page", monitor_page)
    for page in shared_context.pages[1:]:
        page.close()
    shared_context.set_offline(False)
    assert not failures


@pytest.fixture
def empty_page(create_page, server):
    """The page with an empty project."""
    return open_project(create_page(), server)


@pytest.fixture
def keyframe_paths(tmp_path):
    return write_test_image(tmp_path / "start.png", ARC[0]), write_test_image(tmp_path / "end.png", ARC[-1])


@pytest.fixture
def page(create_page, server, keyframe_paths):
    """The page with two keyframes, in which a disc moves from `ARC[0]` to `ARC[-1]`."""
    return open_project(create_page(), server, keyframe_paths)
