"""The registry of metrics, and the metrics that need no pretrained model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from framer.control.trajectories import sample_trajectories
from framer.data.disc_scenes import DiscScene
from framer.evaluation import neural_metrics
from framer.evaluation.datasets import BenchmarkDataset, Clip
from framer.evaluation.ground_truth_tracks import compute_disc_tracks
from framer.evaluation.methods import MethodOutput
from framer.evaluation.neural_metrics import MetricNetwork
from framer.evaluation.protocol import Protocol
from framer.ops.arrays import compute_magnitude
from framer.perception.point_tracking import track_points_with_opencv
from framer.perception.vgg import VGG
from framer.utils.download import PretrainedWeights
from framer.utils.errors import FramerError, format_error, require_module

# (clip, ground truth uint8 [T, H, W, 3], output) -> one value per intermediate frame [T - 2], NaN where undefined.
# The scorer of a Fréchet metric instead returns the features of the ground truth and of the output, [2, N, D].
Scorer = Callable[[Clip, np.ndarray, MethodOutput], np.ndarray]
# (ground-truth frame, generated frame, subject mask) -> value
SubjectMetric = Callable[[np.ndarray, np.ndarray, np.ndarray], float]

MAX_PSNR = 60.0  # Rounding to 8 bits alone gives 58.9 dB. Identical frames would make the mean infinite.
STATIC_PSNR = 50.0  # between the frames of a clip in which nothing moves
SSIM_C1, SSIM_C2 = 1e-4, 9e-4  # 0.01^2 and 0.03^2, for images in [0, 1]
I3D_MIN_FRAME_COUNT = 9

# The square crop around a subject.
SUBJECT_CROP_SCALE = 1.2  # relative to the longer side of the mask's bounding box
SUBJECT_CROP_MIN_FRACTION = 128 / 480  # of the frame's shorter side
SUBJECT_CROP_SIZE = 192  # pixels, after resizing


def compute_psnr(ground_truth: np.ndarray, frame: np.ndarray) -> float:
    """Return the PSNR of two uint8 arrays in dB, at most `MAX_PSNR`."""
    return min(cv2.PSNR(ground_truth, frame), MAX_PSNR)


def is_static_clip(ground_truth: np.ndarray) -> bool:
    """Return whether every frame of `ground_truth`, uint8 [T, H, W, 3], equals the first up to codec noise."""
    return all(compute_psnr(ground_truth[0], frame) >= STATIC_PSNR for frame in ground_truth[1:])


def compute_ssim_3d(ground_truth: np.ndarray, frame: np.ndarray) -> float:
    """Return the SSIM that the Framer paper reports: its 11x11x11 Gaussian window also spans the color channels."""
    # The window is separable. Along three channels with replicated borders, it is a 3x3 matrix.
    channel_matrix = gaussian_filter1d(np.eye(3), 1.5, axis=0, mode="nearest", radius=5)

    def compute_local_mean(image: np.ndarray) -> np.ndarray:
        return cv2.transform(cv2.GaussianBlur(image, (11, 11), 1.5, borderType=cv2.BORDER_REPLICATE), channel_matrix)

    x, y = ground_truth / 255, frame / 255
    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    squared_mean_sum = mean_x**2 + mean_y**2
    mean_product = mean_x * mean_y
    variance_sum = compute_local_mean(x * x + y * y) - squared_mean_sum
    covariance = compute_local_mean(x * y) - mean_product
    luminance = (2 * mean_product + SSIM_C1) / (squared_mean_sum + SSIM_C1)
    contrast_structure = (2 * covariance + SSIM_C2) / (variance_sum + SSIM_C2)
    return float(np.mean(luminance * contrast_structure))


def compute_ssim_2d(ground_truth: np.ndarray, frame: np.ndarray) -> float:
    """Return the standard SSIM, averaged over the color channels."""
    from torchmetrics.functional.image import structural_similarity_index_measure  # This import takes seconds.

    images = (torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in (frame, ground_truth))
    return float(structural_similarity_index_measure(*images, data_range=1.0))


def compute_track_error(clip: Clip, ground_truth: np.ndarray, output: MethodOutput) -> np.ndarray:
    """Return each frame's mean distance in pixels between the control tracks and the points tracked in the output."""
    if not output.trajectories:
        return np.full(len(ground_truth) - 2, np.nan)
    expected_tracks = sample_trajectories(output.trajectories, len(ground_truth)).astype(np.float32)
    # A point that the tracker loses keeps its last position, so it still contributes to the error.
    actual_tracks, _ = track_points_with_opencv(output.frames, expected_tracks[0])
    return compute_magnitude(actual_tracks - expected_tracks).mean(1)[1:-1]


def compute_position_error(scene: DiscScene, frame: np.ndarray, expected_positions: np.ndarray) -> float:
    """Return the mean distance in pixels between the discs in `frame` and `expected_positions` [disc_count, 2]."""
    positions = scene.locate_discs(frame, expected_positions)
    return float(compute_magnitude(positions - expected_positions).mean())


