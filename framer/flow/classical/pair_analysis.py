"""The motion analysis of a keyframe pair, computed once at reduced resolution and shared by all its frames."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Self

import cv2
import numpy as np

from framer.control.trajectories import evaluate_trajectory
from framer.flow.classical.consistency import FlowEstimate
from framer.flow.classical.estimation import estimate_motion
from framer.flow.classical.potts import select_by_label
from framer.flow.classical.splatting import DEPTH_EDGE_THRESHOLD, MotionLayer, SplatResult
from framer.flow.classical.track_constraints import apply_track_constraints
from framer.media.resizing import rescale_points
from framer.ops.arrays import compute_magnitude, fill_push_pull, sample_nearest, to_rgb8, warp_array
from framer.perception.matching import Matcher
from framer.utils.concurrency import map_both_keyframes

MAX_WORK_AREA = 512 * 288
MIN_WORK_SIDE = 64  # dense flow needs enough pixels for its pyramid
MASK_MARGIN_KERNEL = np.ones((11, 11), np.uint8)  # covers the uncertain margin around a mask's boundary
MIN_FLOW_ERROR_MARGIN = 1  # the margin in pixels by which an object's flow must fit better than the background's


class PairAnalysis:
    """Bidirectional motion between two keyframes, from which any intermediate frame can be splatted.

    Args:
        start, end: [H, W, 3] RGB or [H, W, 4] premultiplied RGBA, uint8 or uint16.
        trajectories: The drags, each [K, 2] of (x, y) in the keyframes' pixels.
        matcher: A learned matcher that supplements SIFT.

    Attributes:
        images: The two keyframes.
        size, work_size: The (width, height) of the keyframes, and the analysis resolution (w, h).
        work_images: The two keyframes at `work_size`.
        trajectories: The drags at `work_size`.
        layers: The motion of each keyframe toward the other, at `work_size`.
    """

    def __init__(
        self,
        start: np.ndarray,
        end: np.ndarray,
        trajectories: Sequence[np.ndarray] = (),
        matcher: Matcher | None = None,
    ) -> None:
        self.images = (start, end)
        height, width = start.shape[:2]
        scale = min(1.0, math.sqrt(MAX_WORK_AREA / (height * width)))
        self.size = (width, height)
        self.work_size = (max(MIN_WORK_SIDE, round(width * scale)), max(MIN_WORK_SIDE, round(height * scale)))
        self.work_images = map_both_keyframes(lambda index: self.resize_to_work_size(self.images[index]))
        self.trajectories = [rescale_points(trajectory, self.size, self.work_size) for trajectory in trajectories]

        drag_starts = np.array([trajectory[0] for trajectory in self.trajectories]).reshape(-1, 2)
        drag_ends = np.array([trajectory[-1] for trajectory in self.trajectories]).reshape(-1, 2)
        start_rgb, end_rgb = map(to_rgb8, self.work_images)
        estimates = estimate_motion(start_rgb, end_rgb, drag_starts, drag_ends, matcher)
        drag_points = (drag_starts, drag_ends)

        def make_layer(index: int) -> MotionLayer:
            estimate = apply_track_constraints(estimates[index], drag_points[index], drag_points[1 - index])
            return MotionLayer(estimate, drag_points[index])

        self.layers = map_both_keyframes(make_layer)

    @property
    def is_morph(self) -> bool:
        return self.layers[0].estimate.is_morph

    def with_motion(self, work_images: Sequence[np.ndarray], estimates: Sequence[FlowEstimate]) -> Self:
        """Return a copy with other `work_images` and flow `estimates`, one of each per keyframe."""
        pair = copy.copy(self)
        pair.work_images = (work_images[0], work_images[1])
        pair.layers = map_both_keyframes(lambda index: MotionLayer(estimates[index], self.layers[index].drag_points))
        return pair

    def move_to_front(self, object_masks: Sequence[np.ndarray]) -> Self:
        """Return a copy in which objects occlude everything else. Their masks are bool [h, w] on the start keyframe."""
        if not object_masks:
            return self
        start_mask = np.any(object_masks, axis=0)
        end_mask = self._warp_to_end(start_mask[..., None].astype(np.float32))[..., 0] > 0.5
        end_mask &= ~self.layers[1].estimate.occlusion_mask
        pair = copy.copy(self)
        pair.layers = (self.layers[0].move_to_front(start_mask), self.layers[1].move_to_front(end_mask))
        return pair

    def make_distance_maps(self, distance_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance map [h, w] on each keyframe, given a scalar or the map on the start keyframe."""
        if distance_map.min() == distance_map.max():
            uniform_map = np.full(self.work_size[::-1], distance_map.min(), np.float32)
            return uniform_map, uniform_map
        return distance_map, self._warp_to_end(distance_map[..., None])[..., 0]

    def splat(
        self, distance_map: np.ndarray, compute_offsets: Callable[[int, np.ndarray], np.ndarray] | None = None
    ) -> tuple[SplatResult, SplatResult]:
        """Forward-warp both keyframes' motion to an intermediate frame.

        Args:
            distance_map: float32 in [0, 1], a scalar or [h, w]: the fraction of its trajectory that each pixel of the
                start keyframe has traveled.
            compute_offsets: Maps a keyframe's index and distance map to its pixels' offsets [h, w, 2] from their
                straight lines.

        Returns:
            The result for the start keyframe and for the end keyframe.
        """
        drag_offsets = self._compute_drag_offsets(distance_map)
        distance_maps = self.make_distance_maps(distance_map)

        def splat_layer(index: int) -> SplatResult:
            spline_offsets = compute_offsets(index, distance_maps[index]) if compute_offsets else None
            # A layer measures distance from its own keyframe.
            layer_distance_map = 1 - distance_maps[1] if index else distance_maps[0]
            return self.layers[index].splat(layer_distance_map, drag_offsets, spline_offsets)

        return map_both_keyframes(splat_layer)

    def refine_object_mask(self, mask: np.ndarray) -> np.ndarray:
        """Resize `mask` [H, W] on the start keyframe to bool [h, w], and extend it to the nearest motion boundary.

        Masks are inaccurate by a few pixels, and the pixels that they miss would be retimed apart from the object.
        """
        mask = (self.resize_to_work_size(255 * mask.astype(np.uint8)) > 127).view(np.uint8)
        eroded = cv2.erode(mask, MASK_MARGIN_KERNEL)
        dilated = cv2.dilate(mask, MASK_MARGIN_KERNEL)
        if dilated.all():
            return mask > 0
        flow = self.layers[0].estimate.flow
        object_error = compute_magnitude(flow - fill_push_pull(flow, eroded if eroded.any() else mask))
        background_error = compute_magnitude(flow - fill_push_pull(flow, 1 - dilated))
        moves_with_object = object_error + MIN_FLOW_ERROR_MARGIN < background_error
        return (mask > 0) | ((dilated > 0) & moves_with_object)

    def resize_to_work_size(self, array: np.ndarray) -> np.ndarray:
        return cv2.resize(array, self.work_size, interpolation=cv2.INTER_AREA)

    def _compute_drag_offsets(self, distance_map: np.ndarray) -> np.ndarray:
        """Return each drag's offset [N, 2] from its straight line. It takes the distance at its first point."""
        drag_offsets = np.empty((len(self.trajectories), 2))
        for drag_offset, trajectory in zip(drag_offsets, self.trajectories, strict=True):
            distance = float(sample_nearest(np.atleast_2d(distance_map), trajectory[0]))
            linear_position = trajectory[0] + distance * (trajectory[-1] - trajectory[0])
            drag_offset[:] = evaluate_trajectory(trajectory, distance) - linear_position
        return drag_offsets

    def _warp_to_end(self, array: np.ndarray) -> np.ndarray:
        """Warp `array` [h, w, C] from the start keyframe to the end, filling disocclusions from the background."""
        layer = self.layers[1]
        occlusion_mask = layer.estimate.occlusion_mask
        warped = warp_array(array, layer.estimate.flow, cv2.INTER_NEAREST).reshape(array.shape)
        background = fill_push_pull(warped, ~occlusion_mask & (layer.depth < DEPTH_EDGE_THRESHOLD))
        return select_by_label([warped, background], occlusion_mask.view(np.uint8))
