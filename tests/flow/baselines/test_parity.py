"""The baseline networks match outputs that were recorded from their authors' code, or from ComfyUI's."""

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from framer.evaluation.speed.reference_backbones import make_reference_interpolator
from framer.flow.baselines import amt
from framer.interpolators.interface import KeyframeInterval
from framer.interpolators.unaligned import make_frame_predictor, prepare_unaligned_interval
from tests.flow.baselines.released import CHECKPOINT_SHAPES, PARITY_DIRECTORY, make_backbone
from tests.scenes import make_texture

RECORDED = load_file(PARITY_DIRECTORY / "expected.safetensors") | load_file(PARITY_DIRECTORY / "comfyui.safetensors")
START, END = (RECORDED[name].permute(2, 0, 1)[None] / 255 for name in ("start", "end"))
DISTANCES = {"uniform": 0.3, "middle": 0.5, "map": RECORDED["distance"]}
# OpenCV 4, which ComfyUI may have, rounds the coordinates of a warp to 1/32 pixel.
MAX_RELATIVE_ERROR = 1e-2 if cv2.__version__.startswith("4.") else 1e-4


def compute_relative_error(frame, recorded):
    """`recorded` has every third row and column."""
    subsampled = frame[0].permute(1, 2, 0)[::3, ::3]
    return ((subsampled - recorded).norm() / recorded.norm()).item()


@pytest.mark.parametrize("checkpoint", CHECKPOINT_SHAPES)
def test_baseline_matches_recorded_frames(checkpoint):
    predict_frame = make_frame_predictor(make_backbone(checkpoint), START, END)
    cases = [key for key in RECORDED if key.rpartition(".")[0] == checkpoint.split()[0]]
    assert cases
    for case in cases:
        distance = torch.zeros_like(START[:, :1]) + DISTANCES[case.rpartition(".")[2]]
        assert compute_relative_error(predict_frame(distance), RECORDED[case]) < MAX_RELATIVE_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", CHECKPOINT_SHAPES)
def test_baseline_gpu_frames_match_cpu(checkpoint):
    device = torch.accelerator.current_accelerator()
    distance = torch.full_like(START[:, :1], 0.5)
    expected = make_frame_predictor(make_backbone(checkpoint), START, END)(distance)
    predict_on_gpu = make_frame_predictor(make_backbone(checkpoint).to(device), START.to(device), END.to(device))
    actual = predict_on_gpu(distance.to(device)).cpu()
    assert (actual - expected).norm() < 0.01 * expected.norm()  # CUDA convolutions use TF32


def test_amt_chunked_cost_volume_matches_recorded_frame(monkeypatch):
    monkeypatch.setattr(amt, "MAX_CHUNK_ELEMENTS", 5000)
    frame = make_frame_predictor(make_backbone("D-AMT-S"), START, END)(torch.full_like(START[:, :1], 0.3))
    assert compute_relative_error(frame, RECORDED["D-AMT-S.uniform"]) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize(("checkpoint", "case"), [("RIFE-4.26", "uniform"), ("RIFE-HDv3", "middle")])
def test_reference_implementation_matches_recording_and_padded_backbone(checkpoint, case):
    backbone = make_backbone(checkpoint)
    time = DISTANCES[case]
    interpolate_reference = make_reference_interpolator(backbone)
    frame = interpolate_reference(RECORDED["start"].numpy(), RECORDED["end"].numpy(), time)
    assert np.abs(frame[::3, ::3] - 255 * RECORDED[f"{checkpoint}.{case}"].numpy()).max() < 0.51

    start, end = make_texture(150, 101), make_texture(150, 101, seed=1)  # a size that needs padding
    interval = KeyframeInterval(lambda: start, lambda: end)
    actual = prepare_unaligned_interval(backbone, interval, torch.float32).render_frame(time)
    assert np.abs(actual.astype(int) - interpolate_reference(start, end, time)).max() <= 1