def _compute_masked_psnr(ground_truth: np.ndarray, frame: np.ndarray, mask: np.ndarray) -> float:
    return compute_psnr(ground_truth[mask], frame[mask])


def _make_frame_scorer(compute_metric: Callable[[np.ndarray, np.ndarray], float]) -> Scorer:
    """Build a scorer from a function of (ground-truth frame, generated frame)."""

    def score_clip(clip: Clip, ground_truth: np.ndarray, output: MethodOutput) -> np.ndarray:
        return np.array(list(map(compute_metric, ground_truth[1:-1], output.frames[1:-1])))

    return score_clip


def _make_scene_scorer(compute_metric: Callable[[DiscScene, np.ndarray, np.ndarray], float]) -> Scorer:
    """Build a scorer from a function of (scene, generated frame, expected disc positions)."""

    def score_clip(clip: Clip, ground_truth: np.ndarray, output: MethodOutput) -> np.ndarray:
        assert clip.scene is not None
        tracks = compute_disc_tracks(clip.scene, len(ground_truth))
        indices = range(1, len(ground_truth) - 1)
        return np.array([compute_metric(clip.scene, output.frames[index], tracks[index]) for index in indices])

    return score_clip


def _make_subject_scorer(compute_metric: SubjectMetric) -> Scorer:
    """Build a scorer that returns NaN for frames whose subject mask is missing or empty."""

    def score_clip(clip: Clip, ground_truth: np.ndarray, output: MethodOutput) -> np.ndarray:
        scores = np.full(len(ground_truth), np.nan)
        frame_shape = ground_truth.shape[1:3]
        for index, mask in enumerate(clip.load_masks()[1:-1], start=1):
            if mask is None:
                continue
            if mask.shape != frame_shape:
                raise FramerError(f"the masks of clip {clip.name} must have shape {frame_shape}, not {mask.shape}")
            if mask.any():
                scores[index] = compute_metric(ground_truth[index], output.frames[index], mask)
        return scores[1:-1]

    return score_clip


@dataclass(frozen=True)
class Metric:
    """An entry of `METRICS`. A metric with neither `scorer` nor `load_network` is measured during sampling.

    Attributes:
        heading: The column heading in reports.
        decimals: The number of decimal places in reports.
        scorer: Computes a metric that needs no pretrained model.
        load_network: Loads the metric's network from the file `weights`.
        weights: The pretrained weights of the network.
        optional_dependency: A module that the metric imports, and the pip extra that installs it.
        is_frechet: The network returns features, and the metric is their Fréchet distance over the whole dataset.
        higher_is_better: The direction of improvement.
        requires_scene: The metric is defined only for synthetic scenes.
        requires_masks: The metric scores the subject only. A network receives a square crop around it.
        excludes_static_clips: The metric is logarithmic, so a static clip would dominate its mean.
    """

    heading: str
    decimals: int
    scorer: Scorer | None = None
    load_network: Callable[[Path, torch.device], MetricNetwork] | None = None
    weights: PretrainedWeights | None = None
    optional_dependency: tuple[str, str] | None = None
    is_frechet: bool = False
    higher_is_better: bool = False
    requires_scene: bool = False
    requires_masks: bool = False
    excludes_static_clips: bool = False

    def format_value(self, value: float, signed: bool = False) -> str:
        sign = "+" if signed else ""
        return f"{value:{sign}.{self.decimals}f}"


METRICS = {
    "psnr": Metric("PSNR", 3, _make_frame_scorer(compute_psnr), higher_is_better=True, excludes_static_clips=True),
    "ssim": Metric("SSIM", 4, _make_frame_scorer(compute_ssim_3d), higher_is_better=True),
    "ssim2d": Metric("2-D SSIM", 4, _make_frame_scorer(compute_ssim_2d), higher_is_better=True),
    "lpips": Metric("LPIPS", 4, load_network=neural_metrics.load_lpips, weights=VGG),
    "lpips_vgg": Metric("LPIPS (VGG)", 4, load_network=neural_metrics.load_lpips, weights=VGG),
    "lpips_alex": Metric(
        "LPIPS (AlexNet)", 4, load_network=neural_metrics.load_lpips_alex, weights=neural_metrics.ALEXNET_WEIGHTS
    ),
    "dists": Metric("DISTS", 4, load_network=neural_metrics.load_dists, weights=VGG),
    "subject_psnr": Metric(
        "subject PSNR",
        3,
        _make_subject_scorer(_compute_masked_psnr),
        higher_is_better=True,
        requires_masks=True,
        excludes_static_clips=True,
    ),
    "subject_dists": Metric(
        "subject DISTS", 4, load_network=neural_metrics.load_dists, weights=VGG, requires_masks=True
    ),
    "fid": Metric(
        "FID",
        2,
        load_network=neural_metrics.load_inception,
        weights=neural_metrics.INCEPTION_WEIGHTS,
        optional_dependency=("torch_fidelity", "fid"),
        is_frechet=True,
    ),
    "fvd": Metric("FVD", 2, load_network=neural_metrics.load_i3d, weights=neural_metrics.I3D_WEIGHTS, is_frechet=True),
    "niqe": Metric(
        "NIQE",
        3,
        load_network=neural_metrics.load_niqe,
        weights=neural_metrics.NIQE_WEIGHTS,
        optional_dependency=("pyiqa", "niqe"),
    ),
    "track_error": Metric("track error (px)", 2, compute_track_error),
    "position_error": Metric("position error (px)", 2, _make_scene_scorer(compute_position_error), requires_scene=True),
    "colour_error": Metric(
        "color error (levels)", 1, _make_scene_scorer(DiscScene.compute_color_error), requires_scene=True
    ),
    "strays": Metric("spurious objects", 3, _make_scene_scorer(DiscScene.count_spurious_objects), requires_scene=True),
    "latency": Metric("latency (s)", 3),
    "memory": Metric("peak memory (GB)", 2),
}


