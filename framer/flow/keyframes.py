"""A keyframe on a flow model's device. A video uploads each frame once, and shares it between two intervals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from framer.ops.arrays import ALPHA_VISIBILITY
from framer.ops.tensors import Shape, normalize_image, resize_image_area, upload_image


@dataclass(frozen=True, eq=False)
class Keyframe:
    """RGB or premultiplied RGBA pixels, as integer images (see `framer.ops.tensors`)."""

    image: Tensor  # [1, C, H, W]
    resized: Tensor  # [1, C, h, w], at the processing resolution

    @classmethod
    def from_array(cls, array: np.ndarray, shape: Shape, device: torch.device) -> Self:
        """Upload the uint8 or uint16 `array` [H, W, C], and resize it to `shape` on `device`."""
        image = upload_image(array, device)
        return cls(image, resize_image_area(image, shape))

    @cached_property
    def rgb(self) -> Tensor:
        """`resized` as a network's input [1, 3, h, w] in [0, 1]. Like `to_rgb8`, it mixes alpha into the colors."""
        values = normalize_image(self.resized)
        return values if values.shape[1] == 3 else torch.lerp(values[:, :3], values[:, 3:], ALPHA_VISIBILITY)


Keyframes = tuple[Keyframe, Keyframe]  # the start and the end


def stack_rgb(keyframes: Keyframes) -> Tensor:
    """Return both keyframes' `rgb` as one batch [2, 3, h, w]."""
    return torch.cat([keyframe.rgb for keyframe in keyframes])
