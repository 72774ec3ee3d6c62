"""VGG16 features, for perceptual losses and metrics."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from framer.ops.tensors import normalize_imagenet
from framer.utils.download import PretrainedWeights

VGG = PretrainedWeights("vgg16.safetensors", "timm/vgg16.tv_in1k/model.safetensors")
# For each stage, the indices of its convolutions in torchvision's `vgg16().features`.
STAGE_LAYER_INDICES = [(0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)]


def _apply_max_pool(features: Tensor) -> Tensor:
    return functional.max_pool2d(features, 2)


class VggFeatureExtractor:
    """The first `stage_count` convolutional stages of VGG16, with frozen weights."""

    def __init__(self, weights_path: Path, device: torch.device, stage_count: int = len(STAGE_LAYER_INDICES)) -> None:
        with safe_open(weights_path, framework="pt") as tensors:  # its `device` rejects "cpu:0", which accelerate uses

            def load_convolution(index: int) -> tuple[Tensor, Tensor]:
                weight = tensors.get_tensor(f"features.{index}.weight")
                bias = tensors.get_tensor(f"features.{index}.bias")
                return weight.to(device, torch.float32), bias.to(device, torch.float32)

            self.stages = [list(map(load_convolution, indices)) for indices in STAGE_LAYER_INDICES[:stage_count]]

    def extract_features(self, images: Tensor, pool: Callable[[Tensor], Tensor] = _apply_max_pool) -> Iterator[Tensor]:
        """Run the stages.

        Args:
            images: RGB [B, 3, H, W] in [0, 1].
            pool: The 2x downsampling between stages.

        Yields:
            The last ReLU activation of each stage i, [B, C_i, H / 2^i, W / 2^i].
        """
        features = normalize_imagenet(images).contiguous(memory_format=torch.channels_last)
        for stage_index, stage in enumerate(self.stages):
            if stage_index > 0:
                features = pool(features)
            for weight, bias in stage:
                features = functional.conv2d(features, weight, bias, padding=1).relu_()
            yield features
