"""The interface of a frame interpolation network: I_t = F(I_0, I_1, D_t, I_ref, D_ref) in Zhong et al. (2023)."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from framer.flow.compositing import Blend
from framer.flow.distance import Reference


class Backbone(nn.Module, ABC):
    """A network that predicts a `Blend` of two keyframes from a distance map. Images can have any size.

    Attributes:
        iterations: The default iteration count of iterative reference-based estimation. At 1, the network ignores
            its reference frame.
        midpoints_only: Whether the network can only predict distance 0.5. Without an initial flow, other distances
            then need recursive bisection.
    """

    iterations = 1
    midpoints_only = False

    def get_iteration_count(self, requested: int | None) -> int:
        """Return `requested` or the default, or 1 if the network takes no reference frame."""
        if self.iterations == 1:
            return 1
        return requested or self.iterations

    @abstractmethod
    def encode_pair(self, start: Tensor, end: Tensor) -> Any:
        """Do the work that all frames between two keyframes share.

        Args:
            start, end: RGB keyframes [B, 3, H, W] in [0, 1].

        Returns:
            The `pair` argument of `predict_flow`. Its type is private to the network.
        """

    @abstractmethod
    def predict_flow(
        self, pair: Any, distance: Tensor, reference: Reference, initial_flow: Tensor | None
    ) -> list[Blend]:
        """Predict the bilateral flows, blend weights and residual of one frame.

        Args:
            pair: The result of `encode_pair`.
            distance: The distance map D_t [B, 1, H, W] in [0, 1]. It is aligned with the new frame if there is an
                `initial_flow`, and otherwise with the start keyframe.
            reference: A known frame [B, 3, H, W] and its distance map [B, 1, H, W], both in [0, 1].
            initial_flow: Approximate flows [B, 4, H, W] in pixels, from the new frame to the start and to the end.

        Returns:
            Blends from coarse to fine. The last has size H x W. The others are for the training loss.
        """

    def estimate_from_hypotheses(self, pair: Any, distance: Tensor, reference: Reference, hypotheses: Tensor) -> Blend:
        """Predict the final blend of one pair (B = 1) from alternative initial flows `hypotheses` [N, 4, H, W].

        The default implementation uses only the first. The other arguments are those of `predict_flow`.
        """
        return self.predict_flow(pair, distance, reference, hypotheses[:1])[-1]

    def forward(
        self, start: Tensor, end: Tensor, distance: Tensor, reference: Reference, initial_flow: Tensor | None = None
    ) -> list[Blend]:
        """Run `encode_pair` and `predict_flow`, which document the arguments and the result."""
        return self.predict_flow(self.encode_pair(start, end), distance, reference, initial_flow)
