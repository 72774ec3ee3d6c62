"""Framer as a diffusers pipeline: the sampling procedure of figure 2 of the paper."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from accelerate.hooks import UserCpuOffloadHook
from diffusers import AutoencoderKLTemporalDecoder, DiffusionPipeline, EulerDiscreteScheduler
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from diffusers.video_processor import VideoProcessor
from torch import Tensor, nn
from transformers import CLIPVisionModelWithProjection

from framer.control.trajectories import TrajectoriesInput, check_start_points, parse_trajectories, sample_trajectories
from framer.diffusion.autopilot import Autopilot
from framer.diffusion.conditions import TRAJECTORIES, get_condition
from framer.diffusion.dual_clock import Draft, DualClock, DualClockNoiseRatios, downsample_masks
from framer.diffusion.guidance import ControlledDenoiser
from framer.diffusion.lora import LoraWeights, merge_loras
from framer.diffusion.noise import VarianceExploding
from framer.diffusion.offloading import (
    DENOISER_PARAMETER_COUNT,
    TOTAL_PARAMETER_COUNT,
    fits_in_vram,
    offload_other_models,
    onload_model,
)
from framer.diffusion.sampler import SAMPLERS, compute_preconditioning, resample_sigmas
from framer.diffusion.settings import (
    AUTOPILOT_CONTROL_SCALE,
    DRAG_CONTROL_SCALE,
    EMPTY_SIGMA_RANGE,
    MAX_SAMPLED_FRAMES,
    MISSING_CONDITION_MESSAGE,
    MISSING_TURBO_LORA_MESSAGE,
    RELEASED_MODEL_ID,
    TRAINED_FRAME_COUNT,
    TRAINED_SIZE,
    AutopilotSettings,
    Preset,
    SigmaRange,
    get_preset,
    resolve_control_steps,
)
from framer.diffusion.svd.checkpoint import (
    TURBO_DIRECTORY,
    NetworkFiles,
    load_components,
    load_network,
    load_turbo_lora,
    write_model_metadata,
)
from framer.diffusion.svd.conditioning import (
    FPS,
    MOTION_BUCKET_ID,
    Conditioning,
    encode_clip_embeddings,
    encode_latents,
    make_added_time_ids,
    normalize_frames,
)
from framer.diffusion.svd.controlnet import TrajectoryControlNet
from framer.diffusion.svd.denoiser import Denoiser
from framer.diffusion.svd.optimized_blocks import compile_blocks, raise_recompile_limit, replace_blocks
from framer.diffusion.svd.temporal_decoding import decode_clip
from framer.diffusion.svd.unet import FramerUNet
from framer.media.alpha import composite_on_white
from framer.media.images import ImageInput, read_keyframes
from framer.media.resizing import ResizeTransform, Size, choose_canvas_size, get_size
from framer.perception.matching import Matcher
from framer.utils.devices import run_memory_release_hooks
from framer.utils.errors import FramerError, check_number

logger = logging.getLogger(__name__)

NOISE_PROCESS = VarianceExploding()
# Steps 16 and 21 of 50, which Time-to-Move suggests for SVD, on its schedule at 1024x576x21.
CLOCK_LEVELS = DualClockNoiseRatios(start=74, release=31, element_count=21 * 4 * 72 * 128)
NOISE_AUG_STRENGTH = 0.02
OUTPUT_TYPES = ("pil", "np", "pt", "latent")


@dataclass
class FramerOutput(BaseOutput):
    """The result of `FramerPipeline.__call__`.

    Attributes:
        frames: A batch of one clip, as in diffusers' video pipelines. Its type depends on `output_type`.
        tracks: [T, N, 2], the trajectories of the last controlled step, as (x, y) in the start image's pixels.
    """

    frames: Any
    tracks: np.ndarray


class FramerPipeline(DiffusionPipeline):
    """Generates the frames between two images, along the user's trajectories or those of autopilot.

    Args:
        unet: The denoising network.
        controlnet: The trajectory ControlNet, or None to sample without control.
        vae: SVD's autoencoder.
        image_encoder: The CLIP image encoder, or None if `image_encoder_files` will be set.
        scheduler: Defines the noise levels of presets that have no schedule of their own.
        trained_size: The (width, height) of the training clips. Its area is the default sampling area.
        trained_frames: The frame count of the training clips.
    """

    _optional_components = ("controlnet", "image_encoder")
    model_cpu_offload_seq = "image_encoder->unet->vae"

    def __init__(
        self,
        unet: FramerUNet,
        controlnet: TrajectoryControlNet | None,
        vae: AutoencoderKLTemporalDecoder,
        image_encoder: CLIPVisionModelWithProjection | None,
        scheduler: EulerDiscreteScheduler,
        trained_size: Size = TRAINED_SIZE,
        trained_frames: int = TRAINED_FRAME_COUNT,
    ) -> None:
        super().__init__()
        self.register_modules(
            unet=unet, controlnet=controlnet, vae=vae, image_encoder=image_encoder, scheduler=scheduler
        )
        self.register_to_config(trained_size=trained_size, trained_frames=trained_frames)
        self.vae_scale_factor = 2 ** (len(vae.config.block_out_channels) - 1)
        self.size_multiple = self.vae_scale_factor * 2 ** (len(unet.config.block_out_channels) - 1)
        self.image_encoder_files: NetworkFiles | None = None  # if set, the image encoder is loaded for each clip
        self.sequential_offload = False  # swap the UNet and the ControlNet even if both fit on the GPU
        self.loras: list[LoraWeights] = []
        self.turbo_lora: LoraWeights | None = None
        self.video_processor = VideoProcessor(vae_scale_factor=self.vae_scale_factor)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str] = RELEASED_MODEL_ID,
        base: str | os.PathLike[str] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        compile: bool = False,
        offload: bool | None = None,
    ) -> Self:
        """Load a pipeline, optimized for inference. docs/diffusion.md lists the checkpoint layouts.

        Args:
            path: The directory, Hub id or built-in name of the UNet and the ControlNet.
            base: That of the VAE, image encoder and scheduler. The default is `path` if it has them, and otherwise SVD.
            dtype: The precision of the weights.
            device: The execution device.
            compile: Whether to compile the blocks of the UNet and the ControlNet with `torch.compile`.
            offload: Whether to keep idle networks on the CPU, and load the image encoder again for each clip. None
                does so if the networks do not fit in the GPU's free memory.
        """
        device = torch.device(device)
        if offload is None:
            offload = not fits_in_vram(device, dtype, TOTAL_PARAMETER_COUNT)
        components = load_components(path, base, dtype, "cpu" if offload else device, defer_image_encoder=offload)
        image_encoder_files = None
        if offload:
            image_encoder_files = components["image_encoder"]
            components["image_encoder"] = None
        pipeline = cls(**components)
        pipeline.image_encoder_files = image_encoder_files
        pipeline.turbo_lora = load_turbo_lora(path)
        pipeline.optimize_for_inference(compile)
        pipeline.move_to_device(device, offload)
        return pipeline

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], torch_dtype: torch.dtype = torch.float32, **options: Any
    ) -> Self:
        """Call `from_checkpoint`, since diffusers' loader cannot build networks from other libraries.

        The module and class names in model_index.json are not read, so they may be those of any release.
        """
        options.setdefault("dtype", torch_dtype)
        return cls.from_checkpoint(path, **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a self-contained checkpoint, with the loaded adapters merged into the weights."""
        directory = Path(save_directory)
        registered_image_encoder = self.image_encoder
        self.register_modules(image_encoder=self._get_image_encoder(torch.device("cpu")))
        try:
            with merge_loras(self.unet, self.loras):
                super().save_pretrained(directory, **options)
        finally:
            self.register_modules(image_encoder=registered_image_encoder)
        write_model_metadata(directory, self.config.trained_size, self.config.trained_frames)
        if self.turbo_lora:
            self.turbo_lora.write(directory / TURBO_DIRECTORY)

    def move_to_device(self, device: torch.device, offload: bool | None = None) -> None:
        """Move the networks to `device`, or enable CPU offload. `offload=None` enables it if they do not fit."""
        self.remove_all_hooks()
        if offload is None:
            changes_device_type = self.device.type != device.type
            offload = changes_device_type and not fits_in_vram(device, self.unet.dtype, TOTAL_PARAMETER_COUNT)
        if offload and device.type != "cpu":
            self.enable_model_cpu_offload(device=device)
        else:
            self.to(device, silence_dtype_warnings=True)

    def load_lora_weights(self, path: str | os.PathLike[str]) -> None:
        """Add the adapter at `path`, a file or its directory. A distilled adapter applies only to the turbo preset."""
        lora = LoraWeights.read(path)
        lora.check_shapes(self.unet)
        if lora.distilled:
            self.turbo_lora = lora
        else:
            self.loras.append(lora)

    def unload_lora_weights(self) -> None:
        """Remove the loaded adapters, except the distilled one."""
        self.loras = []

    def optimize_for_inference(self, compile: bool = False) -> None:
        """Replace the networks' blocks with faster ones that cannot be trained, and optionally `compile` them."""
        for network in filter(None, (self.unet, self.controlnet, self.vae)):
            replace_blocks(network)
            if compile and network is not self.vae:
                compile_blocks(network)

    def supports_trajectory_control(self) -> bool:
        return TRAJECTORIES in self.list_conditions()

    def supports_control_video(self) -> bool:
        return any(name != TRAJECTORIES for name in self.list_conditions())

    def list_conditions(self) -> list[str]:
        """Return the conditions that the ControlNet is trained on. A model that has completed only stage 1 has none."""
        is_trained = self.controlnet is not None and not self.controlnet.is_untrained()
        return list(self.controlnet.config.conditions) if is_trained else []

    @torch.no_grad()
    def __call__(
        self,
        start: ImageInput,
        end: ImageInput,
        tracks: TrajectoriesInput | None = None,
        autopilot: bool | AutopilotSettings = True,
        height: int | None = None,
        width: int | None = None,
        num_frames: int = 14,
        num_inference_steps: int | None = None,
        min_guidance_scale: float = 1.0,
        max_guidance_scale: float = 3.0,
        control_scale: float | None = None,
        control_steps: tuple[int, int] | None = None,
        fps: int = FPS,
        motion_bucket_id: int = MOTION_BUCKET_ID,
        noise_aug_strength: float = NOISE_AUG_STRENGTH,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
        on_step: Callable[[int, Tensor], None] | None = None,
        preset: str | Preset = "paper",
        matcher: Matcher | None = None,
        adapter: LoraWeights | None = None,
        draft: Sequence[ImageInput] | Draft | None = None,
        strength: float = 0.5,
        control_frames: Sequence[ImageInput] | None = None,
    ) -> FramerOutput:
        """Sample one clip. The images are scaled to cover `width` x `height`, and center-cropped.

        Args:
            start: The first frame: a path, a PIL image, an array [H, W, C] or a tensor [C, H, W].
            end: The last frame.
            tracks: Trajectories [N, points, 2], as (x, y) in the start image's pixels (section 3.2).
            autopilot: Whether, or with which settings, Algorithm 1 estimates trajectories if there are no `tracks`.
            height: The sampled height, a multiple of `size_multiple`. Set both `height` and `width`, or neither.
            width: The sampled width. The default size has the images' aspect ratio and about the trained area.
            num_frames: T, from 3 to 128, including the first and last frames.
            num_inference_steps: The number of denoising steps. The default is the preset's.
            min_guidance_scale: The classifier-free guidance scale of the first frame.
            max_guidance_scale: That of the last frame. If both are 1, the unconditional branch is skipped.
            control_scale: The factor on the ControlNet's residuals. The default is 1 for `tracks`, 0.5 for autopilot.
            control_steps: The half-open interval of steps in which the ControlNet runs. The default is the preset's.
            fps: SVD's frame rate condition.
            motion_bucket_id: SVD's motion condition.
            noise_aug_strength: The standard deviation of the noise on the keyframes, whose values are in [-1, 1].
            generator: The source of all noise.
            output_type: "pil"; "np" [1, T, H, W, 3] or "pt" [1, T, 3, H, W], in [0, 1]; or "latent" [1, T, 4, h, w].
            on_step: Called with the step index and the latents after each step. An exception cancels sampling.
            preset: The sampler configuration: "paper", "fast", "turbo" or a `Preset`.
            matcher: The feature matcher that initializes autopilot. The default is SIFT.
            adapter: A LoRA adapter for this call, in addition to the loaded ones.
            draft: T frames to start from with SDEdit, instead of from pure noise; or a `Draft` at the sampled size.
            strength: With frames as `draft`, the fraction of the steps to run, from 0 to 1.
            control_frames: T frames from which the conditions other than trajectories come. They disable autopilot.

        Returns:
            The frames, including the model's reconstruction of both keyframes, and the trajectories.

        Raises:
            FramerError: An argument is invalid, or the output is not finite.
        """
        # 1. Validate the arguments, and compute the noise schedule.
        check_number("the frame count (num_frames)", num_frames, 3, MAX_SAMPLED_FRAMES, integer=True)
        preset = get_preset(preset)
        step_count = preset.resolve_step_count(num_inference_steps)
        controlled_steps = resolve_control_steps(control_steps, step_count)
        sigmas = self._get_sigmas(preset, step_count)
        loras = self._select_loras(preset, adapter)
        if control_steps is None:
            controlled_steps = range(int((sigmas > preset.controlled_above).sum()))
        for name, clip in (
            ("draft", draft.frames if isinstance(draft, Draft) else draft),
            ("control_frames", control_frames),
        ):
            if clip is not None and len(clip) != num_frames:
                raise FramerError(f"{name} must have num_frames={num_frames} frames, not {len(clip)}")
        if output_type not in OUTPUT_TYPES:
            raise FramerError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, not {output_type!r}")

        # 2. Resize the keyframes.
        keyframes = read_keyframes([start, end])
        trajectories = parse_trajectories(tracks)
        image_size = get_size(keyframes[0])
        check_start_points(trajectories, image_size)
        transform = ResizeTransform.from_cropping(image_size, self._resolve_size(image_size, width, height))
        images = [transform.transform_image(composite_on_white(keyframe)) for keyframe in keyframes]

        def transform_clip(clip: Sequence[ImageInput]) -> list[np.ndarray]:
            frames = read_keyframes([start, *clip])[1:]  # at the start image's size
            return [transform.transform_image(composite_on_white(frame)) for frame in frames]

        if draft is not None and not isinstance(draft, Draft):
            draft = Draft(np.stack(transform_clip(draft)), strength=strength)
        condition_entries = {} if control_frames is None else self._read_conditions(transform_clip(control_frames))

        # 3. Initialize the tracks, from the user's trajectories (section 3.2) or from autopilot (section 3.3).
        if not self.supports_trajectory_control():
            if trajectories:
                raise FramerError("tracks require a ControlNet that is trained on trajectories: train stage 2")
            autopilot = False
        point_tracker = None
        if autopilot and not trajectories and not condition_entries:
            point_tracker = self._create_autopilot(images, num_frames, autopilot, matcher)
        if point_tracker:
            initial_tracks = point_tracker.tracks
        else:
            initial_tracks = transform.transform_points(sample_trajectories(trajectories, num_frames))
        if control_scale is None:
            control_scale = AUTOPILOT_CONTROL_SCALE if point_tracker else DRAG_CONTROL_SCALE
        if (initial_tracks.size == 0 and not condition_entries) or control_scale == 0:
            controlled_steps = range(0)
        tracking_steps = range(0)
        if point_tracker and point_tracker.settings.update:  # an update matters only if the next step is controlled
            tracking_steps = range(max(controlled_steps.start - 1, 0), controlled_steps.stop - 1)

        with self._enter_inference(loras) as onload:
            # 4. Encode the keyframes (section 3.1), and draw the initial latents.
            conditioning = self.encode_conditioning(images, fps, motion_bucket_id, noise_aug_strength, generator)
            device = conditioning.keyframe_latents.device
            latent_shape = (1, num_frames, *conditioning.keyframe_latents.shape[2:])
            noise = randn_tensor(latent_shape, generator, device, torch.float32)
            if draft is None:
                clock = DualClock(0, 0)
                latents = noise / compute_preconditioning(sigmas[0]).c_in
            else:
                clock = DualClock.from_draft(draft, sigmas, NOISE_PROCESS, CLOCK_LEVELS, noise.numel())
                draft_latents = (
                    self._encode_latents(self._to_tensor(list(draft.frames))) * self.vae.config.scaling_factor
                )
                object_mask = downsample_masks(draft, noise.shape[-2:], frame_stride=1)[:, None].to(device)
                latents = NOISE_PROCESS.add_noise(draft_latents, noise, sigmas[clock.start_step])

            # 5. Denoise.
            guidance_scales = None
            if (min_guidance_scale, max_guidance_scale) != (1, 1):
                guidance_scales = torch.linspace(min_guidance_scale, max_guidance_scale, num_frames, device=device)
            denoiser = Denoiser(
                self.unet,
                self.controlnet,
                conditioning,
                guidance_scales,
                guidance_range=SigmaRange(*preset.guided),
                control_scale=control_scale,
                onload=onload,
                condition_entries=condition_entries,
            )
            controlled_denoiser = ControlledDenoiser(
                denoiser,
                initial_tracks,
                transform.canvas_size,
                control_range=_get_sigma_range(sigmas, controlled_steps),
                point_tracker=point_tracker,
                tracking_range=_get_sigma_range(sigmas, tracking_steps),
            )
            steps = iter(range(clock.start_step, step_count))

            def denoise(x: Tensor, sigma: Tensor) -> Tensor:
                denoised = controlled_denoiser(x, sigma)
                return (
                    denoised
                    if draft is None
                    else clock.constrain_denoised(next(steps), denoised, draft_latents, object_mask)
                )

            sampler = SAMPLERS[preset.order](denoise, latents, sigmas[clock.start_step :])
            for step in self.progress_bar(range(clock.start_step, step_count)):
                latents = next(sampler)
                if on_step is not None:
                    on_step(step, latents)

        # 6. Decode.
        self._check_finite(latents)
        frames = latents if output_type == "latent" else self.decode(latents, output_type)
        return FramerOutput(frames=frames, tracks=transform.restore_points(controlled_denoiser.tracks))

    def encode_conditioning(
        self,
        images: list[np.ndarray],
        fps: int = FPS,
        motion_bucket_id: int = MOTION_BUCKET_ID,
        noise_aug_strength: float = NOISE_AUG_STRENGTH,
        generator: torch.Generator | None = None,
    ) -> Conditioning:
        """Encode the two keyframes `images`, uint8 [H, W, 3] at the sampled size. See `__call__` for the rest."""
        pixels = self._to_tensor(images)
        device = self._execution_device
        # One draw per image, so that a seed gives the same noise as in the authors' code.
        noise = torch.stack([randn_tensor(image.shape, generator, device, torch.float32) for image in pixels])
        embeddings = encode_clip_embeddings(self._get_image_encoder(device), pixels)
        if self.image_encoder_files:
            run_memory_release_hooks()
        latents = self._encode_latents(pixels + noise_aug_strength * noise)
        added_time_ids = make_added_time_ids(latents.new_tensor([noise_aug_strength]), fps, motion_bucket_id)
        return Conditioning(latents[None], embeddings[None], added_time_ids)

    @torch.no_grad()
    def decode(self, latents: Tensor, output_type: str = "pil") -> Any:
        """Decode `latents` [1, T, 4, h, w] to a batch of one clip, of the `output_type` "pil", "np" or "pt"."""
        unscaled_latents = (latents[0] / self.vae.config.scaling_factor).to(self._execution_device, self.vae.dtype)
        with self._enter_inference() as onload:
            onload(self.vae)
            video = decode_clip(self.vae, unscaled_latents).float()
        self._check_finite(video)
        return self.video_processor.postprocess_video(video, output_type)

    @contextmanager
    def _enter_inference(self, loras: Sequence[LoraWeights] = ()) -> Iterator[Callable[[nn.Module], None]]:
        """Merge `loras`, and yield a function that moves a network to the execution device.

        With CPU offload, all networks return to the CPU on exit.
        """
        if self.image_encoder_files:
            run_memory_release_hooks()
        denoising_networks = (self.unet, self.controlnet)
        keep_both = not self.sequential_offload and fits_in_vram(
            self._execution_device, self.unet.dtype, DENOISER_PARAMETER_COUNT
        )

        def onload_network(network: nn.Module) -> None:
            keep = denoising_networks if keep_both and network in denoising_networks else ()
            onload_model(self._offload_hooks, network, keep)

        try:
            with merge_loras(self.unet, loras), raise_recompile_limit():
                yield onload_network
        finally:
            offload_other_models(self._offload_hooks)

    @property
    def _offload_hooks(self) -> list[UserCpuOffloadHook]:
        """The hooks that `enable_model_cpu_offload` has installed, if any."""
        return getattr(self, "_all_hooks", [])

    def _read_conditions(self, control_frames: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the cache entry of each condition whose input is the control video, uint8 [H, W, 3] per frame."""
        if not self.supports_control_video():
            raise FramerError(MISSING_CONDITION_MESSAGE)
        frames = np.stack(control_frames)
        names = [name for name in self.list_conditions() if name != TRAJECTORIES]
        return {name: get_condition(name).read_control_video(frames, self._execution_device) for name in names}

    def _select_loras(self, preset: Preset, extra_lora: LoraWeights | None) -> list[LoraWeights]:
        """Return the loaded adapters and `extra_lora`, plus the turbo adapter if `preset` lacks a distilled one."""
        loras = [*self.loras, extra_lora] if extra_lora else list(self.loras)
        if extra_lora and extra_lora.distilled:
            if not preset.distilled:
                raise FramerError("the adapter is distilled, but the preset is not: use it with --preset turbo")
        elif preset.distilled:
            if self.turbo_lora is None:
                raise FramerError(MISSING_TURBO_LORA_MESSAGE)
            loras.append(self.turbo_lora)
        for lora in loras:
            lora.check_shapes(self.unet)
        return loras

    def _get_sigmas(self, preset: Preset, step_count: int) -> Tensor:
        """Return [step_count + 1] decreasing noise levels, the last of which is 0."""
        if preset.schedule:
            return resample_sigmas(preset.schedule, step_count)
        self.scheduler.set_timesteps(step_count)
        return self.scheduler.sigmas

    def _resolve_size(self, image_size: Size, width: int | None, height: int | None) -> Size:
        multiple = self.size_multiple
        if width is None and height is None:
            return choose_canvas_size(image_size, math.prod(self.config.trained_size), multiple)
        if not width or not height or min(width, height) < 0 or width % multiple or height % multiple:
            raise FramerError(f"width and height must be positive multiples of {multiple}, not {width} and {height}")
        return width, height

    def _create_autopilot(
        self, images: list[np.ndarray], frame_count: int, settings: bool | AutopilotSettings, matcher: Matcher | None
    ) -> Autopilot | None:
        settings = settings if isinstance(settings, AutopilotSettings) else AutopilotSettings()
        block_count = len(self.unet.up_blocks)
        check_number("feature_block", settings.feature_block, -block_count, block_count - 1, integer=True)
        autopilot = Autopilot.from_images(images[0], images[1], frame_count, settings, matcher)
        if autopilot is None:
            logger.warning("autopilot found no matching points: sampling without trajectory control")
        return autopilot

    def _to_tensor(self, images: Sequence[np.ndarray]) -> Tensor:
        """Convert uint8 `images` [H, W, 3] to [N, 3, H, W] in [-1, 1], on the execution device."""
        return normalize_frames(torch.from_numpy(np.stack(images)).to(self._execution_device))

    def _encode_latents(self, pixels: Tensor) -> Tensor:
        onload_model(self._offload_hooks, self.vae)
        return encode_latents(self.vae, pixels)

    def _get_image_encoder(self, device: torch.device) -> Any:
        """Return the registered image encoder, or load a temporary one onto `device` if it is deferred."""
        if self.image_encoder_files is None:
            return self.image_encoder
        return load_network("image_encoder", self.image_encoder_files, self.unet.dtype, device)

    def _check_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            hint = "try --dtype float32" if self.unet.dtype == torch.float16 else "the weights may be corrupt"
            raise FramerError(f"the diffusion model produced non-finite values in {self.unet.dtype}: {hint}")


def _get_sigma_range(sigmas: Tensor, steps: range) -> SigmaRange:
    """Return the interval of the noise levels at which `steps` start."""
    if not steps:
        return EMPTY_SIGMA_RANGE
    return SigmaRange(low=float(sigmas[steps[-1]]), high=float(sigmas[steps[0]]))
