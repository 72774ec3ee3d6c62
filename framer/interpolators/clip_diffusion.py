"""A diffusion base model as an `InterpolationModel`, for keyframes of any size and any number of frames."""

import copy
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from framer.diffusion.base_model import BaseModel, ClipRequest
from framer.diffusion.dual_clock import Draft
from framer.diffusion.settings import MISSING_CONDITION_MESSAGE
from framer.flow.detail import DetailRestorer
from framer.interpolators.clip_conditions import (
    draw_object_masks,
    read_control_frames,
    render_draft,
    sample_clip_tracks,
    transform_intervals,
)
from framer.interpolators.interface import InterpolationModel, IntervalRenderer, KeyframeInterval
from framer.media.resizing import ResizeTransform, choose_canvas_size, get_size, resize_image
from framer.ops.arrays import to_rgb8
from framer.utils.devices import get_device_lock, handle_out_of_memory
from framer.utils.errors import FramerError
from framer.utils.options import ModelOptions


class ClipPlan(NamedTuple):
    """Consecutive intervals that are sampled as one clip."""

    intervals: tuple[KeyframeInterval, ...]
    keyframe_spacing: int  # in sampled frames
    time_range: tuple[float, float]  # within the whole sequence, which runs from 0 to 1


def plan_clips(intervals: Sequence[KeyframeInterval], base_model: BaseModel) -> list[ClipPlan]:
    """Split `intervals` into the fewest clips that have at least the requested frames, if the model allows as many."""
    stride = base_model.frame_stride
    max_spacing = (base_model.trained_frames - 1) // stride * stride

    def get_spacing(interval_count: int) -> int:
        multiple = stride // math.gcd(stride, interval_count)
        return math.ceil((intervals[0].frame_count - 1) / multiple) * multiple

    plans = []
    first = 0
    while first < len(intervals):
        max_count = len(intervals) - first if base_model.supports_middle_keyframes else 1
        counts = range(2, min(max_count, max_spacing) + 1)
        count = max((count for count in counts if count * get_spacing(count) <= max_spacing), default=1)
        time_range = (first / len(intervals), (first + count) / len(intervals))
        plans.append(
            ClipPlan(tuple(intervals[first : first + count]), min(get_spacing(count), max_spacing), time_range)
        )
        first += count
    return plans


