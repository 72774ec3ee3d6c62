"""Each optimization of time or memory gives the result of the unoptimized computation."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn import functional

from framer import FramerError, FramerPipeline
from framer.diffusion import offloading
from framer.diffusion.sampler import SAMPLERS, get_final_latents, resample_sigmas
from framer.diffusion.settings import PRESETS, Preset
from framer.diffusion.svd import optimized_blocks, temporal_decoding
from framer.diffusion.svd.checkpoint import load_components
from framer.diffusion.svd.optimized_blocks import OptimizedResBlock, OptimizedTransformer, OptimizedUpsampler
from framer.evaluation.speed.reference_sampler import sample_reference
from tests.diffusion.helpers import DRAG, END, START, compute_relative_error, sample_clip


@pytest.fixture(scope="module")
def unoptimized_pipeline(checkpoint):
    pipeline = FramerPipeline(**load_components(checkpoint / "framer", checkpoint / "svd", torch.float32, "cpu"))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def sample_one_step(pipeline):
    return sample_clip(pipeline, autopilot=False, num_inference_steps=1).frames


def test_optimized_blocks_match_diffusers_blocks(pipeline, unoptimized_pipeline, monkeypatch):
    monkeypatch.setattr(optimized_blocks, "CPU_CHUNK_TOKENS", 100)
    monkeypatch.setattr(optimized_blocks, "MIN_FUSED_UPSAMPLING_PIXELS", 50)  # so that both code paths run
    module_types = {type(module) for module in pipeline.unet.modules()}
    assert module_types >= {OptimizedResBlock, OptimizedTransformer, OptimizedUpsampler}
    assert pipeline.unet.state_dict().keys() == unoptimized_pipeline.unet.state_dict().keys()
    actual = sample_clip(pipeline, tracks=DRAG).frames
    expected = sample_clip(unoptimized_pipeline, tracks=DRAG).frames
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("optimize_first", [True, False])
def test_optimized_blocks_apply_lora_on_every_layer(pipeline, unoptimized_pipeline, monkeypatch, optimize_first):
    monkeypatch.setattr(optimized_blocks, "MIN_FUSED_UPSAMPLING_PIXELS", 0)
    optimized = copy.deepcopy(pipeline if optimize_first else unoptimized_pipeline)
    reference = copy.deepcopy(unoptimized_pipeline)
    layer_types = (nn.Linear, nn.Conv2d, nn.Conv3d)
    layers = [name for name, layer in reference.unet.named_modules() if isinstance(layer, layer_types)]
    for unet in (reference.unet, optimized.unet):
        inject_adapter_in_model(LoraConfig(r=2, lora_alpha=1, target_modules=layers, init_lora_weights=False), unet)
    optimized.unet.load_state_dict(reference.unet.state_dict())
    optimized.optimize_for_inference()
    expected = sample_one_step(reference)
    assert compute_relative_error(sample_one_step(optimized), expected) < 1e-4
    assert compute_relative_error(sample_one_step(unoptimized_pipeline), expected) > 0.1


def test_effective_weight_rejects_dora():
    layers = inject_adapter_in_model(LoraConfig(target_modules=["0"], use_dora=True), nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(FramerError, match="plain LoRA only"):
        optimized_blocks.get_effective_weight(layers[0])


def test_optimized_blocks_use_updated_weights(pipeline, unoptimized_pipeline, monkeypatch):
    monkeypatch.setattr(optimized_blocks, "MIN_FUSED_UPSAMPLING_PIXELS", 0)
    optimized, reference = copy.deepcopy(pipeline), copy.deepcopy(unoptimized_pipeline)
    sample_one_step(optimized)  # this would fill any cache of derived weights
    negated_weights = {name: -weight for name, weight in unoptimized_pipeline.unet.state_dict().items()}
    optimized.unet.load_state_dict(negated_weights)
    reference.unet.load_state_dict(negated_weights)
    assert compute_relative_error(sample_one_step(optimized), sample_one_step(reference)) < 1e-4


def test_temporal_attention_at_720p_respects_cuda_head_limit(monkeypatch):
    fused, head_counts = functional.scaled_dot_product_attention, []
    inputs = torch.randn(3, 1, 160 * 96 * 5, 3, 4, generator=torch.Generator().manual_seed(0))
    expected = fused(*inputs)
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", lambda *qkv: head_counts.append(qkv[0].shape[1]) or fused(*qkv)
    )
    torch.testing.assert_close(optimized_blocks._compute_attention(*inputs), expected)
    assert max(head_counts) <= 65_535


def test_decoder_batch_norm_uses_one_dtype_on_accelerators(pipeline, monkeypatch):
    original_batch_norm, dtypes = functional.batch_norm, set()

    def record_batch_norm(*tensors, eps):
        dtypes.update(tensor.dtype for tensor in tensors)
        return original_batch_norm(*tensors, eps=eps)

    monkeypatch.setattr(functional, "batch_norm", record_batch_norm)
    vae = copy.deepcopy(pipeline.vae).to("meta").half()
    assert temporal_decoding.decode_clip(vae, torch.empty(3, 4, 8, 8, device="meta").half()).dtype == torch.float16
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("settings", [{"order": 3}, {"schedule": (1, 5)}, {"schedule": (5, 0)}, {"schedule": ()}])
def test_preset_rejects_invalid_settings(settings):
    with pytest.raises(FramerError, match=r"Preset\.(order|schedule) must be"):
        Preset(**settings)


def test_chunked_attention_matches_fused_kernel(monkeypatch):
    monkeypatch.setattr(optimized_blocks, "CPU_CHUNK_ATTENTION_SCORES", 1000)
    inputs = torch.randn(3, 2, 5, 14, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs.float())
    assert compute_relative_error(optimized_blocks._compute_attention(*inputs).float(), expected) < 0.01


def test_tiled_decoding_matches_vae_decode(pipeline, unoptimized_pipeline, monkeypatch):
    monkeypatch.setattr(temporal_decoding, "TILE_ELEMENT_COUNT", 50_000)
    latents = torch.randn(5, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    actual = temporal_decoding.decode_clip(pipeline.vae, latents)[0].transpose(0, 1)
    expected = unoptimized_pipeline.vae.decode(latents, num_frames=5).sample
    assert compute_relative_error(actual, expected) < 1e-4


def test_reference_sampler_matches_pipeline(unoptimized_pipeline):
    torch.manual_seed(0)
    reference = sample_reference(unoptimized_pipeline, [START, END], 4, 1, lambda *_: None)
    torch.manual_seed(0)
    actual = unoptimized_pipeline(
        START, END, width=128, height=64, num_frames=4, num_inference_steps=1, output_type="pt"
    ).frames[0]
    assert compute_relative_error((reference / 2 + 0.5).clamp(0, 1), actual) < 1e-4


def test_samplers_converge_at_their_order():
    """For standard normal data D(x, sigma) = x / (1 + sigma^2), and the flow from noise to data is the identity."""

    def compute_error(order, steps):
        start = torch.tensor([(700**2 + 1) ** 0.5])
        x = get_final_latents(
            SAMPLERS[order](lambda x, sigma: x / (1 + sigma**2), start, resample_sigmas((700, 0.002), steps))
        )
        return abs(x.item() - 1)

    assert compute_error(1, 40) / compute_error(1, 80) == pytest.approx(2, rel=0.1)
    assert compute_error(2, 40) / compute_error(2, 80) == pytest.approx(4, rel=0.2)


def test_fast_preset_uses_under_quarter_of_network_evaluations(pipeline):
    batch_sizes = []
    record_batch_size = lambda _, inputs: batch_sizes.append(len(inputs[0]))  # noqa: E731
    with (
        pipeline.unet.register_forward_pre_hook(record_batch_size),
        pipeline.controlnet.register_forward_pre_hook(record_batch_size),
    ):
        steps = []
        sample_clip(pipeline, preset="fast", num_inference_steps=None, on_step=lambda step, _: steps.append(step))
    assert len(steps) == PRESETS["fast"].steps
    assert 2 in batch_sizes
    assert sum(batch_sizes) < 30 * 4 / 4


@pytest.mark.slow
def test_blocks_compile_without_graph_breaks(pipeline):
    compiled = copy.deepcopy(pipeline)
    optimized_blocks.compile_blocks(compiled.unet.up_blocks[-1], backend="eager", fullgraph=True)
    actual = sample_clip(compiled, autopilot=False).frames
    expected = sample_clip(pipeline, autopilot=False).frames
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.slow
def test_recompile_limit_applies_on_worker_thread(pipeline):
    block, graphs = copy.deepcopy(pipeline.unet.mid_block.resnets[0]), []
    optimized_blocks.compile_blocks(block, backend=lambda graph, _: graphs.append(graph) or graph.forward)

    def run_block_at_new_widths():
        with torch.no_grad(), pipeline._enter_inference():
            for width in range(2, 12):  # torch's default limit is 8
                frames = torch.zeros(3, block.spatial_res_block.in_channels, 2, width)
                block(frames, image_only_indicator=torch.zeros(1, 3))

    with ThreadPoolExecutor(1) as executor:
        executor.submit(run_block_at_new_widths).result()
    assert len(graphs) == 10


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"compile": True}, {"offload": True}], ids=["compiled", "offloaded"])
def test_compilation_and_offload_preserve_output(checkpoint, pipeline, settings):
    device = torch.accelerator.current_accelerator()
    actual = FramerPipeline.from_checkpoint(checkpoint / "framer", checkpoint / "svd", device=device, **settings)
    frames = sample_clip(actual, tracks=DRAG, output_type="pt").frames
    assert compute_relative_error(frames.cpu(), sample_clip(pipeline, tracks=DRAG, output_type="pt").frames) < 0.02
    assert (actual.unet.device.type == "cpu") == ("offload" in settings)


@pytest.mark.parametrize("fits_both", [True, False])
@pytest.mark.parametrize("deferred", [True, False])
def test_offload_keeps_only_active_networks_on_device(checkpoint, pipeline, monkeypatch, fits_both, deferred):
    """This uses diffusers' real hooks. Moves between devices are recorded instead of performed."""
    offloaded_pipeline = FramerPipeline.from_checkpoint(checkpoint / "framer", checkpoint / "svd", offload=deferred)
    offloaded_pipeline.enable_model_cpu_offload(device="cpu:1")
    on_device, observed = set(), {name: set() for name in ("unet", "controlnet", "vae")}
    networks = {
        name: network for name, network in offloaded_pipeline.components.items() if isinstance(network, nn.Module)
    }
    for name, network in networks.items():
        record_move = lambda device, name=name: (on_device.discard if device == "cpu" else on_device.add)(name)  # noqa: E731
        monkeypatch.setattr(network, "to", record_move)
        for layer in network.modules() if name in observed else ():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_pre_hook(lambda *_, name=name: observed[name].add(" ".join(sorted(on_device))))
    monkeypatch.setattr(
        offloading, "_is_offloaded", lambda network: all(networks[name] is not network for name in on_device)
    )
    offloaded_pipeline.sequential_offload = not fits_both
    settings = {"tracks": DRAG, "output_type": "pt"}
    assert torch.equal(sample_clip(offloaded_pipeline, **settings).frames, sample_clip(pipeline, **settings).frames)
    both_networks = {"controlnet unet"}
    assert observed["vae"] == {"vae"}
    assert observed["unet"] == (both_networks if fits_both else {"unet"})
    assert observed["controlnet"] == {"controlnet"} | (both_networks if fits_both else set())
    assert on_device == set()
    assert (offloaded_pipeline.image_encoder is None) == deferred


def test_deferred_image_encoder_follows_pipeline_device_and_dtype(checkpoint):
    offloaded_pipeline = FramerPipeline.from_checkpoint(checkpoint / "framer", checkpoint / "svd", offload=True)
    conditioning = offloaded_pipeline.to("meta", torch.bfloat16).encode_conditioning([START, END])
    assert (conditioning.encoder_hidden_states.device.type, conditioning.encoder_hidden_states.dtype) == (
        "meta",
        torch.bfloat16,
    )
