"""Fusion of rigid motions with dense optical flow, and occlusion handling.

Dense flow misses large displacements and blurs motion boundaries. Rigid motions, from feature matches and drags, have
neither fault but cannot represent deformation. So the rigid motions initialize the dense flow, and a Potts model then
selects the best candidate at each pixel.
"""

import cv2
import numpy as np

from framer.flow.classical.consistency import (
    DirectedPair,
    DirectedPairs,
    FlowCandidate,
    FlowEstimate,
    compute_inconsistency,
)
from framer.flow.classical.potts import select_by_label, solve_potts, solve_potts_half_resolution
from framer.flow.classical.rigid_motion import compute_drag_tolerance, estimate_drag_translation, transform_points
from framer.ops.arrays import (
    KERNEL_3X3,
    compute_magnitude,
    compute_valid_mask_array,
    fill_push_pull,
    linear_step,
    make_gaussian_weights,
    sample_nearest,
    warp_array,
)
from framer.utils.concurrency import map_both_keyframes

DRAG_SUPPORT_RADIUS = 0.15  # the range in which a drag favors its motion, as a fraction of the image diagonal
MAX_RIGID_CANDIDATES = 24  # each takes a pass over the image; `apply_track_constraints` satisfies the remaining drags
DRAG_INLIER_ERROR = 1.5  # the endpoint error, in pixels, below which a drag supports an existing rigid motion
DRAG_DUPLICATE_ERROR = 0.25  # the endpoint error, in pixels, up to which a drag adds no new candidate

# Terms added to the photometric cost, which is in [0, 1].
INITIALIZATION_RIGID_PENALTY = 0.04  # for a rigid motion other than the camera's, in `make_initial_flow`
FUSION_RIGID_PENALTY = 0.15  # the same in `fuse_flows`
DENSE_FLOW_PENALTY = 0.01
INCONSISTENCY_PENALTY = 0.1  # for dense flow that fails the forward-backward check
REPETITION_PENALTY = 0.2  # at edges, for a flow that deviates from the camera's by REPETITION_OFFSET_RANGE
REPETITION_OFFSET_RANGE = (2, 4)  # pixels
DRAG_TEXTURE_BONUS = 0.3  # subtracted for a dragged motion that fits where the contrast reaches TEXTURE_CONTRAST
TEXTURE_CONTRAST = 30  # levels

MAX_MATCH_COST = 0.5  # the mean cost in MATCH_WINDOW below which dense flow confirms a drag
MATCH_WINDOW = (9, 9)
CONSTRAINED_COST_SCALE = 0.4  # scales the cost of the pixels that follow a drag

BACKGROUND_COST_RANGE = (0.1, 0.3)  # the cost over which the background flow stops fitting a pixel
BACKGROUND_PARALLAX = 4  # the deviation from the camera flow, in pixels, at which a pixel's background weight is 1/e
BACKGROUND_SWITCH_THRESHOLD = 0.6  # of (1 - confidence) * (evidence for the background)


def propose_rigid_motions(pairs: DirectedPairs, homographies: list[np.ndarray], camera_only: bool = False) -> None:
    """Add the identity and `homographies` to both directions as candidates, with the camera motion first.

    The camera motion is the candidate with the lowest mean cost, since the one with the most matches may belong to a
    foreground object. `camera_only` keeps only the camera motion and the identity.
    """
    for homography in [np.eye(3), *homographies]:
        _add_bidirectional_candidate(pairs, homography)
    mean_costs = [
        forward.cost.mean() + backward.cost.mean()
        for forward, backward in zip(pairs[0].rigid_candidates, pairs[1].rigid_candidates, strict=True)
    ]
    camera_label = int(np.argmin(mean_costs))
    kept_labels = range(1 if camera_only else len(mean_costs))
    order = [camera_label, *(label for label in kept_labels if label != camera_label)]
    for pair in pairs:
        pair.rigid_candidates = [pair.rigid_candidates[label] for label in order]
        pair.homographies = [pair.homographies[label] for label in order]


