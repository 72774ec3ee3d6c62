"""Canny edge maps. Their inference input is a video, or an animated line drawing."""

import cv2
import numpy as np
import torch
from torch import Tensor

from framer.diffusion.conditions.base import Condition, Extractor

CANNY_THRESHOLDS = (100, 200)  # those of ControlNet (Zhang et al., 2023)
# A line drawing is gray, and has thin strokes on a mostly black or white background.
BACKGROUND_TOLERANCE = 24  # in 8-bit levels; it allows for compression artifacts
MIN_BACKGROUND_FRACTION = 0.6
MAX_MEAN_CHROMA = 4
FILLED_REGION_KERNEL = np.ones((7, 7), np.uint8)  # a stroke is narrower than this


class EdgeMaps(Condition):
    """The cache entry is uint8 [T, ceil(H / 8), W], with one bit per pixel."""

    def load_extractor(self, device: torch.device) -> Extractor:
        return lambda frames: _pack_rows(np.stack([cv2.Canny(frame, *CANNY_THRESHOLDS) for frame in frames]))

    def draw_map(self, entry: Tensor, height: int, width: int) -> Tensor:
        bit_indices = torch.arange(8, dtype=torch.uint8, device=entry.device)[:, None]
        edges = ((entry[:, :, None] >> bit_indices) & 1).flatten(1, 2)
        return 255 * edges[:, None, :height]

    def read_control_video(self, frames: np.ndarray, device: torch.device) -> np.ndarray:
        """Take a line drawing's strokes as they are, because Canny would find both sides of each."""
        strokes = _find_strokes(frames)
        return super().read_control_video(frames, device) if strokes is None else _pack_rows(strokes)


def _pack_rows(edges: np.ndarray) -> np.ndarray:
    return np.packbits(edges, axis=1, bitorder="little")


def _find_strokes(frames: np.ndarray) -> np.ndarray | None:
    """Return the strokes of `frames` [T, H, W, 3] as a binary [T, H, W], or None if they are not a line drawing."""
    gray = frames[..., 1]
    contrast = 255 - gray if np.median(gray) > 127 else gray
    has_plain_background = (contrast <= BACKGROUND_TOLERANCE).mean() >= MIN_BACKGROUND_FRACTION
    if not has_plain_background or np.ptp(frames, axis=-1).mean() > MAX_MEAN_CHROMA:
        return None
    # The threshold is relative, because downscaling lowers the contrast of a thin stroke.
    strokes = (contrast > max(BACKGROUND_TOLERANCE, contrast.max() // 3)).astype(np.uint8)
    filled_area = sum(
        cv2.countNonZero(cv2.morphologyEx(mask, cv2.MORPH_OPEN, FILLED_REGION_KERNEL)) for mask in strokes
    )
    return strokes if 2 * filled_area <= strokes.sum() else None


CONDITION = EdgeMaps()
