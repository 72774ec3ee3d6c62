"""Duplicate frame removal for animation on twos, threes or fours, so that motion is interpolated across the hold."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np

from framer.media.source import SourceFrame
from framer.ops.arrays import compute_magnitude, compute_valid_mask_array, warp_array
from framer.retiming.thumbnails import estimate_thumbnail_flow, make_thumbnail

MAX_DUPLICATES = 3  # per drawing; a longer run is an intentional hold
# The largest block difference, in 8-bit levels, that compression leaves between identical frames.
LIGHT_NOISE_LEVEL = 6
HEAVY_NOISE_LEVEL = 40
MIN_CHANGE_RATIO = 3  # the change at a new drawing, relative to that at a duplicate
MAX_NOISE_FLOW = 1.5  # thumbnail pixels of optical flow that compression noise can cause
MIN_FOREGROUND_PIXELS = 12  # thumbnail pixels that change at a new foreground drawing

# From two consecutive thumbnails to their amount of change and their global translation (x, y).
ChangeMetric = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


class FrameChange(NamedTuple):
    frame: SourceFrame
    amount: float  # relative to the previous frame, in the unit of the ChangeMetric
    pan_velocity: np.ndarray  # (x, y), in thumbnail pixels per second


def drop_duplicate_frames(frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
    """Drop the frames that duplicate the previous frame, either entirely or except for a background pan."""
    return _drop_foreground_duplicates(drop_static_duplicates(frames))


def drop_static_duplicates(frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
    """Drop runs of up to MAX_DUPLICATES frames that equal the previous frame within compression noise."""
    duplicates: list[SourceFrame] = []
    for change, nearby_change in _pair_with_neighborhood_maximum(_measure_changes(frames, _measure_max_difference)):
        threshold = max(LIGHT_NOISE_LEVEL, min(HEAVY_NOISE_LEVEL, nearby_change / MIN_CHANGE_RATIO))
        if change.amount <= threshold:
            duplicates.append(change.frame)
            if len(duplicates) > MAX_DUPLICATES + 1:  # a hold or a slow drift, whose frames are kept
                yield duplicates.pop(0)
            continue
        if len(duplicates) > MAX_DUPLICATES:
            yield from duplicates
        yield change.frame
        duplicates = []
    # The last frame is always kept, which preserves the duration.
    yield from duplicates if len(duplicates) > MAX_DUPLICATES else duplicates[-1:]


def _drop_foreground_duplicates(frames: Iterable[SourceFrame]) -> Iterator[SourceFrame]:
    """Drop frames in which only the background moves. Interpolation restores a pan of uniform velocity."""
    candidates: list[FrameChange] = []
    for change, nearby_change in _pair_with_neighborhood_maximum(_measure_changes(frames, _measure_foreground_change)):
        is_candidate = nearby_change > MIN_FOREGROUND_PIXELS and change.amount < nearby_change / MIN_CHANGE_RATIO
        if is_candidate and len(candidates) < MAX_DUPLICATES:
            candidates.append(change)
            continue
        is_new_drawing = all(
            change.amount > max(MIN_FOREGROUND_PIXELS, MIN_CHANGE_RATIO * candidate.amount) for candidate in candidates
        )
        velocity_tolerance = np.hypot(*change.pan_velocity) / 3
        is_uniform_pan = all(
            np.hypot(*(candidate.pan_velocity - change.pan_velocity)) <= velocity_tolerance for candidate in candidates
        )
        if not (is_new_drawing and is_uniform_pan):
            yield from (candidate.frame for candidate in candidates)
        yield change.frame
        candidates = []
    yield from (candidate.frame for candidate in candidates)


def _measure_changes(frames: Iterable[SourceFrame], metric: ChangeMetric) -> Iterator[FrameChange]:
    """Compare each frame with the previous one. The change of the first frame is infinite."""
    previous = None
    for frame in frames:
        thumbnail = make_thumbnail(frame.get_pixels())
        if previous is None:
            yield FrameChange(frame, np.inf, np.zeros(2))
        else:
            previous_time, previous_thumbnail = previous
            amount, translation = metric(previous_thumbnail, thumbnail)
            yield FrameChange(frame, amount, translation / float(frame.time - previous_time))
        previous = frame.time, thumbnail


def _pair_with_neighborhood_maximum(changes: Iterable[FrameChange]) -> Iterator[tuple[FrameChange, float]]:
    """Pair each change with the smaller of two maxima: over the MAX_DUPLICATES changes before it, and after it."""
    past_amounts: deque[float] = deque(maxlen=MAX_DUPLICATES)
    lookahead: deque[FrameChange] = deque()
    for newest in chain(changes, [None] * MAX_DUPLICATES):
        if newest is not None:
            lookahead.append(newest)
        if len(lookahead) > (0 if newest is None else MAX_DUPLICATES):
            change = lookahead.popleft()
            past_max = max(past_amounts, default=0)
            future_max = max((future.amount for future in lookahead), default=past_max)
            yield change, min(past_max, future_max)
            past_amounts.append(change.amount)


def _measure_max_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the largest difference between 2x2 block means, in 8-bit levels, and a zero translation."""
    blocks = (cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for image in (first, second))
    difference = float(cv2.absdiff(*blocks).max())
    if 2 * LIGHT_NOISE_LEVEL < difference <= 2 * HEAVY_NOISE_LEVEL:
        max_flow = np.quantile(compute_magnitude(estimate_thumbnail_flow(first, second)), 0.995)
        if max_flow < MAX_NOISE_FLOW:
            difference /= 2  # a duplicate that is coded as an I-frame has a large difference, but no motion
    return difference, np.zeros(2)


def _measure_foreground_change(first: np.ndarray, second: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the number of pixels that are neither static nor explained by the global pan, and that pan."""
    flow = estimate_thumbnail_flow(second, first)
    pan = np.median(flow[::4, ::4], axis=(0, 1))
    pan_flow = np.full_like(flow, pan)
    is_static = _find_matching_pixels(second, first)
    follows_pan = _find_matching_pixels(second, warp_array(first, pan_flow))
    static_foreground = is_static & ~follows_pan
    is_disoccluded = warp_array(static_foreground.astype(np.uint8), pan_flow) > 0
    is_valid = compute_valid_mask_array(pan_flow).astype(bool)
    is_changed = ~is_static & ~follows_pan & ~is_disoccluded & is_valid
    return float(is_changed.sum()), pan


def _find_matching_pixels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return bool [H, W]: where the local photometric error is within compression noise."""
    return cv2.blur(cv2.absdiff(first, second), (3, 3)).max(2) < HEAVY_NOISE_LEVEL / 2
