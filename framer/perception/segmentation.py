"""Point-prompted object segmentation with SAM 2."""

from functools import cache
from typing import Any

import cv2
import numpy as np
import torch

from framer.media.alpha import composite_on_white
from framer.media.resizing import get_size, rescale_points, resize_image
from framer.ops.tensors import normalize_imagenet
from framer.utils.devices import resolve_device
from framer.utils.download import DownloadError, fetch_model
from framer.utils.errors import FramerError, format_error
from framer.utils.networks import NETWORK_CREATION_LOCK

SAM_REPOSITORY = "facebook/sam2.1-hiera-tiny"
SAM_INPUT_SIZE = (1024, 1024)  # SAM 2 was trained on images resized to this, regardless of aspect ratio


@cache
def load_sam(device: torch.device) -> Any:
    from transformers import Sam2Model
    from transformers.utils import logging

    logging.set_verbosity_error()  # The checkpoint includes the video model's weights, which cause a warning.
    logging.disable_progress_bar()
    try:
        model_directory = fetch_model(SAM_REPOSITORY)
        with NETWORK_CREATION_LOCK:
            return Sam2Model.from_pretrained(model_directory, use_safetensors=True, dtype=torch.float32).to(device)
    except (OSError, DownloadError) as error:
        raise FramerError(
            f"cannot load {SAM_REPOSITORY} ({format_error(error)}): specify the region by a mask instead of points"
        ) from error


class Sam2Segmenter:
    """Embeds one `image` [H, W, C] once, and predicts masks for any number of point prompts."""

    @torch.inference_mode()
    def __init__(self, image: np.ndarray, device: str | torch.device | None = None) -> None:
        device = resolve_device(device)
        if device.type == "mps":  # MPS serves one thread at a time, so a prompt would block on a running render.
            device = torch.device("cpu")
        self.sam = load_sam(device)
        self.image_size = get_size(image)
        pixels = self._to_batch(resize_image(composite_on_white(image), SAM_INPUT_SIZE) / 255).permute(0, 3, 1, 2)
        self.embedding = self.sam.get_image_embeddings(normalize_imagenet(pixels))

    @torch.inference_mode()
    def predict_mask(self, positive_points: np.ndarray, negative_points: np.ndarray) -> np.ndarray:
        """Segment the union of several objects.

        Args:
            positive_points: [N, 2], one (x, y) on each object, in the image's pixels.
            negative_points: [M, 2], points that every object must exclude.

        Returns:
            bool [H, W].
        """
        prompts = np.array([[point, *negative_points] for point in positive_points])
        labels = np.tile([1] + [0] * len(negative_points), (len(positive_points), 1))
        logits, scores = self._predict_logits(prompts, labels)
        best_logits = logits[torch.arange(len(positive_points)), scores.argmax(-1)]
        return self._logits_to_mask(best_logits.amax(0))

    @torch.inference_mode()
    def predict_candidates(self, point: np.ndarray) -> list[np.ndarray]:
        """Return the alternative bool masks [H, W] for `point` (such as part and whole), by descending score."""
        logits, scores = self._predict_logits(np.array([[point]]), np.ones((1, 1)))
        return [self._logits_to_mask(candidate) for candidate in logits[0, scores[0].argsort(descending=True)]]

    def _predict_logits(self, prompts: np.ndarray, labels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Return mask logits [P, K, h, w] and predicted IoUs [P, K] for `prompts` [P, N, 2] with `labels` [P, N]."""
        output = self.sam(
            image_embeddings=self.embedding,
            input_points=self._to_batch(rescale_points(prompts, self.image_size, SAM_INPUT_SIZE)),
            input_labels=self._to_batch(labels).int(),
        )
        return output.pred_masks[0].cpu(), output.iou_scores[0].cpu()

    def _logits_to_mask(self, logits: torch.Tensor) -> np.ndarray:
        smoothed = cv2.GaussianBlur(logits.numpy(), (3, 3), 0)  # Removes checkerboard artifacts in uncertain regions.
        return cv2.resize(smoothed, self.image_size) > 0

    def _to_batch(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array[None], dtype=torch.float32, device=self.sam.device)
