"""The conditions of a diffusion clip that come from the user's controls: tracks, a draft, masks and a control video.

A clip consists of consecutive intervals, each with the same frame count. They share their keyframes.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from framer.control.controls import MotionControl
from framer.flow.classical.flow_tracks import add_region_trajectories
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.interpolators.interface import ContextFrame, InterpolationModel, KeyframeInterval
from framer.media.alpha import composite_on_white
from framer.media.resizing import ResizeTransform
from framer.media.source import VideoSource
from framer.ops.arrays import to_rgb8, warp_array
from framer.utils.errors import FramerError


def transform_intervals(
    intervals: Sequence[KeyframeInterval], transform: ResizeTransform, frame_count: int
) -> list[KeyframeInterval]:
    """Return `intervals` on the canvas of `transform`, with uint8 RGB keyframes and `frame_count` frames each."""
    keyframes = [intervals[0].start(), *(interval.end() for interval in intervals)]
    loaders = [partial(np.asarray, transform.transform_image(to_rgb8(keyframe))) for keyframe in keyframes]
    context_frames = [None, *map(ContextFrame, loaders), None]

    def transform_mask(mask: np.ndarray) -> np.ndarray:
        return transform.transform_image(np.dstack([255 * mask.astype(np.uint8)] * 3))[..., 0] > 127

    def transform_control(control: MotionControl) -> MotionControl:
        trajectories = [_transform_trajectory(trajectory, transform) for trajectory in control.trajectories]
        return MotionControl(
            trajectories, [replace(region, mask=transform_mask(region.mask)) for region in control.regions]
        )

    return [
        KeyframeInterval(
            loaders[index],
            loaders[index + 1],
            frame_count,
            transform_control(interval.motion_control),
            before=context_frames[index],
            after=context_frames[index + 3],
        )
        for index, interval in enumerate(intervals)
    ]


def _transform_trajectory(points: np.ndarray, transform: ResizeTransform) -> np.ndarray:
    """Transform `points` [K, ..., 2]. The first is clamped, because one on the border can land just outside."""
    points = transform.transform_points(points)
    points[0] = points[0].clip(-0.5, transform.canvas_size)
    return points


def sample_clip_tracks(
    intervals: Sequence[KeyframeInterval], frame_count: int, transform: ResizeTransform
) -> np.ndarray:
    """Return the tracks [T, N, 2] of all drags on the canvas, which are NaN outside their own interval.

    Tracks are a trained model's only motion control, so the regions' timing is converted to tracks too.
    """
    spacing = frame_count - 1
    all_tracks = []
    for index, interval in enumerate(intervals):
        control = interval.motion_control
        if control.regions:
            control = add_region_trajectories(interval.start(), interval.end(), control)
        tracks = _transform_trajectory(control.sample_tracks(np.linspace(0, 1, frame_count)), transform)
        padding = (index * spacing, (len(intervals) - 1 - index) * spacing)
        all_tracks.append(np.pad(tracks, (padding, (0, 0), (0, 0)), constant_values=np.nan))
    return np.concatenate(all_tracks, axis=1)


def render_draft(flow_model: InterpolationModel, intervals: Sequence[KeyframeInterval]) -> np.ndarray:
    """Return the clip uint8 [T, H, W, 3] that `flow_model` renders along the drags and regions."""
    frames = [intervals[0].start()]
    for interval in intervals:
        renderer = flow_model.prepare_interval(interval)
        frames += [*map(renderer.render_frame, np.linspace(0, 1, interval.frame_count)[1:-1]), interval.end()]
    return np.stack(frames)


def draw_object_masks(intervals: Sequence[KeyframeInterval]) -> np.ndarray:
    """Return bool [T, H, W]: where the dragged objects and the regions are in each frame of the draft."""
    masks = [np.zeros(intervals[0].start().shape[:2], bool)]
    for interval in intervals:
        first_mask, *later_masks = _track_objects(interval)
        masks[-1] = masks[-1] | first_mask
        masks += later_masks
    return np.stack(masks)


def _track_objects(interval: KeyframeInterval) -> Iterable[np.ndarray]:
    """Segment the controlled objects in the start keyframe by their motion, and yield their mask in each frame."""
    control = interval.motion_control
    if not (control.trajectories or control.regions):
        yield from np.zeros((interval.frame_count, *interval.start().shape[:2]), bool)
        return
    pair = PairAnalysis(interval.start(), interval.end(), control.trajectories)
    timed_masks = [(pair.refine_object_mask(region.mask), region.curve) for region in control.regions]
    start_mask = np.max([pair.layers[0].drag_weights.sum(0), *(mask for mask, _ in timed_masks)], axis=0)
    for time in np.linspace(0, 1, interval.frame_count):
        distance = np.full(start_mask.shape, time, np.float32)
        for mask, curve in timed_masks:
            distance[mask] = curve(time)
        start_splat, _ = pair.splat(distance)
        yield cv2.resize(warp_array(start_mask.astype(np.float32), start_splat.backward_flow), pair.size) > 0.5


def read_control_frames(path: str | os.PathLike[str], times: np.ndarray, transform: ResizeTransform) -> np.ndarray:
    """Return uint8 [T, H, W, 3] on the canvas: the video's nearest frames to `times` [T], from 0 to 1 over its length.

    A video with another aspect ratio than the keyframes is center-cropped.
    """
    source = VideoSource(Path(path).expanduser())
    indices = np.rint(times * (len(source.times) - 1)).astype(int).tolist()
    crop = ResizeTransform.from_cropping(source.size, transform.scaled_size)
    pad = ResizeTransform.from_padding(transform.scaled_size, transform.canvas_size)
    images = {}
    with closing(source.iter_frames(source.times[indices[0]])) as frames:
        for frame in frames:
            if frame.index > indices[-1]:
                break
            if frame.index in indices:
                images[frame.index] = pad.transform_image(
                    crop.transform_image(to_rgb8(composite_on_white(frame.get_pixels())))
                )
    if missing_indices := set(indices) - images.keys():
        raise FramerError(f"cannot decode frame {min(missing_indices)} of the control video {path}")
    return np.stack([images[index] for index in indices])
