"""Tests scripts/gpu_report.py on the CPU, with the tiny model in place of the full-size one."""

import re

import pytest
import torch

from framer import FramerError, FramerPipeline
from framer.diffusion.svd.checkpoint import load_components
from framer.evaluation.speed import diffusion as speed
from scripts import gpu_report

CPU = torch.device("cpu")


@pytest.fixture
def tiny_model(monkeypatch):
    def load_tiny_pipeline(device, dtype):
        pipeline = FramerPipeline(**load_components("tiny", None, dtype, device))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    for module in (gpu_report, speed):
        monkeypatch.setattr(module, "make_random_pipeline", load_tiny_pipeline)
    constants = {"TRAINED_SIZE": (64, 64), "HD_SIZE": (64, 64), "TRAINED_FRAME_COUNT": 3, "PAPER_STEP_COUNT": 2}
    for name, value in constants.items():
        monkeypatch.setattr(gpu_report, name, value)
    monkeypatch.setattr(speed, "_measure_peak_flops", lambda *_: 1e12)


@pytest.mark.parametrize(
    ("check_name", "expected_pattern"),
    [("speed", r"\| turbo \| 4 \|"), ("lora_step", r"loss \d.* GB"), ("large_frames", "2 steps at 64x64x3")],
)
def test_check_runs_to_completion(tiny_model, check_name, expected_pattern):
    *_, last_line = gpu_report.CHECKS[check_name](CPU)
    assert re.search(expected_pattern, last_line)


def test_failed_section_includes_stdout_and_stderr():
    text = gpu_report.run_section("broken", "-c", "print('first row'); raise SystemExit('no kernel')")
    assert re.search(r"first row.*Failed.*no kernel", text, re.DOTALL)


def test_write_report_rejects_cpu_device(tmp_path):
    with pytest.raises(FramerError, match="no GPU"):
        gpu_report.write_report(tmp_path / "gpu.md", CPU)
