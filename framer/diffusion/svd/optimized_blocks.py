"""Faster inference-only versions of diffusers' spatio-temporal blocks, with the same parameters and results.

Activations keep the channels-last memory layout [B, T, H, W, C] throughout, so that the inputs of the spatial and
temporal layers are views of one tensor.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from diffusers.models.resnet import SpatioTemporalResBlock
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from diffusers.models.upsampling import Upsample2D
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from framer.utils.errors import FramerError

# On the CPU, computation is chunked so that intermediate results stay in the cache.
CPU_CHUNK_TOKENS = 1024
CPU_CHUNK_ATTENTION_SCORES = 2**20
MAX_UNFUSED_ATTENTION_TOKENS = 4096
MAX_ATTENTION_HEADS = 2**15  # CUDA kernels allow 65,535, and temporal attention folds the pixels into the heads
MIN_FUSED_UPSAMPLING_PIXELS = 1024  # below this, building the transposed kernel costs more than it saves
RECOMPILE_LIMIT = 2048  # compiled variants of a block; each clip size needs about 16


def replace_blocks(network: nn.Module) -> None:
    """Replace the blocks of `network` with the optimized ones, in place. It cannot be trained afterwards."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.weight.data = module.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)  # channels-last
    replacements = {
        SpatioTemporalResBlock: OptimizedResBlock,
        TransformerSpatioTemporalModel: OptimizedTransformer,
        Upsample2D: OptimizedUpsampler,
    }
    for name, module in list(network.named_modules()):
        if type(module) in replacements:
            network.set_submodule(name, replacements[type(module)](module))


def compile_blocks(network: nn.Module, **compile_options: Any) -> None:
    """Compile the repeated blocks (regional compilation), which is much faster than compiling the whole `network`."""
    for module in network.modules():
        if isinstance(module, OptimizedResBlock | OptimizedTransformer):
            module.compile(dynamic=False, **compile_options)


def raise_recompile_limit() -> AbstractContextManager[None]:
    """Return a context in which to run compiled blocks.

    Dynamo's default limits are thread-local and soon reached, after which new shapes would run uncompiled.
    """
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, accumulated_recompile_limit=RECOMPILE_LIMIT)


def get_effective_weight(layer: Any) -> Tensor:
    """Return the weight that calling `layer` applies. On a layer that peft has wrapped, `.weight` omits the LoRA."""
    if not hasattr(layer, "base_layer"):
        return layer.weight
    if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
        raise FramerError(
            f"the optimized blocks support plain LoRA only, but a peft {type(layer).__name__} layer has another "
            "adapter type or a LoRA bias: merge it into the weights first"
        )
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as the layer's forward would
    if layer.disable_adapters or layer.merged:
        return layer.weight
    return layer.weight + sum(layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.lora_A)


def get_temporal_blend_weight(mixer: Any) -> Tensor:
    """Return the weight, from 0 to 1, that diffusers' `AlphaBlender` gives to the temporal branch."""
    alpha = mixer.mix_factor.sigmoid()
    return alpha if mixer.switch_spatial_to_temporal_mix else 1 - alpha


def convolve_over_time(convolution: Any, clip: Tensor) -> Tensor:
    """Apply a 3x1x1 `convolution` to `clip` [B, C, T, pixels], as a 2D convolution."""
    return functional.conv2d(clip, get_effective_weight(convolution).flatten(3), convolution.bias, padding=(1, 0))


def run_spatial_resnet(block: Any, frames: Tensor, time_embedding: Tensor | None = None) -> Tensor:
    """Apply a `ResnetBlock2D` to `frames` [N, C, h, w]. `time_embedding` [N, E] has already been through SiLU."""
    hidden = block.conv1(functional.silu(block.norm1(frames), inplace=True))
    if time_embedding is not None:
        hidden += block.time_emb_proj(time_embedding)[:, :, None, None]
    hidden = block.conv2(functional.silu(block.norm2(hidden), inplace=True))
    shortcut = frames if block.conv_shortcut is None else block.conv_shortcut(frames)
    return hidden.add_(shortcut)


