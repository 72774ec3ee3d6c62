"""Start- and end-frame conditioning (section 3.1 of the paper): z^0 and z^n of equations 1 and 2.

The keyframes enter the UNet twice: as VAE latents concatenated to its input, and as CLIP embeddings in cross-attention.
"""

from dataclasses import dataclass
from typing import Self

import torch
from diffusers import AutoencoderKLTemporalDecoder
from einops import rearrange
from torch import Tensor
from torch.nn import functional
from transformers import CLIPVisionModelWithProjection
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

# The micro-conditioning of the released model. Training and sampling must use the same values.
FPS = 7
MOTION_BUCKET_ID = 100
MAX_ENCODE_PIXELS = 2 * 512 * 320  # per VAE call: the activations of a whole clip would take gigabytes


@dataclass(frozen=True)
class Conditioning:
    """The inputs of the UNet that are constant over the denoising steps."""

    keyframe_latents: Tensor  # [B, 2, 4, h, w], of the start and end frames, without the VAE's scaling factor
    encoder_hidden_states: Tensor  # [B, 2, D], their CLIP embeddings
    added_time_ids: Tensor  # [B, 3]: fps - 1, the motion bucket id and the noise augmentation strength

    def with_unconditional(self) -> Self:
        """Return a batch of 2 B for classifier-free guidance: the unconditional branch, then the conditional one."""
        return type(self)(
            torch.cat([torch.zeros_like(self.keyframe_latents), self.keyframe_latents]),
            torch.cat([torch.zeros_like(self.encoder_hidden_states), self.encoder_hidden_states]),
            torch.cat([self.added_time_ids, self.added_time_ids]),
        )


def make_added_time_ids(
    noise_aug_strengths: Tensor, fps: int = FPS, motion_bucket_id: int = MOTION_BUCKET_ID
) -> Tensor:
    """Return SVD's micro-conditioning [B, 3]. `noise_aug_strengths` [B] is the noise added to the keyframes."""
    fps_ids = torch.full_like(noise_aug_strengths, fps - 1)
    motion_bucket_ids = torch.full_like(noise_aug_strengths, motion_bucket_id)
    return torch.stack([fps_ids, motion_bucket_ids, noise_aug_strengths], dim=1)


def normalize_frames(frames: Tensor) -> Tensor:
    """Convert uint8 `frames` [..., H, W, 3] to float [..., 3, H, W] in [-1, 1]."""
    return rearrange(frames, "... h w c -> ... c h w") / 127.5 - 1


def make_unet_input(scaled_latents: Tensor, keyframe_latents: Tensor, mask_token: Tensor) -> Tensor:
    """Concatenate the noisy latents and the keyframe condition along the channels.

    Args:
        scaled_latents: [B, T, 4, h, w], the noisy latents multiplied by c_in.
        keyframe_latents: [B, 2, 4, h, w], the condition of the first and last frames.
        mask_token: [1, 1, 4, 1, 1], the learned condition of the intermediate frames.

    Returns:
        [B, T, 9, h, w]: the noisy latents, the condition, and a mask that is 1 on the intermediate frames.
    """
    batch_size, frame_count, channels, height, width = scaled_latents.shape
    intermediate = mask_token.expand(batch_size, frame_count - 2, channels, height, width).to(keyframe_latents)
    condition = torch.cat([keyframe_latents[:, :1], intermediate, keyframe_latents[:, 1:]], dim=1)
    mask = torch.zeros_like(scaled_latents[:, :, :1])
    mask[:, 1:-1] = 1
    return torch.cat([scaled_latents, condition, mask], dim=2)


def encode_latents(vae: AutoencoderKLTemporalDecoder, images: Tensor) -> Tensor:
    """Return the unscaled posterior modes, float32 [B, 4, h, w], of `images` [B, 3, H, W] in [-1, 1]."""
    needs_upcast = vae.dtype == torch.float16 and vae.config.force_upcast  # SVD's encoder overflows in float16
    if needs_upcast:
        vae.float()
    try:
        chunk_size = max(1, MAX_ENCODE_PIXELS // images[0, 0].numel())
        latents = [vae.encode(chunk.to(vae.dtype)).latent_dist.mode() for chunk in images.split(chunk_size)]
        return torch.cat(latents).float()
    finally:
        if needs_upcast:
            vae.half()


def encode_clip_embeddings(image_encoder: CLIPVisionModelWithProjection, images: Tensor) -> Tensor:
    """Return the CLIP image embeddings [B, D] of `images` [B, 3, H, W] in [-1, 1]."""
    pixels = (_resize_with_antialiasing(images, image_encoder.config.image_size) + 1) / 2
    mean = pixels.new_tensor(OPENAI_CLIP_MEAN)[:, None, None]
    std = pixels.new_tensor(OPENAI_CLIP_STD)[:, None, None]
    normalized = (pixels - mean) / std
    return image_encoder(normalized.to(image_encoder.dtype)).image_embeds


def _resize_with_antialiasing(images: Tensor, side_length: int) -> Tensor:
    """Apply a Gaussian blur and a corner-aligned bicubic resize. SVD was trained with this, not CLIP's own resize."""
    for _ in range(2):  # a separable filter: each pass blurs the rows and transposes the images
        sigma = max((images.shape[-1] / side_length - 1) / 2, 0.001)
        radius = int(max(4 * sigma, 3)) // 2
        offsets = torch.arange(-radius, radius + 1).to(images)
        kernel = torch.softmax(-(offsets**2) / (2 * sigma**2), dim=0)
        padded = functional.pad(images, (radius, radius, 0, 0), mode="reflect")
        images = functional.conv2d(padded, kernel.expand(3, 1, 1, -1), groups=3).mT
    return functional.interpolate(images, (side_length, side_length), mode="bicubic", align_corners=True)
