"""Print a table of docs/tiny.md or docs/conditions.md. The rows are paired: a scene has the same noise in each."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framer.data.disc_scenes import SCENE_STYLES, DiscScene
from framer.diffusion.autopilot import Autopilot
from framer.diffusion.lora import LoraWeights
from framer.diffusion.settings import AutopilotSettings
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.evaluation.datasets import BENCHMARK_RNG_STREAM
from framer.evaluation.metrics import compute_position_error, compute_psnr
from framer.evaluation.summary import compute_confidence_interval
from framer.ops.arrays import compute_magnitude
from framer.training.export import export_checkpoint
from framer.utils.devices import resolve_device

SIZE = (64, 64)
FRAME_COUNT = 9
MIDDLE_INDEX = 4
# For each row, the keyword arguments of `sample_middle_frame`. The first row is the baseline.
CONTROL_ROWS: dict[str, dict[str, Any]] = {
    "w/o traj. updating": {"autopilot": AutopilotSettings(update=False)},
    "w/o trajectory": {"autopilot": False},
    "w/o bi-directional": {"autopilot": AutopilotSettings(bidirectional=False)},
    "autopilot": {},
    "autopilot, on the last block": {"autopilot": AutopilotSettings(feature_block=-1)},
    "drags": {"use_drags": True},
}
EDGE_ROWS: dict[str, dict[str, Any]] = {"no control": {"autopilot": False}, "edge maps": {"use_control_video": True}}
METRIC_COLUMNS = ("position error (px)", "color error (8-bit levels)", "spurious objects", "PSNR")
DIFFERENCE_COLUMNS = ("position error minus the first row's", "that difference on ballistic scenes")
GLOBAL_SEARCH = AutopilotSettings(search_radius=32, bidirectional=False)


def get_disc_tracks(scene: DiscScene) -> np.ndarray:
    """Return the ground-truth tracks [T, K, 2] of the disc centers."""
    return scene.compute_tracks(FRAME_COUNT)[:, : len(scene.radii)]


def sample_middle_frame(
    pipeline: FramerPipeline,
    scene: DiscScene,
    seed: int,
    step_count: int,
    use_drags: bool = False,
    use_control_video: bool = False,
    **settings: Any,
) -> np.ndarray:
    """Sample `scene` without classifier-free guidance, and return its middle frame as uint8 [H, W, 3]."""
    start, end = scene.render_frames(2)
    output = pipeline(
        start,
        end,
        tracks=get_disc_tracks(scene).swapaxes(0, 1) if use_drags else None,
        control_frames=list(scene.render_frames(FRAME_COUNT)) if use_control_video else None,
        num_frames=FRAME_COUNT,
        num_inference_steps=step_count,
        max_guidance_scale=1,
        generator=torch.Generator().manual_seed(seed),
        **settings,
    )
    return np.array(output.frames[0][MIDDLE_INDEX])


def compute_metrics(scene: DiscScene, middle_frame: np.ndarray) -> tuple[float, ...]:
    """Return the values of the `METRIC_COLUMNS`."""
    expected_centers = get_disc_tracks(scene)[MIDDLE_INDEX]
    return (
        compute_position_error(scene, middle_frame, expected_centers),
        scene.compute_color_error(middle_frame, expected_centers),
        scene.count_spurious_objects(middle_frame, expected_centers),
        compute_psnr(scene.render_frames(FRAME_COUNT)[MIDDLE_INDEX], middle_frame),
    )


def format_mean_and_interval(values: np.ndarray) -> str:
    if len(values) < 2:
        return ""
    scene_ids = [str(index) for index in range(len(values))]
    return f"{values.mean():.2f} ± {compute_confidence_interval(values, scene_ids):.2f}"


def format_row(label: str, cells: Iterable[str]) -> str:
    return f"| {label} | {' | '.join(cells)} |"


def format_header(label: str, columns: list[str]) -> str:
    return format_row(label, columns) + "\n" + format_row("---", ["---"] * len(columns))


def generate_comparison_table(
    pipeline: FramerPipeline, scenes: list[DiscScene], step_count: int, rows: dict[str, dict[str, Any]]
) -> Iterator[str]:
    """Yield Markdown lines with each row's metrics, and its position error relative to the first row's."""
    yield format_header("", [*METRIC_COLUMNS, *DIFFERENCE_COLUMNS])
    is_ballistic = np.array([scene.is_ballistic for scene in scenes])
    baseline_errors = None
    for label, settings in rows.items():
        scene_metrics = [
            compute_metrics(scene, sample_middle_frame(pipeline, scene, seed, step_count, **settings))
            for seed, scene in enumerate(scenes)
        ]
        columns = np.array(scene_metrics).T
        if baseline_errors is None:
            baseline_errors = columns[0]
        differences = columns[0] - baseline_errors
        yield format_row(label, map(format_mean_and_interval, [*columns, differences, differences[is_ballistic]]))


def generate_tracking_table(pipeline: FramerPipeline, scenes: list[DiscScene], step_count: int) -> Iterator[str]:
    """Yield Markdown lines with the point tracking error in pixels, for each up block and denoising step."""
    blocks = pipeline.unet.up_blocks
    tracking_errors = defaultdict(list)  # by (step, block index)
    straight_track_errors = []
    block_outputs: list[torch.Tensor] = []
    hooks = [block.register_forward_hook(lambda _, __, output: block_outputs.append(output)) for block in blocks]
    for seed, scene in enumerate(scenes):
        block_outputs.clear()
        middle_frame = sample_middle_frame(pipeline, scene, seed, step_count, autopilot=False)
        tracks = get_disc_tracks(scene)
        detected_centers = scene.locate_discs(middle_frame, tracks[MIDDLE_INDEX])
        endpoints = tracks[[0, -1]]
        straight_track_errors.append(compute_magnitude(endpoints.mean(0) - detected_centers).mean())
        for call_index, features in enumerate(block_outputs):
            autopilot = Autopilot(endpoints.swapaxes(0, 1), 3, SIZE, GLOBAL_SEARCH)
            autopilot.update_tracks(features[[0, MIDDLE_INDEX, -1]].float())
            error = compute_magnitude(autopilot.tracks[1] - detected_centers).mean()
            tracking_errors[divmod(call_index, len(blocks))].append(error)
    for hook in hooks:
        hook.remove()

    yield f"\nA straight track has an error of {np.mean(straight_track_errors):.1f} px.\n"
    yield format_header("noise level", [f"{sigma:.3g}" for sigma in pipeline.scheduler.sigmas[:-1]])
    for block_index in range(len(blocks)):
        cells = [f"{np.mean(tracking_errors[step, block_index]):.1f}" for step in range(step_count)]
        yield format_row(f"block {block_index - len(blocks)}", cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["control", "tracking", "lora", "edges"])
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--lora", default="outputs/tiny/lora/model")
    parser.add_argument("--look", default="varied", choices=SCENE_STYLES)
    parser.add_argument("--scenes", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    is_run_checkpoint = Path(args.model).parent.name == "checkpoints"
    model = export_checkpoint(Path(args.model)).model if is_run_checkpoint else args.model
    pipeline = FramerPipeline.from_checkpoint(model, device=resolve_device(None))
    pipeline.set_progress_bar_config(disable=True)
    rngs = (np.random.default_rng([0, BENCHMARK_RNG_STREAM, index]) for index in range(args.scenes))
    scenes = [DiscScene.generate_random(rng, SIZE, args.look) for rng in rngs]
    if args.table == "tracking":
        lines = generate_tracking_table(pipeline, scenes, args.steps)
    elif args.table == "lora":
        rows: dict[str, dict[str, Any]] = {
            "without LoRA": {"autopilot": False},
            "with LoRA": {"autopilot": False, "adapter": LoraWeights.read(args.lora)},
        }
        lines = generate_comparison_table(pipeline, scenes, args.steps, rows)
    else:
        rows = EDGE_ROWS if args.table == "edges" else CONTROL_ROWS
        lines = generate_comparison_table(pipeline, scenes, args.steps, rows)
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
