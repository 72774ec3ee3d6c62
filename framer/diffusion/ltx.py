"""LTX-Video as a base model. It takes any number of keyframes, as extra tokens that precede those of the clip."""

from typing import Any

import torch
from diffusers import LTXConditionPipeline
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition, linear_quadratic_schedule
from PIL import Image
from torch import Tensor
from torch.nn import functional

from framer.diffusion.base_model import ClipRequest
from framer.diffusion.flow_matching import FlowMatchingModel
from framer.diffusion.text_encoding import TextEmbedding
from framer.diffusion.video_settings import VideoOptions


class LtxVideo(FlowMatchingModel):
    pipeline_class = LTXConditionPipeline
    supports_middle_keyframes = True
    default_guidance = 3.0
    velocity_sign = -1
    prompt_tokens = 256
    trained_size = (704, 512)
    trained_frames = 161
    frame_stride = 8
    size_multiple = 32

    def encode_prompts(self, tokenizer: Any, text_encoder: Any, prompts: list[str]) -> list[TextEmbedding]:
        text_pipeline = self.pipeline_class(None, None, text_encoder, tokenizer, None)
        embeddings, masks, *_ = text_pipeline.encode_prompt(
            prompts, do_classifier_free_guidance=False, max_sequence_length=self.prompt_tokens, device=self.device
        )
        pairs = zip(embeddings.split(1), masks.split(1), strict=True)
        return [{"prompt_embeds": embedding, "prompt_attention_mask": mask} for embedding, mask in pairs]

    def make_conditioning(self, request: ClipRequest, options: VideoOptions) -> dict[str, Any]:
        keyframes = request.keyframes.items()
        return {
            "conditions": [LTXVideoCondition(Image.fromarray(image), frame_index=index) for index, image in keyframes]
        }

    def encode_video(self, video: Tensor) -> Tensor:
        vae = self.pipeline.vae
        latents = vae.encode(video.to(vae.dtype)).latent_dist.mode().float()
        return self.pipeline._normalize_latents(latents, vae.latents_mean, vae.latents_std)

    def get_sigmas(self, step_count: int) -> Tensor:
        self.pipeline.scheduler.set_timesteps(timesteps=1000 * linear_quadratic_schedule(step_count))
        return self.pipeline.scheduler.sigmas

    def start_from_latents(
        self, latents: Tensor, start_step: int, step_count: int, generator: torch.Generator
    ) -> dict[str, Any]:
        # The pipeline adds the noise itself. It rounds the number of steps down, hence the half step.
        return {"latents": latents, "denoise_strength": min(1, (step_count - start_step + 0.5) / step_count)}

    def pack_latents(self, latents: Tensor, sample: Tensor) -> Tensor:
        config = self.pipeline.transformer.config
        tokens = self.pipeline._pack_latents(latents, config.patch_size, config.patch_size_t)
        return functional.pad(tokens, (0, 0, sample.shape[1] - tokens.shape[1], 0))
