"""Print the tables of docs/wan.md: how well a tiny model follows drags and keyframes, on unseen disc scenes.

The rows are paired comparisons: a scene has the same seed in each. The model's own frames are scored, without detail
restoration and without the exact keyframes that replace them in normal use.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

import framer
from framer.data.disc_scenes import SCENE_STYLES, DiscScene
from framer.evaluation.datasets import BENCHMARK_RNG_STREAM
from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.metrics import compute_position_error
from framer.evaluation.summary import compute_confidence_interval

FRAME_COUNT = 9
SCORED_FRAMES = {"first": 0, "middle": 4, "last": 8}
# Each row's model options, and the conditions that it gets in addition to the two end frames.
ROWS: dict[str, dict[str, Any]] = {
    "no control": {},
    "plain draft start": {"drags": True, "control_scale": 0, "drag_release": 0},
    "dual-clock drags": {"drags": True, "control_scale": 0},
    "trained control": {"drags": True},
    "middle keyframe": {"middle": True},
    "middle keyframe, fast": {"middle": True, "preset": "fast", "steps": None},
}
PICTURE_SCENE_INDEX = 0
PICTURE_ZOOM = 3


def sample_scene(
    interpolator: Any, scene: DiscScene, drags: bool = False, middle: bool = False, **options: Any
) -> np.ndarray:
    """Return the frames that the base model generates, uint8 [T, H, W, 3]."""
    base_model = interpolator.model.base_model
    clips = []

    def record_clip(*arguments: Any) -> Any:
        clips.append(type(base_model).sample_clip(base_model, *arguments))
        return clips[-1]

    base_model.sample_clip = record_clip
    keyframes = scene.render_frames(3 if middle else 2)
    tracks = scene.compute_tracks(FRAME_COUNT)[:, : len(scene.radii)].swapaxes(0, 1) if drags else None
    interpolator.interpolate(keyframes, frames=FRAME_COUNT // (len(keyframes) - 1) + middle, tracks=tracks, **options)
    (clip,) = clips
    return np.rint(255 * clip.frames).astype(np.uint8)


def format_mean_and_interval(values: list[float]) -> str:
    scene_ids = [str(index) for index in range(len(values))]
    return f"{np.mean(values):.2f} ± {compute_confidence_interval(np.array(values), scene_ids):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--look", default="varied", choices=SCENE_STYLES)
    parser.add_argument("--scenes", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--picture", type=Path, help="write the ground truth and each row's frames of one scene")
    args = parser.parse_args()
    interpolator: Any = framer.load(
        args.model, steps=args.steps, guidance=1, autopilot=False, matcher="sift", detail=False, progress=False
    )
    base_model = interpolator.model.base_model
    rngs = (np.random.default_rng([0, BENCHMARK_RNG_STREAM, index]) for index in range(args.scenes))
    scenes = [DiscScene.generate_random(rng, base_model.trained_size, args.look) for rng in rngs]

    print(format_table_header(["position error (px)", *(f"{name} frame" for name in SCORED_FRAMES)]))
    pictured_clips = [scenes[PICTURE_SCENE_INDEX].render_frames(FRAME_COUNT)]
    for label in args.rows:
        settings = ROWS[label]
        if settings.get("middle") and not base_model.supports_middle_keyframes:
            continue
        errors = defaultdict(list)
        for seed, scene in enumerate(scenes):
            frames = sample_scene(interpolator, scene, seed=seed, **settings)
            centers = scene.compute_tracks(FRAME_COUNT)[:, : len(scene.radii)]
            for index in SCORED_FRAMES.values():
                errors[index].append(compute_position_error(scene, frames[index], centers[index]))
            if seed == PICTURE_SCENE_INDEX:
                pictured_clips.append(frames)
        print(format_table_row([label, *map(format_mean_and_interval, errors.values())]), flush=True)
    if args.picture:
        grid = np.vstack([np.hstack(list(clip)) for clip in pictured_clips])
        Image.fromarray(cv2.resize(grid, None, None, PICTURE_ZOOM, PICTURE_ZOOM, cv2.INTER_NEAREST)).save(args.picture)


if __name__ == "__main__":
    main()
