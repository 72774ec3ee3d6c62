"""The stage "wan-autoencoder": the tiny Wan's base, with a trained VAE, a random text encoder and Wan's scheduler."""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanVACEPipeline
from einops import rearrange
from torch import Tensor, nn
from transformers import ByT5Tokenizer, UMT5Config, UMT5EncoderModel

from framer.data.clip_dataset import Batch, ClipDataset
from framer.data.encoding import sample_normal
from framer.training.config import TrainConfig
from framer.training.objectives.base import Objective, Preview, make_preview, make_sample_generators
from framer.utils.errors import FramerError

LATENT_NOISE_STD = 0.1  # makes the decoder robust to the sampler's errors
LATENT_L2_WEIGHT = 2e-3
SATURATION_WEIGHT = 8.0  # the extra loss weight of a fully saturated pixel; small objects are otherwise learned last
STATISTICS_CLIP_COUNT = 32  # the number of clips from which the latents' mean and standard deviation are estimated
FLOW_SHIFT = 3.0  # that of Wan 2.1 at 480p


class NoisyVideoAutoencoder(nn.Module):
    """Wan's causal VAE, with Gaussian noise added to its latents."""

    def __init__(self, vae: AutoencoderKLWan) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, video: Tensor, generators: list[torch.Generator]) -> tuple[Tensor, Tensor]:
        """Return the reconstruction of `video` [B, 3, T, H, W] in [-1, 1], and its latents [B, C, t, h, w]."""
        latents = self.vae.encode(video).latent_dist.mode()
        noise = sample_normal(latents.shape[1:], generators, latents.device)
        return self.vae.decode(latents + LATENT_NOISE_STD * noise).sample, latents


class WanAutoencoderObjective(Objective):
    """A reconstruction loss with an L2 penalty on the latents, from random weights."""

    network: NoisyVideoAutoencoder

    def __init__(self, config: TrainConfig, dataset: ClipDataset) -> None:
        if config.init is not None or dataset.encoder_fingerprint or dataset.frame_count % 4 != 1:
            raise FramerError("stage=wan-autoencoder requires init=null, and uncached clips of 4n + 1 frames")
        self.config = config
        self.dataset = dataset
        self.network = NoisyVideoAutoencoder(self._make_vae())

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        video = _to_video(batch["frames"])
        reconstruction, latents = network(video, make_sample_generators(batch))
        saturation = (video.amax(1, keepdim=True) - video.amin(1, keepdim=True)) / 2
        squared_error = (reconstruction - video).square() * (1 + SATURATION_WEIGHT * saturation**2)
        return squared_error.mean() + LATENT_L2_WEIGHT * latents.square().mean()

    @torch.no_grad()
    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        previews = []
        for batch in batches:
            video = _to_video(batch["frames"])
            reconstruction, _ = self.network(video, [torch.Generator()])
            previews.append(make_preview(*(clip[0].transpose(0, 1) / 2 + 0.5 for clip in (reconstruction, video))))
        return previews

    @torch.no_grad()
    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write a VACE pipeline without a transformer, which the stage "wan-lora" takes as its `base`."""
        vae = self._make_vae()
        NoisyVideoAutoencoder(vae).load_state_dict(weights)
        clips = np.stack([self.dataset.get_sample(index)["frames"] for index in range(STATISTICS_CLIP_COUNT)])
        latents = vae.encode(_to_video(torch.from_numpy(clips))).latent_dist.mode().transpose(0, 1).flatten(1)
        # One scale for all channels, so that a channel without information is not amplified.
        latents_std = latents.var(1).mean().sqrt().item()
        vae.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=[latents_std] * len(latents))

        tokenizer = ByT5Tokenizer(extra_ids=0)  # its tokens are bytes, so it needs no vocabulary
        text_config = UMT5Config(vocab_size=len(tokenizer), **self.config.architecture.get("text_encoder", {}))
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=FLOW_SHIFT
        )
        WanVACEPipeline(tokenizer, UMT5EncoderModel(text_config), vae, scheduler).save_pretrained(output_directory)

    def _make_vae(self) -> AutoencoderKLWan:
        return AutoencoderKLWan(**self.config.architecture.get("vae", {}))


def _to_video(frames: Tensor) -> Tensor:
    """Convert uint8 [B, T, H, W, 3] to [B, 3, T, H, W] in [-1, 1]."""
    return rearrange(frames, "b t h w c -> b c t h w") / 127.5 - 1
