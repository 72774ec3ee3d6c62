import io

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from framer.cli.main import main
from tests.evaluation.clips import make_benchmark_arguments, make_constant_frames, run_benchmark, save_frames

# For each sequence, the error in 8-bit levels of the crossfade and of the precomputed frames.
ERRORS = {"a": (40, 36), "</script> #b?": (4, 3), "c": (20, 17), "d": (10, 8)}


@pytest.fixture
def comparison_directory(tmp_path):
    for name, (crossfade_error, precomputed_error) in ERRORS.items():
        true_level = 100 + crossfade_error
        save_frames(tmp_path / "data" / name, make_constant_frames(50, true_level, 150, 0))
        clip_name = f"{name.replace('/', '-')}-00000"
        save_frames(tmp_path / "results" / clip_name, make_constant_frames(true_level - precomputed_error))
    runs = f"runs:\n  crossfade: ''\n  <i>precomputed: --results {tmp_path / 'results'}\n  longer: --gap 3\n"
    (tmp_path / "runs.yaml").write_text(runs)
    options = f"--model crossfade --gap 2 --metrics psnr --runs {tmp_path / 'runs.yaml'}"
    assert main(make_benchmark_arguments("folder", tmp_path / "data", tmp_path / "out", options)) == 0
    return tmp_path / "out"


def test_paired_difference_detects_small_consistent_gain(comparison_directory):
    crossfade_psnr, precomputed_psnr = 20 * np.log10(255 / np.array(list(ERRORS.values()))).T
    low, high = stats.ttest_rel(precomputed_psnr, crossfade_psnr).confidence_interval()
    report = (comparison_directory / "report.md").read_text()
    difference_table = report.split("minus crossfade")[1].split("##")[0]
    assert f"precomputed | +{(low + high) / 2:.3f} ± {(high - low) / 2:.3f} better |" in difference_table
    assert "longer" not in difference_table  # Its clips have the same names, but different frames.


def test_player_plays_seeks_zooms_and_shows_error_maps_after_directory_is_moved(comparison_directory, browser):
    page = browser.new_page()
    page_errors = []
    page.on("pageerror", lambda error: page_errors.append(error))
    moved_directory = comparison_directory.rename(comparison_directory.with_name("moved"))
    page.goto((moved_directory / "index.html").as_uri())

    def read_panel_levels():
        screenshots = (Image.open(io.BytesIO(view.screenshot())) for view in page.locator(".view").all())
        return [screenshot.getpixel((50, 50))[0] for screenshot in screenshots]

    page.wait_for_function("document.querySelector('#frame').value == 2")
    assert page.locator("figcaption b").all_inner_texts() == ["ground truth", "crossfade", "<i>precomputed"]
    assert page.locator("#clip").input_value() == "<-script> #b?-00000"  # the largest difference in PSNR
    page.keyboard.press("ArrowRight")
    assert page.locator("#play").inner_text() == "Play"
    page.locator("#frame").fill("0")
    page.locator("#frame").fill("1")
    assert read_panel_levels() == [104, 100, 101]
    page.locator("#errors").check()
    assert read_panel_levels() == [104, 16, 12]

    def get_zoom_factor():
        canvas_box, view_box = (page.locator(selector).last.bounding_box() for selector in ("canvas", ".view"))
        return canvas_box["width"] / view_box["width"]

    page.locator(".view").first.dblclick()
    assert get_zoom_factor() == pytest.approx(4)
    page.locator("#zoom").fill("2")
    assert get_zoom_factor() == pytest.approx(2)
    assert not page_errors


def test_subject_psnr_scores_only_frames_with_mask(tmp_path):
    frames = make_constant_frames(100, 100, 200, 100)
    frames[1, 4:8, 4:8] = 110
    mask = np.zeros((16, 16, 3), np.uint8)
    mask[4:8, 4:8] = (0, 128, 0)
    save_frames(tmp_path / "DAVIS/JPEGImages/480p/bear", frames)
    save_frames(tmp_path / "DAVIS/Annotations/480p/bear", [mask], "1.png")
    options = "--model crossfade --gap 3 --size 16x16 --metrics subject_psnr"
    report = run_benchmark("davis7", tmp_path / "DAVIS", tmp_path / "out", options)
    assert report["metrics"] == {"subject_psnr": pytest.approx(20 * np.log10(255 / 10))}

    save_frames(tmp_path / "unannotated/bear", frames)
    report = run_benchmark("davis7", tmp_path / "unannotated", tmp_path / "unannotated-out", options)
    assert "requires subject masks" in report["not_computed"]["subject_psnr"]
