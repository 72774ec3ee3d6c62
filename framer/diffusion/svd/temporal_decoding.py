"""SVD's temporal VAE decoder on a whole clip, with the peak memory of two of its activations.

Decoding in chunks of frames would cause discontinuities, since the temporal layers mix the whole clip. Instead, spatial
layers run on one frame at a time, and temporal layers on one tile of pixels at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKLTemporalDecoder
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from framer.diffusion.svd.optimized_blocks import convolve_over_time, get_temporal_blend_weight, run_spatial_resnet

TILE_ELEMENT_COUNT = 2**22


def decode_clip(vae: AutoencoderKLTemporalDecoder, latents: Tensor) -> Tensor:
    """Decode a clip, with the same result as `vae.decode`.

    Args:
        vae: SVD's autoencoder.
        latents: [T, 4, h, w], already divided by the VAE's scaling factor.

    Returns:
        [1, 3, T, H, W], nominally in [-1, 1].
    """
    decoder = vae.decoder
    image_only_indicator = latents.new_zeros(1, len(latents))
    hidden_states = decoder.mid_block(decoder.conv_in(latents), image_only_indicator=image_only_indicator)
    # An upsampler's output is the largest activation. It runs together with the next spatial layer, so that this output
    # exists for only one frame at a time.
    pending_upsamplers: Sequence[Any] = []
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            spatial_layer = partial(run_spatial_resnet, resnet.spatial_res_block)
            hidden_states = _apply_per_frame(hidden_states, *pending_upsamplers, spatial_layer)
            _add_temporal_residual(resnet, rearrange(hidden_states, "t c h w -> 1 c t (h w)"))
            pending_upsamplers = []
        pending_upsamplers = block.upsamplers or []
    frames = _apply_per_frame(hidden_states, decoder.conv_norm_out, decoder.conv_act, decoder.conv_out)
    return decoder.time_conv_out(rearrange(frames, "t c h w -> 1 c t h w"))


def _apply_per_frame(frames: Tensor, *layers: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `layers` to each of `frames` [T, C, h, w], in place if they preserve the shape."""
    outputs = None
    for index, frame in enumerate(frames.split(1)):
        for layer in layers:
            frame = layer(frame)
        if outputs is None and frame.shape[1:] == frames.shape[1:]:
            outputs = frames
        elif outputs is None:
            _, channels, height, width = frame.shape
            outputs = frame.new_empty(len(frames), height, width, channels).permute(0, 3, 1, 2)  # channels-last
        outputs[index] = frame[0]
    assert outputs is not None
    return outputs


def _add_temporal_residual(resnet: Any, clip: Tensor) -> None:
    """Apply the temporal half of `resnet` to `clip` [1, C, T, pixels], in place."""
    block = resnet.temporal_res_block
    pixels_per_tile = max(1, TILE_ELEMENT_COUNT // clip[..., 0].numel())
    tiles = clip.split(pixels_per_tile, dim=3)

    activate = _make_group_norm_silu(block.norm1, tiles)
    hidden_tiles = [convolve_over_time(block.conv1, activate(tile)) for tile in tiles]

    activate = _make_group_norm_silu(block.norm2, hidden_tiles)
    blend_weight = get_temporal_blend_weight(resnet.time_mixer)
    for tile, hidden_tile in zip(tiles, hidden_tiles, strict=True):
        tile.addcmul_(convolve_over_time(block.conv2, activate(hidden_tile)), blend_weight)


def _make_group_norm_silu(norm: Any, tiles: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """Return a function that applies the group norm `norm` and SiLU to one tile, with the statistics of all `tiles`."""
    tile_sums = []
    for tile in tiles:
        values = tile.permute(0, 2, 3, 1).float().flatten(0, 2)  # [T * pixels, C]
        tile_sums.append(torch.stack([values.sum(0), (values * values).sum(0)]))
    channel_sums = torch.stack(tile_sums).sum(0).unflatten(1, (norm.num_groups, -1))  # [2, groups, C / groups]
    values_per_channel = sum(tile[:, 0].numel() for tile in tiles)
    group_moments = channel_sums.mean(2, keepdim=True) / values_per_channel
    mean, mean_square = group_moments.expand_as(channel_sums).flatten(1)
    variance = (mean_square - mean**2).clamp(min=0)
    weight, bias = norm.weight.float(), norm.bias.float()

    def apply_norm_and_silu(tile: Tensor) -> Tensor:
        tile = tile.contiguous(memory_format=torch.channels_last)
        norm_input = tile if tile.is_cpu else tile.float()  # MPS aborts on half precision with float32 statistics
        normalized = functional.batch_norm(norm_input, mean, variance, weight, bias, eps=norm.eps)
        return functional.silu(normalized.to(tile.dtype), inplace=True)

    return apply_norm_and_silu