class OptimizedBlock(nn.Module):
    """Holds the layers of a diffusers block under the same names, and caches nothing derived from their weights."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, layer in original.named_children():
            self.add_module(name, layer)


class OptimizedResBlock(OptimizedBlock):
    """Replaces `SpatioTemporalResBlock`."""

    spatial_res_block: Any
    temporal_res_block: Any

    def forward(self, hidden_states: Tensor, temb: Tensor | None = None, *, image_only_indicator: Tensor) -> Tensor:
        """Apply the spatial residual block, and then the temporal one.

        Args:
            hidden_states: [B * T, C, h, w].
            temb: [B * T, E], the time embedding; None in the VAE.
            image_only_indicator: [B, T]. Only its shape is used.

        Returns:
            [B * T, C', h, w].
        """
        batch_size = len(image_only_indicator)
        time_embedding = None if temb is None else functional.silu(temb)
        frames = run_spatial_resnet(self.spatial_res_block, hidden_states, time_embedding)

        block = self.temporal_res_block
        clip = rearrange(frames, "(b t) c h w -> b c t (h w)", b=batch_size)
        hidden = convolve_over_time(block.conv1, functional.silu(block.norm1(clip), inplace=True))
        if time_embedding is not None:
            hidden += rearrange(block.time_emb_proj(time_embedding), "(b t) c -> b c t 1", b=batch_size)
        hidden = convolve_over_time(block.conv2, functional.silu(block.norm2(hidden), inplace=True))
        clip.addcmul_(hidden, get_temporal_blend_weight(self.time_mixer))
        return rearrange(clip, "b c t (h w) -> (b t) c h w", h=frames.shape[2])


class OptimizedUpsampler(OptimizedBlock):
    """Replaces `Upsample2D`.

    Nearest-neighbor upsampling and a 3x3 convolution equal one transposed 4x4 convolution, at 4/9 of the cost.
    """

    conv: Any

    def forward(self, hidden_states: Tensor, output_size: None = None) -> Tensor:
        """Upsample `hidden_states` [N, C, h, w] to [N, C, 2 h, 2 w]. `output_size` is for diffusers' signature."""
        if hidden_states[:, 0].numel() < MIN_FUSED_UPSAMPLING_PIXELS:
            return self.conv(functional.interpolate(hidden_states, scale_factor=2.0))
        kernel = rearrange(get_effective_weight(self.conv), "o i y x -> i y x o").contiguous()
        for axis in (1, 2):
            first, middle, last = kernel.unbind(axis)
            kernel = torch.stack([last, middle + last, first + middle, first], axis)
        kernel = rearrange(kernel, "i y x o -> i o y x")
        return functional.conv_transpose2d(hidden_states, kernel, self.conv.bias, stride=2, padding=1)


class OptimizedTransformer(OptimizedBlock):
    """Replaces `TransformerSpatioTemporalModel`."""

    norm: Any
    proj_in: Any
    proj_out: Any
    time_proj: Any
    time_pos_embed: Any
    transformer_blocks: Any
    temporal_transformer_blocks: Any

    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, image_only_indicator: Tensor, return_dict: bool
    ) -> tuple[Tensor]:
        """Apply the spatial and temporal transformer blocks alternately.

        Args:
            hidden_states: [B * T, C, h, w].
            encoder_hidden_states: [B * T, 2, D], the CLIP embeddings of the keyframes, repeated for each frame.
            image_only_indicator: [B, T]. Only its shape is used.
            return_dict: Ignored. diffusers' blocks always pass False.

        Returns:
            A tuple of one tensor [B * T, C, h, w].
        """
        batch_size, frame_count = image_only_indicator.shape
        context = encoder_hidden_states[::frame_count]
        tokens = rearrange(self.norm(hidden_states), "(b t) c h w -> b t (h w) c", b=batch_size)
        tokens = self.proj_in(tokens.contiguous())
        frame_indices = torch.arange(frame_count, device=tokens.device)
        position_embedding = self.time_pos_embed(self.time_proj(frame_indices).to(tokens.dtype))
        for spatial, temporal in zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=True):
            _run_transformer_block(spatial, tokens, context, "(b t) heads n d")
            temporal_tokens = tokens + position_embedding[:, None]
            _add_feed_forward(temporal.norm_in, temporal.ff_in, temporal_tokens)
            _run_transformer_block(temporal, temporal_tokens, context, "b (n heads) t d")
            tokens.lerp_(temporal_tokens, get_temporal_blend_weight(self.time_mixer))
        output = rearrange(self.proj_out(tokens), "b t (h w) c -> (b t) c h w", h=hidden_states.shape[2])
        return (output.add_(hidden_states),)


