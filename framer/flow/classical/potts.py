"""Per-pixel labeling by a contrast-sensitive Potts model, which favors few label changes, located at image edges."""

from collections.abc import Sequence

import cv2
import numpy as np

PAIRWISE_COST = 6.0  # the cost of a label change between neighbors of equal color
HALF_COST_CONTRAST = 12.0  # the difference in gray levels that halves PAIRWISE_COST
HORIZONTAL_MESSAGE_WEIGHT = 0.3  # the weight of the horizontal pass's messages in the vertical pass


def solve_potts(costs: Sequence[np.ndarray], image: np.ndarray) -> np.ndarray:
    """Approximately minimize the Potts energy by scanline dynamic programming.

    Each row is solved exactly by min-sum message passing. The messages are added to the unary costs, and each column is
    then solved in the same way.

    Args:
        costs: The unary cost of each of K labels, each float32 [H, W] and roughly in [0, 1].
        image: uint8 RGB [H, W, 3], whose edges reduce the pairwise cost.

    Returns:
        uint8 labels [H, W].
    """
    label_count = len(costs)
    labels = np.zeros(image.shape[:2], np.uint8)
    if label_count == 1:
        return labels
    transposed = np.stack([cv2.transpose(cost) for cost in costs], axis=1)  # [W, K, H]
    transposed += HORIZONTAL_MESSAGE_WEIGHT * _pass_messages(transposed, cv2.transpose(image))
    cost_volume = np.stack([cv2.transpose(transposed[:, label]) for label in range(label_count)], axis=1)  # [H, K, W]
    cost_volume += _pass_messages(cost_volume, image)

    min_cost = cost_volume[:, 0]
    for label in range(1, label_count):  # Several times faster than argmin over a short axis.
        labels[cost_volume[:, label] < min_cost] = label
        min_cost = np.minimum(min_cost, cost_volume[:, label])
    return labels


def solve_potts_half_resolution(costs: Sequence[np.ndarray], image: np.ndarray) -> np.ndarray:
    """Run `solve_potts` on a quarter of the pixels, and upsample the labels to [H, W]."""
    # Halving the resolution quarters areas and halves boundary lengths. The factor 2 restores their balance.
    labels = solve_potts([2 * cv2.pyrDown(cost) for cost in costs], cv2.pyrDown(image))
    return cv2.resize(labels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def select_by_label(arrays: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Return `result[p] = arrays[labels[p]][p]`, for `arrays` of one shape and `labels` [H, W]."""
    selected = arrays[0].copy()
    for label in range(1, len(arrays)):
        cv2.copyTo(arrays[label], (labels == label).view(np.uint8), selected)
    return selected


def _pass_messages(costs: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return the sum of the forward and backward min-sum messages along axis 0 of `costs` [length, K, scanlines]."""
    contrast = cv2.cvtColor(cv2.absdiff(image[1:], image[:-1]), cv2.COLOR_RGB2GRAY).astype(np.float32)
    pairwise_costs = PAIRWISE_COST / (1 + contrast / HALF_COST_CONTRAST)
    # The reversed scanlines are appended, so that one loop computes both directions.
    costs = np.concatenate([costs, costs[::-1]], axis=2)
    pairwise_costs = np.concatenate([pairwise_costs, pairwise_costs[::-1]], axis=1)
    messages = np.empty_like(costs)
    messages[0] = 0
    for belief, incoming, pairwise_cost, outgoing in zip(costs, messages, pairwise_costs, messages[1:], strict=False):
        belief += incoming
        belief -= np.minimum.reduce(belief)
        np.minimum(belief, pairwise_cost, out=outgoing)
    forward, backward = np.split(messages, 2, axis=2)
    return forward + backward[::-1]
