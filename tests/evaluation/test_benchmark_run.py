import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from framer import FramerError
from framer.cli.main import main
from framer.evaluation import methods
from framer.evaluation.methods import InterpolationMethod
from framer.evaluation.report_directory import check_settings_match
from framer.utils import source_digests
from tests.evaluation.clips import (
    CROSSFADE_OPTIONS,
    make_benchmark_arguments,
    make_sliding_frames,
    run_benchmark,
    save_frames,
)
from tests.training.processes import start_processes, wait_for_processes
from tests.training.runs import save_video

TINY_OPTIONS = "--model tiny --steps 2 --clips 5 --gap 2 --size 32x32 --metrics psnr,ssim,position_error --tracks known"
RELEASE_0_1_AUTOPILOT = {
    "points": 5,
    "search_radius": 5,
    "consistency_radius": 3,
    "feature_block": -2,
    "update": True,
    "bidirectional": True,
}
RELEASE_0_1_OPTIONS = {
    "framer": "0.1.0",
    "preset": "paper",
    "steps": None,
    "seed": 0,
    "guidance": 3.0,
    "tracks": None,
    "autopilot": RELEASE_0_1_AUTOPILOT,
    "detail": True,
    "progress": False,
}


@pytest.fixture
def sampled_clips(monkeypatch):
    """A list that receives the name of every clip that is sampled."""
    original_call = InterpolationMethod.__call__
    clip_names = []

    def record_call(self, clip, *args):
        clip_names.append(clip.name)
        return original_call(self, clip, *args)

    monkeypatch.setattr(InterpolationMethod, "__call__", record_call)
    return clip_names


def test_report_contains_scores_and_lists_worst_clip_first(dataset_root, tmp_path):
    report = run_benchmark("folder", dataset_root, tmp_path / "out", CROSSFADE_OPTIONS)
    assert report["clip_count"] == 3
    assert report["metrics"]["psnr"] == pytest.approx(20 * np.log10(255 / 10))
    page = (tmp_path / "out/index.html").read_text()
    assert page.index("<b>&lt;b&gt;&amp;</b>") < page.index("<b>c</b>") < page.index("<b>a</b>")


def test_clip_names_keep_dots_of_video_name(tmp_path):
    save_video(tmp_path / "data/v1.5.mp4", make_sliding_frames(6))
    report = run_benchmark("folder", tmp_path / "data", tmp_path / "out", CROSSFADE_OPTIONS)
    assert [clip["name"] for clip in report["clips"]] == ["v1.5.mp4-00000", "v1.5.mp4-00003"]


def test_report_marks_dataset_subset_as_not_comparable(tmp_path):
    save_frames(tmp_path / "data/bear", make_sliding_frames(9))
    report = run_benchmark("davis7", tmp_path / "data", tmp_path / "out", "--model minterpolate --metrics psnr")
    assert not report["comparable"]
    table = (tmp_path / "out/report.md").read_text()
    assert "not comparable with the paper: it has 1 clips, and DAVIS-7 has 357" in table
    assert "| *paper:* Framer | 21.23 |" in table


@pytest.mark.slow
def test_sharded_and_resumed_runs_match_single_process_run(tmp_path, monkeypatch):
    sharded_arguments = make_benchmark_arguments("scenes", None, tmp_path / "sharded", TINY_OPTIONS)
    processes = start_processes(["-m", "framer", *sharded_arguments], processes=2)
    expected_report = run_benchmark("scenes", None, tmp_path / "single", TINY_OPTIONS)

    original_call = InterpolationMethod.__call__
    clip_names = []

    def interrupt_third_call(self, clip, *args):
        clip_names.append(clip.name)
        if len(clip_names) == 3:
            raise KeyboardInterrupt
        return original_call(self, clip, *args)

    monkeypatch.setattr(InterpolationMethod, "__call__", interrupt_third_call)
    assert main(make_benchmark_arguments("scenes", None, tmp_path / "resumed", TINY_OPTIONS)) == 130
    assert run_benchmark("scenes", None, tmp_path / "resumed", TINY_OPTIONS)["clips"] == expected_report["clips"]
    assert clip_names == ["0000", "0001", "0002", "0002", "0003", "0004"]

    assert ["wrote" in stderr for stderr in wait_for_processes(processes)] == [True, False]
    sharded_report = json.loads((tmp_path / "sharded/report.json").read_text())
    assert sharded_report["clip_count"] == expected_report["clip_count"] == 5
    # The runs use different thread counts, so their rounding differs.
    assert sharded_report["metrics"] == pytest.approx(expected_report["metrics"], rel=1e-3)


