"""The stage "backbone" with the baseline networks, on videos and on Vimeo90K septuplets."""

from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

import framer
from framer.data.nonuniform_motion import NonuniformTripletDataset
from framer.data.triplet_dataset import TripletDataset
from framer.flow.baselines import BASELINE_NETWORKS
from framer.ops.arrays import warp_array
from framer.training.accelerator import make_accelerator
from framer.training.config import load_config
from framer.training.trainer import Trainer, train
from tests.flow.baselines.released import make_checkpoint_tensors
from tests.scenes import make_texture
from tests.training.runs import ROOT, make_batch, make_panning_clip, save_video

COMMON_OVERRIDES = (
    "steps=2 batch_size=2 micro_batch_size=2 precision=fp32 log_with=none data.workers=1 flow.crop=64 flow.window=8 "
    "optimizer.warmup_steps=0 validation.clips=1"
)
PAN_OFFSETS = (0, 4, 5, 6, 7, 7, 8)  # in pixels, for each frame of a decelerating pan


@pytest.fixture(scope="module")
def vimeo_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("download") / "vimeo_septuplet"
    for seed in (1, 2):
        sequence_directory = root / f"sequences/0000{seed}/0001"
        sequence_directory.mkdir(parents=True)
        texture = make_texture(120, 80, seed, blob_size=16)
        for index, offset in enumerate(PAN_OFFSETS, start=1):
            Image.fromarray(texture[:, offset : offset + 112]).save(sequence_directory / f"im{index}.png")
    (root / "sep_trainlist.txt").write_bytes(b"00001/0001\r\n00002/0001\r\n\r\n")
    return root.parent


@pytest.fixture
def make_config(vimeo_directory, tmp_path):
    common_overrides = [*COMMON_OVERRIDES.split(), f"data.path={vimeo_directory}", f"output_dir={tmp_path}/run"]

    def make_config(name, *overrides):
        return load_config(ROOT / f"configs/backbones/{name}.yaml", [*common_overrides, *overrides])

    return make_config


@pytest.mark.parametrize("name", BASELINE_NETWORKS)
@pytest.mark.slow
def test_baseline_network_overfits_one_batch(make_config, name):
    iterations = 2 if BASELINE_NETWORKS[name].supports_reference else 1
    config = make_config(name, "architecture.width=0.125", f"flow.iterations={iterations}")
    dataset = TripletDataset(config)
    trainer = Trainer(config, dataset, make_accelerator(config))
    batch = make_batch(dataset, [0, 1])
    trainer.objective.compute_loss(trainer.network, batch).backward()
    assert all(weight.grad is not None for weight in trainer.network.parameters())  # DDP hangs on unused parameters

    (initial_validation_loss,) = trainer.objective.compute_validation_losses([batch])
    losses = (trainer.train_step(iter([batch]), 3e-3)[0] for _ in range(40))
    initial_loss = next(losses)
    assert any(loss < 0.8 * initial_loss for loss in losses)
    assert trainer.objective.compute_validation_losses([batch])[0] < 0.85 * initial_validation_loss


@pytest.mark.parametrize(
    ("indexing", "expected_distances"), [("time", np.arange(1, 6) / 6), ("distance", np.array(PAN_OFFSETS[1:-1]) / 8)]
)
def test_septuplet_distance_map_matches_indexing_mode(make_config, indexing, expected_distances):
    dataset = TripletDataset(make_config("rife", f"flow.index={indexing}"))
    for index in range(4):
        sample = dataset.get_sample(index)
        start, end, frame = sample["frames"].astype(int)
        assert np.array_equal(start[..., 8:], end[..., :-8])
        errors = np.abs(expected_distances - np.median(sample["distances"]))
        assert errors.min() < 0.05
        offset = PAN_OFFSETS[1 + errors.argmin()]
        assert np.array_equal(start[..., offset:], frame[..., :-offset])


def test_released_checkpoint_fine_tunes_on_videos_and_loads(make_config, tmp_path):
    for seed in (1, 2):
        save_video(tmp_path / f"videos/{seed}.mp4", make_panning_clip(6, seed))
    released_weights = make_checkpoint_tensors("D-AMT-S")
    torch.save({"state_dict": released_weights}, tmp_path / "latest.pth")
    train(make_config("amt-s", f"init={tmp_path}/latest.pth", f"data.path={tmp_path}/videos", "flow.guided=true"))
    tuned_weight = framer.load(tmp_path / "run/model").model.backbone.network.merge[0].weight
    assert 0 < (tuned_weight - released_weights["comb_block.0.weight"]).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("architecture.backbone=unknown", "must be one of flow, rife"),
        ("architecture.height=3", "unknown architecture key 'height'"),
        ("architecture.width=0", "width must be a number"),
        ("flow.iterations=2", "takes no reference"),
        ("init=draft", "not a backbone"),
        ("flow.crop=128", "larger than the frames"),
    ],
)
def test_invalid_backbone_config_is_rejected(make_config, override, message):
    with pytest.raises(framer.FramerError, match=message):
        train(make_config("rife-4.26", "architecture.width=0.125", override))


def test_nonuniform_scenes_vary_speed_and_direction_with_accurate_flows(make_config, vimeo_directory):
    with closing(NonuniformTripletDataset(make_config("comparison"), vimeo_directory)) as dataset:
        samples = [dataset.get_sample(index) for index in range(24)]
    time_indexed_dataset = NonuniformTripletDataset(make_config("comparison", "flow.index=time"), vimeo_directory)
    trajectory_offsets, distance_offsets, photometric_errors = [], [], []
    for index, sample in enumerate(samples):
        flow_to_start, flow_to_end = np.split(sample["flows"].transpose(1, 2, 0).astype(np.float32), 2, axis=2)
        distance = sample["distances"][0, ..., None]
        trajectory_offsets.append(np.median(np.abs(flow_to_start + distance * (flow_to_end - flow_to_start))))
        time = time_indexed_dataset.get_sample(index)["distances"][0, 0, 0]
        distance_offsets.append(np.median(distance) - time)
        start, _, frame, _ = sample["frames"].transpose(0, 2, 3, 1).astype(np.float32)
        warped_start = warp_array(start, flow_to_start.repeat(2, 0).repeat(2, 1))
        photometric_errors.append(np.median(np.abs(warped_start - frame)))
    assert np.mean(trajectory_offsets) > 0.2
    assert np.std(distance_offsets) > 0.07
    assert np.median(photometric_errors) < 2
