"""The interface of an interpolation model: a keyframe interval in, a function from time to frame out."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from framer.control.controls import MotionControl
from framer.media.alpha import premultiply_alpha
from framer.utils.options import ModelOptions

if TYPE_CHECKING:
    import torch

# Returns a uint8 or uint16 image [H, W, 3 or 4]. It is a function so that a video can convert its frames lazily.
KeyframeLoader = Callable[[], np.ndarray]


class ContextFrame(NamedTuple):
    """The keyframe before or after an interval, from which a model can estimate curved motion."""

    image: KeyframeLoader
    time_offset: float = 1  # its distance in time from the interval's nearer keyframe, in interval lengths


@dataclass(frozen=True, eq=False)
class KeyframeInterval:
    """Two consecutive keyframes, and everything else that a model needs to interpolate between them.

    Attributes:
        start, end: The keyframes at times 0 and 1. They have the same shape.
        frame_count: About how many evenly spaced frames will be requested, including both keyframes.
        motion_control: The user's trajectories and regions, with resolved masks.
        in_video: Whether the keyframes are video frames, so that the interval may be a scene cut.
        before, after: The adjacent keyframes, if any. The model must check that no scene cut lies in between.
        is_premultiplied: Whether RGBA keyframes have premultiplied alpha, as EXR does. The frames then have it too.
    """

    start: KeyframeLoader
    end: KeyframeLoader
    frame_count: int = 3
    motion_control: MotionControl = field(default_factory=MotionControl)
    in_video: bool = False
    before: ContextFrame | None = None
    after: ContextFrame | None = None
    is_premultiplied: bool = False

    def load_premultiplied(self, load_keyframe: KeyframeLoader) -> np.ndarray:
        """Load one of the keyframes or context frames, with premultiplied alpha if it has any."""
        return load_keyframe() if self.is_premultiplied else premultiply_alpha(load_keyframe())


@dataclass(frozen=True)
class IntervalRenderer:
    """A prepared interval.

    Attributes:
        render_frame: Maps a time in (0, 1) to a frame with the keyframes' shape and dtype. It may be called in any
            order and from any thread.
        motion_control: The control that is in effect, including any trajectories that autopilot estimated.
    """

    render_frame: Callable[[float], np.ndarray]
    motion_control: MotionControl


class InterpolationModel[Options: ModelOptions](ABC):
    """The base class of all models. `registry.py` lists the implementations.

    Attributes:
        supports_alpha: Whether the model accepts RGBA keyframes. Otherwise callers composite them over white.
        is_thread_safe: Whether several threads may call `prepare_interval` concurrently.
        options: The model's current options.
    """

    supports_alpha: ClassVar[bool] = False
    is_thread_safe: ClassVar[bool] = False
    options: Options

    @abstractmethod
    def prepare_interval(self, interval: KeyframeInterval) -> IntervalRenderer:
        """Do the computation that all frames of `interval` share, and return their renderer."""

    @abstractmethod
    def to(self, device: "torch.device") -> None:
        """Move the model to `device`, in place."""

    def with_sequence(self, intervals: Sequence[KeyframeInterval]) -> Self:
        """Return a model for rendering the consecutive `intervals` of one clip, which it may then sample jointly."""
        return self

    def with_device_output(self) -> Self:
        """Return a model that may leave RGB frames on its device. They are then integer tensors [H, W, 3]."""
        return self

    def with_options(self, **overrides: Any) -> Self:
        """Return a shallow copy that shares the weights. Overrides of other models' options are ignored."""
        model = copy.copy(self)
        model.options = self.options.from_dict(vars(self.options) | overrides)
        return model
