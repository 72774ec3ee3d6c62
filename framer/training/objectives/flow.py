"""The stage "backbone": the loss of a flow network, trained with distance indexing or time indexing."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.data.clip_dataset import Batch
from framer.flow.backbone import Backbone
from framer.flow.checkpoint_paths import find_motion_weights
from framer.flow.compositing import Blend, composite_frame
from framer.flow.distance import Reference
from framer.flow.loading import create_backbone, load_backbone, save_backbone
from framer.flow.settings import MOTION_WEIGHTS_NAME, WEIGHTS_DIRECTORY, WEIGHTS_NAME
from framer.flow.update_block import motion_to_flows
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import BACKBONE_MODEL_TYPE
from framer.ops.tensors import downsample_tensor
from framer.perception.vgg import VGG, VggFeatureExtractor
from framer.training.config import TrainConfig
from framer.training.objectives.base import MAX_FLOW_PREVIEWS, Objective, Preview, make_preview, set_iteration_count
from framer.utils.devices import autocast, resolve_training_dtype
from framer.utils.errors import FramerError

# Loss weights relative to the L1 pixel loss. They make the terms about equally large at the end of a run.
COARSE_FRAME_WEIGHT = 0.1
FLOW_WEIGHT = 0.004
FEATURE_WEIGHT = 0.09
TEXTURE_WEIGHT = 0.18
CHARBONNIER_EXPONENT = 0.35  # below 0.5, the loss is sublinear in the endpoint error


class BackboneObjective(Objective):
    """L1 and perceptual losses on the final frame, and deep supervision of each coarse level's frame and flows."""

    network: Backbone

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self.flow_config = config.flow
        self.dtype = resolve_training_dtype(device, config.precision)
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
        self.initial_file = _fetch_initial_weights(config.init) if config.init else None
        if self.initial_file:
            self.network = load_backbone(self.initial_file)
        else:
            architecture: dict[str, Any] = config.architecture | {"iterations": config.flow.iterations}
            self.network = create_backbone(**architecture)
        set_iteration_count(self.network, config)

        # On a CPU, VGG would dominate the step time, so it has one stage fewer and gets only a center crop.
        is_cpu = device.type == "cpu"
        vgg_stage_count = 3 if is_cpu else 4
        self.vgg_margin = config.flow.crop // 4 if is_cpu else 0
        self.vgg: VggFeatureExtractor | None = None
        if config.flow.sharpness:
            weights_directory = Path(config.flow.weights).expanduser() if config.flow.weights else None
            vgg_path = VGG.resolve_path(weights_directory, "flow.weights")
            self.vgg = VggFeatureExtractor(vgg_path, device, vgg_stage_count)

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Compute the loss of a batch of `TripletDataset`, which documents its keys and shapes."""
        keyframes, ground_truth = _unpack_frames(batch)
        *coarse_blends, final_blend = self._predict_blends(network, batch)
        loss = self._compute_reconstruction_loss(composite_frame(keyframes, final_blend), ground_truth)
        for blend in coarse_blends:
            stride = ground_truth.shape[2] // blend.flows.shape[2]
            coarse_keyframes = [downsample_tensor(keyframe, stride) for keyframe in keyframes]
            coarse_frame = composite_frame(coarse_keyframes, blend, bicubic=False)
            frame_loss = (coarse_frame - downsample_tensor(ground_truth, stride)).abs().mean()
            # The ground-truth flows are stored at half resolution, in full-resolution pixels.
            flow_loss = _compute_flow_loss(stride * blend.flows, batch["flows"].float(), stride // 2)
            loss = loss + COARSE_FRAME_WEIGHT * frame_loss + FLOW_WEIGHT * flow_loss
        return loss

    @torch.no_grad()
    def compute_validation_losses(self, batches: list[Batch]) -> list[float]:
        return [self._compute_reconstruction_loss(*self._predict_frames(batch)).item() for batch in batches]

    @torch.no_grad()
    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        return [make_preview(*self._predict_frames(batch)) for batch in batches[:MAX_FLOW_PREVIEWS]]

    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        self.network.load_state_dict(weights)
        save_backbone(self.network, output_directory / WEIGHTS_NAME)
        if self.initial_file and (motion_file := find_motion_weights(self.initial_file)).parent != WEIGHTS_DIRECTORY:
            shutil.copyfile(motion_file, output_directory / MOTION_WEIGHTS_NAME)

    def _predict_blends(self, network: nn.Module, batch: Batch) -> list[Blend]:
        """Return the network's output at each level, from coarse to fine."""
        frames = batch["frames"] / 255
        distances = functional.interpolate(batch["distances"].float(), scale_factor=2)
        target_distance = distances[:, :1]
        reference = Reference(frames[:, -1], distances[:, -1:])
        initial_flow = None
        if self.flow_config.guided:
            initial_motion = functional.interpolate(batch["initial_flow"].float(), scale_factor=2)
            initial_flow = motion_to_flows(initial_motion, target_distance)
        return network(frames[:, 0], frames[:, 1], target_distance, reference, initial_flow)

    def _predict_frames(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the prediction and the ground truth, each [B, 3, H, W] in [0, 1]."""
        keyframes, ground_truth = _unpack_frames(batch)
        final_blend = self._predict_blends(self.network, batch)[-1]
        return composite_frame(keyframes, final_blend), ground_truth

    def _compute_reconstruction_loss(self, prediction: Tensor, ground_truth: Tensor) -> Tensor:
        """Return the L1 loss plus the perceptual loss of frames [B, 3, H, W] in [0, 1].

        A blurred or ghosted frame minimizes the L1 loss alone. The perceptual loss compares VGG features per pixel, and
        also after local average pooling, which matches texture statistics and tolerates small misalignments.
        """
        loss = (prediction - ground_truth).abs().mean()
        if self.vgg is None:
            return loss

        crop_padding = [-self.vgg_margin] * 4
        prediction = functional.pad(prediction, crop_padding)
        ground_truth = functional.pad(ground_truth, crop_padding)
        pool = partial(functional.avg_pool2d, kernel_size=2)  # max pooling would cause checkerboard artifacts
        with autocast(self.dtype, prediction.device):
            predicted_stages = self.vgg.extract_features(prediction, pool)
            target_stages = self.vgg.extract_features(ground_truth, pool)
            for index, (predicted, target) in enumerate(zip(predicted_stages, target_stages, strict=True)):
                difference = predicted - target
                mean_activation = target.mean(dtype=torch.float32)
                pooled_difference = functional.avg_pool2d(difference, max(16 >> index, 4), ceil_mode=True)
                feature_loss = difference.abs().mean(dtype=torch.float32) / mean_activation
                texture_loss = pooled_difference.abs().mean(dtype=torch.float32) / mean_activation
                stage_loss = FEATURE_WEIGHT * feature_loss + TEXTURE_WEIGHT * texture_loss
                loss = loss + self.flow_config.sharpness * stage_loss / len(self.vgg.stages)
        return loss


def _fetch_initial_weights(init: str) -> Path:
    spec = ModelSpec(init)
    if spec.entry.model_type is not BACKBONE_MODEL_TYPE:
        raise FramerError(f"init={init} is not a backbone: stage=backbone expects one, such as flow or rife")
    return Path(spec.fetch_weights())


def _unpack_frames(batch: Batch) -> tuple[list[Tensor], Tensor]:
    """Return both keyframes and the ground truth, each [B, 3, H, W] in [0, 1]."""
    *keyframes, ground_truth = (batch["frames"][:, :3] / 255).unbind(1)
    return keyframes, ground_truth


def _compute_flow_loss(flows: Tensor, ground_truth: Tensor, stride: int) -> Tensor:
    """Return the generalized Charbonnier loss of the endpoint errors, which limits the influence of outliers.

    Args:
        flows: [B, 4, h, w], the flows to both keyframes.
        ground_truth: [B, 4, stride * h, stride * w], in the same unit as `flows`, and NaN where it is unknown.
        stride: The ratio of the two resolutions.
    """
    ground_truth = ground_truth[:, :, stride // 2 :: stride, stride // 2 :: stride]
    valid_mask = ground_truth[:, :1].isfinite()
    squared_errors = (flows - ground_truth.nan_to_num()).square()
    squared_endpoint_errors = squared_errors.unflatten(1, (2, 2)).sum(2)
    penalty = (squared_endpoint_errors + 0.01 * stride**2) ** CHARBONNIER_EXPONENT
    return (valid_mask * penalty).mean()