class DiffusionModel(InterpolationModel[Any]):
    """Samples within the training distribution, and then upsamples the result in space and in time.

    The keyframes are scaled to about the training area and padded, never stretched. At most the training frame count is
    sampled. `DetailRestorer` brings those frames to full resolution, and `flow_model` interpolates between them.

    Args:
        base_model: Generates the clips.
        flow_model: Renders drafts, and the frames between the sampled ones.
        options: Options of the class that `base_model` reads.
    """

    def __init__(self, base_model: BaseModel, flow_model: InterpolationModel, options: ModelOptions) -> None:
        self.base_model = base_model
        self.flow_model = flow_model
        self.options = options
        self._base_model_lock = threading.Lock()  # shared by the copies of this object, as `base_model` is
        self._plans: dict[KeyframeInterval, ClipPlan] = {}
        self._pending_renderers: dict[KeyframeInterval, IntervalRenderer] = {}  # of clips that are already sampled

    def to(self, device: torch.device) -> None:
        with self._base_model_lock:
            self.base_model.move_to_device(device)
        self.flow_model.to(device)

    def with_options(self, **overrides: Any) -> Self:
        model = super().with_options(**overrides)
        model._pending_renderers = {}
        return model

    def with_sequence(self, intervals: Sequence[KeyframeInterval]) -> Self:
        model = copy.copy(self)
        model._plans = {
            interval: plan for plan in plan_clips(intervals, self.base_model) for interval in plan.intervals
        }
        model._pending_renderers = {}
        return model

    def prepare_interval(self, interval: KeyframeInterval) -> IntervalRenderer:
        if renderer := self._pending_renderers.pop(interval, None):
            return renderer
        plan = self._plans.get(interval) or plan_clips([interval], self.base_model)[0]
        renderers = dict(zip(plan.intervals, self._sample_clip(plan), strict=True))
        renderer = renderers.pop(interval)
        self._pending_renderers = renderers
        return renderer

    def _sample_clip(self, plan: ClipPlan) -> list[IntervalRenderer]:
        """Run the base model, and return a renderer for each interval of `plan`."""
        base_model = self.base_model
        size = get_size(plan.intervals[0].start())
        area = math.prod(self.options.work_size or base_model.trained_size)
        transform = ResizeTransform.from_padding(size, choose_canvas_size(size, area, base_model.size_multiple))
        request = self._make_request(plan, transform)
        memory_hint = "try fewer --frames, a smaller --work-size, or --model flow"
        with get_device_lock(base_model.device), self._base_model_lock, handle_out_of_memory(memory_hint):
            clip = base_model.sample_clip(request, self.options)

        renderers = []
        for index, interval in enumerate(plan.intervals):
            frames = clip.frames[index * plan.keyframe_spacing : (index + 1) * plan.keyframe_spacing + 1]
            renderer = self._make_renderer(interval, [transform.remove_padding(frame) for frame in frames])
            control = interval.motion_control
            if clip.tracks is not None and not (control.trajectories or control.regions):  # autopilot estimated them
                tracks = transform.restore_points(clip.tracks)
                tracks[0] = tracks[0].clip(-0.5, size)  # a point on the border may be in the padding
                renderer = replace(renderer, motion_control=replace(control, trajectories=list(tracks.swapaxes(0, 1))))
            renderers.append(renderer)
        return renderers

    def _make_request(self, plan: ClipPlan, transform: ResizeTransform) -> ClipRequest:
        options = self.options
        base_model = self.base_model
        spacing = plan.keyframe_spacing
        intervals = transform_intervals(plan.intervals, transform, spacing + 1)
        keyframes = [intervals[0].start(), *(interval.end() for interval in intervals)]
        request = ClipRequest({index * spacing: keyframe for index, keyframe in enumerate(keyframes)})

        if options.control is not None:
            if not base_model.supports_control_video:
                raise FramerError(MISSING_CONDITION_MESSAGE)
            if plan.intervals[0].in_video:
                raise FramerError("control requires still images as keyframes, not a video")
            times = np.linspace(*plan.time_range, request.frame_count)
            request = replace(request, control_frames=read_control_frames(options.control, times, transform))

        has_drags = any(
            interval.motion_control.trajectories or interval.motion_control.regions for interval in intervals
        )
        uses_trained_control = has_drags and options.control_scale != 0 and base_model.has_trajectory_control(options)
        if uses_trained_control:
            request = replace(request, tracks=sample_clip_tracks(plan.intervals, spacing + 1, transform))

        uses_dual_clock = has_drags and (not uses_trained_control or options.drag_release is not None)
        strength = options.from_draft if uses_dual_clock else base_model.get_draft_strength(options)
        if not uses_dual_clock and strength is None:
            return request
        frames = render_draft(self.flow_model.with_options(matcher=options.matcher), intervals)
        masks = draw_object_masks(intervals) if uses_dual_clock else None
        return replace(request, draft=Draft(frames, masks, strength, options.drag_release))

    def _make_renderer(self, interval: KeyframeInterval, sampled_frames: list[np.ndarray]) -> IntervalRenderer:
        """Upsample `sampled_frames`, float32 [h, w, 3] in [0, 1] and evenly spaced from one keyframe to the other."""
        start, end = interval.start(), interval.end()
        last_index = len(sampled_frames) - 1
        restorer = DetailRestorer(start, end, get_size(sampled_frames[0])) if self.options.detail else None

        @lru_cache(maxsize=4)
        def upsample_frame(index: int) -> np.ndarray:
            if index in (0, last_index):
                return end if index else start
            frame = np.rint(np.iinfo(start.dtype).max * sampled_frames[index]).astype(start.dtype)
            if restorer:
                return restorer.restore_frame(to_rgb8(frame), index / last_index)
            return resize_image(frame, get_size(start))

        @lru_cache(maxsize=2)
        def prepare_subinterval(index: int) -> IntervalRenderer:
            subinterval = KeyframeInterval(partial(upsample_frame, index), partial(upsample_frame, index + 1))
            return self.flow_model.prepare_interval(subinterval)

        def render_frame(time: float) -> np.ndarray:
            index, fraction = divmod(round(time * last_index, 9), 1)
            if fraction == 0:
                return upsample_frame(int(index))
            return prepare_subinterval(int(index)).render_frame(fraction)

        return IntervalRenderer(render_frame, interval.motion_control)
