import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from framer.cli.main import main
from framer.evaluation.tally import compute_preference_interval
from tests.evaluation.clips import (
    CROSSFADE_OPTIONS,
    make_benchmark_arguments,
    make_constant_frames,
    save_frames,
    write_runs_file,
)

MIDDLE_LEVELS = {"a": 200, "<b>&": 210, "c": 220}  # of the run "ours"; the crossfade has 100


@pytest.fixture
def study_arguments(dataset_root, tmp_path):
    """The arguments with which the study in `tmp_path / "study"` was written."""
    for name, level in MIDDLE_LEVELS.items():
        save_frames(tmp_path / "results" / name, make_constant_frames(level))
    runs = write_runs_file(tmp_path, {"crossfade": "", "ours": f"--results {tmp_path / 'results'}"})
    options = f"{CROSSFADE_OPTIONS} {runs} --study {tmp_path / 'study'}"
    arguments = make_benchmark_arguments("folder", dataset_root, tmp_path / "out", options)
    assert main(arguments) == 0
    return arguments


@pytest.fixture
def video_ids(study_arguments, tmp_path):
    """The ID of each video by (clip name, run label)."""
    videos = json.loads((tmp_path / "study/key.json").read_text())["videos"]
    return {(video["clip"], video["run"]): video_id for video_id, video in videos.items()}


def test_votes_from_blind_shuffled_page_are_tallied(study_arguments, tmp_path, browser, capsys):
    page_directory = (tmp_path / "study/page").rename(tmp_path / "moved")
    page_text = (page_directory / "index.html").read_text() + " ".join(path.name for path in page_directory.rglob("*"))
    assert "crossfade" not in page_text
    page = browser.new_page()
    page_errors = []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.add_init_script("window.setInterval = () => {}")  # The test steps through the frames itself.
    page.goto((page_directory / "index.html").as_uri())
    assert page.evaluate("new Set(Array.from({length: 2000}, () => String(createSession().trials))).size") == 6 * 2**3

    def read_middle_levels():
        page.wait_for_selector("canvas")
        page.evaluate("drawNextFrame()")
        screenshots = (Image.open(io.BytesIO(canvas.screenshot())) for canvas in page.locator("canvas").all())
        return [image.getpixel((image.width // 2, image.height // 2))[0] for image in screenshots]

    page.locator("main button").nth(int(np.argmin(read_middle_levels()))).click()
    page.click("#undo")
    chosen_levels = []
    for _ in MIDDLE_LEVELS:
        levels = read_middle_levels()
        chosen_levels.append(max(levels))
        page.keyboard.press(str(np.argmax(levels) + 1))
        page.reload()
    assert sorted(chosen_levels) == list(MIDDLE_LEVELS.values())
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "votes/saved.csv")
    assert not page_errors

    assert main(["tally", str(tmp_path / "study"), str(tmp_path / "votes")]) == 0
    assert "| ours | 3 | 100.0% | 43.9% to 100.0% |" in capsys.readouterr().out


def test_tally_counts_repeated_votes_once(video_ids, tmp_path, capsys):
    first_vote = f"participant,choice\np1,{video_ids['a', 'ours']}\n"
    (tmp_path / "1.csv").write_text(first_vote)
    (tmp_path / "2.csv").write_text(f"{first_vote}p1,{video_ids['c', 'ours']}\n")
    (tmp_path / "3.csv").write_text(f"Choice;Participant\r\n{video_ids['a', 'crossfade']};p2\r\n", "utf-8-sig")
    assert main(["tally", str(tmp_path / "study"), str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "3 votes from 2 participants on 2 clips" in output
    assert "| crossfade | 1 | 33.3% |" in output


def test_tally_refuses_invalid_votes(video_ids, tmp_path, capsys):
    expected_messages = {
        "participant,choice\np1,v123": "line 2: the choice 'v123' is not a video of this study",
        f"participant,choice\np1,{video_ids['a', 'ours']}\np1,{video_ids['a', 'crossfade']}": "are different votes",
        "participant,choice": "there are no votes",
        "method,psnr": "must have the columns participant and choice",
    }
    for text, expected_message in expected_messages.items():
        (tmp_path / "votes.csv").write_text(text)
        assert main(["tally", str(tmp_path / "study"), str(tmp_path / "votes.csv")]) == 1
        assert expected_message in capsys.readouterr().err


def test_study_of_other_frames_requires_overwrite(study_arguments, tmp_path):
    key = (tmp_path / "study/key.json").read_text()
    assert main(study_arguments) == 0
    Image.new("RGB", (16, 16)).save(tmp_path / "results/a/0.png")
    assert main(study_arguments) == 1
    assert (tmp_path / "study/key.json").read_text() == key
    assert main([*study_arguments, "--overwrite"]) == 0
    assert len(list((tmp_path / "study/page/videos").iterdir())) == 6


def test_interval_is_wilson_interval_at_effective_sample_size():
    is_chosen = (np.arange(200) < 150).astype(float)
    expected = stats.binomtest(150, 200).proportion_ci(method="wilson")
    assert compute_preference_interval(is_chosen, np.arange(200)) == pytest.approx(expected, abs=1e-3)
    # Participants who always vote alike carry as much information as one vote each.
    repeated_interval = compute_preference_interval(is_chosen.repeat(10), np.arange(200).repeat(10))
    assert repeated_interval == pytest.approx(expected, abs=1e-3)
