"""The interface of a baseline network. `PrewarpedBackbone` adapts it to `Backbone`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from framer.flow.distance import Reference


class FlowPrediction(NamedTuple):
    """The output of one stage of a network, as tensors [B, C, h, w] of any size."""

    flows: Tensor  # 4 channels, in pixels of this size: from the new frame to the start, and to the end
    mask_logit: Tensor  # 1 channel: the logit of the start keyframe's blend weight
    residual: Tensor | None = None  # 3 channels: the color that is added to the blend


class BaselineNetwork(nn.Module, ABC):
    """A published network. Its input images are already padded and in its channel order.

    Args:
        uses_reference: Whether to build the [D,R] variant, which takes a reference frame.
        width: A multiplier on the released channel counts.
        channels: Overrides of `default_channels`.
    """

    size_multiple: ClassVar[int]  # the height and width of the inputs must be multiples of it
    zero_padding: ClassVar[bool] = False  # zeros at the right and bottom, instead of replicate padding on all sides
    bgr: ClassVar[bool] = True  # the channel order, instead of RGB
    midpoints_only: ClassVar[bool] = False  # the network has no distance input
    supports_reference: ClassVar[bool] = True  # the network has a [D,R] variant
    mask_ignores_distance: ClassVar[bool] = False  # the distance reaches the network only as a factor on its flows
    concurrency_limit: ClassVar[AbstractContextManager[Any]] = nullcontext()  # held while a frame is predicted
    default_channels: ClassVar[dict[str, int]] = {}  # the channel counts in which released variants differ

    key_mapping: ClassVar[dict[str, str]] = {}  # parts of the released tensor names -> ours
    ignored_keys: ClassVar[tuple[str, ...]] = ()  # parts of the names of released tensors that inference does not use

    def __init__(self, uses_reference: bool = False, width: float = 1, **channels: int) -> None:
        super().__init__()
        self.uses_reference = uses_reference
        self.width = width
        self.channels = self.default_channels | channels
        self.build_layers()

    @classmethod
    def detect_channels(cls, state_dict: Mapping[str, Tensor]) -> dict[str, int]:
        """Read the values of `default_channels` from a `state_dict` with our names. It may be another network's."""
        return {}

    @abstractmethod
    def build_layers(self) -> None:
        """Create the submodules."""

    @abstractmethod
    def encode_pair(self, start: Tensor, end: Tensor) -> Any:
        """Do the work that all frames between two keyframes [B, 3, H, W] in [0, 1] share."""

    @abstractmethod
    def decode_flow(self, pair: Any, distance: Tensor, reference: Reference | None) -> list[FlowPrediction]:
        """Predict one frame.

        Args:
            pair: The result of `encode_pair`.
            distance: The distance map [B, 1, H, W] in [0, 1]. A [T] network takes it as the time.
            reference: A frame [B, 3, H, W] and its distance map if `uses_reference`, or else None.

        Returns:
            Predictions from coarse to fine. The last has size H x W. The others are for the training loss.
        """

    def scale_width(self, released_channels: int, multiple: int = 1) -> int:
        """Return `released_channels` times `width`, rounded to a positive multiple of `multiple`."""
        return multiple * max(1, round(released_channels * self.width / multiple))
