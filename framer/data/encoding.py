"""Encoding clips into the latents and conditions of the diffusion loss. `framer prepare --cache` stores the result."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framer.data.config import DatasetConfig
from framer.diffusion.repository import ModelRepository
from framer.diffusion.svd.checkpoint import find_network_files, load_network, resolve_base
from framer.diffusion.svd.conditioning import encode_clip_embeddings, encode_latents, normalize_frames
from framer.utils.errors import FramerError, format_error

# The log-normal distribution of the noise augmentation strength, as in SVD's training.
LOG_NOISE_AUG_MEAN = -3.0
LOG_NOISE_AUG_STD = 0.5


def sample_normal(shape: Sequence[int], generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
    """Return standard normal noise [B, *shape]. Each batch element is drawn from its own one of the B `generators`."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators]).to(device)


def sample_uniform(generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
    """Return [B] values in [0, 1), one from each of the B `generators`."""
    return torch.stack([torch.rand([], generator=generator) for generator in generators]).to(device)


def resolve_training_base(config: DatasetConfig) -> ModelRepository:
    """Return the repository of a training run's VAE, image encoder and scheduler."""
    if config.init is None and config.base is None:
        raise FramerError("init=null (random weights) requires base=..., for the VAE and the image encoder")
    checkpoint = ModelRepository(config.init or config.base or "", "init")
    return resolve_base(checkpoint, config.base, "base")


def compute_encoder_fingerprint(base: ModelRepository) -> str:
    """Return a digest of the encoders' last layers, which is independent of their location and stored precision."""
    digest = hashlib.sha256()
    for network_name, tensor_name in (("vae", "quant_conv.weight"), ("image_encoder", "visual_projection.weight")):
        weights_file = find_network_files(base, network_name, torch.float16).weights
        try:
            with safe_open(weights_file, framework="pt") as file:
                digest.update(file.get_tensor(tensor_name).half().numpy().tobytes())
        except (OSError, SafetensorError) as error:
            raise FramerError(f"cannot load {weights_file}: {format_error(error)}") from error
    return digest.hexdigest()[:16]


class Encoders(NamedTuple):
    """The base model's frozen VAE and CLIP image encoder. The field names are those of their directories."""

    vae: Any
    image_encoder: Any

    @classmethod
    def load(cls, base: ModelRepository, dtype: torch.dtype, device: torch.device) -> Self:
        networks = [load_network(name, find_network_files(base, name, dtype), dtype, device) for name in cls._fields]
        return cls(*networks)

    @torch.no_grad()
    def encode_clips(self, frames: Tensor, generators: Sequence[torch.Generator]) -> dict[str, Tensor]:
        """Encode a batch of clips.

        Args:
            frames: uint8 [B, T, H, W, 3].
            generators: One for each clip, for the noise augmentation of its keyframes.

        Returns:
            float32 tensors, under the names that they have in cache files:
            "latents" [B, T, 4, h, w], multiplied by the VAE's scaling factor;
            "ends" [B, 2, 4, h, w], the unscaled latents of the noise-augmented keyframes;
            "context" [B, 2, D], the CLIP embeddings of the keyframes;
            "noise_level" [B], the noise augmentation strength.
        """
        batch_size = len(frames)
        pixels = normalize_frames(frames)
        keyframes = pixels[:, [0, -1]]
        noise_level = (LOG_NOISE_AUG_MEAN + LOG_NOISE_AUG_STD * sample_normal([], generators, frames.device)).exp()
        noise = sample_normal(keyframes.shape[1:], generators, frames.device)
        noisy_keyframes = keyframes + noise_level.view(-1, 1, 1, 1, 1) * noise

        images = torch.cat([pixels, noisy_keyframes], dim=1).flatten(0, 1)
        latents = encode_latents(self.vae, images).unflatten(0, (batch_size, -1))
        embeddings = encode_clip_embeddings(self.image_encoder, keyframes.flatten(0, 1))
        return {
            "latents": latents[:, :-2] * self.vae.config.scaling_factor,
            "ends": latents[:, -2:],
            "context": embeddings.unflatten(0, (batch_size, 2)).float(),
            "noise_level": noise_level,
        }