def _run_transformer_block(block: Any, tokens: Tensor, context: Tensor, layout: str) -> None:
    """Apply self-attention, cross-attention and the feed-forward network to `tokens` [B, T, N, C], in place.

    `layout` is the einops pattern of the query, key and value. Self-attention runs along its third axis.
    """
    attention = block.attn1
    normalized = block.norm1(tokens)
    axis_sizes = {"b": tokens.shape[0], "heads": attention.heads}
    query, key, value = (
        rearrange(projection(normalized), f"b t n (heads d) -> {layout}", **axis_sizes)
        for projection in (attention.to_q, attention.to_k, attention.to_v)
    )
    attended = _compute_attention(query, key, value)
    tokens += attention.to_out[0](rearrange(attended, f"{layout} -> b t n (heads d)", **axis_sizes))
    _add_two_token_cross_attention(block.attn2, block.norm2(tokens).flatten(1, 2), context, tokens.flatten(1, 2))
    _add_feed_forward(block.norm3, block.ff, tokens)


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute scaled dot-product attention on tensors [B, heads, tokens, D]."""
    _, head_count, token_count, head_dim = query.shape
    if head_count > MAX_ATTENTION_HEADS:
        head_chunks = (tensor.split(MAX_ATTENTION_HEADS, dim=1) for tensor in (query, key, value))
        return torch.cat([_compute_attention(*chunk) for chunk in zip(*head_chunks, strict=True)], dim=1)
    if not query.is_cpu or query.dtype != torch.bfloat16 or token_count > MAX_UNFUSED_ATTENTION_TOKENS:
        return functional.scaled_dot_product_attention(query, key, value)
    # Explicit matrix products use the CPU's bfloat16 instructions, and are twice as fast as the fused kernel.
    chunk_size = max(1, CPU_CHUNK_ATTENTION_SCORES // token_count**2)
    chunks = (tensor.flatten(0, 1).split(chunk_size) for tensor in (query * head_dim**-0.5, key, value))
    outputs = [(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*chunks, strict=True)]
    return torch.cat(outputs).view(query.shape)


def _add_two_token_cross_attention(attention: Any, normalized: Tensor, context: Tensor, tokens: Tensor) -> None:
    """Add the cross-attention from `normalized` [B, N, C] to `context` [B, 2, D] onto `tokens` [B, N, C], in place.

    A softmax over two logits is the sigmoid of their difference: the output is v1 + sigmoid(q (k0 - k1)) (v0 - v1).
    The differences are folded into the query and output projections, which leaves one scalar per head and token.
    """
    keys, values = attention.to_k(context), attention.to_v(context)
    head_shape = (attention.heads, -1)
    key_difference = (keys[:, 0] - keys[:, 1]).unflatten(1, head_shape)
    value_difference = (values[:, 0] - values[:, 1]).unflatten(1, head_shape)
    output_layer = attention.to_out[0]
    query_weight = get_effective_weight(attention.to_q).unflatten(0, key_difference.shape[1:])
    output_weight = get_effective_weight(output_layer).unflatten(1, value_difference.shape[1:])
    logit_projection = torch.einsum("bhd,hdc->bch", key_difference * attention.scale, query_weight)
    output_projection = torch.einsum("bhd,chd->bhc", value_difference, output_weight)
    start_weights = (normalized @ logit_projection).sigmoid_()
    tokens += torch.baddbmm(output_layer(values[:, 1:]), start_weights, output_projection)


def _add_feed_forward(norm: nn.Module, feed_forward: Any, tokens: Tensor) -> None:
    """Add the output of a GEGLU feed-forward network onto `tokens` [..., C], in place."""
    rows = tokens.view(-1, tokens.shape[-1])
    chunk_count = max(1, len(rows) // CPU_CHUNK_TOKENS) if tokens.is_cpu else 1
    for chunk in rows.chunk(chunk_count):
        hidden, gate = feed_forward.net[0].proj(norm(chunk)).chunk(2, dim=-1)
        chunk += feed_forward.net[2](functional.gelu(gate.contiguous()).mul_(hidden))
