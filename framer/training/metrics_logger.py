"""Logging of training metrics and validation videos to the console, and to TensorBoard or wandb."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path

import numpy as np
from accelerate import Accelerator

from framer.media.video import write_frames
from framer.training.config import TrainConfig
from framer.utils.errors import FramerError, format_error, require_module

logger = logging.getLogger(__name__)

PREVIEW_FPS = 7
LOG_FILE_PATTERNS = ("logs/events.out.tfevents.*", "validation/step-*.gif")


def resolve_tracker(config: TrainConfig) -> str | None:
    """Return the tracker name for `Accelerator`. Raises if it is not installed, which `Accelerator` would ignore."""
    if config.log_with == "none":
        return None
    require_module(config.log_with, extra="wandb" if config.log_with == "wandb" else "train")
    return config.log_with


def delete_logs(output_directory: Path) -> None:
    """Delete a run's TensorBoard events and previews, which would otherwise mix with those of a new run."""
    for pattern in LOG_FILE_PATTERNS:
        for path in output_directory.glob(pattern):
            path.unlink()


class MetricsLogger:
    """Initializes the tracker that `config.log_with` names, and logs to it and to the console."""

    def __init__(self, config: TrainConfig, accelerator: Accelerator, run_id: str) -> None:
        self.config = config
        self.accelerator = accelerator
        self.output_directory = Path(config.output_dir)
        self.pending_metrics: list[tuple[float, float, float]] = []  # of each step since the last entry
        if config.log_with == "tensorboard":
            accelerator.init_trackers("logs")
        elif config.log_with == "wandb":
            self._initialize_wandb(run_id)

    def log_train_step(self, step: int, loss: float, grad_norm: float, learning_rate: float, seconds: float) -> None:
        """Record one step that took `seconds`. Every `config.log_every` steps, log the means since the last entry."""
        self.pending_metrics.append((loss, grad_norm, seconds))
        if step % self.config.log_every and step != self.config.steps:
            return

        mean_loss, mean_grad_norm, seconds_per_step = np.mean(self.pending_metrics, axis=0).tolist()
        metrics = {
            "loss": mean_loss,
            "grad_norm": mean_grad_norm,
            "lr": learning_rate,
            "clips_per_second": self.config.batch_size / seconds_per_step,
        }
        self.accelerator.log(metrics, step=step)
        remaining_minutes = (self.config.steps - step) * seconds_per_step / 60
        message = "step %d/%d  loss %.4f  gradient norm %.3g  %.2f s/step  %.0f min left"
        logger.info(message, step, self.config.steps, mean_loss, mean_grad_norm, seconds_per_step, remaining_minutes)
        self.pending_metrics = []

    def log_validation_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log the means over the held-out samples, by name."""
        self.accelerator.log({f"validation_{name}": value for name, value in metrics.items()}, step=step)
        logger.info("step %d  validation %s", step, "  ".join(f"{name} {value:.5g}" for name, value in metrics.items()))

    def log_videos(self, step: int, videos: list[np.ndarray]) -> None:
        """Save `videos`, each uint8 [T, H, W, 3], as GIFs and log them. Call this on the main process only."""
        for index, video in enumerate(videos):
            path = self.output_directory / "validation" / f"step-{step:08d}-{index}.gif"
            write_frames(path, video, Fraction(PREVIEW_FPS))
            tag = f"validation/{index}"
            if self.config.log_with == "wandb":
                import wandb

                self.accelerator.log({tag: wandb.Video(str(path), format="gif")}, step=step)
            elif self.config.log_with == "tensorboard":
                self._log_tensorboard_gif(tag, path, step, height=video.shape[1], width=video.shape[2])

    def _initialize_wandb(self, run_id: str) -> None:
        options = {"id": run_id, "resume": "allow", "name": self.output_directory.name, "dir": self.output_directory}
        try:
            self.accelerator.init_trackers("framer", asdict(self.config), {"wandb": options})
        except Exception as error:  # wandb raises its own types for a missing login or network
            raise FramerError(
                f"log_with=wandb failed to initialize ({format_error(error)}): log in, or set WANDB_MODE=offline"
            ) from error

    def _log_tensorboard_gif(self, tag: str, path: Path, step: int, height: int, width: int) -> None:
        """Log a GIF as an image summary, which TensorBoard animates. Its `add_video` would require moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        image = Summary.Image(height=height, width=width, encoded_image_string=path.read_bytes())
        writer = self.accelerator.get_tracker("tensorboard", unwrap=True)
        writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
