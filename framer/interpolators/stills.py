"""Interpolation through a sequence of still images."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from framer.control.drags import Drags
from framer.control.visualization import draw_tracks
from framer.interpolators.interface import ContextFrame, InterpolationModel, IntervalRenderer, KeyframeInterval
from framer.interpolators.render import FrameRequest, render_frames
from framer.media.alpha import add_alpha, has_alpha
from framer.media.color import flatten_alpha
from framer.media.color_metadata import SRGB, ColorMetadata
from framer.utils.concurrency import get_worker_count
from framer.utils.errors import check_number

MIN_FRAMES, MAX_FRAMES = 3, 10_000


def check_frame_count(frame_count: int) -> None:
    check_number("the frame count", frame_count, MIN_FRAMES, MAX_FRAMES, integer=True)


class FrameSequence:
    """A sized iterable of frames, which are rendered lazily. A keyframe that two intervals share appears once.

    Args:
        model: The interpolation model.
        keyframes: Two or more uint8 or uint16 images [H, W, 3 or 4] of the same size.
        frame_count: The number of frames per interval, including both keyframes.
        drags: The motion control, with resolved masks and one segment per interval.
        alpha: Whether to keep transparency, if the model supports it. Otherwise keyframes are composited over white.
        loop: Whether to add an interval from the last keyframe to the first.
        show_tracks: Whether to draw the tracks over the frames.
        times: If set, only the frames at these times, from 0 to 1 over the whole clip.
        color_metadata: That of the keyframes.

    Attributes:
        used_drags: `drags`, updated during iteration with the trajectories that autopilot estimates.
        positions: The eased time of each frame, as a fractional keyframe index.
    """

    def __init__(
        self,
        model: InterpolationModel,
        keyframes: Sequence[np.ndarray],
        frame_count: int,
        drags: Drags,
        alpha: bool = False,
        loop: bool = False,
        show_tracks: bool = False,
        times: Sequence[float] | None = None,
        color_metadata: ColorMetadata = SRGB,
    ) -> None:
        check_frame_count(frame_count)
        self.show_tracks = show_tracks
        keep_alpha = alpha and model.supports_alpha and any(map(has_alpha, keyframes))
        images = (add_alpha(image) if keep_alpha else flatten_alpha(image, color_metadata) for image in keyframes)
        loaders = [partial(np.asarray, image) for image in images]
        if loop:
            loaders.append(loaders[0])
        # Padded by one entry at each end, so keyframe i is context_frames[i + 1].
        first_context, last_context = (ContextFrame(loaders[-2]), ContextFrame(loaders[1])) if loop else (None, None)
        context_frames = [first_context, *map(ContextFrame, loaders), last_context]
        self.intervals = [
            KeyframeInterval(
                loaders[index],
                loaders[index + 1],
                frame_count,
                motion_control,
                before=context_frames[index],
                after=context_frames[index + 3],
                is_premultiplied=color_metadata.is_premultiplied,
            )
            for index, motion_control in enumerate(drags.segments)
        ]
        self.model = model.with_sequence(self.intervals)
        self.used_drags = replace(drags, segments=list(drags.segments))
        if times is None:
            step_count = len(self.intervals) * (frame_count - 1)
            output_count = step_count if loop else step_count + 1  # a loop's last frame would duplicate its first
            times = (np.arange(output_count) / step_count).tolist()
        self.positions = np.round(len(self.intervals) * drags.ease(np.array(times, float)), 12)

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[np.ndarray]:
        interval_indices = np.minimum(self.positions.astype(int), len(self.intervals) - 1)
        times = self.positions - interval_indices
        requests = (
            FrameRequest(self.intervals[interval_index], float(time))
            for interval_index, time in zip(interval_indices, times, strict=True)
        )
        height, width = self.intervals[0].start().shape[:2]
        interpolated_count = int(np.count_nonzero(times % 1))
        worker_count = min(get_worker_count(height * width), max(1, interpolated_count))
        with closing(render_frames(self.model, requests, worker_count, self._record_motion_control)) as frames:
            for frame_index, frame in enumerate(frames):
                if self.show_tracks:
                    interval_index = interval_indices[frame_index]
                    frames_in_interval = np.flatnonzero(interval_indices == interval_index)
                    track_times = np.append(times[frames_in_interval], 1)
                    tracks = self.used_drags.segments[interval_index].sample_tracks(track_times)
                    frame = draw_tracks(frame, tracks, frame_index - int(frames_in_interval[0]))
                yield frame

    def _record_motion_control(self, interval: KeyframeInterval, renderer: IntervalRenderer) -> None:
        self.used_drags.segments[self.intervals.index(interval)] = renderer.motion_control