def propose_drag_motions(pairs: DirectedPairs, drags: np.ndarray) -> None:
    """Anchor each of `drags` [N, 2, 2] to the rigid motions that agree with it, adding its translation if it is new."""
    forward, backward = pairs
    for source, drawn_target in drags:
        translation = estimate_drag_translation(forward.source_gray, backward.source_gray, source, drawn_target)
        target = transform_points(source, translation)
        errors = [compute_magnitude(transform_points(source, matrix) - target) for matrix in forward.homographies]
        if errors[0] < DRAG_INLIER_ERROR:  # The drag follows the camera motion.
            continue
        # An existing motion that agrees may also describe the object's rotation, which a drag does not.
        labels = [label for label, error in enumerate(errors) if error < DRAG_INLIER_ERROR]
        if len(errors) < MAX_RIGID_CANDIDATES and min(errors) > DRAG_DUPLICATE_ERROR:
            labels.append(len(errors))
            _add_bidirectional_candidate(pairs, translation)
        forward.drag_anchors += [(label, source) for label in labels]
        backward.drag_anchors += [(label, target) for label in labels]


def make_initial_flow(pair: DirectedPair) -> np.ndarray:
    """Return a piecewise rigid flow [H, W, 2] to initialize dense flow, which starts at a coarse scale."""
    costs = _compute_rigid_costs(pair, INITIALIZATION_RIGID_PENALTY)
    labels = solve_potts_half_resolution(costs, pair.source)
    return select_by_label([candidate.flow for candidate in pair.rigid_candidates], labels)


def fuse_flows(
    pair: DirectedPair, dense_flow: np.ndarray, reverse_flow: np.ndarray, half_resolution: bool
) -> tuple[FlowCandidate, np.ndarray]:
    """Select a rigid motion or the dense flow at each pixel.

    Args:
        pair: The images and the rigid candidates.
        dense_flow, reverse_flow: [H, W, 2], the dense flows from the source to the target and back.
        half_resolution: Solve the Potts model at half resolution.

    Returns:
        The fused flow with its cost, and a bool mask [H, W] of the pixels that follow a drag.
    """
    photometric_cost = pair.compute_photometric_cost(dense_flow)
    # Dense flow can always overfit slightly. It loses ties, so that static regions remain exactly static.
    dense_cost = (
        photometric_cost
        + DENSE_FLOW_PENALTY
        + INCONSISTENCY_PENALTY * compute_inconsistency(dense_flow, reverse_flow) * (1 - photometric_cost)
        + _compute_repetition_penalty(pair, dense_flow)
    )
    rigid_costs = _compute_rigid_costs(pair, FUSION_RIGID_PENALTY, FlowCandidate(dense_flow, dense_cost))
    solve = solve_potts_half_resolution if half_resolution else solve_potts
    labels = solve([*rigid_costs, dense_cost], pair.source)

    candidates = [*pair.rigid_candidates, FlowCandidate(dense_flow, photometric_cost)]
    flow = select_by_label([candidate.flow for candidate in candidates], labels)
    cost = select_by_label([candidate.cost for candidate in candidates], labels)
    constraint_mask = np.isin(labels, [label for label, _ in pair.drag_anchors])
    cost[constraint_mask] *= CONSTRAINED_COST_SCALE  # A drag asserts a match even if the colors differ.
    return FlowCandidate(flow, cost), constraint_mask


