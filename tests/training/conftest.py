import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file, save_file
from torch import nn

from framer.cli.main import main
from framer.training import trainer
from framer.training.objectives.base import Objective, Preview
from tests.training.runs import PREPARE_OPTIONS, make_panning_clip, make_stage_config, save_video


@pytest.fixture(scope="package")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for seed in (1, 2):
        save_video(directory / f"{seed}.mp4", make_panning_clip(20, seed))
    return directory


@pytest.fixture(scope="package")
def prepared_directory(video_directory, tmp_path_factory):
    """Four clips, with cached latents."""
    directory = tmp_path_factory.mktemp("prepared")
    assert main(["prepare", str(video_directory), "-o", str(directory), *PREPARE_OPTIONS, "--max-clips", "2"]) == 0
    AcceleratorState._reset_state(reset_partial_state=True)
    return directory


@pytest.fixture
def linear_objective(monkeypatch):
    """Replace every stage's objective by a class with a known gradient, whose steps take a millisecond."""

    class LinearObjective(Objective):
        """Two weights that start at 1. The gradient is always `loss_factor` times (3, 4)."""

        loss_factor = 1.0
        calls = []  # noqa: RUF012 (the class is created per test)

        def __init__(self, *_):
            self.network = nn.Linear(2, 1, bias=False)
            nn.init.ones_(self.network.weight)

        def compute_loss(self, network, batch):
            weight = self.network.weight.detach().clone()
            self.calls.append({"batch": batch, "weight": weight, "is_training": torch.is_grad_enabled()})
            return self.loss_factor * network(torch.tensor([3.0, 4.0])).sum()

        def render_previews(self, batches):
            return [Preview(*np.zeros((2, 2, 8, 8, 3), np.uint8)) for _ in batches]

        def export_model(self, weights, output_directory):
            output_directory.mkdir()
            save_file(weights, output_directory / "linear.safetensors")

        @classmethod
        def train(cls, output_directory, *overrides, overwrite=False):
            """Return the exported weights [1, 2]."""
            AcceleratorState._reset_state(reset_partial_state=True)
            cls.calls.clear()
            config = make_stage_config(1, output_directory, "init=null", "data.scene_size=16", *overrides)
            trainer.train(config, overwrite)
            return load_file(output_directory / "model/linear.safetensors")["weight"]

    monkeypatch.setattr(trainer, "make_objective", LinearObjective)
    return LinearObjective
