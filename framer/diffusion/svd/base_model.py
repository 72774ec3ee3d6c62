"""Framer's fine-tuned Stable Video Diffusion as a `BaseModel`."""

import torch

from framer.diffusion.base_model import BaseModel, ClipRequest, SampledClip, make_generator
from framer.diffusion.lora import LoraWeights
from framer.diffusion.settings import DiffusionOptions
from framer.diffusion.svd.pipeline import CLOCK_LEVELS, NOISE_PROCESS, FramerPipeline
from framer.perception.matching.registry import make_learned_matcher


class SvdModel(BaseModel):
    noise_process = NOISE_PROCESS
    clock_levels = CLOCK_LEVELS
    frame_stride = 1

    def __init__(self, pipeline: FramerPipeline) -> None:
        self.pipeline = pipeline
        self.trained_size = pipeline.config.trained_size
        self.trained_frames = pipeline.config.trained_frames
        self.size_multiple = pipeline.size_multiple
        self.supports_control_video = pipeline.supports_control_video()

    @property
    def device(self) -> torch.device:
        return self.pipeline._execution_device

    def move_to_device(self, device: torch.device) -> None:
        self.pipeline.move_to_device(device)

    def has_trajectory_control(self, options: DiffusionOptions) -> bool:
        return self.pipeline.supports_trajectory_control()

    def sample_clip(self, request: ClipRequest, options: DiffusionOptions) -> SampledClip:
        start, end = request.keyframes.values()
        has_dual_clock = request.draft is not None and request.draft.object_masks is not None
        self.pipeline.set_progress_bar_config(desc="sampling", unit="step", disable=not options.progress)
        output = self.pipeline(
            start,
            end,
            tracks=None if request.tracks is None else list(request.tracks.swapaxes(0, 1)),
            autopilot=False if has_dual_clock else options.get_autopilot_settings(),
            width=request.size[0],
            height=request.size[1],
            num_frames=request.frame_count,
            preset=options.preset,
            num_inference_steps=options.steps,
            max_guidance_scale=options.guidance,
            control_scale=options.control_scale,
            control_steps=options.control_steps,
            generator=make_generator(options.seed),
            output_type="np",
            on_step=options.on_step,
            matcher=make_learned_matcher(options.matcher, self.device),
            adapter=None if options.lora is None else LoraWeights.read(options.lora),
            draft=request.draft,
            control_frames=None if request.control_frames is None else list(request.control_frames),
        )
        return SampledClip(output.frames[0], output.tracks)
