"""The render loop, for still images and for videos."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np

from framer.interpolators.extrapolation import make_extrapolator
from framer.interpolators.interface import InterpolationModel, IntervalRenderer, KeyframeInterval
from framer.interpolators.scene_cuts import is_cut_between
from framer.utils.concurrency import cache_thread_safe, map_prefetched


class FrameRequest(NamedTuple):
    interval: KeyframeInterval
    time: float  # from 0 at the start keyframe to 1 at the end keyframe


def render_frames(
    model: InterpolationModel,
    requests: Iterable[FrameRequest],
    worker_count: int,
    on_prepared: Callable[[KeyframeInterval, IntervalRenderer], None] = lambda interval, renderer: None,
) -> Generator[np.ndarray, None, None]:
    """Render one frame per request, lazily and in order. Closing the generator cancels the remaining work.

    Args:
        model: The model. It is not used at times 0 and 1, where the keyframe itself is returned.
        requests: Consecutive requests for the same interval object share one call of `prepare_interval`.
        worker_count: The number of rendering threads.
        on_prepared: Called after each interval is prepared.

    Returns:
        Frames [H, W, C] with the keyframes' shape and dtype.
    """

    def prepare_renderer(interval: KeyframeInterval) -> IntervalRenderer:
        renderer = _prepare_interval(model, interval)
        on_prepared(interval, renderer)
        return renderer

    def generate_tasks() -> Iterator[Callable[[], np.ndarray]]:
        current_interval = None
        for interval, time in requests:
            if interval is not current_interval:
                current_interval = interval
                get_renderer = cache_thread_safe(partial(prepare_renderer, interval))
            if time in (0, 1):
                yield interval.end if time else interval.start
                continue
            if not (model.is_thread_safe and interval.in_video):
                get_renderer()  # prepares in the consumer's thread, which receives KeyboardInterrupt
            yield partial(_render_frame, get_renderer, time)

    return map_prefetched(call, generate_tasks(), worker_count)


def _render_frame(get_renderer: Callable[[], IntervalRenderer], time: float) -> np.ndarray:
    return get_renderer().render_frame(time)


def _prepare_interval(model: InterpolationModel, interval: KeyframeInterval) -> IntervalRenderer:
    """Bypass `model` for identical video frames and at a scene cut, unless `interval` has trajectories."""
    if interval.in_video and not interval.motion_control.trajectories:
        start, end = interval.start(), interval.end()
        if np.array_equal(start, end):
            return IntervalRenderer(lambda _: start, interval.motion_control)
        if is_cut_between(interval.start, interval.end):
            return IntervalRenderer(make_extrapolator(interval), interval.motion_control)
    return model.prepare_interval(interval)
