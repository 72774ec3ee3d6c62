"""The classical estimate of a frame: both keyframes, splatted to it and blended without a network.

It is the `draft` model's input, and a backbone's on the classical path. Lengths are in pixels of the pair's work size.
"""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor

from framer.flow.classical.learned_matches import MATCH_CONFIDENCE
from framer.flow.classical.potts import select_by_label
from framer.flow.classical.splatting import DEPTH_EDGE_THRESHOLD, SplatResult
from framer.flow.compositing import Blend
from framer.ops.arrays import (
    KERNEL_3X3,
    apply_tent_filter,
    compute_block_mean,
    fill_push_pull,
    linear_step,
    scale_channels,
    to_rgb8,
    warp_array,
)
from framer.ops.tensors import to_tensor

EPSILON = 1e-3  # keeps blend weights positive, so that their ratio is defined
EXPOSURE_OFFSET = 4  # in 8-bit levels: keeps noise in dark areas from being measured as a change of exposure
INPAINTING_SIGMA = 1.2  # of the Gaussian blur of inpainted holes
SMOOTHING_WINDOW = 15  # over which uncertainty is averaged
LARGE_OBJECT_KERNEL = np.ones((13, 13), np.uint8)  # an opening with it removes small regions

# Each range is the argument of a `linear_step`: the effect is 0 at the first value and 1 at the second.
OCCLUSION_DEPTH_RANGE = (1.5, 3.0)  # the depth difference at which a pixel is behind another
RELATIVE_DEPTH_TOLERANCE = 0.3  # the end of that range grows by this fraction of the depth
SOFT_BLEND_RANGE = (0.25, 0.6)  # the local mean uncertainty at which blend weights are smoothed
UNEXPLAINED_RANGE = (0.3, 0.7)  # 1 - confidence, for a pixel that is neither matched nor occluded
DISAGREEMENT_RANGE = (0.1, 0.6)  # 1 - the product of both keyframes' confidences
UNEXPLAINED_FRACTION_RANGE = (0.05, 0.2)  # the local fraction of unexplained pixels


class DraftFrame:
    """The maps of one frame, as float32 arrays [h, w] or [h, w, C] that are computed on first use.

    Args:
        images: The two keyframes at the work size, uint8 or uint16.
        splats: The splatting result of each keyframe.
    """

    def __init__(self, images: Sequence[np.ndarray], splats: Sequence[SplatResult]) -> None:
        self.images = images
        self.splats = splats
        self.size = splats[0].valid_mask.shape[::-1]
        self.start_weight = _compute_start_weight(*splats)

    def resize_to_half(self, array: np.ndarray) -> np.ndarray:
        width, height = self.size
        half_size = (width + 1) // 2, (height + 1) // 2
        return cv2.resize(array, half_size, interpolation=cv2.INTER_AREA).astype(np.float32, copy=False)

    def to_blend(self) -> Blend:
        arrays = self.flows, self.start_weight, self.holes, self.inpainted, self.gain
        return make_inpainted_blend(*map(to_tensor, arrays))

    @cached_property
    def flows(self) -> np.ndarray:
        """[h, w, 4]: the backward flow of each keyframe's splat. At an occlusion, they belong to different objects."""
        return cv2.merge([splat.backward_flow for splat in self.splats])

    @cached_property
    def initial_flow(self) -> np.ndarray:
        """[h, w, 4]: the flows of the visible object to both keyframes, even to one in which it is occluded."""
        start, end = self.splats
        flows_from_start = cv2.merge([start.backward_flow, start.backward_flow + start.keyframe_flow])
        flows_from_end = cv2.merge([end.backward_flow + end.keyframe_flow, end.backward_flow])
        unoccluded_start_weight = (1 - start.distance_map + end.distance_map) / 2
        uses_end = self.start_weight < unoccluded_start_weight
        return select_by_label([flows_from_start, flows_from_end], uses_end.view(np.uint8))

    def make_zero_flow_hypothesis(self) -> np.ndarray:
        """Return an alternative to `initial_flow` [h, w, 4], for a subject that the camera tracks and flow has lost.

        Constrained pixels and large, confidently matched objects keep their displacement. If an object moves further
        than its own size, both keyframes show the background at its position in the new frame, and zero flow would win.
        """
        constrained_masks = [splat.constraint_mask & (splat.valid_mask > 0) for splat in self.splats]
        foreground_confidences = [
            splat.confidence * splat.valid_mask * (splat.depth > DEPTH_EDGE_THRESHOLD) for splat in self.splats
        ]
        confident_mask = (np.maximum(*foreground_confidences) >= MATCH_CONFIDENCE).view(np.uint8)
        large_object_mask = cv2.morphologyEx(confident_mask, cv2.MORPH_OPEN, LARGE_OBJECT_KERNEL)
        moving_mask = np.maximum(*constrained_masks).view(np.uint8) | large_object_mask
        flow_to_start, flow_to_end = self.initial_flow[..., :2], self.initial_flow[..., 2:]
        trajectory_offset = flow_to_start + scale_channels(flow_to_end - flow_to_start, self.distance)
        static_flows = cv2.merge([trajectory_offset, trajectory_offset])
        return select_by_label([static_flows, self.initial_flow], cv2.dilate(moving_mask, KERNEL_3X3))

    @cached_property
    def distance(self) -> np.ndarray:
        """The distance map, aligned with this frame."""
        start, end = self.splats
        return start.distance_map + (1 - self.start_weight) * (1 - end.distance_map - start.distance_map)

    @cached_property
    def warped(self) -> list[np.ndarray]:
        """Both keyframes warped to this frame, in their own dtype."""
        return [warp_array(image, splat.backward_flow) for image, splat in zip(self.images, self.splats, strict=True)]

    @cached_property
    def warped_rgb(self) -> list[np.ndarray]:
        """`warped` as RGB in [0, 255], at half size."""
        return [self.resize_to_half(to_rgb8(image)) for image in self.warped]

    @cached_property
    def confidences(self) -> list[np.ndarray]:
        """The confidence of each keyframe's splat, at half size."""
        return [self.resize_to_half(splat.confidence * splat.valid_mask) for splat in self.splats]

    @cached_property
    def valid_mask(self) -> np.ndarray:
        """1 where at least one keyframe shows the pixel."""
        return np.maximum(*(splat.valid_mask for splat in self.splats))

    @cached_property
    def holes(self) -> np.ndarray:
        """A soft mask of the pixels that neither keyframe shows. Warping would sample their occluder."""
        return 1 - cv2.blur(self.valid_mask, (3, 3))

    @cached_property
    def inpainted(self) -> np.ndarray:
        """A blurred frame [h, w, C] in [0, 1], with its holes inpainted."""
        start, end = map(self.resize_to_half, self.warped)
        frame = end + scale_channels(start - end, self.resize_to_half(self.start_weight))
        valid_mask = self.resize_to_half(cv2.erode(self.valid_mask, KERNEL_3X3))
        filled = fill_push_pull(frame, valid_mask.clip(1e-6))
        max_value = np.iinfo(self.images[0].dtype).max
        return cv2.resize(cv2.GaussianBlur(filled, (0, 0), INPAINTING_SIGMA) / max_value, self.size)

    @cached_property
    def gain(self) -> np.ndarray:
        """[h, w, 3]: the exposure correction that gives pixels from only one keyframe this frame's lighting."""
        joint_confidence = self.confidences[0] * self.confidences[1]
        start_mean, end_mean = (
            compute_block_mean(image, joint_confidence) + EXPOSURE_OFFSET for image in self.warped_rgb
        )
        exposure_change = end_mean / start_mean - 1
        expected_exposure = 1 + scale_channels(exposure_change, self.resize_to_half(self.distance))
        blended_exposure = 1 + scale_channels(exposure_change, self.resize_to_half(1 - self.start_weight))
        return cv2.resize(expected_exposure / blended_exposure, self.size)

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """At half size, in [0, 1]: where the keyframes disagree, and much of the neighborhood is unexplained.

        The second condition exempts the border of a pan, and the background that a well-matched object uncovers.
        """
        start_explained, end_explained = (
            np.maximum(splat.confidence, splat.occlusion_mask) * splat.valid_mask for splat in self.splats
        )
        explained = self.resize_to_half(end_explained + self.start_weight * (start_explained - end_explained))
        unexplained_fraction = apply_tent_filter(linear_step(1 - explained, *UNEXPLAINED_RANGE), SMOOTHING_WINDOW)
        disagreement = linear_step(1 - self.confidences[0] * self.confidences[1], *DISAGREEMENT_RANGE)
        disagreement = cv2.blur(cv2.dilate(disagreement, KERNEL_3X3), (5, 5))
        return disagreement * linear_step(unexplained_fraction, *UNEXPLAINED_FRACTION_RANGE)


