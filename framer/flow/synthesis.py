"""Frame synthesis at the keyframes' resolution and bit depth, from a blend that was predicted at a lower resolution."""

import torch
from torch import Tensor

from framer.flow.compositing import Blend, blend_frames, composite_frame
from framer.flow.keyframes import Keyframes
from framer.flow.motion.pair import KeyframePair
from framer.flow.texture import TEXTURE_MARGIN, measure_grain, restore_texture
from framer.ops.arrays import linear_step
from framer.ops.filters import compute_morphological_gradient
from framer.ops.tensors import compute_magnitude_tensor, quantize_image, resize_row_range, scale_flows, warp_pair
from framer.utils.concurrency import map_both_keyframes

# The frame is composited in horizontal bands of even height. They fit in a CPU's cache, and bound the memory on a GPU.
CPU_BAND_PIXELS = 2**17
GPU_BAND_PIXELS = 2**22
FLOW_GRADIENT_RANGE = (4, 8)  # in pixels: the difference of neighboring flows, from smooth to a motion boundary


@torch.inference_mode()
def synthesize_frame(pair: KeyframePair, blend: Blend, restores_texture: bool = False) -> Tensor:
    """Upsample `blend` and apply it to the pair's original keyframes.

    Args:
        pair: The keyframes and their overlay masks.
        blend: A blend at the pair's processing resolution, on its device, with batch size 1.
        restores_texture: Whether to restore the keyframes' grain and sharpness. Without it, new frames are softer than
            keyframes, and a video flickers.

    Returns:
        An integer image with the keyframes' shape and dtype.
    """
    images = [keyframe.image for keyframe in pair.keyframes]
    frame = torch.empty_like(images[0])
    height, width = frame.shape[2:]
    max_value = torch.iinfo(frame.dtype).max
    blend = blend._replace(residual=blend.residual * max_value)
    grain_level = measure_grain(images, blend.flows) if restores_texture else None
    if pair.overlay_masks is not None:
        blend = _exclude_overlays(pair.overlay_masks, blend)
    if blend.flows.shape[2:] != (height, width):
        # Only the width is upsampled here. Each band upsamples its own rows.
        blend_height = blend.flows.shape[2]
        blend = _precomposite_motion_boundaries(pair.keyframes, blend).resize((blend_height, width))
        blend = blend._replace(flows=scale_flows(blend.flows, 1, height / blend_height))
    band_height = max(32, (CPU_BAND_PIXELS if frame.is_cpu else GPU_BAND_PIXELS) // width // 2 * 2)
    margin = 0 if grain_level is None else TEXTURE_MARGIN

    @torch.inference_mode()
    def render_bands(tops: range) -> None:
        for top in tops:
            first_row = max(top - margin, 0)
            end_row = min(top + band_height + margin, height)
            band_blend = Blend(*(resize_row_range(tensor, height, first_row, end_row) for tensor in blend))
            warped = warp_pair(images, band_blend.flows, bicubic=True, first_row=first_row)
            band = blend_frames(warped, band_blend)
            if grain_level is not None:
                restore_texture(band, warped, band_blend, grain_level)
            top_margin = top - first_row
            band = band[:, :, top_margin : top_margin + band_height]
            frame[:, :, top : top + band_height] = quantize_image(band, frame.dtype)

    band_tops = range(0, height, band_height)
    if frame.is_cpu:  # two threads: one for the even bands, and one for the odd
        map_both_keyframes(lambda parity: render_bands(band_tops[parity::2]))
    else:
        render_bands(band_tops)
    return frame


def _exclude_overlays(overlay_masks: Tensor, blend: Blend) -> Blend:
    """Where a flow ends under one keyframe's overlay, move its weight to the other keyframe."""
    warped_masks = torch.cat(warp_pair(overlay_masks.chunk(2), blend.flows), dim=1)
    weights = (blend.weights + 1e-3) * (1.001 - warped_masks)
    normalization = blend.weights.sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    return blend._replace(weights=weights * normalization)


def _precomposite_motion_boundaries(keyframes: Keyframes, blend: Blend) -> Blend:
    """Composite the motion boundaries at low resolution, into the residual.

    Upsampling a flow discontinuity creates intermediate flows that sample unrelated pixels. The low-resolution frame
    is softer there, but correct.
    """
    gradients = compute_morphological_gradient(blend.flows)
    boundary_masks = linear_step(compute_magnitude_tensor(gradients), *FLOW_GRADIENT_RANGE)
    if boundary_masks.is_cpu and not boundary_masks.any():  # on a GPU, waiting for the test costs more than it saves
        return blend
    boundary_weights = blend.weights * boundary_masks
    images = [keyframe.resized for keyframe in keyframes]
    residual = composite_frame(images, blend._replace(weights=boundary_weights), bicubic=False)
    return Blend(blend.flows, blend.weights - boundary_weights, residual)
