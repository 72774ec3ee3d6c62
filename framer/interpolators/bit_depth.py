"""Support for streams that mix uint8 and uint16 frames."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from framer.interpolators.interface import (
    ContextFrame,
    InterpolationModel,
    IntervalRenderer,
    KeyframeInterval,
    KeyframeLoader,
)
from framer.media.color import convert_bit_depth


class BitDepthWrapper(InterpolationModel[Any]):
    """Wraps a model, and promotes all keyframes of an interval to uint16 if their dtypes differ."""

    def __init__(self, model: InterpolationModel) -> None:
        self.model = model
        self.options = model.options
        # These are class variables, which the type checker does not allow assigning through `self`.
        vars(self).update(supports_alpha=model.supports_alpha, is_thread_safe=model.is_thread_safe)

    def to(self, device: Any) -> None:
        self.model.to(device)

    def prepare_interval(self, interval: KeyframeInterval) -> IntervalRenderer:
        context_loaders = [context.image for context in (interval.before, interval.after) if context]
        dtypes = {load_keyframe().dtype for load_keyframe in (interval.start, interval.end, *context_loaders)}
        if len(dtypes) > 1:
            interval = replace(
                interval,
                start=_promote_keyframe(interval.start),
                end=_promote_keyframe(interval.end),
                before=_promote_context_frame(interval.before),
                after=_promote_context_frame(interval.after),
            )
        return self.model.prepare_interval(interval)


def _promote_keyframe(load_keyframe: KeyframeLoader) -> KeyframeLoader:
    return partial(np.asarray, convert_bit_depth(load_keyframe(), high_bit_depth=True))


def _promote_context_frame(context: ContextFrame | None) -> ContextFrame | None:
    return None if context is None else context._replace(image=_promote_keyframe(context.image))
