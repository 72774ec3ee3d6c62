"""Usage: python scripts/compare_indexing.py PHOTOS OUTPUT [KEY=VALUE ...]

Compares time indexing [T], distance indexing [D], and iterative reference-based estimation [D,R] (Zhong et al., 2023).
Framer's network and a small RIFE are trained in each variant, on the same synthetic scenes for the same number of
steps, and evaluated on scenes from held-out photographs. Running the same command again resumes.
"""

import logging
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from framer.data.nonuniform_motion import NonuniformTripletDataset
from framer.data.shots.scene_objects import SceneObject, render_ground_truth_motion, render_scene
from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.metrics import compute_psnr
from framer.evaluation.neural_metrics import MetricNetwork, load_lpips
from framer.evaluation.summary import compute_confidence_interval
from framer.flow.backbone import Backbone
from framer.flow.loading import load_backbone
from framer.flow.settings import WEIGHTS_NAME
from framer.interpolators.unaligned import make_frame_predictor
from framer.ops.arrays import saturate_cast
from framer.ops.tensors import resize_tensor, to_array, to_tensor
from framer.perception.vgg import VGG
from framer.training.accelerator import make_accelerator
from framer.training.config import TrainConfig, load_config
from framer.training.trainer import Trainer

CONFIG_PATH = Path(__file__).parents[1] / "configs/backbones/comparison.yaml"
NETWORK_OVERRIDES = {
    "RIFE": ["architecture={backbone: rife, width: 0.25}", "steps=2500"],
    "ours": ["architecture={matching: 48, refining: 32, painting: 16}", "steps=500"],
}
VARIANT_OVERRIDES = {"[T]": "flow.index=time", "[D]": "flow.index=distance", "[D,R]": "flow.iterations=2"}
SCENE_COUNT = 200
FIGURE_SCENE_COUNT = 6
TARGET_TIME = 0.5
COLUMN_DECIMALS = {"PSNR, ground-truth map": 2, "PSNR": 2, "LPIPS": 4, "sharpness": 3, "PSNR, uniform motion": 2}


def train_backbone(config: TrainConfig, dataset: NonuniformTripletDataset) -> Backbone:
    model_directory = Path(config.output_dir, "model")
    trainer = Trainer(config, dataset, make_accelerator(config))
    trainer.run()
    trainer.export_model(model_directory)
    return load_backbone(model_directory / WEIGHTS_NAME)


def predict_frames(backbone: Backbone, scene: list[SceneObject], indexing: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames for a uniform and for the ground-truth distance map. Time indexing always gets the former."""
    start, end = (to_tensor(render_scene(scene, time)) / 255 for time in (0, 1))
    uniform_map = torch.full_like(start[:, :1], TARGET_TIME)
    true_map = uniform_map
    if indexing != "time":
        true_distance = render_ground_truth_motion(scene, TARGET_TIME)[..., 4]
        true_map = resize_tensor(to_tensor(true_distance), start.shape[2:])
    predict_frame = make_frame_predictor(backbone, start, end)
    uniform_map_frame, true_map_frame = (
        saturate_cast(to_array(255 * predict_frame(distance_map)), np.dtype(np.uint8))
        for distance_map in (uniform_map, true_map)
    )
    return uniform_map_frame, true_map_frame


def compute_sharpness(image: np.ndarray) -> float:
    """Return the mean absolute Laplacian."""
    return float(np.abs(cv2.Laplacian(image, cv2.CV_32F)).mean())


def score_scene(
    scene: list[SceneObject], uniform_map_frame: np.ndarray, true_map_frame: np.ndarray, lpips: MetricNetwork
) -> list[float]:
    """Return one value per column of `COLUMN_DECIMALS`."""
    ground_truth = render_scene(scene, TARGET_TIME)
    uniform_scene = [replace(scene_object, distance_offset=0, trajectory_offset=np.zeros(2)) for scene_object in scene]
    uniform_motion_frame = render_scene(uniform_scene, TARGET_TIME)
    # LPIPS skips a clip's first and last frame, so each image is repeated to form a clip of three frames.
    true_clip, generated_clip = (
        torch.from_numpy(image).permute(2, 0, 1).expand(3, -1, -1, -1) for image in (ground_truth, uniform_map_frame)
    )
    return [
        compute_psnr(ground_truth, true_map_frame),
        compute_psnr(ground_truth, uniform_map_frame),
        lpips(true_clip, generated_clip).item(),
        compute_sharpness(uniform_map_frame) / compute_sharpness(ground_truth),
        compute_psnr(uniform_motion_frame, uniform_map_frame),
    ]


def format_score_row(label: str, scores: np.ndarray, sign: str = "") -> str:
    """Format the mean and the confidence interval of each column of `scores` [scene_count, column_count]."""
    scene_names = list(map(str, range(len(scores))))
    cells = [
        f"{column.mean():{sign}.{decimals}f} ± {compute_confidence_interval(column, scene_names):.{decimals}f}"
        for column, decimals in zip(scores.T, COLUMN_DECIMALS.values(), strict=True)
    ]
    return format_table_row([label, *cells])


def main(photo_directory: str, output_directory: str, *overrides: str) -> None:
    logging.basicConfig(level=logging.INFO)
    lpips = load_lpips(VGG.resolve_path(None), torch.device("cpu"))
    figure_columns = []
    print(format_table_header(["network", *COLUMN_DECIMALS]))
    for network, network_overrides in NETWORK_OVERRIDES.items():
        time_indexing_scores = None
        for variant, variant_override in VARIANT_OVERRIDES.items():
            run_directory = Path(output_directory, f"{network}-{''.join(filter(str.isalpha, variant))}")
            run_overrides = [f"output_dir={run_directory}", *network_overrides, variant_override, *overrides]
            config = load_config(CONFIG_PATH, run_overrides)
            dataset = NonuniformTripletDataset(config, Path(photo_directory))
            backbone = train_backbone(config, dataset)

            rngs = (np.random.default_rng([1, index]) for index in range(SCENE_COUNT))
            scenes = [dataset.generate_scene(rng, held_out=True) for rng in rngs]
            predictions = [predict_frames(backbone, scene, config.flow.index) for scene in scenes]
            scores = np.array(
                [score_scene(scene, *frames, lpips) for scene, frames in zip(scenes, predictions, strict=True)]
            )
            if time_indexing_scores is None:
                time_indexing_scores = scores
                print(format_score_row(f"{network} {variant}", scores), flush=True)
            else:
                print(format_score_row(f"{variant} minus [T]", scores - time_indexing_scores, "+"), flush=True)
            figure_columns.append(np.vstack([frame for frame, _ in predictions[:FIGURE_SCENE_COUNT]]))
    ground_truth_column = np.vstack([render_scene(scene, TARGET_TIME) for scene in scenes[:FIGURE_SCENE_COUNT]])
    Image.fromarray(np.hstack([ground_truth_column, *figure_columns])).save(Path(output_directory, "comparison.png"))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
