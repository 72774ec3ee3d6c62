"""What Wan's pipelines share: the text encoding, the causal VAE and the frame-count rule."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from framer.diffusion.flow_matching import FlowMatchingModel
from framer.diffusion.text_encoding import TextEmbedding


class WanModel(FlowMatchingModel):
    default_guidance = 5.0
    can_stop_guidance = True
    prompt_tokens = 512
    trained_size = (832, 480)
    trained_frames = 81
    frame_stride = 4

    @property
    def size_multiple(self) -> int:  # type: ignore[override]
        return max(16, self.pipeline.vae_scale_factor_spatial * self.transformers[0].config.patch_size[1])

    def encode_prompts(self, tokenizer: Any, text_encoder: Any, prompts: list[str]) -> list[TextEmbedding]:
        """Pad only to the longest prompt. The pipeline masks the padding and then zeroes it, so the result is equal."""
        from diffusers.pipelines.wan.pipeline_wan_vace import prompt_clean

        token_counts = [min(len(tokenizer(prompt_clean(prompt)).input_ids), self.prompt_tokens) for prompt in prompts]
        text_pipeline = self.pipeline_class(tokenizer=tokenizer, text_encoder=text_encoder, vae=None, scheduler=None)
        embeddings, _ = text_pipeline.encode_prompt(
            prompts, do_classifier_free_guidance=False, max_sequence_length=max(token_counts), device="cpu"
        )
        return [
            {"prompt_embeds": embedding[None, :count]}
            for embedding, count in zip(embeddings, token_counts, strict=True)
        ]

    def pad_embedding(self, embedding: Tensor) -> Tensor:
        return functional.pad(embedding, (0, 0, 0, self.prompt_tokens - embedding.shape[1]))

    def encode_video(self, video: Tensor) -> Tensor:
        vae = self.pipeline.vae
        latents = vae.encode(video.to(vae.dtype)).latent_dist.mode().float()
        mean, std = (
            latents.new_tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        return (latents - mean) / std
