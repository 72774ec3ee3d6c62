"""`framer speed wan`: diffusers' pipeline with its defaults, against `--model wan` with each preset."""

import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from diffusers import AutoencoderKLWan, WanVACEPipeline
from platformdirs import user_cache_path

import framer
from framer.diffusion.base_model import ClipRequest
from framer.diffusion.video_settings import VIDEO_PRESETS, VideoOptions
from framer.diffusion.wan.vace import WanVace
from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.memory_usage import track_peak_memory
from framer.evaluation.speed import random_wan
from framer.evaluation.speed.scene import generate_moving_scene
from framer.media.resizing import Size
from framer.utils.devices import handle_out_of_memory
from framer.utils.errors import FramerError

COLUMNS = ("path", "seconds", "CPU seconds", "speed-up", "memory GB", "of stock")
PROMPTS = {"prompt": "A ball rolls across a wooden table.", "negative_prompt": "blurry, static"}
FULL_PARAMETER_COUNT = 8e9
DEFAULT_STEP_COUNT = VIDEO_PRESETS["paper"].steps


class SpeedMeasurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def measure_wan_speed(
    size: Size, frame_count: int, timed_step_count: int, depth: float, device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    """Yield the lines of a Markdown table. Each row loads random weights in a new process, and renders one clip.

    The time includes text encoding with an empty cache, and excludes loading. The peak memory includes both. The
    rows with 50 steps run `timed_step_count` of them, and the transformer's time in the others is extrapolated.
    """
    block_count, text_layer_count = random_wan.get_layer_counts(depth)
    yield (
        f"{size[0]}x{size[1]}x{frame_count}, {dtype} on {device}; {block_count} of {random_wan.BLOCK_COUNT} blocks, "
        f"{text_layer_count} of {random_wan.TEXT_LAYER_COUNT} text encoder layers\n"
    )
    if timed_step_count < DEFAULT_STEP_COUNT:
        yield f"stock and paper are extrapolated from {timed_step_count} of {DEFAULT_STEP_COUNT} steps\n"
    cache_directory = user_cache_path("framer", ensure_exists=True)  # /tmp may be in memory
    required_bytes = (0.2 + 0.8 * depth) * FULL_PARAMETER_COUNT * dtype.itemsize
    if shutil.disk_usage(cache_directory).free < required_bytes:
        raise FramerError(f"the random weights need {required_bytes / 1e9:.0f} GB in {cache_directory}: lower --depth")
    with TemporaryDirectory(dir=cache_directory) as directory:
        random_wan.write_random_checkpoint(Path(directory), dtype, depth)
        yield format_table_header(COLUMNS)
        results = {}
        for name in ("stock", *VIDEO_PRESETS):
            results[name] = _run_in_new_process(
                partial(measure_pipeline, name, Path(directory), size, frame_count, timed_step_count, device, dtype)
            )
            result, stock = results[name], results["stock"]
            # On a CPU, the ratio of CPU times is not affected by other processes.
            speedup = stock.cpu_seconds / result.cpu_seconds if device.type == "cpu" else stock.seconds / result.seconds
            times = [f"{result.seconds:.1f}", f"{result.cpu_seconds:.1f}", f"{speedup:.2f}x"]
            memory = [f"{result.peak_gigabytes:.1f}", f"{result.peak_gigabytes / stock.peak_gigabytes:.0%}"]
            yield format_table_row([name, *times, *memory])


def _run_in_new_process(measure: Callable[[], SpeedMeasurement]) -> SpeedMeasurement:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(measure).result()
    except BrokenProcessPool as error:
        raise FramerError("the measuring process was killed, probably for lack of memory: lower --depth") from error


def measure_pipeline(
    name: str,
    checkpoint: Path,
    size: Size,
    frame_count: int,
    timed_step_count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> SpeedMeasurement:
    """Measure the row `name`: "stock", or a preset."""
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    start, end = generate_moving_scene(size, 2, speed=4)
    # The steps of "fast" differ in cost, so it always runs whole.
    step_count = None if name == "fast" else timed_step_count
    with track_peak_memory(device) as get_peak_memory, handle_out_of_memory(f"lower --depth or --size for {name}"):
        if name == "stock":
            pipeline, render = _load_reference_pipeline(checkpoint, {0: start, frame_count - 1: end}, device, dtype)
            render = partial(render, num_inference_steps=step_count)
        else:
            interpolator: Any = framer.load(
                checkpoint, device=device, dtype=dtype, preset=name, steps=step_count, matcher="sift", progress=False
            )
            base_model = interpolator.model.base_model
            base_model.prompt_encoder.cache_directory = checkpoint / f"prompts-{name}"
            pipeline = base_model.pipeline
            render = partial(interpolator.interpolate, start, end, frame_count, work_size=size, **PROMPTS)

        pass_boundaries = []  # the clocks before and after each pass of the transformer
        for register_hook in (
            pipeline.transformer.register_forward_pre_hook,
            pipeline.transformer.register_forward_hook,
        ):
            register_hook(lambda *_: pass_boundaries.append(_read_clocks(device)))
        start_clocks = _read_clocks(device)
        render()
        times = _read_clocks(device) - start_clocks
        if step_count is not None:
            transformer_times = np.subtract(pass_boundaries[1::2], pass_boundaries[::2]).sum(0)
            times += transformer_times * (DEFAULT_STEP_COUNT / step_count - 1)
        return SpeedMeasurement(times[0], times[1], get_peak_memory())


def _read_clocks(device: torch.device) -> np.ndarray:
    """Return the wall time and the CPU time in seconds, after the work queued on `device` has finished."""
    torch.get_device_module(device).synchronize()
    return np.array([time.perf_counter(), time.process_time()])


def _load_reference_pipeline(
    checkpoint: Path, keyframes: dict[int, np.ndarray], device: torch.device, dtype: torch.dtype
) -> tuple[WanVACEPipeline, Callable[..., Any]]:
    """Load the pipeline as its model card does. Return it, and its call with default settings."""
    vae = AutoencoderKLWan.from_pretrained(checkpoint / "vae", dtype=torch.float32)
    pipeline = WanVACEPipeline.from_pretrained(checkpoint, vae=vae, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    request = ClipRequest(keyframes)
    conditioning = WanVace.make_conditioning(request, VideoOptions())
    width, height = request.size
    call = partial(pipeline, **PROMPTS, **conditioning, width=width, height=height, num_frames=request.frame_count)
    return pipeline, call
