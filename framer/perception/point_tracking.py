"""Point tracks from real clips, for training and benchmarks (section 3.2 of the Framer paper)."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

import cv2
import numpy as np

from framer.ops.arrays import compute_magnitude

if TYPE_CHECKING:
    import torch

PointTracker = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Tracks points through a clip.

Args:
    frames: uint8 RGB [T, H, W, 3].
    points: float32 [N, 2], the (x, y) of each query in the first frame, in pixels.

Returns:
    The tracks [T, N, 2] in pixels, and their visibility, bool [T, N].
"""

QUERY_GRID_SIZE = 12  # queries per side
MIN_VISIBLE_FRACTION = 0.5  # of the frames
LUCAS_KANADE_WINDOW = (15, 15)
MAX_FORWARD_BACKWARD_ERROR = 1  # pixels


def track_clip(frames: np.ndarray, tracker: PointTracker, rng: np.random.Generator) -> np.ndarray:
    """Track a jittered grid of points through uint8 RGB `frames` [T, H, W, 3].

    Returns:
        float32 [T, N, 2], the tracks that are visible in at least half the frames. Occluded positions are NaN.
    """
    cells = np.indices((QUERY_GRID_SIZE, QUERY_GRID_SIZE)).reshape(2, -1).T
    height, width = frames.shape[1:3]
    queries = (cells + rng.random(cells.shape)) / QUERY_GRID_SIZE * (width - 1, height - 1)
    tracks, visibility = tracker(frames, queries.astype(np.float32))
    tracks = np.where(visibility[..., None], tracks, np.nan)
    return tracks[:, visibility.mean(0) >= MIN_VISIBLE_FRACTION].astype(np.float32)


def sample_tracks_by_length(tracks: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample up to `count` of `tracks` [T, N, 2] without replacement, with probability proportional to arc length."""
    track_count = tracks.shape[1]
    if track_count == 0:
        return tracks
    step_lengths = compute_magnitude(np.diff(tracks, axis=0))
    # The epsilon keeps the probabilities defined for a static clip.
    arc_lengths = np.nansum(step_lengths, axis=0, dtype=np.float64) + 1e-6
    indices = rng.choice(track_count, min(count, track_count), replace=False, p=arc_lengths / arc_lengths.sum())
    return tracks.take(indices, axis=1)


def track_points_with_opencv(frames: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `PointTracker` that chains pyramidal Lucas-Kanade from frame to frame.

    A point that fails the forward-backward check or leaves the frame is invisible in all later frames.
    """
    tracks = [points]
    visibility = [np.ones(len(points), bool)]
    for previous, current in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames):
        forward, forward_status, _ = cv2.calcOpticalFlowPyrLK(
            previous, current, tracks[-1], None, winSize=LUCAS_KANADE_WINDOW
        )
        backward, backward_status, _ = cv2.calcOpticalFlowPyrLK(
            current, previous, forward, None, winSize=LUCAS_KANADE_WINDOW
        )
        is_tracked = (forward_status & backward_status).ravel() > 0
        is_in_frame = np.all((forward >= 0) & (forward <= np.array(previous.shape[::-1]) - 1), axis=1)
        is_consistent = compute_magnitude(backward - tracks[-1]) < MAX_FORWARD_BACKWARD_ERROR
        is_visible = visibility[-1] & is_tracked & is_in_frame & is_consistent
        visibility.append(is_visible)
        tracks.append(np.where(is_visible[:, None], forward, tracks[-1]))
    return np.stack(tracks), np.stack(visibility)


def load_tracker(name: str, device: "torch.device") -> PointTracker:
    """Return the tracker `name`: "cotracker", or "opencv", which needs no weights."""
    if name == "opencv":
        return track_points_with_opencv
    from framer.perception.cotracker import CoTracker

    return CoTracker(device)
