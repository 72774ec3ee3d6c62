"""Validation on held-out samples: the loss, the previews, and the metrics of sampled clips."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn

from framer.control.visualization import draw_tracks
from framer.data.clip_dataset import ClipDataset, collate_samples
from framer.evaluation.metrics import compute_psnr
from framer.evaluation.neural_metrics import MetricNetwork, load_lpips
from framer.ops.arrays import compute_magnitude
from framer.perception.point_tracking import track_points_with_opencv
from framer.perception.vgg import VGG
from framer.training.config import TrainConfig
from framer.training.objectives.base import Objective, Preview
from framer.utils.errors import FramerError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationResult:
    metrics: dict[str, float]  # the means over the samples: "loss", and those of `Validator.score_preview`
    videos: list[np.ndarray]  # uint8 [T, H, 2 * W, 3], with the ground truth on the left
    ranks_steps: bool  # whether the step with the lowest "loss" is the one to export


class Validator:
    """Divides the held-out samples of `dataset` among the processes, and gathers their results."""

    def __init__(
        self, config: TrainConfig, dataset: ClipDataset, objective: Objective, accelerator: Accelerator
    ) -> None:
        self.config = config.validation
        self.dataset = dataset
        self.objective = objective
        self.accelerator = accelerator
        self.clip_count = dataset.validation_clip_count or config.validation.clips
        if self.clip_count < config.validation.clips:
            message = "validating on %d held-out clips, not validation.clips=%d: the dataset is too small for more"
            logger.info(message, self.clip_count, config.validation.clips)

    def validate(self, network: nn.Module) -> ValidationResult:
        """Evaluate `network`, the wrapped network of the objective. Every process must call this."""
        accelerator = self.accelerator
        # FSDP requires the same number of forward passes on every process. Results beyond `clip_count` are dropped.
        clips_per_process = math.ceil(self.clip_count / accelerator.num_processes)
        first_index = accelerator.process_index * clips_per_process
        kept_count = max(0, self.clip_count - first_index)
        batches = [
            collate_samples([self.dataset.get_sample(index, held_out=True)], accelerator.device)
            for index in range(first_index, first_index + clips_per_process)
        ]

        losses = self.objective.compute_validation_losses(batches)
        ranks_steps = bool(losses)
        if not losses:  # held-out samples have fixed seeds, so their training losses are comparable between steps
            with torch.no_grad():
                losses = [self.objective.compute_loss(network, batch).item() for batch in batches]
        previews = self.objective.render_previews(batches)[:kept_count]

        scores = [{"loss": loss} for loss in losses[:kept_count]]
        scores = gather_object(scores + [self.score_preview(preview) for preview in previews])
        names = dict.fromkeys(name for score in scores for name in score)
        metrics = {name: fmean(score[name] for score in scores if name in score) for name in names}
        videos = gather_object([_draw_preview(preview) for preview in previews])
        return ValidationResult(metrics, videos, ranks_steps)

    @torch.no_grad()
    def score_preview(self, preview: Preview) -> dict[str, float]:
        """Return the mean "psnr", "lpips" and "track_error" of a sampled clip's intermediate frames, where defined."""
        ground_truth, prediction, tracks = preview
        if tracks is None:
            return {}
        scores = {"psnr": fmean(map(compute_psnr, ground_truth[1:-1], prediction[1:-1]))}
        if self._lpips_network is not None:
            clips = torch.from_numpy(np.stack([ground_truth, prediction])).to(self.accelerator.device)
            scores["lpips"] = self._lpips_network(*clips.permute(0, 1, 4, 2, 3)).mean().item()
        expected_tracks = _select_visible_tracks(tracks)
        if expected_tracks.size:
            actual_tracks, _ = track_points_with_opencv(prediction, expected_tracks[0])
            scores["track_error"] = float(compute_magnitude(actual_tracks - expected_tracks)[1:-1].mean())
        return scores

    @cached_property
    def _lpips_network(self) -> MetricNetwork | None:
        if not self.config.lpips:
            return None
        directory = Path(self.config.weights).expanduser() if self.config.weights else None
        try:
            weights_path = VGG.resolve_path(directory, "validation.weights")
        except FramerError as error:  # a node without a network must not lose its run to a metric
            logger.warning("validating without LPIPS: %s", error)
            return None
        return load_lpips(weights_path, self.accelerator.device)


def _select_visible_tracks(tracks: np.ndarray) -> np.ndarray:
    """Return those of `tracks` [T, N, 2] that are visible in every frame, as float32."""
    return np.ascontiguousarray(tracks[:, np.isfinite(tracks).all((0, 2))], np.float32)


def _draw_preview(preview: Preview) -> np.ndarray:
    clips = [preview.ground_truth, preview.prediction]
    if preview.tracks is not None:
        tracks = _select_visible_tracks(preview.tracks)
        clips = [np.stack([draw_tracks(frame, tracks, index) for index, frame in enumerate(clip)]) for clip in clips]
    return np.concatenate(clips, axis=2)