def make_inpainted_blend(flows: Tensor, start_weight: Tensor, holes: Tensor, inpainted: Tensor, gain: Tensor) -> Blend:
    """Combine a `DraftFrame`'s maps of these names, as tensors [B, C, h, w].

    The blend weights apply the mean of `gain`. The residual fills the holes and applies the color part of `gain`.
    """
    if inpainted.shape[1] != 3:  # an exposure gain must not scale an alpha channel
        gain = torch.ones_like(start_weight)
    total_weight = (1 - holes) * gain.mean(1, keepdim=True)
    weights = torch.cat([start_weight, 1 - start_weight], dim=1) * total_weight
    return Blend(flows, weights, inpainted * (gain - total_weight))


def _compute_start_weight(start: SplatResult, end: SplatResult) -> np.ndarray:
    """Return the start keyframe's blend weight [h, w], in [0, 1]."""
    start_score = _compute_blend_score(start, end)
    end_score = _compute_blend_score(end, start)
    weight = start_score / (start_score + end_score)

    # Hard occlusion edges are correct only where the flow is. Elsewhere a soft blend has fewer artifacts.
    start_uncertainty, end_uncertainty = (
        (1 - np.maximum(splat.confidence, splat.occlusion_mask)) * splat.valid_mask for splat in (start, end)
    )
    uncertainty = (start_uncertainty + end_uncertainty) / np.maximum(start.valid_mask + end.valid_mask, 1)
    smoothing = linear_step(cv2.blur(uncertainty, (SMOOTHING_WINDOW, SMOOTHING_WINDOW)), *SOFT_BLEND_RANGE)
    return weight + smoothing * (apply_tent_filter(weight, SMOOTHING_WINDOW + 2) - weight)


def _compute_blend_score(splat: SplatResult, other: SplatResult) -> np.ndarray:
    """Return the unnormalized weight of `splat`: high near its keyframe, and about 0 in holes and behind `other`."""
    min_difference, max_difference = OCCLUSION_DEPTH_RANGE
    depth_difference = other.depth - splat.depth
    behind = linear_step(depth_difference, min_difference, max_difference + RELATIVE_DEPTH_TOLERANCE * other.depth)
    occlusion = behind * other.valid_mask * other.confidence
    feathered_mask = cv2.GaussianBlur(cv2.erode(splat.valid_mask, KERNEL_3X3), (0, 0), 1) * splat.valid_mask
    visibility = (feathered_mask + EPSILON) * (1 + EPSILON - occlusion)
    return (1 + EPSILON - splat.distance_map) * visibility
