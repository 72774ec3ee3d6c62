"""The full-size diffusion model with random weights. It needs the same time and memory as the released model."""

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLTemporalDecoder
from torch import nn
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from framer.diffusion.lora import LoraWeights
from framer.diffusion.repository import ModelRepository
from framer.diffusion.svd.checkpoint import load_scheduler
from framer.diffusion.svd.controlnet import TrajectoryControlNet
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.diffusion.svd.unet import FramerUNet

VAE_CONFIG = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "layers_per_block": 2,
}
CLIP_CONFIG = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "patch_size": 14,
    "projection_dim": 1024,
    "hidden_act": "gelu",
}


def make_random_pipeline(device: torch.device, dtype: torch.dtype) -> FramerPipeline:
    """Build a pipeline with the architecture of the released model, without downloading anything."""
    with init_empty_weights():
        networks = (
            FramerUNet(),
            TrajectoryControlNet(),
            AutoencoderKLTemporalDecoder(**VAE_CONFIG),
            CLIPVisionModelWithProjection(CLIPVisionConfig(**CLIP_CONFIG)),
        )
    # Every tensor is a scaled slice of one buffer, because drawing 3e9 random values takes a minute.
    random_values = torch.randn(2**25, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    for network in networks:
        _initialize_weights(network, random_values)
    pipeline = FramerPipeline(*networks, load_scheduler(ModelRepository("tiny", "--model")))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def make_random_lora(unet: nn.Module, rank: int = 64) -> LoraWeights:
    """Build a LoRA of the size that configs/distill.yaml trains."""
    layers = {name: layer for name, layer in unet.named_modules() if isinstance(layer, nn.Linear)}
    max_features = max(max(layer.weight.shape) for layer in layers.values())
    random_values = torch.randn(rank * max_features).half() / 100
    factors = {}
    for name, layer in layers.items():
        down = random_values[: rank * layer.in_features].view(rank, -1)
        up = random_values[: rank * layer.out_features].view(-1, rank)
        factors[name] = down, up
    return LoraWeights(factors, distilled=True)


def _initialize_weights(network: nn.Module, random_values: torch.Tensor) -> None:
    """Replace the meta tensors of `network`. Weights are scaled by their fan-in, which keeps activations finite."""
    state_dict = {}
    for name, meta_tensor in network.state_dict().items():
        scale = 0.5 * meta_tensor[0].numel() ** -0.5 if meta_tensor.ndim > 1 else 0.02
        state_dict[name] = random_values[: meta_tensor.numel()].view(meta_tensor.shape) * scale
        if meta_tensor.ndim == 1 and name.endswith(".weight"):  # the gain of a normalization layer
            state_dict[name] += 1
    network.load_state_dict(state_dict, assign=True)
    network.to(random_values.device).eval().requires_grad_(False)
