"""The stage "draft"."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import framer
from framer.data.clip_dataset import collate_samples
from framer.data.draft_dataset import DraftDataset
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.motion.pair import KeyframePair
from framer.interpolators.draft import DraftModel
from framer.ops.tensors import download_image
from framer.training.config import load_config
from framer.training.objectives.draft import DraftObjective
from framer.training.trainer import train
from tests.scenes import compute_pixel_error, load_photograph, make_texture
from tests.training.runs import ROOT, make_panning_clip, save_video


@pytest.fixture
def make_config(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in (1, 2):
        save_video(tmp_path / f"videos/{seed}.mp4", make_panning_clip(12, seed))
        Image.fromarray(load_photograph(200 + seed, 150)).save(tmp_path / f"photos/{seed}.png")
    common_overrides = (
        "steps=3 batch_size=2 micro_batch_size=2 precision=fp32 log_with=none flow.window=2 flow.generated=1 "
        f"validation.every=1 validation.clips=1 data.path={tmp_path}/videos flow.photos={tmp_path}/photos "
        f"output_dir={tmp_path}/run"
    ).split()
    return lambda *overrides: load_config(ROOT / "configs/draft.yaml", [*common_overrides, *overrides])


@pytest.mark.parametrize("override", ["flow.index=time", "flow.generated=0", "flow.iterations=2"])
def test_draft_variant_trains_and_loads(make_config, tmp_path, override):
    train(make_config(override))
    texture = make_texture(140, 80)
    middle_frame = framer.load(tmp_path / "run/model").interpolate(texture[:, :120], texture[:, 20:], 3)[1]
    assert compute_pixel_error(middle_frame, texture[:, 10:130]).mean() < 2


def test_export_uses_step_with_lowest_validation_loss(make_config, tmp_path, monkeypatch):
    losses = iter([0.5, 0.2, 0.3])
    monkeypatch.setattr(DraftObjective, "compute_validation_losses", lambda *_: [next(losses)])
    train(make_config())
    exported_weight = load_file(tmp_path / "run/model/flow.safetensors")["head.weight"]
    last_checkpoint = max((tmp_path / "run/checkpoints").glob("step-*"))
    assert not torch.equal(exported_weight, load_file(last_checkpoint)["weight/head.weight"])
    assert torch.equal(exported_weight, load_file(tmp_path / "run/checkpoints/best.safetensors")["head.weight"])


def test_training_prediction_matches_inference(make_config):
    config = make_config()
    sample = DraftDataset(config).get_sample(0, held_out=True)
    objective = DraftObjective(config)
    objective.network = framer.load("draft").model.refiner
    (preview,) = objective.render_previews([collate_samples([sample], torch.device("cpu"))])
    training_frame = preview.prediction[0]

    pair = PairAnalysis(*map(np.ascontiguousarray, np.dsplit(sample["keyframes"], 2)))
    time = round(16 * float(np.median(sample["features"][..., 1]))) / 16
    render_frame = DraftModel(objective.network).make_renderer(KeyframePair.from_analysis(pair))
    inference_frame = download_image(render_frame(np.array(time, np.float32)))
    assert compute_pixel_error(training_frame, inference_frame).mean() < 1.5