def test_adding_metric_reuses_cached_frames(dataset_root, tmp_path, monkeypatch):
    run_benchmark("folder", dataset_root, tmp_path / "out", CROSSFADE_OPTIONS)
    monkeypatch.setitem(methods.BASELINES, "crossfade", None)
    report = run_benchmark("folder", dataset_root, tmp_path / "out", CROSSFADE_OPTIONS + ",ssim")
    assert report["metrics"].keys() == {"psnr", "ssim"}


def test_missing_metric_weights_are_reported_before_sampling(dataset_root, tmp_path, monkeypatch, capsys):
    options = CROSSFADE_OPTIONS + ",lpips"
    monkeypatch.setattr("framer.utils.download.hf_hub_download", Mock(side_effect=OSError("no network")))
    monkeypatch.setattr("framer.utils.download.try_to_load_from_cache", Mock(return_value=None))
    with monkeypatch.context() as patch:
        patch.setattr(InterpolationMethod, "__call__", Mock(side_effect=KeyboardInterrupt))
        main(make_benchmark_arguments("folder", dataset_root, tmp_path / "out", options))
    assert "lpips is not computed: cannot get timm/vgg16" in capsys.readouterr().err
    report = run_benchmark("folder", dataset_root, tmp_path / "out", options)
    assert list(report["metrics"]) == ["psnr"]
    assert "no network" in report["not_computed"]["lpips"]


def test_runs_file_produces_combined_table(dataset_root, tmp_path):
    (tmp_path / "runs.yaml").write_text("runs:\n  a | fade: --model crossfade\n  ours: --model flow\n")
    options = f"{CROSSFADE_OPTIONS} --runs {tmp_path}/runs.yaml"
    assert main(make_benchmark_arguments("folder", dataset_root, tmp_path / "out", options)) == 0
    table = (tmp_path / "out/report.md").read_text()
    assert "| a \\| fade | 28.131 ± " in table
    assert json.loads((tmp_path / "out/ours/report.json").read_text())["settings"]["model"] == "flow"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--model flow", "contains a run with model=crossfade"),
        ("--metrics psnr,beauty", "'beauty' is not a metric"),
        ("--gap 1", "gap must be a number from 2 to 127, not 1"),
        ("--tracks known", "only generated scenes"),
        ("--clips 0", "--clips must be"),
        ("--seeds 1,1", "--seeds must be distinct"),
        ("--seeds 0,1 --seed 1", "--seed and --seeds cannot be combined"),
        ("--seeds=-1,1", "each seed must be"),
        ("--weights missing", "--weights must be a directory"),
        ("--results missing", "--results must be a directory"),
        ("--study study", "--study requires --runs"),
        ("--true-distances", "requires --model to be a backbone"),
        ("--model flow --true-distances --tracks opencv", "cannot be combined"),
    ],
)
def test_invalid_option_prints_one_line_error(dataset_root, tmp_path, capsys, options, expected_message):
    run_benchmark("folder", dataset_root, tmp_path / "out", CROSSFADE_OPTIONS)
    capsys.readouterr()
    arguments = make_benchmark_arguments("folder", dataset_root, tmp_path / "out", f"{CROSSFADE_OPTIONS} {options}")
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


