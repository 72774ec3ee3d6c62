"""The functions that give a pair's motion at each distance map: on the device, or from the classical analysis.

A distance map is float32 in [0, 1]: a scalar, or [h, w] on the start keyframe at `pair.analysis.work_size`.
"""

from collections.abc import Callable

import cv2
import numpy as np
import torch

from framer.flow.classical.splatting import DEPTH_EDGE_THRESHOLD
from framer.flow.compositing import Blend
from framer.flow.draft import DraftFrame
from framer.flow.motion.catmull_rom import compute_spline_offsets
from framer.flow.motion.pair import KeyframePair
from framer.flow.motion.splatting import SplattedMotion, splat_motion
from framer.ops.tensors import to_array, to_tensor

# In pixels of the work size.
CONSTRAINT_MARGIN_KERNEL = np.ones((13, 13), np.uint8)
CRACK_KERNEL = np.ones((9, 9), np.uint8)  # a hole that it does not fit in is a crack in a noisy flow


def make_motion_splatter(pair: KeyframePair) -> Callable[[np.ndarray], SplattedMotion]:
    """Return a function from a distance map to the motion there, on the device of `pair`."""
    field = pair.field
    if pair.analysis is not None:
        make_draft = make_draft_splatter(pair)
        return lambda distance: _upload_draft(make_draft(distance), pair)

    def splat_at_distance(uniform_distance: np.ndarray) -> SplattedMotion:
        distance = torch.full_like(field.confidence, float(uniform_distance))
        residuals = pair.tangent_residuals
        offset = torch.zeros_like(field.flow) if residuals is None else compute_spline_offsets(residuals, distance)
        return splat_motion(field, distance, offset)

    return splat_at_distance


def make_draft_splatter(pair: KeyframePair) -> Callable[[np.ndarray], DraftFrame]:
    """Return a function from a distance map to the draft that the classical analysis of `pair` gives."""
    analysis = pair.analysis
    assert analysis is not None
    if pair.tangent_residuals is None:
        return lambda distance: DraftFrame(analysis.work_images, analysis.splat(distance))
    residuals = pair.tangent_residuals.cpu()

    def compute_offsets(keyframe_index: int, distance: np.ndarray) -> np.ndarray:
        return to_array(compute_spline_offsets(residuals[keyframe_index, None], to_tensor(distance)))

    return lambda distance: DraftFrame(analysis.work_images, analysis.splat(distance, compute_offsets))


def _upload_draft(draft: DraftFrame, pair: KeyframePair) -> SplattedMotion:
    device = pair.field.flow.device
    covisible_mask = np.minimum(*(splat.valid_mask * ~splat.occlusion_mask for splat in draft.splats))
    is_constrained = np.logical_and(
        *(
            splat.constraint_mask & (splat.depth > DEPTH_EDGE_THRESHOLD) & (splat.confidence == 1)
            for splat in draft.splats
        )
    )
    constraint_mask = cv2.dilate(is_constrained.view(np.uint8), CONSTRAINT_MARGIN_KERNEL)
    arrays = [
        draft.initial_flow,
        draft.distance,
        draft.flows,
        draft.start_weight,
        covisible_mask,
        1 - draft.uncertainty,
    ]
    flows, distance, blend_flows, start_weight, covisible, exact = (to_tensor(array).to(device) for array in arrays)

    if not pair.is_controlled:
        flows = torch.cat([flows, to_tensor(draft.make_zero_flow_hypothesis()).to(device)])
    holes = None
    if pair.is_controlled and (hole_interiors := cv2.erode(draft.holes, CRACK_KERNEL)).any():
        holes = to_tensor(draft.holes * cv2.dilate(hole_interiors, CRACK_KERNEL, iterations=3)).to(device)
    blend = Blend.from_start_weight(blend_flows, start_weight)
    return SplattedMotion(flows, distance, blend, covisible, exact, to_tensor(constraint_mask).to(device), holes)
