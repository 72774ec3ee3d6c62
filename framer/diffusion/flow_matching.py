"""The base class of the models that run a flow-matching video pipeline of diffusers, unmodified."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, Self

import numpy as np
import torch
from diffusers import TaylorSeerCacheConfig
from torch import Tensor

from framer.diffusion.base_model import BaseModel, ClipRequest, SampledClip, make_generator
from framer.diffusion.dual_clock import Draft, DualClock, DualClockNoiseRatios, downsample_masks
from framer.diffusion.memory_plan import MemoryPlan, plan_device_memory
from framer.diffusion.noise import RectifiedFlow
from framer.diffusion.repository import ModelRepository
from framer.diffusion.text_encoding import PromptEncoder, TextEmbedding
from framer.diffusion.video_checkpoint import (
    apply_lora,
    estimate_network_bytes,
    handle_load_errors,
    load_components,
    read_model_metadata,
)
from framer.diffusion.video_settings import VideoOptions
from framer.utils.errors import FramerError

CACHE_WARMUP_STEPS = 2  # extrapolation needs two outputs


class FlowMatchingModel(BaseModel):
    """Adds text caching, memory planning, LoRA, step caching and dual-clock denoising to a diffusers pipeline.

    A subclass sets the attributes of `BaseModel` and those below, and implements the abstract methods.

    Attributes:
        pipeline_class: The diffusers class.
        default_guidance: The pipeline's classifier-free guidance scale.
        prompt_tokens: The length to which a prompt is padded.
        can_stop_guidance: Whether the pipeline allows classifier-free guidance to end between two steps.
        velocity_sign: -1 if the pipeline negates the velocity that it passes to its scheduler.
        follows_heatmaps: Whether the checkpoint was trained on trajectory heatmaps.
    """

    noise_process = RectifiedFlow()
    # Steps 3 and 7 of 50, which Time-to-Move suggests for Wan, on its schedule at 832x480x81.
    clock_levels = DualClockNoiseRatios(start=47, release=18.4, element_count=16 * 21 * 60 * 104)
    pipeline_class: ClassVar[Any]
    default_guidance: ClassVar[float]
    can_stop_guidance: ClassVar[bool] = False
    velocity_sign: ClassVar[int] = 1
    prompt_tokens: int
    follows_heatmaps = False

    def __init__(self, pipeline: Any, repository: ModelRepository, dtype: torch.dtype, **metadata: Any) -> None:
        """Wrap `pipeline`, whose text encoder is that of `repository`. `metadata` overrides class attributes."""
        vars(self).update(metadata)
        self.pipeline = pipeline
        self.dtype = dtype
        variant = [self.pipeline_class.__name__, self.prompt_tokens]
        self.prompt_encoder = PromptEncoder(repository, self.encode_prompts, variant, dtype)
        self.memory_plan = MemoryPlan("none", math.inf)

    @classmethod
    def load(cls, repository: ModelRepository, dtype: torch.dtype, device: torch.device, compile: bool = False) -> Self:
        """Load a checkpoint. It is validated, and its memory is planned, before any weights are downloaded."""
        cls.check_checkpoint(repository)
        metadata = read_model_metadata(repository)
        plan_device_memory(estimate_network_bytes(repository, dtype), device)
        with handle_load_errors(repository.name):
            model = cls(cls.pipeline_class(**load_components(repository, dtype)), repository, dtype, **metadata)
        if not model.transformers:
            raise FramerError(
                f"{repository.option} {repository.name} has no transformer: train one with `framer train`"
            )
        if compile:
            for transformer in model.transformers:
                transformer.compile_repeated_blocks()
        model.move_to_device(device)
        return model

    @classmethod
    def check_checkpoint(cls, repository: ModelRepository) -> None:
        """Raise `FramerError` if the configs show that the checkpoint cannot interpolate."""

    @abstractmethod
    def encode_prompts(self, tokenizer: Any, text_encoder: Any, prompts: list[str]) -> list[TextEmbedding]:
        """Return the tensors of each prompt, named as the pipeline's arguments, with a batch axis of 1."""

    @abstractmethod
    def make_conditioning(self, request: ClipRequest, options: VideoOptions) -> dict[str, Any]:
        """Return the pipeline's arguments for the keyframes and the control of `request`."""

    @abstractmethod
    def encode_video(self, video: Tensor) -> Tensor:
        """Encode `video` [B, 3, T, H, W] in [-1, 1] to normalized float32 latents [B, C, t, h, w]."""

    def get_sigmas(self, step_count: int) -> Tensor:
        """Return the pipeline's [step_count + 1] noise levels, from about 1 to 0."""
        self.pipeline.scheduler.set_timesteps(step_count)
        return self.pipeline.scheduler.sigmas

    def start_from_latents(
        self, latents: Tensor, start_step: int, step_count: int, generator: torch.Generator
    ) -> dict[str, Any]:
        """Return the pipeline's arguments that start it at `start_step`, from the clean `latents` with noise added.

        The default passes the noised latents, and removes the earlier steps from this call's copy of the scheduler.
        """
        sigma = self.get_sigmas(step_count)[start_step].to(latents)
        scheduler = self.pipeline.scheduler
        set_timesteps = scheduler.set_timesteps

        def set_remaining_timesteps(*args: Any, **kwargs: Any) -> None:
            set_timesteps(*args, **kwargs)
            scheduler.timesteps = scheduler.timesteps[start_step:]
            scheduler.sigmas = scheduler.sigmas[start_step:]

        scheduler.set_timesteps = set_remaining_timesteps
        noise = torch.randn(latents.shape, generator=generator).to(latents)
        return {"latents": self.noise_process.add_noise(latents, noise, sigma)}

    def pack_latents(self, latents: Tensor, sample: Tensor) -> Tensor:
        """Convert `latents` [1, C, t, h, w] to the layout of `sample`, which the scheduler sees."""
        return latents

    def pad_embedding(self, embedding: Tensor) -> Tensor:
        """Convert a cached tensor of `encode_prompts` to the pipeline's argument."""
        return embedding

    @property
    def transformers(self) -> list[Any]:
        """The denoising networks. Wan 2.2 has one for high and one for low noise levels."""
        return list(filter(None, (getattr(self.pipeline, name, None) for name in ("transformer", "transformer_2"))))

    @property
    def device(self) -> torch.device:
        return self.pipeline._execution_device

    def move_to_device(self, device: torch.device) -> None:
        self.pipeline.remove_all_hooks()
        self.pipeline.to("cpu", silence_dtype_warnings=True)
        networks = [part for part in self.pipeline.components.values() if isinstance(part, torch.nn.Module)]
        network_bytes = [sum(parameter.nbytes for parameter in network.parameters()) for network in networks]
        self.memory_plan = plan_device_memory(network_bytes, device)
        if self.memory_plan.offload == "model":
            self.pipeline.enable_model_cpu_offload(device=device)
        elif self.memory_plan.offload == "sequential":
            self.pipeline.enable_sequential_cpu_offload(device=device)
        else:
            self.pipeline.to(device, silence_dtype_warnings=True)

    def get_draft_strength(self, options: VideoOptions) -> float | None:
        if options.from_draft is not None or options.control is not None:  # the draft would contradict a control video
            return options.from_draft
        return options.get_video_preset().from_draft

    @torch.no_grad()
    def sample_clip(self, request: ClipRequest, options: VideoOptions) -> SampledClip:
        preset = options.get_video_preset()
        step_count = options.step_count
        guidance = self.default_guidance if options.guidance is None else options.guidance
        generator = make_generator(options.seed)
        arguments = self._get_prompt_arguments(options, is_guided=guidance > 1) | self.make_conditioning(
            request, options
        )

        with self._copy_scheduler(), apply_lora(self.pipeline, options.lora):
            self.pipeline.vae.use_tiling = math.prod(request.size) > self.memory_plan.max_untiled_area
            self.pipeline.set_progress_bar_config(desc="sampling", unit="step", disable=not options.progress)
            start_step = 0
            if request.draft is not None:
                draft_latents, clock = self._install_dual_clock(request.draft, step_count)
                start_step = clock.start_step
                arguments |= self.start_from_latents(draft_latents, start_step, step_count, generator)
            guided_count = math.ceil(preset.guided_fraction * (step_count - start_step))

            def end_step(pipeline: Any, index: int, _: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
                if self.can_stop_guidance and index + 1 >= guided_count:
                    pipeline._guidance_scale = 1.0  # as diffusers' own CFG cutoff callbacks do
                if options.on_step is not None:
                    options.on_step(start_step + index, tensors["latents"])
                return tensors

            with self._cache_steps(preset.cache_interval, step_count - start_step):
                frames = self.pipeline(
                    **arguments,
                    width=request.size[0],
                    height=request.size[1],
                    num_frames=request.frame_count,
                    num_inference_steps=step_count,
                    guidance_scale=guidance,
                    generator=generator,
                    callback_on_step_end=end_step,
                    output_type="np",
                ).frames[0]
        if not np.isfinite(frames).all():
            hint = "try --dtype bfloat16" if self.dtype == torch.float16 else "the weights may be corrupt"
            raise FramerError(f"the diffusion model produced non-finite values in {self.dtype}: {hint}")
        return SampledClip(frames)

    def _get_prompt_arguments(self, options: VideoOptions, is_guided: bool) -> dict[str, Tensor]:
        prompts = {"": options.prompt or ""}
        if is_guided:
            prompts["negative_"] = options.negative_prompt or ""
        embeddings = self.prompt_encoder.encode_prompts(list(prompts.values()), self.device)
        return {
            prefix + name: self.pad_embedding(tensor).to(
                self.device, self.dtype if tensor.is_floating_point() else None
            )
            for prefix, embedding in zip(prompts, embeddings, strict=True)
            for name, tensor in embedding.items()
        }

    def _install_dual_clock(self, draft: Draft, step_count: int) -> tuple[Tensor, DualClock]:
        """Make the scheduler's steps follow `draft` inside its objects. Return the draft's latents and the clock."""
        latents = self.encode_video(to_video(draft.frames).to(self.device))
        sigmas = self.get_sigmas(step_count)
        clock = DualClock.from_draft(draft, sigmas, self.noise_process, self.clock_levels, latents.numel())
        mask = downsample_masks(draft, latents.shape[-2:], self.frame_stride).to(self.device).expand_as(latents)
        steps = iter(range(clock.start_step, step_count))
        scheduler_step = self.pipeline.scheduler.step

        @wraps(scheduler_step)
        def step_with_draft(velocity: Tensor, timestep: Tensor, sample: Tensor, **kwargs: Any) -> Any:
            step = next(steps)
            if step < clock.release_step:
                signed_sigma = self.velocity_sign * float(sigmas[step])
                denoised = sample - signed_sigma * velocity.float()
                denoised = clock.constrain_denoised(
                    step, denoised, self.pack_latents(latents, sample), self.pack_latents(mask, sample)
                )
                velocity = (sample - denoised) / signed_sigma
            return scheduler_step(velocity, timestep, sample, **kwargs)

        self.pipeline.scheduler.step = step_with_draft
        return latents, clock

    @contextmanager
    def _copy_scheduler(self) -> Iterator[None]:
        """Give the pipeline a scheduler that one call may modify."""
        scheduler = self.pipeline.scheduler
        self.pipeline.scheduler = copy.deepcopy(scheduler)
        try:
            yield
        finally:
            self.pipeline.scheduler = scheduler
            self.pipeline.maybe_free_model_hooks()  # a cancelled call has not offloaded its networks

    @contextmanager
    def _cache_steps(self, interval: int, step_count: int) -> Iterator[None]:
        """Skip all blocks between every `interval` steps, and extrapolate the output (TaylorSeer, Liu et al., 2025).

        diffusers' first-block cache does not suit VACE: it would run the context branch, and add its hints twice.
        """
        config = TaylorSeerCacheConfig(
            cache_interval=interval,
            disable_cache_before_step=CACHE_WARMUP_STEPS,
            disable_cache_after_step=step_count - 1,
            taylor_factors_dtype=torch.float32,
            use_lite_mode=True,
        )
        transformers = self.transformers if interval > 1 else []
        for transformer in transformers:
            transformer.enable_cache(config)
        try:
            yield
        finally:
            for transformer in transformers:
                transformer.disable_cache()


def to_video(frames: np.ndarray) -> Tensor:
    """Convert uint8 `frames` [T, H, W, 3] to [1, 3, T, H, W] in [-1, 1]."""
    return torch.from_numpy(np.ascontiguousarray(frames)).permute(3, 0, 1, 2)[None] / 127.5 - 1