def test_corrupt_cache_entries_are_rebuilt(dataset_root, tmp_path, sampled_clips, capsys):
    output_directory = tmp_path / "out"
    options = f"{CROSSFADE_OPTIONS} --model draft"
    expected_metrics = run_benchmark("folder", dataset_root, output_directory, options)["metrics"]
    for name in ("scores/a.safetensors", "scores/c.json", "frames/<b>&/frame_00001.png"):
        path = output_directory / name
        path.write_bytes(path.read_bytes()[:20])
    sampled_clips.clear()
    assert run_benchmark("folder", dataset_root, output_directory, options)["metrics"] == expected_metrics
    assert sorted(sampled_clips) == ["<b>&", "c"]
    assert "starting with <b>&: the stored frames were modified or removed" in capsys.readouterr().err


def test_only_code_change_resamples_and_is_reported(dataset_root, tmp_path, monkeypatch, sampled_clips, capsys):
    module_path = tmp_path / "framer/flow/network.py"
    module_path.parent.mkdir(parents=True)
    shutil.copytree(source_digests.PACKAGE_DIRECTORY / "evaluation", tmp_path / "framer/evaluation")
    monkeypatch.setattr(source_digests, "PACKAGE_DIRECTORY", tmp_path / "framer")
    monkeypatch.setattr(methods, "compute_modules_digest", source_digests.compute_modules_digest.__wrapped__)

    def count_sampled_clips(source):
        module_path.write_text(source)
        sampled_clips.clear()
        run_benchmark("folder", dataset_root, tmp_path / "out", f"{CROSSFADE_OPTIONS} --model draft")
        return len(sampled_clips)

    assert count_sampled_clips("class A:\n  def f(): return '#'") == 3
    assert count_sampled_clips("'Doc.'\n# Note.\nclass A:\n  def f():\n    'Doc.'\n    return '#'  # Note.") == 0
    assert "again" not in capsys.readouterr().err
    assert count_sampled_clips("class A:\n  def f(): return '# '") == 3
    assert capsys.readouterr().err.count("Framer's code has changed") == 1


@pytest.mark.parametrize("model", ["crossfade", "flow"])
def test_release_0_1_directory_resumes_and_is_sampled_again(dataset_root, tmp_path, sampled_clips, model):
    output_directory = tmp_path / "out"
    options = f"{CROSSFADE_OPTIONS} --model {model}"
    run_benchmark("folder", dataset_root, output_directory, options)

    (output_directory / ".framer").unlink()
    settings = json.loads((output_directory / "settings.json").read_text())
    old_settings = {key: settings[key] for key in ("version", "data", "gap", "step", "size", "fit", "model")}
    if model == "flow":
        old_settings |= RELEASE_0_1_OPTIONS
    (output_directory / "settings.json").write_text(json.dumps(old_settings))
    for path in output_directory.glob("scores/*.json"):
        metadata = json.loads(path.read_text())
        path.write_text(json.dumps({"truth": metadata["inputs"]["truth"], "paths": [], "usage": metadata["usage"]}))

    sampled_clips.clear()
    assert run_benchmark("folder", dataset_root, output_directory, options)["clip_count"] == 3
    assert len(sampled_clips) == 3


@pytest.mark.parametrize(
    ("old_options", "expected_options"),
    [
        ({}, {}),
        ({"steps": 10, "autopilot": False}, {"steps": 10, "autopilot": "off"}),
        ({"autopilot": RELEASE_0_1_AUTOPILOT | {"update": False}}, {"autopilot": "no-update"}),
        (
            {"autopilot": RELEASE_0_1_AUTOPILOT | {"bidirectional": False, "points": 7}},
            {"autopilot": "no-check", "autopilot_points": 7},
        ),
    ],
)
def test_release_0_1_diffusion_settings_match_only_equivalent_options(tmp_path, old_options, expected_options):
    common_settings = {"version": 1, "data": "Your clips", "gap": 2, "model": "tiny"}
    (tmp_path / "settings.json").write_text(json.dumps(common_settings | RELEASE_0_1_OPTIONS | old_options))
    check_settings_match(tmp_path, common_settings | expected_options)
    with pytest.raises(FramerError, match="contains a run with seed="):
        check_settings_match(tmp_path, common_settings | expected_options | {"seed": 1})
