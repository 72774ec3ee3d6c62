"""Low-resolution previews. Each function returns its frames in time order as base64-encoded JPEGs."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from framer.control.drags import Drags, parse_drags
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.stills import MIN_FRAMES, FrameSequence
from framer.media.images import read_image
from framer.media.masks import read_mask
from framer.media.resizing import Size, downscale_to_fit, get_size, rescale_points
from framer.studio.images import (
    FINE_PREVIEW_SIZE,
    QUICK_PREVIEW_SIZE,
    SMALL_FINE_PREVIEW_SIZE,
    encode_jpeg,
    get_image_reference,
)
from framer.studio.progress import Progress
from framer.studio.projects import Project
from framer.studio.state import State
from framer.studio.video_index import get_proxy_path

QUICK_FRAME_COUNT = 5
FINE_FRAME_BUDGET = 60  # for all pairs of a clip together
FINE_VIDEO_FRAME_COUNT = 13  # for one interval of a video


def render_quick_preview(
    model: InterpolationModel, project: Project, state: State, pair_index: int, progress: Progress
) -> list[str]:
    """Render a few small frames of the pair that is being edited."""
    if state.video:
        proxies = _read_proxy_pair(project, state, pair_index)
        keyframes = [downscale_to_fit(proxy, QUICK_PREVIEW_SIZE) for proxy in proxies]
    else:
        keyframes = _load_keyframes(project, state, [pair_index, pair_index + 1], QUICK_PREVIEW_SIZE)
    frame_count = min(state.settings.frames, QUICK_FRAME_COUNT)
    return list(_render_encoded_frames(model, keyframes, state, [pair_index], frame_count, progress))


def render_fine_preview(
    model: InterpolationModel, project: Project, state: State, pair_index: int, display_size: int, progress: Progress
) -> list[str]:
    """Render the whole clip, or the interval `pair_index` of a video.

    The even frames are rendered first and published as `progress.partial_result`, so that playback can start in half
    the time. `display_size` is the longer side of the preview on the screen, in device pixels.
    """
    if state.video:
        pair_indices: Sequence[int] = [pair_index]
        keyframe_indices: Sequence[int] = [pair_index, pair_index + 1]
        frames_per_pair = FINE_VIDEO_FRAME_COUNT
    else:
        pair_indices = range(state.pair_count)
        keyframe_indices = range(len(state.images))
        max_frames_per_pair = max(MIN_FRAMES, math.ceil(FINE_FRAME_BUDGET / state.pair_count))
        frames_per_pair = min(state.settings.frames, max_frames_per_pair)
    max_size = SMALL_FINE_PREVIEW_SIZE if display_size <= SMALL_FINE_PREVIEW_SIZE[0] else FINE_PREVIEW_SIZE
    keyframes = _load_keyframes(project, state, keyframe_indices, max_size)

    times = np.linspace(0, 1, len(pair_indices) * (frames_per_pair - 1) + 1)
    if len(pair_indices) == len(keyframes):  # The last frame of a loop would repeat its first.
        times = times[:-1]
    even_times = times[::2]
    odd_times = times[1::2]
    rendered_frames = _render_encoded_frames(
        model, keyframes, state, pair_indices, frames_per_pair, progress, [*even_times, *odd_times]
    )
    even_frames = list(islice(rendered_frames, len(even_times)))
    progress.partial_result = even_frames
    frames = [""] * len(times)
    frames[::2] = even_frames
    frames[1::2] = rendered_frames
    return frames


def render_interval_preview(
    model: InterpolationModel,
    project: Project,
    state: State,
    frame_index: int,
    subdivision_count: int,
    progress: Progress,
) -> list[str]:
    """Render `subdivision_count + 1` frames from video frame `frame_index` to the next, for the timeline's player."""
    keyframes = _read_proxy_pair(project, state, frame_index)
    return list(_render_encoded_frames(model, keyframes, state, [frame_index], subdivision_count + 1, progress))


def _read_proxy_pair(project: Project, state: State, frame_index: int) -> list[np.ndarray]:
    video_file = state.media[0].file
    return [read_image(get_proxy_path(project, video_file, index)) for index in (frame_index, frame_index + 1)]


def _load_keyframes(project: Project, state: State, indices: Iterable[int], max_size: Size) -> list[np.ndarray]:
    return [get_image_reference(project, state, index).load_pixels(max_size) for index in indices]


def _render_encoded_frames(
    model: InterpolationModel,
    keyframes: list[np.ndarray],
    state: State,
    pair_indices: Sequence[int],
    frames_per_pair: int,
    progress: Progress,
    times: Sequence[float] | None = None,
) -> Iterator[str]:
    """Yield all frames of the pairs, or only those at `times` in [0, 1]. One pair per keyframe means a loop."""
    document = {"ease": state.ease, "segments": [state.get_segment(index) for index in pair_indices]}
    drags = parse_drags(json.dumps(document).encode(), "the drags", state.size, len(pair_indices), frames_per_pair)
    drags = _rescale_drags(drags, state.size, get_size(keyframes[0]))
    is_loop = len(pair_indices) == len(keyframes)
    progress.raise_if_cancelled()
    for frame in FrameSequence(model, keyframes, frames_per_pair, drags, loop=is_loop, times=times):
        progress.raise_if_cancelled()
        yield base64.b64encode(encode_jpeg(frame)).decode()


def _rescale_drags(drags: Drags, source_size: Size, target_size: Size) -> Drags:
    segments = []
    for motion_control in drags.segments:
        trajectories = [rescale_points(points, source_size, target_size) for points in motion_control.trajectories]
        regions = [replace(region, mask=read_mask(region.mask, target_size, None)) for region in motion_control.regions]
        segments.append(replace(motion_control, trajectories=trajectories, regions=regions))
    return replace(drags, segments=segments)
