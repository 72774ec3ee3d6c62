"""The stage "motion"."""

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import framer
from framer.data.motion_dataset import MotionDataset
from framer.flow.loading import create_backbone, load_motion_estimator, save_backbone, save_motion_estimator
from framer.flow.motion_estimator import MotionEstimator
from framer.interpolators.model_spec import ModelSpec
from framer.ops.arrays import warp_array
from framer.training.config import load_config
from framer.training.objectives.flow import BackboneObjective
from framer.training.objectives.motion import MotionObjective
from framer.training.trainer import train
from tests.scenes import make_texture
from tests.training.runs import ROOT, make_batch, save_video


@pytest.fixture
def make_config(tmp_path):
    (tmp_path / "videos").mkdir()
    for seed in (0, 1):
        panorama = make_texture(240, 160, seed, blob_size=12)
        save_video(tmp_path / f"videos/{seed}.mp4", [panorama[:, x : x + 200] for x in (0, 3, 6)])
    return lambda *overrides: load_config(ROOT / "configs/motion.yaml", [f"data.path={tmp_path}/videos", *overrides])


@pytest.mark.parametrize("synthetic_fraction", [0, 1])
def test_labels_align_keyframes_in_both_directions(make_config, synthetic_fraction):
    dataset = MotionDataset(make_config(f"flow.generated={synthetic_fraction}"))
    errors = []
    for sample in map(dataset.get_sample, range(6)):
        frames = np.ascontiguousarray(sample["frames"].transpose(0, 2, 3, 1))
        flows = cv2.resize(sample["flows"].transpose(1, 2, 0).astype(np.float32), (96, 96))
        for index, flow in enumerate(np.dsplit(flows, 2)):
            warped = warp_array(frames[1 - index], np.nan_to_num(flow))
            errors.extend(cv2.absdiff(warped, frames[index])[np.isfinite(flow[..., 0])].ravel())
    assert np.median(errors) <= 3


@torch.no_grad()
def test_built_in_estimator_has_lower_loss_than_zero_flow(make_config):
    config = make_config("flow.generated=1")
    objective, batch = MotionObjective(config), make_batch(MotionDataset(config), range(8))
    assert objective.compute_loss(objective.network, batch) < 0.7 * objective.compute_loss(MotionEstimator(), batch)


def test_trained_estimator_loads_as_model_with_own_signature(make_config, tmp_path):
    overrides = ["steps=2", "batch_size=2", "validation.clips=2", "log_with=none", "optimizer.warmup_steps=0"]
    train(make_config(f"output_dir={tmp_path}/run", *overrides))
    trained_head = framer.load(tmp_path / "run/model").model.motion_estimator.flow_block.head.weight
    assert not torch.equal(trained_head.cpu(), load_motion_estimator().flow_block.head.weight)
    signatures = [ModelSpec(name).get_signature() for name in ("flow", f"{tmp_path}/run/model")]
    assert signatures[0]["weights"] != signatures[1]["weights"]  # although their backbones are equal


@pytest.mark.parametrize("config_name", ["flow", "motion"])
def test_export_keeps_untrained_network_of_init(make_config, tmp_path, config_name):
    initial_directory, output_directory = tmp_path / "initial", tmp_path / "exported"
    for directory in (initial_directory, output_directory):
        directory.mkdir()
    save_backbone(create_backbone(matching=16), initial_directory / "flow.safetensors")
    save_motion_estimator(MotionEstimator(), initial_directory / "motion.safetensors")
    overrides = [f"data.path={tmp_path}/videos", f"init={initial_directory}", "flow.sharpness=0"]
    config = load_config(ROOT / f"configs/{config_name}.yaml", overrides)
    objective = BackboneObjective(config, torch.device("cpu")) if config_name == "flow" else MotionObjective(config)
    objective.export_model(objective.network.state_dict(), output_directory)
    for name in ("flow.safetensors", "motion.safetensors"):
        torch.testing.assert_close(load_file(output_directory / name), load_file(initial_directory / name))
