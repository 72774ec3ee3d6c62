"""Retiming of a stream of frames, without file I/O."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from framer.control.controls import MotionControl
from framer.control.video_edits import VideoEdit
from framer.interpolators.interface import InterpolationModel, KeyframeInterval
from framer.interpolators.render import FrameRequest, render_frames
from framer.interpolators.stills import MIN_FRAMES
from framer.media.color import convert_bit_depth
from framer.media.color_metadata import SRGB, ColorMetadata
from framer.media.source import SourceFrame
from framer.retiming.duplicate_frames import drop_duplicate_frames
from framer.retiming.schedule import FrameSchedule, SourceInterval
from framer.retiming.shutter import ExposureSample, get_half_exposure, integrate_exposure, sample_exposure
from framer.retiming.time_remap import TimeRemap


def make_source_frames(images: Iterable[np.ndarray], rate: Fraction) -> Iterator[SourceFrame]:
    """Wrap `images` as frames with the constant frame rate `rate`."""
    for index, image in enumerate(images):
        yield SourceFrame(index / rate, (index + 1) / rate, partial(np.asarray, image), index)


def retime_frames(
    model: InterpolationModel,
    frames: Iterable[SourceFrame],
    rate: Fraction,
    edit: VideoEdit,
    worker_count: int = 1,
    should_render: Callable[[int], bool] = lambda index: True,
    on_end: Callable[[int], None] = lambda frame_count: None,
    color_metadata: ColorMetadata = SRGB,
) -> Generator[tuple[int, np.ndarray], None, None]:
    """Render the output frames of `edit`.

    Args:
        model: The interpolation model.
        frames: The source frames, which are consumed lazily.
        rate: Their nominal frame rate.
        edit: The retiming settings, with masks resolved to bool [H, W].
        worker_count: The number of rendering threads.
        should_render: Called once for each output index, in order. A frame does not depend on which other frames are
            rendered, so a video can be rendered in chunks.
        on_end: Called after the last frame, with the number of output frames, rendered or not.
        color_metadata: That of the frames.

    Yields:
        The output index and the image, uint8 or uint16 [H, W, 3 or 4], of each rendered frame.
    """
    if edit.skip_repeats:
        frames = drop_duplicate_frames(frames)
    schedule = FrameSchedule(frames, 1 / rate, TimeRemap(edit), edit.fps or rate)
    # Requests in the same interval must share one KeyframeInterval, so that the model prepares it once.
    get_keyframe_interval = lru_cache(1)(partial(_make_keyframe_interval, schedule, edit, color_metadata))
    pending_samples: deque[ExposureSample] = deque()

    def iter_requests() -> Iterator[FrameRequest]:
        lead_frames = get_half_exposure(edit.shutter) if edit.shutter else 0  # an integer 0 keeps times exact
        for index in filter(should_render, schedule.iter_output_indices(lead_frames)):
            for sample in _get_samples(schedule, index, edit.shutter):
                pending_samples.append(sample)
                yield FrameRequest(get_keyframe_interval(sample.interval), sample.time)

    def pair_with_sample(image: np.ndarray) -> tuple[ExposureSample, np.ndarray]:
        sample = pending_samples.popleft()
        return sample, _apply_protect_mask(sample, image, edit.protect)

    with closing(render_frames(model, iter_requests(), worker_count)) as images:
        rendered = map(pair_with_sample, images)
        if edit.shutter:
            for index, samples in groupby(rendered, lambda item: item[0].output_index):
                image = integrate_exposure(samples, color_metadata)
                if index < schedule.frame_count:
                    yield index, image
        else:
            for sample, image in rendered:
                yield sample.output_index, image
    on_end(schedule.frame_count)


def _get_samples(schedule: FrameSchedule, output_index: int, shutter_angle: float) -> Iterable[ExposureSample]:
    if shutter_angle:
        return sample_exposure(schedule, output_index, shutter_angle)
    return [ExposureSample(output_index, *schedule.locate_frame(output_index))]


def _make_keyframe_interval(
    schedule: FrameSchedule, edit: VideoEdit, color_metadata: ColorMetadata, interval: SourceInterval
) -> KeyframeInterval:
    to_output_time = schedule.time_remap.to_output_time
    output_duration = to_output_time(interval.end.time) - to_output_time(interval.motion_start_time)
    # After duplicate removal, an interval can span several source gaps. The first one with controls applies.
    controls = (edit.gaps[index] for index in range(interval.start.index, interval.end.index) if index in edit.gaps)
    return KeyframeInterval(
        interval.start.get_pixels,
        interval.end.get_pixels,
        frame_count=max(MIN_FRAMES, math.ceil(output_duration * schedule.output_rate) + 1),
        motion_control=next(controls, MotionControl()),
        in_video=True,
        before=interval.before,
        after=interval.after,
        is_premultiplied=color_metadata.is_premultiplied,
    )


def _apply_protect_mask(sample: ExposureSample, image: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Copy the pixels inside `mask` from the start frame of the sample's interval."""
    if mask is None or sample.time == 0:
        return image
    start_image = convert_bit_depth(sample.interval.start.get_pixels(), image.dtype == np.uint16)
    return np.where(mask[..., None], start_image, image)
