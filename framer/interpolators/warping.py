"""The base class of the models that warp the keyframes' pixels: `draft` and all backbones."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from framer.control.controls import MotionControl
from framer.flow.compositing import Blend
from framer.flow.morph import compute_morph_blend
from framer.flow.motion.catmull_rom import ContextFlow
from framer.flow.motion.pair import KeyframePair
from framer.flow.settings import MotionOptions
from framer.flow.synthesis import synthesize_frame
from framer.interpolators.interface import (
    ContextFrame,
    InterpolationModel,
    IntervalRenderer,
    KeyframeInterval,
    KeyframeLoader,
)
from framer.interpolators.pair_cache import PairCache
from framer.interpolators.scene_cuts import is_cut_between
from framer.media.alpha import unpremultiply_alpha
from framer.ops.tensors import copy_masked, download_image
from framer.utils.devices import guard_backbone_inference

MAX_OBJECT_AREA = 0.5  # a region that covers a larger fraction of the frame is the background

DistanceRenderer = Callable[[np.ndarray], Tensor]


class WarpingModel[Options: MotionOptions](InterpolationModel[Options]):
    """Estimates the motion once per interval, and converts each requested time to a distance map.

    Motion is linear and has constant speed, unless drags, regions or the context frames specify otherwise.
    """

    supports_alpha = True
    is_thread_safe = True
    device = torch.device("cpu")
    downloads_frames = True

    def __init__(self) -> None:
        self.pair_cache = PairCache[KeyframePair]()

    @abstractmethod
    def analyze_pair(
        self, start: KeyframeLoader, end: KeyframeLoader, interval: KeyframeInterval, control: MotionControl
    ) -> KeyframePair:
        """Estimate the motion from `start` to `end`, which are the keyframes of `interval` or of an adjacent one.

        If `control` has drags or regions, the result must have a classical `analysis`.
        """

    @abstractmethod
    def make_renderer(self, pair: KeyframePair) -> DistanceRenderer:
        """Do the computation that all frames of `pair` share.

        Returns:
            A function from a distance map to a full-resolution integer image with premultiplied alpha. The distance
            map is float32 in [0, 1]: a scalar, or [h, w] on the start keyframe at `pair.analysis.work_size`.
        """

    def with_options(self, **overrides: Any) -> Self:
        model = super().with_options(**overrides)
        model.pair_cache = PairCache()  # the analysis depends on the options
        return model

    def with_device_output(self) -> Self:
        model = copy.copy(self)
        model.downloads_frames = False
        return model

    def guard_device(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return the context for all tensor code. Whatever runs outside it needs the host's CPU."""
        return guard_backbone_inference(device)

    @torch.inference_mode()
    def prepare_interval(self, interval: KeyframeInterval) -> IntervalRenderer:
        previous_pair, pair, next_pair = self.analyze_adjacent_pairs(interval)
        original_images = [keyframe.image for keyframe in pair.keyframes]
        device = original_images[0].device
        regions = interval.motion_control.regions
        with self.guard_device(device):
            overlay_masks = pair.find_overlay_masks(previous_pair, next_pair) if interval.in_video else None
            if overlay_masks is not None:
                pair = pair.remove_overlays(overlay_masks)
            before = _get_context_flow(previous_pair, 1, interval.before)
            pair = pair.fit_splines(before, _get_context_flow(next_pair, 0, interval.after))
            objects = [region for region in regions if region.mask.mean() < MAX_OBJECT_AREA]
            object_masks = [torch.tensor(region.mask, device=device)[None, None] for region in objects]
            timed_masks = []
            if regions:
                assert pair.analysis is not None
                timed_masks = [(pair.analysis.refine_object_mask(region.mask), region.curve) for region in regions]
                front_masks = [mask for mask, _ in timed_masks if mask.mean() < MAX_OBJECT_AREA]
                pair = replace(pair, analysis=pair.analysis.move_to_front(front_masks))
            render_at_distance = partial(_render_morph, pair) if pair.is_morph else self.make_renderer(pair)

        @torch.inference_mode()
        def render_frame(time: float) -> Any:
            # Distance indexing: D_t = t, except in regions with their own timing curve.
            distance = np.array(time, np.float32)
            for mask, curve in timed_masks:
                distance = np.where(mask, np.float32(curve(time)), distance)
            with self.guard_device(device):
                frame = render_at_distance(distance)
                for region, object_mask in zip(objects, object_masks, strict=True):
                    if region.curve(time) == 0:  # the object waits, in front of everything else
                        frame = copy_masked(original_images[0], object_mask, frame)
                if overlay_masks is not None:  # static overlays, such as subtitles, come from the nearer keyframe
                    nearer_index = int(time > 0.5)
                    frame = copy_masked(original_images[nearer_index], overlay_masks[nearer_index, None], frame)
                if not self.downloads_frames and frame.shape[1] == 3:
                    return frame[0].permute(1, 2, 0)
                image = download_image(frame)
            return image if interval.is_premultiplied else unpremultiply_alpha(image)

        return IntervalRenderer(render_frame, interval.motion_control)

    def analyze_adjacent_pairs(
        self, interval: KeyframeInterval
    ) -> tuple[KeyframePair | None, KeyframePair, KeyframePair | None]:
        """Return the analyses of the previous, current and next pair. An adjacent scene cut or morph gives None."""
        analyze_uncontrolled_pair = partial(self.analyze_pair, interval=interval, control=MotionControl())

        def analyze_context_pair(start: KeyframeLoader, end: KeyframeLoader) -> KeyframePair | None:
            if is_cut_between(start, end):
                return None
            pair = self.pair_cache.get(start, end, analyze_uncontrolled_pair)
            return None if pair.is_morph else pair

        # The latest pair comes first, because other threads are already analyzing the earlier ones.
        next_pair = analyze_context_pair(interval.end, interval.after.image) if interval.after else None
        control = interval.motion_control
        if len(control.trajectories) or control.regions:
            pair = self.analyze_pair(interval.start, interval.end, interval, control)
        else:
            pair = self.pair_cache.get(interval.start, interval.end, analyze_uncontrolled_pair)
        previous_pair = analyze_context_pair(interval.before.image, interval.start) if interval.before else None
        return previous_pair, pair, next_pair


def _get_context_flow(
    adjacent_pair: KeyframePair | None, keyframe_index: int, context: ContextFrame | None
) -> ContextFlow | None:
    """Return the flow to `context` from the shared keyframe, which has `keyframe_index` in `adjacent_pair`."""
    if adjacent_pair is None or context is None:
        return None
    field = adjacent_pair.field
    return ContextFlow(field.flow[keyframe_index, None], field.confidence[keyframe_index, None], context.time_offset)


def _render_morph(pair: KeyframePair, distance: np.ndarray) -> Tensor:
    assert pair.analysis is not None
    resized = pair.keyframes[0].resized
    blend = Blend(*(tensor.to(resized.device) for tensor in compute_morph_blend(pair.analysis, distance)))
    return synthesize_frame(pair, blend.resize(resized.shape[2:]))