def get_metrics(protocol: Protocol) -> dict[str, Metric]:
    """Return `METRICS`, with `lpips` on the network of `protocol`."""
    return METRICS | {"lpips": METRICS["lpips_alex"]} if protocol.lpips == "alex" else METRICS


def check_metric_available(name: str, dataset: BenchmarkDataset, weights_directory: Path | None) -> Path | None:
    """Return the path of the weights of the metric `name`, downloading them if necessary, or None if it has none.

    Raises:
        FramerError: The metric cannot be computed on `dataset`, or its weights or its library are unavailable.
    """
    protocol = dataset.protocol
    metric = get_metrics(protocol)[name]
    frame_count = protocol.gap + 1
    if metric.requires_masks and not dataset.annotation_directory:
        raise FramerError(f"{name} requires subject masks in an Annotations directory, as in DAVIS")
    if name == "fvd" and frame_count < I3D_MIN_FRAME_COUNT:
        raise FramerError(f"I3D requires clips of at least {I3D_MIN_FRAME_COUNT} frames, not {frame_count}")
    if metric.requires_scene and protocol.layout != "scenes":
        raise FramerError(f"{name} requires a dataset with layout 'scenes', not {protocol.layout!r}")
    if metric.optional_dependency:
        require_module(*metric.optional_dependency)
    return metric.weights.resolve_path(weights_directory) if metric.weights else None


def load_scorer(metric: Metric, weights_path: Path | None, device: torch.device) -> Scorer:
    """Return the scorer of `metric`. `weights_path` is the result of `check_metric_available`."""
    if metric.scorer:
        return metric.scorer
    assert metric.load_network is not None
    assert weights_path is not None
    try:
        network = metric.load_network(weights_path, device)
    except Exception as error:  # The file is corrupt, or a third-party library is installed incorrectly.
        raise FramerError(f"cannot load {metric.heading} from {weights_path}: {format_error(error)}") from error
    if metric.requires_masks:
        return _make_subject_scorer(make_subject_crop_scorer(network, device))

    def score_clip(clip: Clip, ground_truth: np.ndarray, output: MethodOutput) -> np.ndarray:
        return _run_network(network, device, ground_truth, output.frames)

    return score_clip


def make_subject_crop_scorer(network: MetricNetwork, device: torch.device) -> SubjectMetric:
    """Return a function that applies `network` to a square crop around the subject of one frame."""

    def score_crop(ground_truth: np.ndarray, frame: np.ndarray, mask: np.ndarray) -> float:
        # A network skips a clip's first and last frame, so each crop is repeated to form a clip of three frames.
        clips = [np.stack([_crop_subject(image, mask)] * 3) for image in (ground_truth, frame)]
        return float(_run_network(network, device, *clips)[0])

    return score_crop


def _crop_subject(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Crop a square centered on the bounding box of `mask`, shifted to lie inside the image, and resize it."""
    bounding_box = np.array(cv2.boundingRect(mask.view(np.uint8)))
    box_origin, box_size = bounding_box[:2], bounding_box[2:]
    max_side = min(mask.shape)
    min_side = round(SUBJECT_CROP_MIN_FRACTION * max_side)
    side = int(np.clip(SUBJECT_CROP_SCALE * box_size.max(), min_side, max_side))
    centered_origin = box_origin + (box_size - side) / 2
    max_origin = np.subtract(mask.shape[::-1], side)
    left, top = centered_origin.clip(0, max_origin).astype(int).tolist()
    crop = Image.fromarray(image).crop((left, top, left + side, top + side))
    return np.array(crop.resize((SUBJECT_CROP_SIZE, SUBJECT_CROP_SIZE), Image.Resampling.LANCZOS))


@torch.no_grad()
def _run_network(network: MetricNetwork, device: torch.device, *clips: np.ndarray) -> np.ndarray:
    tensors = [torch.from_numpy(frames).to(device).permute(0, 3, 1, 2) for frames in clips]
    return network(*tensors).float().cpu().numpy()
