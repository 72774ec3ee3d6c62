"""Forward warping (splatting) of a keyframe's motion to an intermediate frame, with a z-buffer for occlusions."""

import copy
from dataclasses import replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from framer.flow.classical.consistency import FlowEstimate
from framer.flow.classical.track_constraints import compute_drag_weights
from framer.ops.arrays import (
    KERNEL_3X3,
    compute_flow_endpoints,
    compute_magnitude,
    compute_valid_mask_array,
    fill_push_pull,
    scale_channels,
)

DEPTH_EDGE_THRESHOLD = 3.0  # a larger step in pseudo-depth is an object boundary
FRONT_DEPTH = 2000  # above that of any motion at the work size
DEPTH_QUANTIZATION = 16  # sort keys per unit of pseudo-depth


class SplatResult(NamedTuple):
    """One keyframe splatted to an intermediate frame.

    Each array is defined on the pixels of that frame, and describes the keyframe pixel that won the z-buffer test.
    """

    backward_flow: np.ndarray  # [H, W, 2], from the intermediate frame to this keyframe; push-pull filled in holes
    keyframe_flow: np.ndarray  # [H, W, 2], from this keyframe to the other; push-pull filled in holes
    valid_mask: np.ndarray  # float32 [H, W], 0 in holes and 1 elsewhere
    depth: np.ndarray  # [H, W], see `MotionLayer.depth`
    confidence: np.ndarray  # [H, W], see `FlowEstimate` for this and the two masks
    occlusion_mask: np.ndarray
    constraint_mask: np.ndarray
    distance_map: np.ndarray  # [H, W] in [0, 1], measured from this keyframe


