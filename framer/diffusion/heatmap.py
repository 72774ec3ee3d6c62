"""The Gaussian heatmap c_traj of equation 2 (section 3.2 and appendix A of the paper).

The constants are those that the released ControlNet was trained with. They differ from the paper, whose Gaussian has
a peak of 1 in a 41x41 square: here the peak is 255, in a disc.
"""

import torch
from torch import Tensor

PEAK_VALUE = 255.0  # the heatmap is not normalized
GAUSSIAN_STD = 8.0  # in pixels; the paper calls this the variance
TRUNCATION_RADIUS = 20
CENTER_OFFSET = -0.4  # in pixels; the heatmaps that the released weights were trained on have this shift


def draw_heatmap(tracks: Tensor, height: int, width: int) -> Tensor:
    """Draw a truncated Gaussian at each track point. Overlapping Gaussians keep their maximum, and so their peaks.

    Args:
        tracks: [T, N, 2], (x, y) in pixels. Points that are NaN or outside the frame are skipped.
        height: H, in pixels.
        width: W, in pixels.

    Returns:
        float32 [T, H, W], with integer values from 0 to 255.
    """
    tracks = tracks.float()
    is_inside = ((tracks >= -0.5) & (tracks <= tracks.new_tensor([width, height]))).all(-1)
    centers = torch.where(is_inside[..., None], tracks + CENTER_OFFSET, torch.inf)
    columns = torch.arange(width, device=tracks.device)
    rows = torch.arange(height, device=tracks.device)[:, None]
    min_squared_distance = tracks.new_full((len(tracks), height, width), torch.inf)
    for center in centers.unbind(1):
        x, y = center[:, 0, None, None], center[:, 1, None, None]
        min_squared_distance = torch.minimum(min_squared_distance, (columns - x) ** 2 + (rows - y) ** 2)
    gaussians = PEAK_VALUE * torch.exp(-min_squared_distance / (2 * GAUSSIAN_STD**2))
    heatmap = gaussians * (min_squared_distance <= TRUNCATION_RADIUS**2)
    return heatmap.floor()  # the released model was trained on 8-bit heatmaps
