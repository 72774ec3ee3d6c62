"""The stage "autoencoder": the tiny model's base, with a trained VAE, a random image encoder and SVD's scheduler.

If `init` is set, only the decoder is trained, so the latents are unchanged.
"""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLTemporalDecoder, EulerDiscreteScheduler
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from framer.data.clip_dataset import Batch, ClipDataset
from framer.data.encoding import Encoders, resolve_training_base, sample_normal
from framer.diffusion.svd.conditioning import encode_latents, normalize_frames
from framer.training.config import TrainConfig
from framer.training.objectives.base import Objective, Preview, make_preview, make_sample_generators
from framer.utils.errors import FramerError

LATENT_NOISE_STD = 0.06  # relative to the latents' unit scale; makes the decoder robust to the sampler's errors
CHROMA_WEIGHT = 2.0  # relative to luminance; without it, a short run reconstructs only some hues
LATENT_L2_WEIGHT = 1e-3
SCALING_SAMPLE_COUNT = 32  # the number of frames from which the latents' scaling factor is estimated


class NoisyAutoencoder(nn.Module):
    """The VAE, with Gaussian noise added to its latents."""

    def __init__(self, vae: AutoencoderKLTemporalDecoder) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, frames: Tensor, generators: list[torch.Generator]) -> tuple[Tensor, Tensor]:
        """Encode and decode clips.

        Args:
            frames: [B, T, 3, H, W] in [-1, 1].
            generators: One generator per clip, for the latent noise.

        Returns:
            The reconstruction [B, T, 3, H, W], and the latents [B, T, 4, h, w] without noise.
        """
        posterior = self.vae.encode(frames.flatten(0, 1)).latent_dist
        latents = posterior.mode().unflatten(0, frames.shape[:2])
        noisy_latents = latents + LATENT_NOISE_STD * sample_normal(latents.shape[1:], generators, latents.device)
        reconstruction = self.vae.decode(noisy_latents.flatten(0, 1), num_frames=frames.shape[1]).sample
        return reconstruction.view(frames.shape), latents


class AutoencoderObjective(Objective):
    """A reconstruction loss, with two regularizers on the latents."""

    network: NoisyAutoencoder

    def __init__(self, config: TrainConfig, dataset: ClipDataset) -> None:
        if dataset.encoder_fingerprint:
            raise FramerError("stage=autoencoder requires frames, but data.cache=true gives latents: set it to false")
        self.config = config
        self.dataset = dataset
        self.network = NoisyAutoencoder(self._initialize_vae())

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        frames = normalize_frames(batch["frames"])
        reconstruction, latents = network(frames, make_sample_generators(batch))
        reconstruction_loss = _scale_chroma(reconstruction - frames).square().mean()
        # Three latent channels regress the downsampled frame. A small UNet learns color much faster in such latents.
        thumbnails = functional.adaptive_avg_pool2d(_scale_chroma(frames).flatten(0, 1), latents.shape[-2:])
        thumbnail_loss = (latents.flatten(0, 1)[:, :3] - thumbnails).square().mean()
        return reconstruction_loss + thumbnail_loss + LATENT_L2_WEIGHT * latents.square().mean()

    @torch.no_grad()
    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        previews = []
        for batch in batches:
            frames = normalize_frames(batch["frames"])
            reconstruction, _ = self.network(frames, [torch.Generator()])
            previews.append(make_preview(reconstruction[0] / 2 + 0.5, frames[0] / 2 + 0.5))
        return previews

    @torch.no_grad()
    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        vae = self._initialize_vae()
        NoisyAutoencoder(vae).load_state_dict(weights, strict=False)
        if self.config.init is None:
            vae.register_to_config(scaling_factor=self._estimate_scaling_factor(vae))
            image_encoder_config = CLIPVisionConfig(**self.config.architecture.get("image_encoder", {}))
            image_encoder = CLIPVisionModelWithProjection(image_encoder_config)
        else:
            image_encoder = self._load_initial_encoders().image_encoder
        scheduler = EulerDiscreteScheduler(
            prediction_type="v_prediction",
            timestep_type="continuous",
            use_karras_sigmas=True,
            sigma_min=0.002,
            sigma_max=700.0,
        )
        vae.save_pretrained(output_directory / "vae")
        image_encoder.save_pretrained(output_directory / "image_encoder")
        scheduler.save_pretrained(output_directory / "scheduler")

    def _initialize_vae(self) -> AutoencoderKLTemporalDecoder:
        if self.config.init is None:
            return AutoencoderKLTemporalDecoder(**self.config.architecture.get("vae", {}))
        vae = self._load_initial_encoders().vae
        vae.decoder.requires_grad_(True)
        return vae

    def _load_initial_encoders(self) -> Encoders:
        return Encoders.load(resolve_training_base(self.config), torch.float32, torch.device("cpu"))

    def _estimate_scaling_factor(self, vae: AutoencoderKLTemporalDecoder) -> float:
        """Return the factor that gives the latents of `vae` a root mean square of 1."""
        frames = np.stack([self.dataset.get_sample(index)["frames"][0] for index in range(SCALING_SAMPLE_COUNT)])
        latents = encode_latents(vae, normalize_frames(torch.from_numpy(frames)))
        return latents.square().mean().rsqrt().item()


def _scale_chroma(frames: Tensor) -> Tensor:
    """Multiply the deviation of `frames` [..., 3, H, W] from gray by `CHROMA_WEIGHT`."""
    gray = frames.mean(-3, keepdim=True)
    return gray + CHROMA_WEIGHT * (frames - gray)