class MotionLayer:
    """A keyframe's flow estimate, prepared for splatting.

    Attributes:
        estimate: The flow estimate, with each foreground object dilated by one pixel.
        depth: [H, W], a pseudo-depth in which larger is nearer. It is 0 for occluded pixels, 1 for the background, and
            grows with confident motion relative to the camera.
        depth_order: The flat pixel indices, from far to near.
        drag_points: [N, 2], the position of each drag in this keyframe.
        drag_weights: [N, H, W], from `compute_drag_weights`.
    """

    def __init__(self, estimate: FlowEstimate, drag_points: np.ndarray) -> None:
        # Two images do not determine the depth order, but what moves against the background is usually nearer.
        relative_speed = compute_magnitude(estimate.flow - estimate.camera_flow)
        depth = (relative_speed * estimate.confidence + 1) * ~estimate.occlusion_mask
        # Antialiased boundary pixels move with the foreground. Otherwise they would remain as a ghost contour.
        source_indices = _dilate_foreground(depth)
        self.estimate = replace(
            estimate,
            flow=_gather_flow(estimate.flow, source_indices),
            confidence=estimate.confidence.take(source_indices),
            occlusion_mask=estimate.occlusion_mask.take(source_indices),
        )
        self.depth = depth.take(source_indices)
        self.depth_order = _sort_by_depth(self.depth)
        self.drag_points = drag_points
        self.drag_weights = compute_drag_weights(self.estimate, drag_points)

    def move_to_front(self, mask: np.ndarray) -> Self:
        """Return a copy in which the pixels of the bool `mask` [H, W] are nearer than all others."""
        layer = copy.copy(self)
        layer.depth = np.where(mask, FRONT_DEPTH, self.depth)
        layer.depth_order = _sort_by_depth(layer.depth)
        layer.estimate = replace(self.estimate, confidence=np.maximum(self.estimate.confidence, mask))
        return layer

    def splat(
        self, distance_map: np.ndarray, drag_offsets: np.ndarray, spline_offsets: np.ndarray | None = None
    ) -> SplatResult:
        """Move each pixel along its trajectory, and keep the nearest one at each destination.

        Args:
            distance_map: [H, W] in [0, 1], the fraction of its flow by which each pixel moves.
            drag_offsets: [N, 2], each drag's offset from its linear trajectory, in pixels.
            spline_offsets: [H, W, 2], each pixel's offset from its linear trajectory. Drags override it.
        """
        displacement = scale_channels(self.estimate.flow, distance_map)
        if spline_offsets is not None:
            displacement += scale_channels(spline_offsets, 1 - self.drag_weights.sum(0))
        if len(drag_offsets):
            displacement += np.tensordot(self.drag_weights, drag_offsets.astype(np.float32), (0, 0))

        z_buffer = self._render_z_buffer(displacement)
        source_indices = self.depth_order.take(z_buffer.astype(np.intp) - 1)
        valid_mask = (z_buffer > 0).astype(np.float32)
        backward_flow = -_gather_flow(displacement, source_indices)
        keyframe_flow = _gather_flow(self.estimate.flow, source_indices)
        filled_flows = fill_push_pull(cv2.merge([backward_flow, keyframe_flow]), valid_mask)
        backward_flow, keyframe_flow = np.dsplit(filled_flows, 2)
        backward_flow = np.ascontiguousarray(backward_flow)
        splatted_distance = distance_map.take(source_indices)

        if self.estimate.is_morph:  # A mesh warp has no holes and no depth order.
            ones = np.ones_like(valid_mask)
            return SplatResult(
                backward_flow=cv2.GaussianBlur(backward_flow, (0, 0), 1),
                keyframe_flow=keyframe_flow,
                valid_mask=ones,
                depth=ones,
                confidence=ones,
                occlusion_mask=np.zeros(ones.shape, bool),
                constraint_mask=np.ones(ones.shape, bool),
                distance_map=fill_push_pull(splatted_distance[..., None], valid_mask)[..., 0],
            )
        return SplatResult(
            backward_flow=backward_flow,
            keyframe_flow=keyframe_flow,
            valid_mask=valid_mask * compute_valid_mask_array(backward_flow),
            depth=self.depth.take(source_indices),
            confidence=self.estimate.confidence.take(source_indices),
            occlusion_mask=self.estimate.occlusion_mask.take(source_indices),
            constraint_mask=self.estimate.constraint_mask.take(source_indices),
            distance_map=splatted_distance,
        )

    def _render_z_buffer(self, displacement: np.ndarray) -> np.ndarray:
        """Return float32 [H, W]: the 1-based rank in `depth_order` of the nearest pixel splatted there, or 0."""
        height, width = self.depth.shape
        # A border of one pixel collects the pixels that leave the frame.
        z_buffer = np.zeros((height + 2, width + 2), np.float32)
        x, y = cv2.split(np.rint(compute_flow_endpoints(displacement)))
        destinations = ((y.clip(-1, height) + 1) * (width + 2) + x.clip(-1, width) + 1).astype(np.intp)
        ranks = np.arange(1, destinations.size + 1, dtype=np.float32)
        np.maximum.at(z_buffer.ravel(), destinations.take(self.depth_order), ranks)
        # Closing fills the cracks in expanding regions, and the median filter removes isolated pixels.
        z_buffer = cv2.morphologyEx(z_buffer[1:-1, 1:-1], cv2.MORPH_CLOSE, KERNEL_3X3)
        return cv2.medianBlur(z_buffer, 5)


def _dilate_foreground(depth: np.ndarray) -> np.ndarray:
    """Return flat indices [H, W]: of each pixel's foremost neighbor across a depth edge, or of the pixel itself."""
    depth_order = _sort_by_depth(depth)
    ranks = np.empty(depth.size, np.float32)
    ranks[depth_order] = np.arange(depth.size)
    foremost_neighbors = depth_order[cv2.dilate(ranks.reshape(depth.shape), KERNEL_3X3).astype(np.intp)]
    is_behind_edge = depth.take(foremost_neighbors) - depth > DEPTH_EDGE_THRESHOLD
    return np.where(is_behind_edge, foremost_neighbors, np.arange(depth.size).reshape(depth.shape))


def _sort_by_depth(depth: np.ndarray) -> np.ndarray:
    """Return the flat pixel indices from far to near. NumPy radix-sorts 16-bit keys in linear time."""
    keys = (DEPTH_QUANTIZATION * depth).clip(0, np.iinfo(np.uint16).max).astype(np.uint16)
    return np.argsort(keys, axis=None, kind="stable")


def _gather_flow(flow: np.ndarray, flat_indices: np.ndarray) -> np.ndarray:
    return flow.reshape(-1, 2).take(flat_indices, axis=0)
