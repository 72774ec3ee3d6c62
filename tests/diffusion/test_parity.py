"""Parity with values recorded from the authors' code. See tests/parity/README.md."""

import pytest
import torch
from accelerate import init_empty_weights

from framer.diffusion.heatmap import draw_heatmap
from framer.diffusion.svd.controlnet import TrajectoryControlNet
from framer.diffusion.svd.unet import FramerUNet
from tests.checkpoints import read_manifest
from tests.diffusion.helpers import compute_relative_error


def sample_with_recorded_settings(pipeline, expected, **settings):
    start, end = expected["start"].numpy(), expected["end"].numpy()
    generator = torch.Generator().manual_seed(42)
    fixed = {"height": 128, "width": 192, "num_frames": 5, "num_inference_steps": 4, "output_type": "latent"}
    return pipeline(start, end, generator=generator, **fixed, **settings).frames


@pytest.mark.parametrize(("name", "network_class"), [("unet", FramerUNet), ("controlnet", TrajectoryControlNet)])
def test_tensor_names_and_shapes_match_released_checkpoint(name, network_class):
    released = read_manifest("full")[name]
    with init_empty_weights():
        networks = [
            network_class.from_config(released["config"]),
            network_class(),
        ]  # the single fp16 files rely on the defaults
    for network in networks:
        assert {key: list(tensor.shape) for key, tensor in network.state_dict().items()} == released["tensors"]
        assert list(network.config.num_attention_heads) == released["config"]["num_attention_heads"]


def test_heatmap_matches_reference(expected):
    assert (draw_heatmap(expected["tracks"], 128, 192) - expected["heatmap"]).abs().max() <= 1


def test_unet_inputs_and_uncontrolled_latents_match_reference(pipeline, expected):
    calls = []
    with pipeline.unet.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        latents = sample_with_recorded_settings(pipeline, expected, autopilot=False)
    sample, timestep, context, time_ids = calls[0][:4]
    assert compute_relative_error(sample, expected["step0_input"]) < 1e-4
    assert compute_relative_error(timestep[None], expected["step0_timestep"]) < 1e-4
    assert compute_relative_error(context, expected["context"]) < 1e-4
    assert compute_relative_error(time_ids, expected["added_time_ids"]) < 1e-4
    sigmas = torch.tensor([(4 * call[1]).exp() for call in calls] + [0])
    torch.testing.assert_close(sigmas, expected["sigmas"], rtol=1e-4, atol=0)
    assert compute_relative_error(latents, expected["latents_plain"]) < 1e-4


def test_controlled_first_step_matches_reference(pipeline, expected):
    inputs = [expected[name] for name in ("step0_input", "step0_timestep", "context", "added_time_ids")]
    residuals = pipeline.controlnet(*inputs, pipeline.controlnet.embed_heatmap(expected["heatmap"][None]))
    output, features = pipeline.unet(*inputs, residuals, feature_block=2)
    assert compute_relative_error(residuals[-1], expected["step0_control_mid"]) < 1e-4
    assert compute_relative_error(output, expected["step0_output"]) < 1e-4
    assert compute_relative_error(features.flatten(0, 1).mean(1), expected["step0_feature_mean"]) < 1e-4


def test_controlled_latents_match_reference(pipeline, expected):
    latents = sample_with_recorded_settings(pipeline, expected, tracks=expected["tracks"].transpose(0, 1).tolist())
    assert compute_relative_error(latents, expected["latents_guided"]) < 1e-3


def test_decoded_frame_matches_reference(pipeline, expected):
    frame = torch.from_numpy(pipeline.decode(expected["latents_guided"], "np")[0, 2])
    assert ((255 * frame).round() - expected["middle_frame_guided"]).abs().max() <= 1
