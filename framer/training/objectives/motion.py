"""The stage "motion": the loss of the network that estimates the optical flow between keyframes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from framer.data.clip_dataset import Batch
from framer.flow.checkpoint_paths import find_motion_weights
from framer.flow.loading import load_backbone, load_motion_estimator, save_backbone, save_motion_estimator
from framer.flow.motion_estimator import MotionEstimator, MotionEstimatorConfig
from framer.flow.settings import MOTION_WEIGHTS_NAME, WEIGHTS_DIRECTORY, WEIGHTS_NAME
from framer.interpolators.model_spec import ModelSpec
from framer.ops.filters import blur_tensor
from framer.ops.tensors import compute_magnitude_tensor, downsample_tensor, resize_flows, warp_tensor
from framer.training.config import TrainConfig
from framer.training.objectives.base import MAX_FLOW_PREVIEWS, Objective, Preview, make_preview

CHARBONNIER_EXPONENT = 0.35  # below 0.5, the loss is sublinear in the endpoint error
STEP_WEIGHT_DECAY = 0.6  # the weight of each step's loss relative to that of the next
SALIENCY_WINDOW = 15
SALIENCY_WEIGHT = 1.5  # the additional weight of pixels that move against their surroundings, such as limbs


class MotionObjective(Objective):
    """Deep supervision of each step's flow, by a robust endpoint error."""

    network: MotionEstimator

    def __init__(self, config: TrainConfig) -> None:
        backbone_file = (
            Path(ModelSpec(config.init).fetch_weights()) if config.init else WEIGHTS_DIRECTORY / WEIGHTS_NAME
        )
        self.backbone = load_backbone(backbone_file)
        if config.init:
            self.network = load_motion_estimator(find_motion_weights(backbone_file))
        else:
            self.network = MotionEstimator(MotionEstimatorConfig(**config.architecture))

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Compute the loss of a batch of `MotionDataset`. Its time reversal supplies the backward flows."""
        source, target = (batch["frames"] / 255).unbind(1)
        labels = batch["flows"][:, :2].float()  # at half resolution, in pixels of the frames
        weight = labels[:, :1].isfinite().float()
        labels = labels.nan_to_num()
        local_mean = blur_tensor(labels * weight, SALIENCY_WINDOW) / (blur_tensor(weight, SALIENCY_WINDOW) + 1e-4)
        weight = weight * (1 + SALIENCY_WEIGHT * (compute_magnitude_tensor(labels - local_mean) / 3).clamp(max=1))

        loss = torch.zeros([], device=source.device)
        for age, flow in enumerate(reversed(network(source, target))):
            factor = labels.shape[2] // flow.shape[2]
            level_weight = downsample_tensor(weight, factor)
            level_labels = downsample_tensor(labels * weight, factor) / (level_weight + 1e-6)
            squared_error = (2 * factor * flow - level_labels).square().sum(1, keepdim=True)
            penalty = (squared_error + 0.0025 * factor**2) ** CHARBONNIER_EXPONENT
            loss = loss + STEP_WEIGHT_DECAY**age * (level_weight * penalty).mean()
        return loss

    @torch.no_grad()
    def compute_validation_losses(self, batches: list[Batch]) -> list[float]:
        return [self.compute_loss(self.network, batch).item() for batch in batches]

    @torch.no_grad()
    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        """Show each end keyframe warped onto its start keyframe."""
        previews = []
        for batch in batches[:MAX_FLOW_PREVIEWS]:
            source, target = (batch["frames"] / 255).unbind(1)
            flow = resize_flows(self.network(source, target)[-1], source.shape[2:])
            previews.append(make_preview(warp_tensor(target, flow), source))
        return previews

    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write a complete model: this estimator, and the backbone of `init` or the built-in one."""
        self.network.load_state_dict(weights)
        save_motion_estimator(self.network, output_directory / MOTION_WEIGHTS_NAME)
        save_backbone(self.backbone, output_directory / WEIGHTS_NAME)
