"""A ranking of a video's intervals by the confidence of their motion, estimated on thumbnails of the proxy frames."""

from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

from framer.flow.classical.consistency import (
    estimate_checked_flows,
)
from framer.ops.arrays import compute_valid_mask_array
from framer.studio.progress import Progress
from framer.studio.projects import Project
from framer.studio.state import State
from framer.studio.video_index import PROXY_MAX_SIDE, analyze_video, get_cache_directory, get_proxy_path
from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_json

RANKING_FILE = "confidence.json"
THUMBNAIL_MAX_SIDE = 180
THUMBNAIL_MIN_SIDE = 48  # DIS needs room for its patches at the coarsest pyramid level
WINDOW = (15, 15)  # the size of the smallest failure that determines an interval's confidence
MAX_ESTIMATED_GAPS = 600  # In a longer video, frame differences select the intervals whose flow is estimated.
NEIGHBORHOOD_SIZE = 9  # intervals


def rank_gaps(project: Project, state: State, progress: Progress) -> list[tuple[int, float]]:
    """Return the (index, confidence in [0, 1]) of the video's intervals, lowest confidence first. This is cached.

    Scene cuts are left out, because they are not interpolated.
    """
    index = analyze_video(project, state, progress)
    video_file = state.media[0].file
    ranking_path = get_cache_directory(project, video_file) / RANKING_FILE
    if ranking_path.exists():
        return read_json(ranking_path)

    scale = min(1, THUMBNAIL_MAX_SIDE / max(state.size))
    width, height = (max(THUMBNAIL_MIN_SIDE, round(length * scale)) for length in state.size)
    # A JPEG decodes several times faster at a quarter of its size.
    read_flag = cv2.IMREAD_REDUCED_COLOR_4 if max(state.size) >= PROXY_MAX_SIDE else cv2.IMREAD_COLOR

    @lru_cache(maxsize=2)
    def read_thumbnail(frame_index: int) -> np.ndarray:
        progress.raise_if_cancelled()
        proxy = cv2.imdecode(np.fromfile(get_proxy_path(project, video_file, frame_index), np.uint8), read_flag)
        if proxy is None:
            raise FramerError(f"the proxy of frame {frame_index} is corrupt: delete the project's cache directory")
        return cv2.cvtColor(cv2.resize(proxy, (width, height), interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2RGB)

    gaps = sorted(set(range(len(index["times"]) - 1)) - set(index["cuts"]))
    if len(gaps) > MAX_ESTIMATED_GAPS:
        gaps = _select_candidates(gaps, read_thumbnail)
    confidences = {gap: round(estimate_confidence(read_thumbnail(gap), read_thumbnail(gap + 1)), 3) for gap in gaps}
    ranking = sorted(confidences.items(), key=lambda item: item[1])
    write_json(ranking_path, ranking)
    return ranking


def estimate_confidence(start: np.ndarray, end: np.ndarray) -> float:
    """Return the confidence in [0, 1] of the flow between two uint8 RGB frames [H, W, 3].

    The per-pixel confidence is the models' own: photometric error and forward-backward consistency. Its mean over the
    frame is averaged with its mean over the worst window, so that one small object that fails is not outweighed.
    """
    scores = []
    for flow, confidence in estimate_checked_flows(start, end):
        confidence[~compute_valid_mask_array(flow)] = 1  # Content that a pan moves out of the frame is no failure.
        scores += [confidence.mean(), cv2.blur(confidence, WINDOW).min()]
    return float(np.mean(scores))


def _select_candidates(gaps: list[int], read_thumbnail: Callable[[int], np.ndarray]) -> list[int]:
    """Select at most `MAX_ESTIMATED_GAPS` of `gaps`: those that change most, absolutely or relative to neighbors."""
    from scipy.ndimage import median_filter  # SciPy is slow to import

    differences = np.empty((len(gaps), 2))
    for position, gap in enumerate(gaps):
        difference = cv2.cvtColor(cv2.absdiff(read_thumbnail(gap), read_thumbnail(gap + 1)), cv2.COLOR_RGB2GRAY)
        differences[position] = cv2.mean(difference)[0], cv2.blur(difference, WINDOW).max()
    relative_differences = differences / (median_filter(differences, (NEIGHBORHOOD_SIZE, 1)) + 1)
    criteria = np.hstack([differences, relative_differences])
    positions = np.argsort(-criteria, axis=0)[: MAX_ESTIMATED_GAPS // criteria.shape[1]]
    return [gaps[position] for position in np.unique(positions)]
