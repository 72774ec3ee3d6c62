"""The interface between the training loop and a stage."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framer.data.clip_dataset import Batch
from framer.training.config import TrainConfig
from framer.utils.errors import FramerError

MAX_FLOW_PREVIEWS = 4  # per process; the flow stages validate on many more samples than are useful to view


class Preview(NamedTuple):
    """The prediction for one held-out sample."""

    ground_truth: np.ndarray  # uint8 [T, H, W, 3]
    prediction: np.ndarray  # uint8 [T, H, W, 3]
    # [T, N, 2] in pixels, NaN where occluded. Set if the clip was sampled from its keyframes, and is to be scored.
    tracks: np.ndarray | None = None


class Objective(ABC):
    """The network, loss, validation and export of one training stage."""

    network: nn.Module  # the trainer optimizes those of its parameters that require grad

    @abstractmethod
    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Compute the training loss.

        Args:
            network: `self.network`, wrapped for distributed and mixed-precision training.
            batch: A micro-batch of the stage's dataset.

        Returns:
            The mean loss of the batch, as a scalar.
        """

    def compute_validation_losses(self, batches: list[Batch]) -> list[float]:
        """Compute the losses by which the best step is selected for export.

        Args:
            batches: Held-out batches of one sample each.

        Returns:
            One loss per batch. The default, an empty list, exports the last step.
        """
        return []

    @abstractmethod
    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        """Return the predictions for `batches`, which have one held-out sample each, or for the first few of them."""

    @abstractmethod
    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write the finished model.

        Args:
            weights: The trained parameters of `self.network` by name, on the CPU.
            output_directory: The model's directory, which may not exist yet.
        """


def make_preview(prediction: Tensor, ground_truth: Tensor) -> Preview:
    """Convert two videos [T, 3, H, W] in [0, 1]."""
    videos = (255 * torch.stack([ground_truth, prediction])).clamp(0, 255).round().byte()
    return Preview(*videos.permute(0, 1, 3, 4, 2).contiguous().cpu().numpy())


def make_sample_generators(batch: Batch) -> list[torch.Generator]:
    """Return one seeded generator per sample, so that its random draws do not depend on the batching."""
    return [torch.Generator().manual_seed(seed) for seed in batch["seed"].tolist()]


def set_iteration_count(network: Any, config: TrainConfig) -> None:
    """Apply `flow.iterations` to a flow network. It takes a reference frame if and only if it has more than one."""
    if (network.iterations > 1) != (config.flow.iterations > 1):
        raise FramerError(
            f"init={config.init} was trained with flow.iterations={network.iterations}, got {config.flow.iterations}"
        )
    network.iterations = config.flow.iterations
