"""Feature matchers, which find point correspondences between two images."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

MATCHERS = ("sift", "dino")


class Matches(NamedTuple):
    """Point correspondences, sorted by descending confidence."""

    points: "np.ndarray"  # [M, 2, 2]: the (x, y) of each match in the start image and in the end image, in pixels
    confidence: "np.ndarray"  # [M] in [0, 1]

    @classmethod
    def make_empty(cls) -> "Matches":
        import numpy as np  # Deferred, because `framer --help` imports this module.

        return cls(np.empty((0, 2, 2)), np.empty(0))


Matcher = Callable[["np.ndarray", "np.ndarray"], Matches]
"""Matches two images.

Args:
    start, end: uint8 RGB [H, W, 3], of the same size.

Returns:
    Their `Matches`, which may be empty.
"""
