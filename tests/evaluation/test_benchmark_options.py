"""Each option of `framer benchmark` has the effect that it claims, or the command says that it has none."""

import json
import shutil
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest

from framer.cli.main import main
from framer.evaluation.methods import InterpolationMethod, MethodOutput
from framer.interpolators.flow import BackboneModel
from framer.interpolators.model_spec import ModelSpec
from tests.evaluation.clips import (
    CROSSFADE_OPTIONS,
    make_benchmark_arguments,
    make_constant_frames,
    make_sliding_frames,
    read_frames,
    run_benchmark,
    save_frames,
    write_runs_file,
)

TINY_OPTIONS = "--model tiny --steps 2 --gap 2 --size 32x32 --work-size 32x32 --metrics psnr --tracks known"
FLOW_OPTIONS = "--model flow --gap 2 --size 32x32 --metrics psnr"


@pytest.fixture(scope="module", autouse=True)
def share_loaded_models():
    """Load each model once, because loading takes longer than sampling these clips."""
    original_load = ModelSpec.load
    load_model = cache(lambda name, dtype: original_load(ModelSpec(name, dtype=dtype)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelSpec, "load", lambda spec: load_model(spec.model, spec.dtype).with_options(**spec.options))
        yield


@pytest.fixture(scope="module")
def sample_clip(tmp_path_factory):
    """A cached function from options to the frames of the first scene."""

    @cache
    def run_with_options(options):
        directory = tmp_path_factory.mktemp("report")
        run_benchmark("scenes", None, directory, f"--clips 1 {options}")
        return read_frames(directory / "frames/0000")

    return run_with_options


@pytest.mark.parametrize(
    ("base_options", "option"),
    [
        (TINY_OPTIONS, "--seed 1"),
        (TINY_OPTIONS, "--steps 3"),
        (TINY_OPTIONS, "--preset fast"),
        (TINY_OPTIONS, "--guidance 1"),
        (TINY_OPTIONS, "--control-scale 0"),
        (TINY_OPTIONS, "--control-steps 1:2"),
        (TINY_OPTIONS, "--from-draft 0.5"),
        (TINY_OPTIONS, "--no-detail"),
        (TINY_OPTIONS, "--work-size 48x48"),
        (TINY_OPTIONS, "--tracks opencv"),
        (FLOW_OPTIONS, "--dtype bfloat16"),
        (FLOW_OPTIONS, "--tracks known"),
        (FLOW_OPTIONS, "--no-align"),
        (FLOW_OPTIONS + " --no-align", "--true-distances"),
    ],
)
def test_option_changes_frames(sample_clip, base_options, option):
    frames, default_frames = sample_clip(f"{base_options} {option}"), sample_clip(base_options)
    assert frames.shape == default_frames.shape == (3, 32, 32, 3)
    assert (frames != default_frames).any()


def test_autopilot_and_loading_options_reach_model(tmp_path, monkeypatch):
    """Their effects are tested with the model: they need downloads, a compiler or textured clips."""
    expected_options = {
        "matcher": "dino",
        "autopilot": "no-check",
        "autopilot_points": 2,
        "search_radius": 7,
        "consistency_radius": 1,
        "feature_block": 0,
        "lora": str(tmp_path),
    }
    specs = []

    def record_spec(spec):
        specs.append(spec)
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelSpec, "load", record_spec)
    options = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in expected_options.items())
    options += " --model tiny --metrics psnr --base other --device cpu --compile"
    assert main(make_benchmark_arguments("scenes", None, tmp_path / "out", options)) == 130
    assert specs == [ModelSpec("tiny", "other", "cpu", None, True, expected_options | {"seed": 0})]


def test_seeds_report_mean_and_spread_of_single_seed_runs(tmp_path, monkeypatch):
    options = f"{TINY_OPTIONS} --clips 2 --steps 1 --guidance 1"
    first, second = (run_benchmark("scenes", None, tmp_path / str(seed), f"{options} --seed {seed}") for seed in (0, 1))
    sampled_seeds = []
    original_call = InterpolationMethod.__call__
    monkeypatch.setattr(
        InterpolationMethod, "__call__", lambda *args: sampled_seeds.append(args[-1]) or original_call(*args)
    )
    report = run_benchmark("scenes", None, tmp_path / "0", f"{options} --seeds 0,1")
    assert sampled_seeds == [1, 1]

    scores = [first["metrics"]["psnr"], second["metrics"]["psnr"]]
    expected_std = abs(scores[0] - scores[1]) / np.sqrt(2)
    assert expected_std > 0
    assert [entry["metrics"]["psnr"] for entry in report["seeds"].values()] == pytest.approx(scores)
    assert report["metrics"]["psnr"] == pytest.approx(np.mean(scores))
    assert np.mean([clip["metrics"]["psnr"] for clip in report["clips"]]) == pytest.approx(np.mean(scores))
    assert report["seed_std"]["metrics"]["psnr"] == pytest.approx(expected_std)
    for name in ("report.md", "report.tex", "index.html"):
        assert f"(SD {expected_std:.3f})" in (tmp_path / "0" / name).read_text()
    assert str(report["seed_std"]["metrics"]["psnr"]) in (tmp_path / "0/report.csv").read_text()


