"""Synthetic motion blur: each output frame is the mean, in linear light, of interpolated samples over its exposure."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from framer.media.color import convert_bit_depth
from framer.media.color_metadata import ColorMetadata
from framer.media.linear_light import decode_linear, encode_linear
from framer.media.resizing import get_size
from framer.ops.arrays import compute_magnitude
from framer.perception.scene_cuts import is_scene_cut
from framer.retiming.schedule import FrameSchedule, SourceInterval
from framer.retiming.thumbnails import estimate_thumbnail_flow, make_thumbnail

SAMPLE_SPACING = 1.5  # pixels of motion between samples; a much larger spacing causes visible ghosting
MAX_SAMPLES_PER_INTERVAL = 24


class ExposureSample(NamedTuple):
    """One interpolated image that contributes to an output frame."""

    output_index: int
    interval: SourceInterval
    time: float  # the interpolation time in `interval`, in [0, 1]
    weight: float = 1
    is_before_cut: bool = False  # a scene cut separates this sample from the center of the exposure


def get_half_exposure(shutter_angle: float) -> float:
    """Return half of the exposure time in output frames, for a `shutter_angle` in degrees."""
    return shutter_angle / 720


def sample_exposure(schedule: FrameSchedule, output_index: int, shutter_angle: float) -> Iterator[ExposureSample]:
    """Yield the samples of an exposure centered on an output frame, up to the first scene cut after the center."""
    half_exposure = get_half_exposure(shutter_angle)
    start, center, close_time = (schedule.get_source_time(output_index + sign * half_exposure) for sign in (-1, 0, 1))
    while start < close_time:
        interval = schedule.advance_to(start)
        end = close_time if interval.is_last else min(close_time, interval.end.time)
        first_time, last_time = interval.normalize_time(start), interval.normalize_time(end)
        displacement = _estimate_max_displacement(interval)
        is_cut = displacement is None
        is_before_cut = is_cut and end <= center + 1e-9
        required_count = math.ceil((displacement or 0) * (last_time - first_time) / SAMPLE_SPACING)
        sample_count = min(max(1, required_count), MAX_SAMPLES_PER_INTERVAL)
        weight = float(end - start) / sample_count
        for time in first_time + (last_time - first_time) * (np.arange(sample_count) + 0.5) / sample_count:
            yield ExposureSample(output_index, interval, float(time), weight, is_before_cut)
        if is_cut and not is_before_cut:
            return
        start = end


def _estimate_max_displacement(interval: SourceInterval) -> float | None:
    """Return the 99.5th percentile of the flow magnitude in full-size pixels, or None at a scene cut."""
    start_image = interval.start.get_pixels()
    thumbnails = [make_thumbnail(image) for image in (start_image, interval.end.get_pixels())]
    if is_scene_cut(*thumbnails):
        return None
    flow = estimate_thumbnail_flow(*thumbnails)
    scale = np.float32(np.divide(get_size(start_image), get_size(flow)))
    return float(np.quantile(compute_magnitude(flow * scale), 0.995))


def integrate_exposure(
    samples: Iterable[tuple[ExposureSample, np.ndarray]], color_metadata: ColorMetadata
) -> np.ndarray:
    """Return the weighted mean of the samples' images, which are uint8 or uint16 [H, W, 3 or 4]."""
    weighted_sum: np.ndarray | np.float32 = np.float32(0)
    total_weight = 0.0
    for sample, image in samples:
        if sample.is_before_cut:  # discard the previous shot
            weighted_sum, total_weight = np.float32(0), 0.0
            continue
        weighted_sum = weighted_sum + np.float32(sample.weight) * decode_linear(image, color_metadata)
        total_weight += sample.weight
    mean = encode_linear(np.asarray(weighted_sum / np.float32(total_weight)), color_metadata)
    return convert_bit_depth(mean, image.dtype == np.uint16)
