"""The stage "backbone" with the built-in flow network."""

import pytest
import torch

from framer.data import triplet_dataset
from framer.flow.loading import load_backbone
from framer.flow.network import InterpolationNet
from framer.flow.settings import WEIGHTS_DIRECTORY
from framer.training.config import load_config
from framer.training.objectives.flow import BackboneObjective
from framer.training.optimizers import make_optimizer
from framer.training.trainer import train
from tests.scenes import load_photograph
from tests.training.runs import CPU, ROOT, make_batch, save_video


@pytest.fixture
def make_config_and_batch(tmp_path, monkeypatch):
    """A factory of a config and a batch of synthetic scenes whose objects move nonuniformly."""
    monkeypatch.setattr(triplet_dataset, "NONUNIFORM_FRACTION", 1)
    for width in (200, 260):
        save_video(tmp_path / f"{width}.mp4", [load_photograph(width, 160)] * 3)
    common_overrides = [f"data.path={tmp_path}", "init=flow", "flow.generated=1", "flow.sharpness=0", "flow.crop=96"]

    def make_config_and_batch(*overrides):
        config = load_config(ROOT / "configs/flow.yaml", [*common_overrides, *overrides])
        return config, make_batch(triplet_dataset.TripletDataset(config), range(12))

    return make_config_and_batch


@torch.no_grad()
def test_trained_network_has_lower_loss_than_untrained(make_config_and_batch):
    config, batch = make_config_and_batch()
    objective = BackboneObjective(config, CPU)
    trained_loss = objective.compute_loss(objective.network, batch)
    untrained_loss = objective.compute_loss(InterpolationNet(), batch)
    assert 0 < trained_loss < 0.9 * untrained_loss


def test_distance_indexing_has_lower_loss_than_time_indexing(make_config_and_batch):
    config, distance_batch = make_config_and_batch()
    _, time_batch = make_config_and_batch("flow.index=time")
    distance_loss, time_loss = BackboneObjective(config, CPU).compute_validation_losses([distance_batch, time_batch])
    assert distance_loss < 0.99 * time_loss  # the objects cover only a small fraction of each frame


@pytest.mark.gpu
def test_backbone_trains_on_gpu_with_multiple_workers(make_config_and_batch, tmp_path):
    config, _ = make_config_and_batch(f"output_dir={tmp_path}/run", "steps=3", "data.workers=2", "validation.clips=2")
    train(config)
    before = load_backbone(WEIGHTS_DIRECTORY / "flow.safetensors").state_dict()
    after = load_backbone(tmp_path / "run/model/flow.safetensors").state_dict()
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert not any(torch.equal(before[name], after[name]) for name in before if name.endswith(".head.weight"))


def test_muon_reduces_loss_of_untrained_network(make_config_and_batch):
    config, batch = make_config_and_batch("init=null")
    batch = {key: tensor[:2] for key, tensor in batch.items()}
    objective = BackboneObjective(config, CPU)
    optimizer = make_optimizer(objective.network, config.optimizer)
    (initial_loss,) = objective.compute_validation_losses([batch])
    for _ in range(20):
        objective.compute_loss(objective.network, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert objective.compute_validation_losses([batch])[0] < 0.97 * initial_loss
