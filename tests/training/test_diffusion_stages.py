"""The paper's stages 1 and 2, and the autoencoder stage of the tiny model."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import UNetSpatioTemporalConditionModel
from safetensors.torch import load_file

import framer
from framer.diffusion.svd.conditioning import make_unet_input
from framer.diffusion.svd.controlnet import TrajectoryControlNet
from framer.diffusion.svd.unet import FramerUNet
from framer.training.networks import initialize_unet
from framer.training.stages import make_dataset
from framer.training.trainer import train
from framer.utils.errors import FramerError
from tests.scenes import make_texture
from tests.training.runs import (
    CPU,
    TINY_DIRECTORY,
    find_changed_keys,
    load_model_weights,
    make_batch,
    make_objective_and_batch,
    make_stage_config,
    train_stage,
)

EMBEDDING_CHANNELS_KEY = "architecture.controlnet.conditioning_embedding_out_channels"


def is_stage_1_parameter(name):
    is_temporal_attention = "unet." in name and "temporal_transformer" in name
    return is_temporal_attention or name.startswith(("unet.conv_in.", "unet.mask_token"))


def make_random_unet_inputs():
    torch.manual_seed(0)
    sample = make_unet_input(torch.randn(1, 3, 4, 8, 8), torch.randn(1, 2, 4, 8, 8), torch.zeros(1, 1, 4, 1, 1))
    return sample, torch.tensor([0.3]), torch.randn(1, 2, 32), torch.tensor([[6, 100, 0.02]])


@pytest.fixture(scope="module")
def svd_directory(tmp_path_factory):
    """A model in SVD's layout, with the tiny model's sizes and an 8-channel UNet."""
    directory = tmp_path_factory.mktemp("svd")
    for component in ("vae", "image_encoder", "scheduler"):
        shutil.copytree(TINY_DIRECTORY / component, directory / component)
    torch.manual_seed(0)
    config = json.loads((TINY_DIRECTORY / "unet/config.json").read_text()) | {"in_channels": 8}
    UNetSpatioTemporalConditionModel.from_config(config).save_pretrained(directory / "unet")
    return directory


def test_stage_1_updates_only_conv_in_mask_token_and_temporal_attention(tmp_path):
    before = load_model_weights(TINY_DIRECTORY)
    assert find_changed_keys(before, train_stage(1, tmp_path)) == set(filter(is_stage_1_parameter, before))


def test_stage_2_updates_exactly_the_controlnet(tmp_path):
    before = load_model_weights(TINY_DIRECTORY)
    expected_keys = {name for name in before if name.startswith("controlnet.")}
    assert find_changed_keys(before, train_stage(2, tmp_path)) == expected_keys


def test_bf16_run_exports_frozen_weights_unrounded(tmp_path):
    before = load_model_weights(TINY_DIRECTORY)
    after = train_stage(1, tmp_path, "precision=bf16")
    assert find_changed_keys(before, after) == set(filter(is_stage_1_parameter, before))
    assert {tensor.dtype for tensor in after.values()} == {torch.float32}


@pytest.mark.parametrize("stage", [1, 2])
def test_every_trainable_parameter_receives_gradient(tmp_path, stage):
    objective, batch = make_objective_and_batch(make_stage_config(stage, tmp_path, "noise.dropout=0"))
    objective.compute_loss(objective.network, batch).backward()
    gradients = {name: weight.grad for name, weight in objective.network.named_parameters() if weight.requires_grad}
    assert gradients
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []


def test_loss_is_weighted_squared_error_of_denoised_latents(tmp_path):
    """At sigma = 2, a network output of 1 gives the estimate x / 5 - 2 / sqrt(5), and the loss weight is 5 / 4."""
    config = make_stage_config(1, tmp_path, f"noise.log_sigma_mean={np.log(2)}", "noise.log_sigma_std=0")
    objective, batch = make_objective_and_batch(config)
    generators = [torch.Generator().manual_seed(seed) for seed in batch["seed"].tolist()]
    latents = objective.encoders.encode_clips(batch["frames"], generators)["latents"]
    recorded = {}

    def predict_ones(scaled_latents, timestep, conditioning, heatmap, control_scale):
        recorded.update(noisy_latents=scaled_latents * 5**0.5, timestep=timestep, time_ids=conditioning.added_time_ids)
        return torch.ones_like(scaled_latents)

    loss = objective.compute_loss(predict_ones, batch)
    denoised = recorded["noisy_latents"] / 5 - 2 / 5**0.5
    torch.testing.assert_close(loss, 1.25 * (denoised - latents).square().mean())
    assert (recorded["noisy_latents"] - latents).std() == pytest.approx(2, abs=0.15)
    assert recorded["timestep"].tolist() == pytest.approx([np.log(2) / 4] * 2)
    assert recorded["time_ids"][:, :2].tolist() == [[6, 100]] * 2
    assert recorded["time_ids"][0, 2] != recorded["time_ids"][1, 2]  # each sample has its own noise augmentation


def test_each_conditioning_dropout_case_has_configured_probability(tmp_path):
    objective, _ = make_objective_and_batch(make_stage_config(1, tmp_path))
    sample_count = 4000
    batch = {
        "ends": torch.ones(sample_count, 2, 1, 1, 1),
        "context": torch.ones(sample_count, 2, 1),
        "noise_level": torch.ones(sample_count),
    }
    generators = [torch.Generator().manual_seed(seed) for seed in range(sample_count)]
    conditioning = objective._make_conditioning(batch, generators, dropout=0.1)
    has_latents = conditioning.keyframe_latents[:, 0].flatten()
    has_embeddings = conditioning.encoder_hidden_states[:, 0].flatten()
    cases = (2 * has_latents + has_embeddings).long()
    assert (cases.bincount() / sample_count).tolist() == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.02)


@torch.no_grad()
def test_svd_conversion_preserves_unet_output(svd_directory, tmp_path):
    sample, *other_inputs = make_random_unet_inputs()
    svd_unet = UNetSpatioTemporalConditionModel.from_pretrained(svd_directory / "unet")
    converted_unet = initialize_unet(make_stage_config(1, tmp_path, f"init={svd_directory}"))
    expected = svd_unet(sample[:, :, :8], *other_inputs).sample
    torch.testing.assert_close(converted_unet(sample, *other_inputs).sample, expected)


@torch.no_grad()
def test_new_controlnet_copies_encoder_and_preserves_unet_output():
    unet = FramerUNet.from_pretrained(TINY_DIRECTORY / "unet")
    inputs = make_random_unet_inputs()
    controlnet = TrajectoryControlNet.from_unet(unet, (8, 16, 32))
    residuals = controlnet(*inputs, controlnet.embed_heatmap(255 * torch.rand(1, 3, 32, 32)))
    assert torch.equal(unet(*inputs, residuals).sample, unet(*inputs).sample)
    assert not find_changed_keys(unet.mid_block.state_dict(), controlnet.mid_block.state_dict())


def test_both_stages_from_svd_export_standalone_models(svd_directory, tmp_path):
    train_stage(1, tmp_path / "stage1", f"init={svd_directory}", f"{EMBEDDING_CHANNELS_KEY}=[4,8,16,32]")
    train_stage(2, tmp_path / "stage2", f"init={tmp_path / 'stage1/model'}")
    stage_1_model = framer.load(tmp_path / "stage1/model", device="cpu")
    stage_2_model = framer.load(tmp_path / "stage2/model", device="cpu")
    keyframes = make_texture(32, 32, 0), make_texture(32, 32, 1)
    drags = [[(5, 5), (20, 20)]]
    assert stage_1_model.interpolate(*keyframes, 3, steps=1).shape == (3, 32, 32, 3)
    assert stage_2_model.interpolate(*keyframes, 3, drags, steps=1).shape == (3, 32, 32, 3)
    dragged_frames = stage_1_model.interpolate(*keyframes, 3, drags, steps=2, matcher="sift")  # by dual-clock denoising
    assert (dragged_frames != stage_1_model.interpolate(*keyframes, 3, steps=2)).any()


def test_stage_2_rejects_svd_as_init(svd_directory, tmp_path):
    with pytest.raises(FramerError, match="train stage 1"):
        train_stage(2, tmp_path, f"init={svd_directory}")


def test_train_rejects_output_directory_that_overwrites_init(tmp_path):
    shutil.copytree(TINY_DIRECTORY, tmp_path / "model")
    with pytest.raises(FramerError, match="would overwrite"):
        train_stage(1, tmp_path, f"init={tmp_path / 'model'}")


def test_stage_2_rejects_heatmap_embedding_with_wrong_level_count(svd_directory, tmp_path):
    train_stage(1, tmp_path / "stage1", f"init={svd_directory}", f"{EMBEDDING_CHANNELS_KEY}=[8,16]")
    with pytest.raises(FramerError, match="must have 4 entries"):
        train_stage(2, tmp_path / "stage2", f"init={tmp_path / 'stage1/model'}")


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [1, 2])
def test_stage_trains_on_gpu_in_bf16(tmp_path, stage):
    after = train_stage(stage, tmp_path, "precision=bf16")
    assert find_changed_keys(load_model_weights(TINY_DIRECTORY), after)
    assert all(tensor.isfinite().all() for tensor in after.values())


def test_encoded_scenes_match_generated_scenes_and_reverse_in_odd_epochs(tmp_path):
    generated_dataset = make_dataset(make_stage_config(2, tmp_path, "data.scene_count=0"), CPU)
    encoded_dataset = make_dataset(make_stage_config(2, tmp_path, "data.scene_count=3"), CPU)
    frames = make_batch(generated_dataset, [1])["frames"]
    latents = encoded_dataset.encoders.encode_clips(frames, [torch.Generator()])["latents"]
    batch = make_batch(encoded_dataset, [1, 4, 7])  # the same scene in three epochs
    torch.testing.assert_close(batch["latents"], torch.cat([latents, latents.flip(1), latents]))
    assert torch.equal(batch["ends"][0], batch["ends"][1].flip(0))
    assert len(set(batch["seed"].tolist())) == 3


def test_autoencoder_stage_with_init_updates_only_decoder(tmp_path):
    train(make_stage_config(1, tmp_path, "stage=autoencoder", "steps=1"))
    model_directory = tmp_path / "model"
    for component, expected_modules in (("vae", {"decoder"}), ("image_encoder", set())):
        before = load_file(next((TINY_DIRECTORY / component).glob("*.safetensors")))
        after = load_file(next((model_directory / component).glob("*.safetensors")))
        assert {name.split(".")[0] for name in find_changed_keys(before, after)} == expected_modules
    initial_config = json.loads((TINY_DIRECTORY / "vae/config.json").read_text())
    exported_config = json.loads((model_directory / "vae/config.json").read_text())
    assert exported_config["scaling_factor"] == initial_config["scaling_factor"]
