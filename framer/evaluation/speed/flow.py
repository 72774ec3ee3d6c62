"""`framer speed flow`: times the built-in models against `minterpolate` and RIFE, in memory and from file to file."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np
import torch

from framer.api import Interpolator, load, slowmo
from framer.evaluation.baselines import MINTERPOLATE_OPTIONS
from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.speed.host_time import measure_host_time
from framer.evaluation.speed.reference_backbones import ReferenceInterpolator, make_reference_interpolator
from framer.evaluation.speed.scene import generate_moving_scene
from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.interpolators.flow import BackboneModel
from framer.media.color_metadata import ColorMetadata, frame_to_rgb
from framer.media.decoding import apply_filters, decode_video
from framer.media.formats import H264
from framer.media.resizing import Size
from framer.media.video import write_frames
from framer.utils.devices import resolve_dtype

INPUT_FPS = 25
MODEL_NAMES = ("flow", "draft")
RIFE_PAIR_COUNT = 4  # RIFE is slow and its run time does not depend on the content, so it runs on few pairs.
HOST_FRAME_COUNT = 12
COLUMNS = ("job", "minterpolate", "RIFE 4.26", *MODEL_NAMES, "flow's speed-up over each")

Job = Callable[[], int]  # It returns its number of output frames, the source frames included.


def measure_flow_speed(video: Path | None, size: Size, frame_count: int) -> Iterator[str]:
    """Yield the lines of a Markdown table for the first `frame_count` frames of `video`.

    Without `video`, a synthetic scene of `size` is used.
    """
    images = list(_read_images(video, frame_count) if video else generate_moving_scene(size, frame_count))
    models = [load(name, device="cpu") for name in MODEL_NAMES]
    rife = make_reference_interpolator(PrewarpedBackbone(BASELINE_NETWORKS["rife-4.26"]()).eval())
    rife(images[0], images[1], 0.5)  # warm-up
    for model in models:
        model.interpolate(images[0], images[1], 3)

    height, width = images[0].shape[:2]
    yield f"{len(images)} frames of {width}x{height} on the CPU; seconds per new frame"
    yield "RIFE 4.26 is the reference implementation, with random weights"
    yield "\n" + format_table_header(COLUMNS)
    with tempfile.TemporaryDirectory() as temp_directory:
        input_path = Path(temp_directory, "input.mp4")
        write_frames(input_path, images, Fraction(INPUT_FPS))

        for factor, input_count in ((2, len(images)), (8, max(6, len(images) // 4))):
            decoded_frames = list(islice(decode_video(input_path), input_count))
            rife_images = images[: 1 + max(1, 2 * RIFE_PAIR_COUNT // factor)]
            jobs = [
                partial(_count_frames, _apply_minterpolate(decoded_frames, factor)),
                partial(_count_frames, _apply_rife(rife, rife_images, factor)),
                *(partial(_interpolate_pairs, model, images[:input_count], factor) for model in models),
            ]
            yield _time_jobs(f"pairs at {factor}x", factor, jobs)

        jobs = [
            partial(_retime_video_with_minterpolate, input_path),
            partial(_retime_video_with_rife, rife, input_path, len(images)),
            *(partial(_retime_video_with_framer, name, input_path, len(images)) for name in MODEL_NAMES),
        ]
        yield _time_jobs("file to file at 2x", 2, jobs)

    total_seconds, host_seconds = measure_host_time(images[:HOST_FRAME_COUNT])
    yield (
        f"\nflow on a stream at 2x takes {total_seconds:.3f} CPU seconds per new frame, of which {host_seconds:.3f} "
        "would remain on the host beside a GPU"
    )


def measure_rife_ratio(size: Size, frame_count: int, device: torch.device) -> Iterator[str]:
    """Yield a Markdown table of `flow` and RIFE 4.26 on `device`, on a synthetic stream of `size`."""
    images = list(generate_moving_scene(size, frame_count))
    flow = load("flow", device=device)
    rife_network = PrewarpedBackbone(BASELINE_NETWORKS["rife-4.26"]()).eval()
    rife = Interpolator(BackboneModel(rife_network, resolve_dtype(None, device)).with_options(align=False))
    rife.to(device)
    yield f"{size[0]}x{size[1]} on {device}; seconds per new frame. RIFE runs as published, with random weights.\n"
    yield format_table_header(("factor", "RIFE 4.26", "flow", "flow's speed-up"))
    for factor in (2, 8):
        seconds = []
        for model in (rife, flow):
            _count_frames(model.stream(images[:4], factor))  # warm-up
            start_time = time.perf_counter()
            _count_frames(model.stream(images, factor))
            seconds.append((time.perf_counter() - start_time) / ((frame_count - 1) * (factor - 1)))
        yield format_table_row(
            [f"{factor}x", *(f"{value:.4f}" for value in seconds), f"{seconds[0] / seconds[1]:.2f}x"]
        )


def _time_jobs(label: str, factor: int, jobs: Iterable[Job]) -> str:
    """Run one job per method, in the order of `COLUMNS`, and return the table row."""
    seconds_per_frame = []
    for job in jobs:
        start_time = time.perf_counter()
        new_frame_count = job() * (factor - 1) / factor
        seconds_per_frame.append((time.perf_counter() - start_time) / new_frame_count)
    minterpolate_seconds, rife_seconds, flow_seconds, *_ = seconds_per_frame
    speedups = f"{minterpolate_seconds / flow_seconds:.1f}x, {rife_seconds / flow_seconds:.1f}x"
    return format_table_row([label, *(f"{seconds:.3f}" for seconds in seconds_per_frame), speedups])


def _read_images(video: Path, frame_count: int) -> Iterator[np.ndarray]:
    return map(frame_to_rgb, islice(decode_video(video), frame_count))


def _count_frames(frames: Iterable[object]) -> int:
    return sum(1 for _ in frames)


def _interpolate_pairs(model: Interpolator, images: list[np.ndarray], factor: int) -> int:
    return sum(len(model.interpolate(start, end, factor + 1)) - 1 for start, end in pairwise(images))


def _apply_rife(rife: ReferenceInterpolator, images: Iterable[np.ndarray], factor: int) -> Iterator[np.ndarray]:
    for start, end in pairwise(images):
        yield start
        for index in range(1, factor):
            yield rife(start, end, index / factor)


def _apply_minterpolate(frames: list[av.VideoFrame], factor: int) -> Iterator[av.VideoFrame]:
    return apply_filters(frames, ("minterpolate", f"fps={INPUT_FPS * factor}:{MINTERPOLATE_OPTIONS}"))


def _retime_video_with_framer(model_name: str, input_path: Path, input_count: int) -> int:
    slowmo(input_path, input_path.with_stem(model_name), model_name, factor=2, progress=False)
    return 2 * (input_count - 1)


def _retime_video_with_rife(rife: ReferenceInterpolator, input_path: Path, input_count: int) -> int:
    frames = _apply_rife(rife, _read_images(input_path, RIFE_PAIR_COUNT + 1), 2)
    write_frames(input_path.with_stem("rife"), frames, Fraction(2 * INPUT_FPS))
    return 2 * min(RIFE_PAIR_COUNT, input_count - 1)


def _retime_video_with_minterpolate(input_path: Path) -> int:
    """Decode, filter and encode as FFmpeg would, with Framer's H.264 settings."""
    with av.open(input_path.with_stem("minterpolate"), "w") as container:
        stream = container.add_stream("libx264", 2 * INPUT_FPS, options=H264.get_encoder_options(ColorMetadata()))
        frames = list(decode_video(input_path))
        codec = stream.codec_context
        codec.width, codec.height = frames[0].width, frames[0].height
        codec.thread_type = "AUTO"
        packets = [packet for frame in _apply_minterpolate(frames, 2) for packet in stream.encode(frame)]
        packets += stream.encode(None)  # Flush the encoder.
        container.mux(packets)
    return len(packets)
