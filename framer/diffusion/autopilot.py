"""Autopilot: point trajectory estimation (section 3.3, equations 3 and 4, and Algorithm 1 of the paper).

Tracks are initialized as straight lines between feature matches. After each denoising step, point tracking on the
UNet's features updates them. The features of the two guidance branches are mixed by the guidance scale, as the outputs
are.
"""

import math
from typing import Self

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from framer.control.trajectories import interpolate_pchip
from framer.diffusion.settings import AutopilotSettings
from framer.perception.matching import Matcher
from framer.perception.matching.sift import match_sift_features


class Autopilot:
    """The state of Algorithm 1: `from_images` is its initialization, and `update_tracks` is its loop body.

    Attributes:
        anchors: [T, N, 2], the paper's anchor points p_i as (x, y) in pixels; NaN in frames where a track has none.
        tracks: [T, N, 2], the paper's trajectories c_traj, which interpolate the anchors.
    """

    def __init__(
        self, matches: np.ndarray, frame_count: int, size: tuple[int, int], settings: AutopilotSettings
    ) -> None:
        """Initialize straight tracks.

        Args:
            matches: [N, 2, 2], the (x, y) of each point in the start image and in the end image.
            frame_count: T, including both keyframes.
            size: The (width, height) of the images.
            settings: The parameters of Algorithm 1.
        """
        self.size = size
        self.settings = settings
        self.anchors = np.full((frame_count, len(matches), 2), np.nan)
        self.anchors[[0, -1]] = matches.swapaxes(0, 1)
        self.tracks = self._interpolate_anchors()

    @classmethod
    def from_images(
        cls,
        start: np.ndarray,
        end: np.ndarray,
        frame_count: int,
        settings: AutopilotSettings,
        matcher: Matcher | None = None,
    ) -> Self | None:
        """Initialize the tracks from the m best matches between two images (the first line of Algorithm 1).

        Args:
            start: The start image, uint8 [H, W, 3].
            end: The end image, uint8 [H, W, 3].
            frame_count: T, including both keyframes.
            settings: The parameters of Algorithm 1.
            matcher: The feature matcher. SIFT is used if it is None or finds no match.

        Returns:
            The autopilot, or None if the images have no matches.
        """
        matches = matcher(start, end).points if matcher else np.empty(0)
        if len(matches) == 0:
            matches = match_sift_features(start, end).points
        if len(matches) == 0:
            return None
        height, width = start.shape[:2]
        return cls(matches[: settings.points], frame_count, (width, height), settings)

    def update_tracks(self, features: Tensor) -> None:
        """Run one trajectory update of Algorithm 1, for all tracks and intermediate frames at once.

        Args:
            features: [T, C, h, w], the output of a UNet up block. The paper's F is its upsampling to the image size.
        """
        tracks = torch.from_numpy(self.tracks).float().to(features.device)
        start_features, end_features = _sample_features_at_points(features[[0, -1]], tracks[[0, -1]], self.size)
        pixels, valid_mask = _make_search_windows(tracks[1:-1], self.settings.search_radius, self.size)
        candidate_features = _sample_features_at_pixels(features[1:-1], pixels, self.size)

        def find_nearest_neighbors(reference_features: Tensor) -> np.ndarray:
            """Return argmin ||F(q) - F(p)||_1 over q in Omega(p_k, r1), as [T - 2, N, 2]."""
            distances = (candidate_features - reference_features[:, None]).abs().sum(-1)
            nearest_indices = distances.masked_fill(~valid_mask, torch.inf).argmin(-1)
            return pixels.take_along_dim(nearest_indices[..., None, None], dim=2).squeeze(2).cpu().numpy()

        forward_points = find_nearest_neighbors(start_features)  # equation 3
        backward_points = find_nearest_neighbors(end_features)  # equation 4

        # The bidirectional (forward-backward) consistency check, with the threshold r2.
        forward_backward_error = np.abs(forward_points - backward_points).max(-1)
        accepted = (forward_backward_error < self.settings.consistency_radius) | (not self.settings.bidirectional)
        midpoints = (forward_points + backward_points) / 2
        self.anchors[1:-1][accepted] = midpoints[accepted]
        self.tracks = self._interpolate_anchors()

    def _interpolate_anchors(self) -> np.ndarray:
        frame_indices = np.arange(len(self.anchors))
        tracks = np.empty_like(self.anchors)
        for track_index, anchors in enumerate(self.anchors.swapaxes(0, 1)):
            has_anchor = ~np.isnan(anchors[:, 0])
            tracks[:, track_index] = interpolate_pchip(frame_indices[has_anchor], anchors[has_anchor], frame_indices)
        return tracks


def _make_offset_grid(minimum: int, maximum: int, like: Tensor) -> Tensor:
    """Return all (x, y) offsets [K, 2] from `minimum` to `maximum` inclusive, in row-major order."""
    offsets = torch.arange(minimum, maximum + 1).to(like)
    return torch.cartesian_prod(offsets, offsets).flip(-1)


def _make_search_windows(points: Tensor, radius: float, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return pixels [T, N, K, 2] around `points` [T, N, 2], and a mask of those in the image and in Omega(p, r)."""
    extent = math.ceil(radius)
    pixels = points.floor()[:, :, None] + _make_offset_grid(1 - extent, extent, points)
    is_within_radius = (pixels - points[:, :, None]).abs() < radius
    is_in_image = (pixels >= 0) & (pixels < pixels.new_tensor(size))
    return pixels, (is_within_radius & is_in_image).all(-1)


def _sample_features_at_pixels(features: Tensor, pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Return [T, N, K, C]: `features` upsampled bilinearly to `size`, evaluated only at `pixels` [T, N, K, 2]."""
    grid = (2 * pixels + 1) / pixels.new_tensor(size) - 1
    # Clamping to the outermost cell centers equals padding_mode="border", which MPS lacks.
    grid_limit = 1 - 1 / pixels.new_tensor([features.shape[-1], features.shape[-2]])
    grid = grid.clamp(-grid_limit, grid_limit)
    return rearrange(functional.grid_sample(features, grid, align_corners=False), "t c n k -> t n k c")


def _sample_features_at_points(features: Tensor, points: Tensor, size: tuple[int, int]) -> Tensor:
    """Return F(p) [T, N, C] at subpixel `points` [T, N, 2], by bilinear interpolation of the upsampled features."""
    corners = points.floor()[:, :, None] + _make_offset_grid(0, 1, points)
    weights = (1 - (corners - points[:, :, None]).abs()).prod(-1, keepdim=True)
    return (weights * _sample_features_at_pixels(features, corners, size)).sum(2)
