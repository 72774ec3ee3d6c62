import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from framer.evaluation.latex import escape_latex
from framer.evaluation.metrics import METRICS, Metric
from tests.evaluation.clips import (
    CROSSFADE_OPTIONS,
    make_constant_frames,
    run_benchmark,
    save_frames,
    write_runs_file,
)

AWKWARD_LABEL = '[1] 50% & $x_y^2$ #{a} ~\\ <|> "é", λ 中 --x'


@pytest.fixture
def report_directory(dataset_root, tmp_path):
    """A comparison of the crossfade with precomputed frames that have 1, 2 and 4 levels of error."""
    for name, level in (("a", 104), ("<b>&", 118), ("c", 106)):
        save_frames(tmp_path / "results" / name, make_constant_frames(level))
    runs = write_runs_file(tmp_path, {AWKWARD_LABEL: "", "=ours": f"--results {tmp_path / 'results'}"})
    run_benchmark("folder", dataset_root, tmp_path / "out", f"{CROSSFADE_OPTIONS},latency {runs}")
    return tmp_path / "out"


def test_csv_json_and_latex_contain_scores_of_all_runs(report_directory):
    crossfade_scores, precomputed_scores = 20 * np.log10(255 / np.array([[5, 20, 10], [1, 2, 4]]))
    expected_interval = stats.sem(precomputed_scores) * stats.t.ppf(0.975, 2)

    with (report_directory / "report.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["method"] for row in rows] == [AWKWARD_LABEL, "'=ours"]
    assert float(rows[0]["middle_psnr"]) == pytest.approx(crossfade_scores.mean())
    assert float(rows[1]["psnr_interval"]) == pytest.approx(expected_interval)
    assert rows[1]["latency"] == ""

    combined = json.loads((report_directory / "report.json").read_text())
    assert combined["runs"]["=ours"] == json.loads((report_directory / "ours/report.json").read_text())
    expected_difference = (precomputed_scores - crossfade_scores).mean()
    assert combined["differences"]["=ours"]["metrics"]["psnr"]["mean"] == pytest.approx(expected_difference)

    latex = (report_directory / "report.tex").read_text(encoding="ascii")
    assert rf"=ours & \textbf{{42.110}} {{\scriptsize $\pm$ {expected_interval:.3f}}} & -- \\" in latex
    assert latex.count(r"\textbf") == 2  # once per section


def test_latex_escaping():
    assert escape_latex("[a_b]\n50% --é中") == r"{[}a\_b{]} 50\% -{}-\'{e}(U+4E2D)"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("name", ["report", "paper"])
def test_latex_compiles_alone_and_included(report_directory, name):
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report}\end{document}"
    (report_directory / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", name]
    result = subprocess.run(command, cwd=report_directory, capture_output=True, text=True, errors="replace")
    assert f"Output written on {name}.pdf" in result.stdout, result.stdout


def test_static_clips_are_excluded_from_mean_psnr(dataset_root, tmp_path):
    expected = run_benchmark("folder", dataset_root, tmp_path / "out", CROSSFADE_OPTIONS)
    save_frames(dataset_root / "black", make_constant_frames(0, 0, 0))
    save_frames(dataset_root / "noise", np.random.default_rng(0).integers(16, 18, (3, 16, 16, 3), np.uint8))
    report = run_benchmark("folder", dataset_root, tmp_path / "out", CROSSFADE_OPTIONS)
    assert [report[key] for key in ("metrics", "intervals")] == [expected[key] for key in ("metrics", "intervals")]
    assert [clip["name"] for clip in report["clips"] if clip["static"]] == ["black", "noise"]
    assert "excludes 2 of 5 clips as static" in (tmp_path / "out/report.md").read_text()

    only_static = run_benchmark("folder", dataset_root / "black", tmp_path / "static", CROSSFADE_OPTIONS)
    assert only_static["metrics"] == {"psnr": 60}


@pytest.mark.parametrize("name", ["fid", "fvd"])
def test_frechet_metrics_have_bootstrap_interval(tmp_path, monkeypatch, name):
    def extract_middle_level(clip, ground_truth, output):
        return np.array([ground_truth[4, 0, 0, 0], output.frames[4, 0, 0, 0]], float).reshape(2, 1, 1).repeat(7, 1)

    errors = np.arange(10, 50, 4)
    for error in errors:
        save_frames(tmp_path / "data" / str(error), make_constant_frames(100, *[100 + error] * 7, 100))
    metric = Metric(name.upper(), 2, extract_middle_level, is_frechet=True)
    monkeypatch.setitem(METRICS, name, metric)
    report = run_benchmark("folder", tmp_path / "data", tmp_path / "out", f"--model crossfade --metrics {name}")
    assert report["metrics"][name] == pytest.approx(errors.mean() ** 2 + errors.repeat(7).var(ddof=1))
    # The distance is about the mean of the squared errors, whose interval is known.
    expected_interval = stats.sem(errors**2) * stats.t.ppf(0.975, len(errors) - 1)
    assert report["intervals"]["metrics"][name] == pytest.approx(expected_interval, rel=0.25)


def test_cached_scores_are_recomputed_if_masks_change(tmp_path):
    frames = make_constant_frames(50, 110, 150)
    frames[1, 8:] = 120
    save_frames(tmp_path / "DAVIS/JPEGImages/480p/bear", frames)
    options = f"{CROSSFADE_OPTIONS},subject_psnr --size 16x16"
    for rows, error in ((slice(8), 10), (slice(8, 16), 20)):
        masks = np.zeros_like(frames)
        masks[:, rows] = 255
        shutil.rmtree(tmp_path / "DAVIS/Annotations", ignore_errors=True)
        save_frames(tmp_path / "DAVIS/Annotations/480p/bear", masks)
        report = run_benchmark("davis7", tmp_path / "DAVIS", tmp_path / "out", options)
        assert report["metrics"]["subject_psnr"] == pytest.approx(20 * np.log10(255 / error))