def test_diffusion_model_samples_all_16_frames_of_cartoons(tmp_path, monkeypatch):
    save_frames(tmp_path / "data/clip", make_sliding_frames(16, size=(32, 32)))
    monkeypatch.setattr(BackboneModel, "prepare_interval", Mock(side_effect=AssertionError("flow rendered a frame")))
    options = "--model tiny --steps 1 --size 32x32 --work-size 32x32 --autopilot off --guidance 1 --metrics psnr"
    run_benchmark("cartoons", tmp_path / "data", tmp_path / "out", options)
    assert len(np.unique(read_frames(tmp_path / "out/frames/clip"), axis=0)) == 16


@pytest.mark.parametrize(
    ("options", "expected_reasons"),
    [
        ("--model tiny --no-detail", []),
        ("--model tiny --no-detail --steps 30 --seed 3 --matcher sift --autopilot off --work-size 16x16", []),
        ("--model flow", []),
        ("--model tiny", ["restores detail"]),
        ("--model tiny --no-detail --steps 3 --matcher dino", ["--matcher dino", "--steps 3"]),
        ("--model tiny --no-detail --preset fast --control-steps 0:6", ["--preset fast", "--control-steps 0:6"]),
        ("--model flow --true-distances", ["--true-distances"]),
        ("--model flow --tracks opencv", ["--tracks opencv"]),
        ("--model flow --clips 2 --size 32x32", ["it has 2 clips", "gap or size"]),
    ],
)
def test_only_settings_of_paper_are_comparable(dataset_root, tmp_path, monkeypatch, options, expected_reasons):
    protocol_path = tmp_path / "protocol.yaml"
    protocol_path.write_text("{gap: 2, size: [16, 16], clips: 3, paper: {Framer: {psnr: 21.23}}}")
    monkeypatch.setattr(InterpolationMethod, "__call__", lambda _, clip, frames, *args: MethodOutput(frames))
    report = run_benchmark(str(protocol_path), dataset_root, tmp_path / "out", f"{options} --metrics psnr")
    assert report["comparable"] == (not expected_reasons)
    for reason, caveat in zip(expected_reasons, report["caveats"], strict=True):
        assert reason in caveat
    assert ("Framer (paper)" in (tmp_path / "out/report.tex").read_text()) == report["comparable"]


def test_run_overrides_inherited_results_clips_and_metrics(dataset_root, tmp_path):
    shutil.copytree(dataset_root, tmp_path / "results")
    runs = write_runs_file(tmp_path, {"truth": "", "fade": "--model crossfade --clips 1 --metrics psnr,ssim2d"})
    options = f"--gap 2 --metrics psnr --results {tmp_path / 'results'} {runs}"
    reports = run_benchmark("folder", dataset_root, tmp_path / "out", options)["runs"]
    assert reports["truth"]["metrics"] == {"psnr": 60}
    assert reports["fade"]["metrics"]["psnr"] == pytest.approx(20 * np.log10(255 / 20))
    assert list(reports["fade"]["metrics"]) == ["psnr", "ssim2d"]
    assert "fade: The scores are on 1 clips, not 3." in (tmp_path / "out/report.md").read_text()


def test_option_without_effect_is_refused_in_run_and_reported_on_command_line(dataset_root, tmp_path, capsys):
    runs = write_runs_file(tmp_path, {"w/o trajectory": "--autopilot off"})
    assert main(make_benchmark_arguments("folder", dataset_root, tmp_path / "out", f"{FLOW_OPTIONS} {runs}")) == 1
    assert "'w/o trajectory' sets --autopilot, which has no effect on flow" in capsys.readouterr().err

    report = run_benchmark("folder", dataset_root, tmp_path / "out", f"{CROSSFADE_OPTIONS} --seeds 0,1 --no-detail")
    assert "seed_std" not in report
    stderr = capsys.readouterr().err
    assert "--seeds has no effect on crossfade" in stderr
    assert "--no-detail has no effect on crossfade" in stderr


def test_overwrite_replaces_run_with_other_settings(tmp_path):
    save_frames(tmp_path / "data/a", make_constant_frames(0, 20, 30, 60))
    run_benchmark("folder", tmp_path / "data", tmp_path / "out", CROSSFADE_OPTIONS)
    run_benchmark("folder", tmp_path / "data", tmp_path / "out", f"{CROSSFADE_OPTIONS} --gap 3 --overwrite")
    assert read_frames(tmp_path / "out/frames/a")[:, 0, 0, 0].tolist() == [0, 20, 40, 60]
    assert json.loads((tmp_path / "out/settings.json").read_text())["gap"] == 3


def test_help_names_default_matcher_of_diffusion(capsys):
    with pytest.raises(SystemExit):
        main(["benchmark", "--help"])
    assert "selects flow, else sift)" in " ".join(capsys.readouterr().out.split())
    assert "matcher" not in ModelSpec("tiny").get_signature()
    assert ModelSpec("auto", device="cpu").get_signature()["matcher"] == "auto"
