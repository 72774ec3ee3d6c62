"""Detection of black bars around the picture. It reads only a few lines of each image."""

from collections.abc import Sequence

import cv2
import numpy as np

from framer.ops.arrays import to_rgb8

MAX_BAR_LEVEL = 32
MAX_FLAT_DIFFERENCE = 4  # the difference in 8-bit levels that compression noise causes in a bar
BAR_SAMPLES_PER_LINE = 64
MIN_BAR_THICKNESS = 2  # lines
MAX_BAR_ASYMMETRY = 2  # the difference in thickness between opposite bars, in lines
BAR_END_FRACTION = 0.3  # a bar ends at the first line with a smaller fraction of black pixels
MIN_BAR_EDGE_FRACTION = 0.9  # the fraction of black pixels required just inside that end


def measure_letterbox(images: Sequence[np.ndarray]) -> tuple[int, int]:
    """Return the height of the letterbox bars and the width of the pillarbox bars that all `images` [H, W, C] have."""
    height, width = images[0].shape[:2]
    column_step = max(1, width // BAR_SAMPLES_PER_LINE)
    row_step = max(1, height // BAR_SAMPLES_PER_LINE)
    bar_height = min(_measure_bar_thickness(_to_gray(image[:, ::column_step])) for image in images)
    bar_width = min(_measure_bar_thickness(_to_gray(image[::row_step]).T) for image in images)
    return bar_height, bar_width


def _measure_bar_thickness(lines: np.ndarray) -> int:
    """Return how many rows at both ends of the grayscale array `lines` form black bars, or 0."""
    black_level = np.median(lines[[0, -1]])
    black_fractions = (np.abs(lines - black_level) <= MAX_FLAT_DIFFERENCE).mean(1)
    leading = int(np.argmax(black_fractions < BAR_END_FRACTION))
    trailing = int(np.argmax(black_fractions[::-1] < BAR_END_FRACTION))
    thickness = min(leading, trailing)
    if black_level > MAX_BAR_LEVEL or thickness < MIN_BAR_THICKNESS or abs(leading - trailing) > MAX_BAR_ASYMMETRY:
        return 0
    # A bar ends abruptly along one line, unlike a dark sky or a black background.
    edge_fraction = min(black_fractions[thickness - 2], black_fractions[1 - thickness])
    return thickness if edge_fraction > MIN_BAR_EDGE_FRACTION else 0


def _to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(to_rgb8(np.ascontiguousarray(image)), cv2.COLOR_RGB2GRAY)
