"""`framer speed diffusion`: times the reference sampler, Framer's exact path and the faster presets, with autopilot."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from framer.diffusion.settings import PRESETS
from framer.diffusion.svd.denoiser import Denoiser
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.memory_usage import track_peak_memory
from framer.evaluation.speed.random_pipeline import make_random_lora, make_random_pipeline
from framer.evaluation.speed.reference_sampler import sample_reference
from framer.evaluation.speed.scene import generate_moving_scene
from framer.media.resizing import Size

PAPER_STEP_COUNT = PRESETS["paper"].steps
TIME_COLUMNS = ("encode s", "step s", "decode s", "total s")
COLUMNS = ("path", "steps", *TIME_COLUMNS, "speed-up", "TFLOP per step", "of peak", "memory GB")


class SamplingProfile(NamedTuple):
    encode_seconds: float
    step_seconds: list[float]
    decode_seconds: float
    peak_gigabytes: float

    def estimate_total_seconds(self, step_count: int) -> float:
        """Extrapolate to `step_count` steps. Each step that was not run counts as the median step."""
        skipped_seconds = (step_count - len(self.step_seconds)) * median(self.step_seconds)
        return self.encode_seconds + sum(self.step_seconds) + skipped_seconds + self.decode_seconds


def measure_diffusion_speed(
    size: Size, frame_count: int, timed_steps: int, device: torch.device, dtype: torch.dtype, compile: bool
) -> Iterator[str]:
    """Yield the lines of a Markdown table as they are measured, on the full-size model with random weights.

    The "baseline" and "exact" rows run `timed_steps` steps, and are extrapolated to the paper's step count.
    """
    width, height = size
    start, end = generate_moving_scene(size, 2, speed=4)
    pipeline = make_random_pipeline(device, dtype)
    peak_flops = _measure_peak_flops(device, dtype)
    yield f"{width}x{height}x{frame_count}, {dtype} on {device}; matmul peaks at {peak_flops / 1e12:.2f} TFLOP/s"
    if timed_steps < PAPER_STEP_COUNT:
        yield f"{timed_steps} of the {PAPER_STEP_COUNT} steps are run; the first two rows' totals are extrapolated"
    yield "\n" + format_table_header(COLUMNS)

    run_pipeline = partial(pipeline, start, end, width=width, height=height, num_frames=frame_count, output_type="pt")
    samplers: dict[str, Callable[..., Any]] = {
        "baseline": partial(sample_reference, pipeline, [start, end], frame_count, num_inference_steps=timed_steps),
        "exact": partial(run_pipeline, num_inference_steps=timed_steps),
        "fast": partial(run_pipeline, preset="fast"),
        "turbo": partial(run_pipeline, preset="turbo", adapter=make_random_lora(pipeline.unet)),
    }
    flop_counts = _count_flops_per_step(size, frame_count, dtype)
    total_seconds = {}
    for name, sample in samplers.items():
        is_preset = name in PRESETS
        if name == "exact":  # Only the baseline runs on diffusers' unmodified blocks.
            pipeline.optimize_for_inference(compile)
        if compile or device.type != "cpu":  # Kernels are autotuned or compiled on first use.
            warmup_options = {} if is_preset else {"num_inference_steps": 2}
            sample(on_step=lambda *_: None, **warmup_options)

        profile = _profile_sampling(sample, pipeline)
        step_count = len(profile.step_seconds) if is_preset else PAPER_STEP_COUNT
        # A preset's steps differ in cost, because it applies guidance and control in only some of them.
        step_seconds = mean(profile.step_seconds) if is_preset else median(profile.step_seconds)
        total_seconds[name] = profile.estimate_total_seconds(step_count)

        durations = profile.encode_seconds, step_seconds, profile.decode_seconds, total_seconds[name]
        cells = [name, step_count, *(f"{seconds:.2f}" for seconds in durations)]
        cells.append(f"{total_seconds['baseline'] / total_seconds[name]:.2f}x")
        if name in flop_counts:
            utilization = flop_counts[name] / step_seconds / peak_flops
            cells += [f"{flop_counts[name] / 1e12:.2f}", f"{utilization:.0%}"]
        else:
            cells += ["", ""]
        yield format_table_row([*cells, f"{profile.peak_gigabytes:.1f}"])


def _get_synchronized_time(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _profile_sampling(sample: Callable[..., Any], pipeline: FramerPipeline) -> SamplingProfile:
    timestamps = [_get_synchronized_time(pipeline.device)]

    def record_timestamp(*_: Any) -> None:
        timestamps.append(_get_synchronized_time(pipeline.device))

    # `quant_conv` is the last layer of the VAE's encoder, so its hook marks the end of encoding.
    with (
        track_peak_memory(pipeline.device) as get_peak_memory,
        pipeline.vae.quant_conv.register_forward_hook(record_timestamp),
    ):
        sample(on_step=record_timestamp)
        record_timestamp()
    encode_seconds, *step_seconds, decode_seconds = np.diff(timestamps).tolist()
    return SamplingProfile(encode_seconds, step_seconds, decode_seconds, get_peak_memory())


def _measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the floating-point operations per second of the fastest of 8 large matrix products."""
    matrix_size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(matrix_size, matrix_size, device=device, dtype=dtype)
    timestamps = [_get_synchronized_time(device)]
    for _ in range(8):
        matrix @ matrix
        timestamps.append(_get_synchronized_time(device))
    return 2 * matrix_size**3 / np.diff(timestamps).min()


@torch.no_grad()
def _count_flops_per_step(size: Size, frame_count: int, dtype: torch.dtype) -> dict[str, float]:
    """Count the operations of one step with classifier-free guidance and ControlNet, on the meta device."""
    width, height = size
    pipeline = make_random_pipeline(torch.device("meta"), dtype)
    conditioning = pipeline.encode_conditioning([np.zeros((height, width, 3), np.uint8)] * 2)
    denoiser = Denoiser(pipeline.unet, pipeline.controlnet, conditioning, torch.ones(frame_count, device="meta"))
    latents = conditioning.keyframe_latents[:, :1].expand(-1, frame_count, -1, -1, -1)
    flop_counts = {}
    # The baseline embeds the heatmap once per guidance branch.
    for name, heatmap_count in (("baseline", 2), ("exact", 1)):
        with FlopCounterMode(display=False) as counter:
            heatmaps = latents.new_empty(heatmap_count, frame_count, height, width)
            denoiser.denoise_latents(latents, torch.ones([]), pipeline.controlnet.embed_heatmap(heatmaps))
        flop_counts[name] = float(counter.get_total_flops())
        pipeline.optimize_for_inference()
    return flop_counts
