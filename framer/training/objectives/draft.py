"""The stage "draft": the loss of the U-Net that refines the classically splatted frame."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from framer.data.clip_dataset import Batch
from framer.flow.compositing import composite_frame
from framer.flow.refiner import RefinementUNet
from framer.flow.refiner_inputs import RefinerInputs
from framer.flow.settings import WEIGHTS_NAME
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import DRAFT_MODEL_TYPE
from framer.training.config import TrainConfig
from framer.training.objectives.base import MAX_FLOW_PREVIEWS, Objective, Preview, make_preview, set_iteration_count
from framer.utils.errors import FramerError

ERROR_BLOCK_SIZE = 16
GRADIENT_BLOCK_SIZE = 8
SQRT_EPSILON = 1e-5  # keeps the gradient of the square root finite at zero


class DraftObjective(Objective):
    """A blockwise root mean squared error, and a sharpness loss on the magnitude of the image gradients."""

    network: RefinementUNet

    def __init__(self, config: TrainConfig) -> None:
        self.sharpness_weight = config.flow.sharpness
        self.network = RefinementUNet(config.flow.iterations)
        if config.init:
            entry = ModelSpec(config.init).entry
            if entry.model_type is not DRAFT_MODEL_TYPE:
                raise FramerError(
                    f"init={config.init} is not a refinement network: stage=draft expects one, such as draft"
                )
            self.network = RefinementUNet.from_file(Path(entry.weights))
            set_iteration_count(self.network, config)

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        prediction, ground_truth = _predict_frames(network, batch)
        squared_error = (prediction - ground_truth).square().mean(1, keepdim=True)
        block_rmse = (functional.avg_pool2d(squared_error, ERROR_BLOCK_SIZE) + SQRT_EPSILON).sqrt()
        # A blurred frame minimizes the pixel error, so the gradient magnitudes must also match the ground truth's.
        sharpness_error = _compute_gradient_magnitude(prediction) - _compute_gradient_magnitude(ground_truth)
        return block_rmse.mean() + self.sharpness_weight * sharpness_error.abs().mean()

    @torch.no_grad()
    def compute_validation_losses(self, batches: list[Batch]) -> list[float]:
        return [self.compute_loss(self.network, batch).item() for batch in batches]

    @torch.no_grad()
    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        return [make_preview(*_predict_frames(self.network, batch)) for batch in batches[:MAX_FLOW_PREVIEWS]]

    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        network = RefinementUNet(self.network.iterations)
        network.load_state_dict(weights)
        network.save_weights(output_directory / WEIGHTS_NAME)


def _predict_frames(network: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the prediction and the ground truth for a batch of `DraftDataset`, each [B, 3, H, W] in [0, 1]."""
    tensors = {key: tensor.float().permute(0, 3, 1, 2) for key, tensor in batch.items()}
    blend = network(RefinerInputs(*(tensors[key] for key in RefinerInputs._fields)))
    # The inputs are cropped but the keyframes are not, so both flows are offset by the crop's origin.
    blend = blend._replace(flows=blend.flows + tensors["crop_origin"].repeat(1, 2, 1, 1))
    keyframes = (tensors["keyframes"] / 255).chunk(2, dim=1)
    return composite_frame(keyframes, blend), tensors["ground_truth"] / 255


def _compute_gradient_magnitude(frames: Tensor) -> Tensor:
    """Return the root mean square of the vertical and of the horizontal gradient in each block, as 2 channels.

    The pooling makes it nearly invariant to small misalignments.
    """
    gray = frames.mean(1, keepdim=True)
    gradients = torch.cat([gray.diff(dim=2)[..., 1:], gray.diff(dim=3)[:, :, 1:]], dim=1)
    return (functional.avg_pool2d(gradients.square(), GRADIENT_BLOCK_SIZE) + SQRT_EPSILON).sqrt()