def fill_occluded_flow(
    pair: DirectedPair,
    flow: np.ndarray,
    confidence: np.ndarray,
    reverse_flow: np.ndarray,
    reverse_confidence: np.ndarray,
    constraint_mask: np.ndarray,
) -> FlowEstimate:
    """Assign the background flow to low-confidence pixels, if it fits them or implies that they are occluded.

    `flow` [H, W, 2], `confidence` [H, W] and `constraint_mask` [H, W] are defined on the source image of `pair`;
    `reverse_flow` and `reverse_confidence` on its target image.
    """
    camera_flow = pair.camera_candidate.flow
    relative_flow = flow - camera_flow
    background_weight = confidence * np.exp(-compute_magnitude(relative_flow) / BACKGROUND_PARALLAX)
    # Flow is inaccurate next to unmatched pixels, so the background is extrapolated from further away.
    background_weight = cv2.erode(background_weight, KERNEL_3X3, iterations=3)
    background_flow = camera_flow + fill_push_pull(relative_flow, background_weight)
    background_cost = cv2.blur(pair.compute_photometric_cost(background_flow), (3, 3))
    background_fit = 1 - linear_step(background_cost, *BACKGROUND_COST_RANGE)

    # A background pixel is occluded if it ends on a confident pixel that maps elsewhere, or outside the frame.
    target_confidence = warp_array(reverse_confidence, background_flow, cv2.INTER_NEAREST)
    occlusion_score = cv2.dilate(target_confidence * compute_inconsistency(background_flow, reverse_flow), KERNEL_3X3)
    occlusion_score[~compute_valid_mask_array(background_flow)] = 1

    switch_score = (1 - confidence) * np.maximum(occlusion_score, background_fit)
    use_background = cv2.medianBlur((switch_score > BACKGROUND_SWITCH_THRESHOLD).view(np.uint8), 5)
    occlusion_mask = (use_background > 0) & (occlusion_score > 0.5)
    return FlowEstimate(
        flow=select_by_label([flow, background_flow], use_background),
        camera_flow=camera_flow,
        confidence=np.where(use_background, background_fit * ~occlusion_mask, confidence),
        occlusion_mask=occlusion_mask,
        constraint_mask=constraint_mask & (use_background == 0),
    )


def _add_bidirectional_candidate(pairs: DirectedPairs, homography: np.ndarray) -> None:
    map_both_keyframes(
        lambda index: pairs[index].add_rigid_candidate(np.linalg.inv(homography) if index else homography)
    )


def _compute_rigid_costs(pair: DirectedPair, penalty: float, dense: FlowCandidate | None = None) -> list[np.ndarray]:
    """Return each rigid candidate's unary cost. All but the camera's include `penalty`, except near their drags."""
    costs = [pair.camera_candidate.cost]
    for candidate in pair.rigid_candidates[1:]:
        costs.append(candidate.cost + penalty + _compute_repetition_penalty(pair, candidate.flow))

    for label, point in pair.drag_anchors:
        flow, cost = pair.rigid_candidates[label]
        # A drag breaks the tie between identical objects: a good fit in a textured region gets a bonus.
        dragged_cost = cost - DRAG_TEXTURE_BONUS * linear_step(pair.contrast, 0, TEXTURE_CONTRAST) * (1 - cost)
        # A drag may also connect objects that differ in appearance. Dense flow then misses it, and the cost is halved.
        if dense is None or not _confirms_drag(dense, point, sample_nearest(flow, point)):
            dragged_cost -= cost / 2
        drag_weight = make_gaussian_weights(point, cost.shape, DRAG_SUPPORT_RADIUS * np.hypot(*cost.shape))
        costs[label] = costs[label] + drag_weight * np.minimum(dragged_cost - costs[label], 0)
    return costs


def _compute_repetition_penalty(pair: DirectedPair, flow: np.ndarray) -> np.ndarray:
    """Bias edges toward the camera motion.

    A repetitive pattern, such as a fence, fits at any multiple of its period, and best at one that is a whole number of
    pixels.
    """
    camera_offset = compute_magnitude(flow - pair.camera_candidate.flow)
    return REPETITION_PENALTY * pair.edge_strength * linear_step(camera_offset, *REPETITION_OFFSET_RANGE)


def _confirms_drag(candidate: FlowCandidate, point: np.ndarray, displacement: np.ndarray) -> bool:
    """Return whether `candidate` moves `point` by about `displacement`, at a low cost."""
    shape = candidate.cost.shape
    local_cost = cv2.getRectSubPix(candidate.cost, MATCH_WINDOW, point.clip(0, shape[::-1]).tolist())
    endpoint_error = compute_magnitude(sample_nearest(candidate.flow, point) - displacement)
    return bool(endpoint_error <= compute_drag_tolerance(shape) and local_cost.mean() < MAX_MATCH_COST)
