"""The reduction of a `MotionField` to the few values on which the host branches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from framer.flow.motion.field import Bounds, MotionField
from framer.flow.motion.lighting import is_lighting_change
from framer.flow.motion.splatting import BOUNDARY_GRADIENT
from framer.ops.filters import blur_tensor, compute_morphological_gradient
from framer.ops.tensors import compute_magnitude_tensor, compute_valid_mask_tensor

MAX_UNMATCHED_FRACTION = 0.35
# The sides of unmatched objects that justify a classical estimate, per image diagonal. A small one does between stills
# and under a fast pan, where it is likely beyond the network's range. Otherwise it is usually a blurred limb.
LARGE_OBJECT_WINDOW = 0.18
SMALL_OBJECT_WINDOW = 0.05
MIN_FAST_PAN = 0.04  # per image diagonal
MIN_OBJECT_CONFIDENCE = 0.1  # a window whose mean confidence is at most this contains an unmatched object
MIN_INEXACT_DENSITY = 0.2  # in a 5x5 window; isolated pixels are noise
BOUNDS_MARGIN = 5  # in pixels of the field


class MotionSummary(NamedTuple):
    """What the host must know about a `MotionField`."""

    lighting_changes: bool
    is_mostly_matched: bool
    has_unmatched_object: bool
    inexact_bounds: Bounds  # around everything that a backbone must refine, in both keyframes


def summarize_motion(field: MotionField, gain: Tensor, in_video: bool) -> MotionSummary:
    """Reduce the results of `build_motion_field`, with one transfer to the host."""
    is_unmatched = (1 - field.confidence) * compute_valid_mask_tensor(field.camera_flow)
    diagonal = math.hypot(*field.shape)

    def has_object_of_size(window: float) -> Tensor:
        radius = round(window * diagonal / 2)
        padded = functional.pad(is_unmatched, [radius] * 4)  # a strip at the border is no object
        return blur_tensor(padded, 2 * radius + 1).max() >= 1 - MIN_OBJECT_CONFIDENCE

    has_unmatched_object = has_object_of_size(SMALL_OBJECT_WINDOW)
    if in_video:
        is_fast_pan = compute_magnitude_tensor(field.camera_flow).mean() > MIN_FAST_PAN * diagonal
        has_unmatched_object &= is_fast_pan | has_object_of_size(LARGE_OBJECT_WINDOW)
    flags = [is_lighting_change(gain), is_unmatched.mean() < MAX_UNMATCHED_FRACTION, has_unmatched_object]
    *flag_values, top, bottom, left, right = torch.cat([torch.stack(flags), _find_inexact_bounds(field)]).tolist()
    lighting_changes, is_mostly_matched, has_object = map(bool, flag_values)
    return MotionSummary(lighting_changes, is_mostly_matched, has_object, Bounds(top, bottom, left, right))


def _find_inexact_bounds(field: MotionField) -> Tensor:
    """Return the four values of the `Bounds` of the motion boundaries and the inexact flow, with a margin."""
    is_boundary = compute_morphological_gradient(field.flow).amax(1, keepdim=True) > BOUNDARY_GRADIENT
    is_inexact = blur_tensor(torch.maximum(1 - field.exact_mask, is_boundary), 5) > MIN_INEXACT_DENSITY
    bounds = []
    for is_in_line, axis in ((is_inexact.any((0, 1, 3)), 1), (is_inexact.any((0, 1, 2)), 0)):
        length = len(is_in_line)
        positions = torch.arange(length, device=is_in_line.device)
        last = (positions * is_in_line).amax()
        first = torch.where(is_in_line, positions, last).amin()
        margin = BOUNDS_MARGIN + field.camera_flow[:, axis].abs().amax()
        bounds += [(first - margin) / length, (last + 1 + margin) / length]
    return torch.stack(bounds).clamp(0, 1)
