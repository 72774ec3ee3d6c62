"""A checkpoint with the architecture of Wan 2.1 VACE 1.3B and random weights, written one shard at a time."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanVACEPipeline, WanVACETransformer3DModel
from safetensors.torch import save_file
from transformers import ByT5Tokenizer, UMT5Config, UMT5EncoderModel

from framer.diffusion.repository import PIPELINE_INDEX_FILE
from framer.utils.files import write_json

BLOCK_COUNT = 30  # every second one has a block in the context branch
TEXT_LAYER_COUNT = 24
TRANSFORMER_CONFIG = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
TEXT_CONFIG = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64}
VAE_CONFIG: dict[str, Any] = {}  # the class's defaults
SHARD_BYTES = 2**29
RANDOM_POOL_SIZE = 1_000_003  # these values are repeated, which is much faster than drawing billions


def get_layer_counts(depth: float) -> tuple[int, int]:
    """Return the numbers of transformer blocks and of text encoder layers at the fraction `depth` of the full model."""
    return max(2, round(depth * BLOCK_COUNT)), max(1, round(depth * TEXT_LAYER_COUNT))


def write_random_checkpoint(directory: Path, dtype: torch.dtype, depth: float = 1) -> None:
    """Write a `WanVACEPipeline`. The widths are the real ones. `depth` scales the layer counts, except the VAE's."""
    block_count, text_layer_count = get_layer_counts(depth)
    with init_empty_weights():
        transformer = WanVACETransformer3DModel(
            **TRANSFORMER_CONFIG, num_layers=block_count, vace_layers=list(range(0, block_count, 2))
        )
        text_encoder = UMT5EncoderModel(UMT5Config(**TEXT_CONFIG, num_layers=text_layer_count))
        vae = AutoencoderKLWan(**VAE_CONFIG)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    tokenizer = ByT5Tokenizer(extra_ids=0)
    index = WanVACEPipeline(tokenizer, text_encoder, vae, scheduler, transformer).config
    write_json(directory / PIPELINE_INDEX_FILE, {**index, "_class_name": WanVACEPipeline.__name__})
    tokenizer.save_pretrained(directory / "tokenizer")
    scheduler.save_config(directory / "scheduler")
    transformer.save_config(directory / "transformer")
    vae.save_config(directory / "vae")
    text_encoder.config.save_pretrained(directory / "text_encoder")
    _write_random_weights(transformer, directory / "transformer/diffusion_pytorch_model", dtype)
    _write_random_weights(vae, directory / "vae/diffusion_pytorch_model", torch.float32)
    _write_random_weights(text_encoder, directory / "text_encoder/model", dtype)


def _write_random_weights(network: torch.nn.Module, stem: Path, dtype: torch.dtype) -> None:
    pool = (0.02 * torch.randn(RANDOM_POOL_SIZE, generator=torch.Generator().manual_seed(0))).to(dtype)
    parameters = [
        (name, value) for name, value in network.named_parameters() if "embed_tokens" not in name
    ]  # it is tied
    weight_map: dict[str, str] = {}
    shard = {}
    for name, parameter in parameters:
        values = pool.repeat(parameter.numel() // RANDOM_POOL_SIZE + 1)[: parameter.numel()].view(parameter.shape)
        shard[name] = values + 1 if "norm" in name and not name.endswith("bias") else values
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES or name == parameters[-1][0]:
            filename = f"{stem.name}-{len(weight_map):05}.safetensors"
            save_file(shard, stem.with_name(filename), {"format": "pt"})
            weight_map |= dict.fromkeys(shard, filename)
            shard = {}
    write_json(stem.with_suffix(".safetensors.index.json"), {"metadata": {}, "weight_map": weight_map})
