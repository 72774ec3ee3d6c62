"""Regression tests of each model's output, through the public API, against the frames in `tests/recorded`.

After an intended change of the output, record it again with `python -m tests.test_recorded_outputs`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import framer
from tests.flow.baselines.released import make_checkpoint_tensors

RECORDED_DIRECTORY = Path(__file__).parent / "recorded"
MODEL_NAMES = ("flow", "draft", "tiny", "rife-4.26")
TRAJECTORY = [(76, 44), (78, 53), (84, 59), (89, 60), (93, 56)]
MODEL_OPTIONS = {"tiny": {"steps": 4}}
# The fraction of values that may differ by more than one level; it is 0 for all other cases. These depend on the CPU's
# instruction set: rounding can flip a threshold in the motion field, and random weights amplify it (0.8% with AVX2).
MAX_OUTLIER_FRACTIONS = {("flow", "video"): 0.005, ("rife-4.26", "pair"): 0.02, ("rife-4.26", "video"): 0.02}


def load_model(model_name, temp_directory):
    """`rife-4.26` has seeded random weights, in the layout of the released checkpoint."""
    source = model_name
    if model_name == "rife-4.26":
        source = temp_directory / "flownet.pkl"
        torch.save(make_checkpoint_tensors("RIFE-4.26"), source)
    options = MODEL_OPTIONS.get(model_name, {})
    return framer.load(source, device="cpu", dtype="float32", progress=False, **options)


def render_pair(model, temp_directory):
    start, end = RECORDED_DIRECTORY / "start.png", RECORDED_DIRECTORY / "end.png"
    return model.interpolate(start, end, frames=5, tracks=[TRAJECTORY])


def render_video(model, temp_directory):
    output_directory = temp_directory / "frames"
    framer.slowmo(RECORDED_DIRECTORY / "video.mkv", output_directory, model, factor=2, progress=False)
    return np.stack([np.array(Image.open(path)) for path in sorted(output_directory.glob("frame_*.png"))])


RENDERERS = {"pair": render_pair, "video": render_video}


def render_strip(model_name, input_name, temp_directory):
    """Return all output frames side by side, as uint8 [H, T * W, 3]."""
    model = load_model(model_name, temp_directory)
    return np.hstack(RENDERERS[input_name](model, temp_directory))


def get_recording_path(model_name, input_name):
    return RECORDED_DIRECTORY / f"{model_name}-{input_name}.webp"


@pytest.mark.parametrize("input_name", RENDERERS)
@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_output_matches_recording_within_one_level(model_name, input_name, tmp_path):
    expected = np.array(Image.open(get_recording_path(model_name, input_name)), int)
    actual = render_strip(model_name, input_name, tmp_path)
    assert actual.shape == expected.shape
    differences = np.abs(actual - expected)
    print(f"maximum difference: {differences.max()}")  # shown by `pytest -rP`
    assert np.mean(differences > 1) <= MAX_OUTLIER_FRACTIONS.get((model_name, input_name), 0)


def record_outputs():
    torch.set_num_threads(1)  # as in conftest.py
    for model_name in MODEL_NAMES:
        for input_name in RENDERERS:
            with tempfile.TemporaryDirectory() as temp_directory:
                strip = render_strip(model_name, input_name, Path(temp_directory))
            Image.fromarray(strip).save(get_recording_path(model_name, input_name), lossless=True)


if __name__ == "__main__":
    record_outputs()
