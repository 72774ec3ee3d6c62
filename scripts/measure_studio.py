"""Usage: python scripts/measure_studio.py [--scale 2] [START END]

Measures the latency of the studio's previews in headless Chromium. The pair, by default the example, is resized to
1080p. Each edit draws a trajectory, and is timed from the release of the mouse button.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps
from playwright.sync_api import Page, sync_playwright

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
IMAGE_SIZE = (1920, 1080)
EDIT_COUNT = 8
STAGE_LABELS = ("draft", "full quality, every other frame", "full quality, all frames")
# Sets `window.latencies` to a promise of the seconds from the next pointerup until each stage of the preview is shown.
START_TIMER_SCRIPT = """() => {
  const { promise, resolve } = Promise.withResolvers();
  window.latencies = promise;
  const seconds = {};
  let releaseTime;
  document.addEventListener("pointerup", () => (releaseTime = performance.now()), { once: true, capture: true });
  document.getElementById("preview").addEventListener("refreshed", ({ detail: stage }) => {
    seconds[stage] = (performance.now() - releaseTime) / 1000;
    if (stage === "fine") resolve([seconds.quick, seconds.half ?? seconds.fine, seconds.fine]);
  });
}"""


def measure_edit_latency(page: Page, edit_index: int) -> list[float]:
    """Draw a trajectory and delete it again. Return the latency in seconds of each preview stage."""
    page.wait_for_selector("#previewer[data-state=fine]")
    box = page.locator("#start").bounding_box()
    assert box is not None
    x = box["x"] + 0.42 * box["width"]
    y = box["y"] + (0.2 + 0.05 * edit_index) * box["height"]
    page.evaluate(START_TIMER_SCRIPT)
    page.mouse.move(x, y)
    page.mouse.down()
    for step in range(1, 9):  # The drag lasts 0.4 s, about as long as a user's.
        page.mouse.move(x + 8 * step, y - step * (8 - step))
        page.wait_for_timeout(50)
    page.mouse.up()
    latencies = page.evaluate("latencies")
    page.keyboard.press("Delete")
    return latencies


def read_server_url(server: subprocess.Popen[str]) -> str:
    for line in server.stderr or ():
        if match := re.search(r"http\S+", line):
            return match[0]
    raise RuntimeError("framer studio exited before it printed its URL")


def main(sources: list[str], scale: float) -> None:
    with tempfile.TemporaryDirectory() as temp_directory, sync_playwright() as playwright:
        image_paths = [Path(temp_directory, name) for name in ("start.jpg", "end.jpg")]
        sources = sources or [str(EXAMPLES_DIRECTORY / path.name) for path in image_paths]
        for path, source in zip(image_paths, sources, strict=True):
            ImageOps.fit(Image.open(source).convert("RGB"), IMAGE_SIZE).save(path, quality=95)
        studio_options = ["--no-browser", "--port", "0", "--projects", temp_directory]
        command = [sys.executable, "-m", "framer", "studio", *studio_options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = read_server_url(server)
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1440, "height": 900}, device_scale_factor=scale)
                page.set_default_timeout(120_000)
                page.goto(url)
                page.wait_for_selector("body[data-ready]")
                page.set_input_files("#files", image_paths)
                page.wait_for_selector("#name:text-is('start')")
                latencies = [measure_edit_latency(page, index) for index in range(EDIT_COUNT)]
            finally:
                server.terminate()
    for label, seconds in zip(STAGE_LABELS, zip(*latencies, strict=True), strict=True):
        print(f"{label}: median {statistics.median(seconds):.2f} s, maximum {max(seconds):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="IMAGE")
    parser.add_argument("--scale", type=float, default=1, help="the browser's device pixel ratio")
    main(**vars(parser.parse_args()))
