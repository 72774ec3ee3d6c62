"""Usage: python scripts/measure_interfaces.py COMFYUI_DIRECTORY

Measures the overhead of tensors, streams and the ComfyUI nodes relative to arrays. Run it with ComfyUI's Python.
The interfaces are interleaved over several rounds, and the minimum time of each is reported.
"""

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import framer
from framer.evaluation.speed.scene import generate_moving_scene

ROUND_COUNTS = {(256, 256): 12, (1920, 1080): 4}  # by frame size
VIDEO_FRAME_COUNT = 5
OUTPUT_FRAME_COUNT = 9  # for a pair


def make_jobs(size: tuple[int, int]) -> dict[str, dict[str, Callable[[], Any]]]:
    """Return the jobs by task and then by interface. The array interface is the first of each task."""
    from framer.comfyui.nodes import Interpolate, LoadModel, Retime

    arrays = np.stack(list(generate_moving_scene(size, VIDEO_FRAME_COUNT)))
    comfyui_images = torch.from_numpy(arrays) / 255
    tensors = comfyui_images.movedim(-1, 1).contiguous()
    model = framer.load("flow")
    (managed_model,) = LoadModel().run("flow")
    return {
        "a pair": {
            "arrays": lambda: model.interpolate(arrays[:2], frames=OUTPUT_FRAME_COUNT),
            "tensors": lambda: model.interpolate(tensors[:2], frames=OUTPUT_FRAME_COUNT, output_type="pt"),
            "the node": lambda: Interpolate().run(managed_model, comfyui_images[:2], OUTPUT_FRAME_COUNT),
        },
        "a video at 2x": {
            "arrays": lambda: model.retime(list(arrays)),
            "a stream of arrays": lambda: deque(model.stream(arrays), maxlen=0),
            "a stream of tensors": lambda: deque(model.stream(tensors, output_type="pt"), maxlen=0),
            "the node": lambda: Retime().run(managed_model, comfyui_images, 2),
        },
    }


def measure_seconds(job: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def main() -> None:
    sys.path.append(sys.argv[1])
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    for (width, height), round_count in ROUND_COUNTS.items():
        for task, jobs in make_jobs((width, height)).items():
            durations = [[measure_seconds(job) for job in jobs.values()] for _ in range(round_count)]
            min_seconds = dict(zip(jobs, np.min(durations, axis=0), strict=True))
            array_seconds = min_seconds.pop("arrays")
            overheads = ", ".join(f"{name} {seconds / array_seconds - 1:+.0%}" for name, seconds in min_seconds.items())
            print(f"{width}x{height}, {task}: arrays {array_seconds:.2f} s, {overheads}", flush=True)


if __name__ == "__main__":
    main()
