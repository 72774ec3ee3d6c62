"""Photometric error, forward-backward consistency, and the flow estimate whose confidence they determine."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from framer.ops.arrays import (
    KERNEL_3X3,
    compute_channel_max,
    compute_forward_backward_error,
    compute_valid_mask_array,
    homography_to_flow,
    linear_step,
    warp_array,
)
from framer.perception.optical_flow import estimate_dense_flow

OUT_OF_FRAME_COST = 0.6  # higher than the cost of a match, lower than that of a mismatch
DEFORMATION_COST = 0.15  # per unit of Frobenius distance between a homography's linear part and the identity
MISMATCH_LEVELS = 30  # the photometric error that costs 1 in a flat region
MISMATCH_CONTRAST_SLOPE = 0.4  # the increase of MISMATCH_LEVELS per level of local contrast

# The (low, high) bounds of `linear_step`.
EDGE_CONTRAST_RANGE = (30, 90)  # levels
PHOTOMETRIC_COST_RANGE = (0.3, 0.6)  # the local mean cost over which confidence falls to 0
FORWARD_BACKWARD_ERROR_RANGE = (1.5, 5)  # the error in pixels over which confidence falls to 0


@dataclass(frozen=True)
class FlowEstimate:
    """The motion from one keyframe to the other, defined on the pixels of the first.

    Attributes:
        flow: float32 [H, W, 2], in pixels.
        camera_flow: float32 [H, W, 2], the flow of the homography that fits the most pixels.
        confidence: [H, W] in [0, 1], from photometric and forward-backward consistency.
        occlusion_mask: bool [H, W], true where the pixel is occluded or out of frame in the other keyframe.
        constraint_mask: bool [H, W], true where a drag, a small object match or a learned match sets the flow.
        is_morph: The keyframes have no true correspondence, so they are mesh-warped and cross-dissolved.
        silhouette: [H, W] in [0, 1], the foreground mask if the morph is of one object on a uniform background.
    """

    flow: np.ndarray
    camera_flow: np.ndarray
    confidence: np.ndarray
    occlusion_mask: np.ndarray
    constraint_mask: np.ndarray
    is_morph: bool = False
    silhouette: np.ndarray | None = None


class FlowCandidate(NamedTuple):
    """A flow hypothesis and its per-pixel cost."""

    flow: np.ndarray  # [H, W, 2]
    cost: np.ndarray  # [H, W], from 0 for equal colors at both ends of the flow to 1 for a clear mismatch


class DirectedPair:
    """A source image, the target image that it is matched to, and the rigid motions proposed for that direction.

    Attributes:
        source, target: uint8 RGB [H, W, 3].
        source_gray: uint8 [H, W].
        contrast: [H, W], the morphological gradient of `source` in levels.
        edge_strength: [H, W] in [0, 1].
        rigid_candidates: The proposed rigid motions, indexed by label. Label 0 is the camera motion.
        homographies: The 3x3 matrix of each rigid candidate.
        drag_anchors: For each rigid candidate that a drag supports, its label and the drag's point in `source`.
    """

    def __init__(self, source: np.ndarray, target: np.ndarray) -> None:
        self.source = source
        self.target = target
        self.source_gray = cv2.cvtColor(source, cv2.COLOR_RGB2GRAY)
        gradient = cv2.morphologyEx(source, cv2.MORPH_GRADIENT, KERNEL_3X3)
        self.contrast = compute_channel_max(gradient).astype(np.float32)
        self.edge_strength = linear_step(self.contrast, *EDGE_CONTRAST_RANGE)
        self.rigid_candidates: list[FlowCandidate] = []
        self.homographies: list[np.ndarray] = []
        self.drag_anchors: list[tuple[int, np.ndarray]] = []

    @property
    def camera_candidate(self) -> FlowCandidate:
        return self.rigid_candidates[0]

    def compute_photometric_cost(self, flow: np.ndarray) -> np.ndarray:
        """Return the truncated, contrast-normalized photometric error of `flow`, [H, W] in [0, 1]."""
        error = compute_channel_max(cv2.absdiff(self.source, warp_array(self.target, flow)))
        # At an edge, a subpixel misalignment causes a large error, so the tolerance grows with the contrast.
        tolerance = MISMATCH_LEVELS + MISMATCH_CONTRAST_SLOPE * self.contrast
        cost = np.minimum(error / tolerance, 1)
        cost[~compute_valid_mask_array(flow)] = OUT_OF_FRAME_COST
        return cost

    def add_rigid_candidate(self, homography: np.ndarray) -> None:
        flow = homography_to_flow(homography, self.source.shape)
        # A symmetric object also fits when it is rotated. The penalty breaks such ties in favor of a translation.
        deformation = float(np.linalg.norm(homography[:2, :2] - np.eye(2)))
        cost = self.compute_photometric_cost(flow) + DEFORMATION_COST * deformation
        self.rigid_candidates.append(FlowCandidate(flow, cost))
        self.homographies.append(homography)


DirectedPairs = tuple[DirectedPair, DirectedPair]  # start to end, and end to start


def make_directed_pairs(start: np.ndarray, end: np.ndarray) -> DirectedPairs:
    """Denoise two uint8 RGB keyframes and pair them in both directions."""
    start, end = (cv2.GaussianBlur(image, (3, 3), 0.6) for image in (start, end))
    return DirectedPair(start, end), DirectedPair(end, start)


def compute_confidence(candidate: FlowCandidate, reverse_flow: np.ndarray) -> np.ndarray:
    """Return [H, W] in [0, 1]: 1 where `candidate` has a low cost, agrees with `reverse_flow` and ends in the frame."""
    photometric_score = 1 - linear_step(cv2.blur(candidate.cost, (5, 5)), *PHOTOMETRIC_COST_RANGE)
    consistency_score = 1 - compute_inconsistency(candidate.flow, reverse_flow)
    return photometric_score * consistency_score * compute_valid_mask_array(candidate.flow)


def estimate_checked_flows(start: np.ndarray, end: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the dense flow [H, W, 2] and its confidence [H, W] in each direction between two uint8 RGB images."""
    pairs = make_directed_pairs(start, end)
    zero_flow = np.zeros((*start.shape[:2], 2), np.float32)
    flows = [estimate_dense_flow(pairs[index].source_gray, pairs[1 - index].source_gray, zero_flow) for index in (0, 1)]
    return [
        (flow, compute_confidence(FlowCandidate(flow, pair.compute_photometric_cost(flow)), reverse_flow))
        for pair, flow, reverse_flow in zip(pairs, flows, flows[::-1], strict=True)
    ]


def compute_inconsistency(flow: np.ndarray, reverse_flow: np.ndarray) -> np.ndarray:
    """Return the forward-backward error as a score [H, W], from 0 (consistent) to 1 (inconsistent)."""
    return linear_step(compute_forward_backward_error(flow, reverse_flow), *FORWARD_BACKWARD_ERROR_RANGE)
