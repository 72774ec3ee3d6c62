"""Layered 2D scenes, and the renderers of their frames and ground-truth motion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from framer.data.shots.random_motion import AffineMotion
from framer.ops.arrays import KERNEL_3X3, alpha_blend, compute_signed_distance, get_pixel_grid

MIN_BLUR_LENGTH = 2  # of motion blur, in pixels
MAX_BLUR_LENGTH = 15
BOUNDING_BOX_MARGIN = 3  # pixels
INVERSION_ITERATIONS = 3  # the fixed-point iterations that invert a deformation
MAX_SIGNED_DISTANCE = 99  # pixels
OUTLINE_WIDTH = 2  # pixels
MIN_MOTION_COVERAGE = 0.4  # a part sets the ground-truth motion of the pixels where its coverage exceeds this

BoundingBox = tuple[slice, slice]  # rows, columns


@dataclass
class ObjectPart:
    """A planar part of a `SceneObject`. Its masks are uint8 [H, W], in texture coordinates."""

    motion: AffineMotion
    mask: np.ndarray | None = None  # None covers the whole frame
    end_mask: np.ndarray | None = None  # if set, the shape morphs from `mask` to this


@dataclass
class SceneObject:
    """A textured object. Texture coordinates coincide with frame coordinates at distance 0.5.

    Attributes:
        texture: uint8 RGB [H, W, 3], of the size of the square frame.
        parts: The parts, from back to front.
        deformation: float32 [H, W, 2], a non-rigid displacement from time 0 to 1, in pixels.
        end_texture: If set, the texture cross-fades from `texture` to this.
        outline_color: If set, the RGB color of a line along each part's contour.
        distance_offset: The distance minus the time, at time 0.5; in [-0.25, 0.25]. It makes the speed non-uniform.
        trajectory_offset: The (x, y) offset from the linear trajectory at time 0.5, in pixels.
        shutter: The exposure time, as a fraction of the keyframe interval.
    """

    texture: np.ndarray
    parts: list[ObjectPart]
    deformation: np.ndarray | None = None
    end_texture: np.ndarray | None = None
    outline_color: np.ndarray | None = None
    distance_offset: float = 0
    trajectory_offset: np.ndarray = field(default_factory=lambda: np.zeros(2))
    shutter: float = 0

    def get_distance(self, time: float) -> float:
        """Return the fraction of its trajectory that the object has traveled at `time`."""
        return time + _compute_offset_weight(time) * self.distance_offset

    def get_transform(self, part: ObjectPart, time: float) -> np.ndarray:
        """Return the 3x3 matrix from frame coordinates to texture coordinates, excluding the deformation."""
        x, y = _compute_offset_weight(time) * self.trajectory_offset
        return part.motion(self.get_distance(time)) @ np.array([[1, 0, -x], [0, 1, -y], [0, 0, 1]])

    def compute_texture_coordinates(self, part: ObjectPart, time: float, box: BoundingBox) -> np.ndarray:
        """Return the texture coordinates [h, w, 2] of the frame pixels in `box`."""
        pixels = get_pixel_grid(*self.texture.shape[:2])[box]
        if self.deformation is not None:
            pixels = cv2.scaleAdd(self.deformation[box], self.get_distance(time) - 0.5, pixels)
        return cv2.transform(pixels, self.get_transform(part, time)[:2])

    def compute_frame_coordinates(self, part: ObjectPart, time: float, texture_coordinates: np.ndarray) -> np.ndarray:
        """Invert `compute_texture_coordinates`."""
        affine_pixels = cv2.transform(texture_coordinates, np.linalg.inv(self.get_transform(part, time))[:2])
        if self.deformation is None:
            return affine_pixels
        deformation_scale = self.get_distance(time) - 0.5
        pixels = affine_pixels
        for _ in range(INVERSION_ITERATIONS):
            deformation = _sample_bilinear(self.deformation, pixels, cv2.BORDER_REPLICATE)
            pixels = affine_pixels - deformation_scale * deformation
        return pixels

    def compute_bounding_box(self, part: ObjectPart, time: float) -> BoundingBox | None:
        """Return a box with even bounds around the pixels that `part` may cover, or None if it is out of frame."""
        size = len(self.texture)
        if part.mask is None:
            return np.s_[0:size, 0:size]
        left, top, width, height = cv2.boundingRect(part.mask if part.end_mask is None else part.mask | part.end_mask)
        texture_corners = np.float32([left, top] + get_pixel_grid(2, 2) * (width, height))
        corners = cv2.transform(texture_corners, np.linalg.inv(self.get_transform(part, time))[:2]).reshape(-1, 2)

        margin = BOUNDING_BOX_MARGIN + (MAX_BLUR_LENGTH / 2 if self.shutter else 0)
        if self.deformation is not None:
            margin += cv2.norm(self.deformation, cv2.NORM_INF) * abs(self.get_distance(time) - 0.5)
        bounds = np.array([corners.min(0) - margin, corners.max(0) + margin]).clip(0, size)
        (left, top), (right, bottom) = 2 * (bounds // 2).astype(int)
        return np.s_[top:bottom, left:right] if left < right and top < bottom else None

    def compute_coverage(self, part: ObjectPart, time: float, texture_coordinates: np.ndarray) -> np.ndarray:
        """Return the alpha [h, w] in [0, 1] of `part` at `texture_coordinates` [h, w, 2]."""
        if part.mask is None:
            return np.ones(texture_coordinates.shape[:2], np.float32)
        coverage = _sample_bilinear(part.mask, texture_coordinates, cv2.BORDER_CONSTANT) / np.float32(255)
        if part.end_mask is None:
            return coverage
        # A shape morphs by interpolation of signed distance fields.
        end_coverage = _sample_bilinear(part.end_mask, texture_coordinates, cv2.BORDER_CONSTANT) / 255
        start_sdf = compute_signed_distance(coverage, kernel_size=3, max_distance=MAX_SIGNED_DISTANCE)
        end_sdf = compute_signed_distance(end_coverage, kernel_size=3, max_distance=MAX_SIGNED_DISTANCE)
        distance = self.get_distance(time)
        return cv2.addWeighted(start_sdf, 1 - distance, end_sdf, distance, 0.5).clip(0, 1)


def render_scene(objects: Sequence[SceneObject], time: float) -> np.ndarray:
    """Composite `objects` from back to front at `time` in [0, 1]. Returns uint8 RGB [H, W, 3]."""
    frame = np.zeros_like(objects[0].texture)
    for scene_object, part, box in _iterate_visible_parts(objects, time):
        coordinates = scene_object.compute_texture_coordinates(part, time, box)
        color = _sample_bilinear(scene_object.texture, coordinates)
        coverage = scene_object.compute_coverage(part, time, coordinates)
        if scene_object.end_texture is not None:
            distance = scene_object.get_distance(time)
            end_color = _sample_bilinear(scene_object.end_texture, coordinates)
            color = cv2.addWeighted(color, 1 - distance, end_color, distance, 0)
        if scene_object.outline_color is not None and part.mask is not None:
            interior = cv2.erode(coverage, KERNEL_3X3, iterations=OUTLINE_WIDTH)
            color = alpha_blend(color, np.full_like(color, scene_object.outline_color), interior)
        if scene_object.shutter:
            blur_vector = scene_object.shutter * _compute_center_displacement(scene_object, part, box)
            color = _apply_motion_blur(color, blur_vector)
            coverage = _apply_motion_blur(coverage, blur_vector)
        frame[box] = color if part.mask is None else alpha_blend(color, frame[box], coverage)
    return frame


def render_ground_truth_motion(objects: Sequence[SceneObject], time: float) -> np.ndarray:
    """Render the exact motion of the frame at `time`, at half resolution.

    Returns:
        float32 [H / 2, W / 2, 5]: the flow to time 0 (channels 0-1) and the flow to time 1 (2-3), both in
        full-resolution pixels, and the distance map in [0, 1] (4).
    """
    half_size = len(objects[0].texture) // 2
    motion = np.zeros((half_size, half_size, 5), np.float32)
    for scene_object, part, box in _iterate_visible_parts(objects, time):
        rows, columns = box
        half_box = np.s_[rows.start // 2 : rows.stop // 2, columns.start // 2 : columns.stop // 2]
        coordinates = scene_object.compute_texture_coordinates(part, time, box)
        coordinates = cv2.resize(coordinates, motion[half_box].shape[1::-1], interpolation=cv2.INTER_AREA)
        pixel_centers = 2 * get_pixel_grid(half_size, half_size)[half_box] + 0.5
        flow_to_start = scene_object.compute_frame_coordinates(part, 0, coordinates) - pixel_centers
        flow_to_end = scene_object.compute_frame_coordinates(part, 1, coordinates) - pixel_centers
        distance_map = np.full(pixel_centers.shape[:2], scene_object.get_distance(time), np.float32)
        is_covered = scene_object.compute_coverage(part, time, coordinates) > MIN_MOTION_COVERAGE
        np.copyto(motion[half_box], cv2.merge([flow_to_start, flow_to_end, distance_map]), where=is_covered[..., None])
    return motion


def _compute_offset_weight(time: float) -> float:
    """Evaluate the parabola that is 0 at both keyframes and 1 at time 0.5."""
    return 4 * time * (1 - time)


def _iterate_visible_parts(
    objects: Sequence[SceneObject], time: float
) -> Iterator[tuple[SceneObject, ObjectPart, BoundingBox]]:
    for scene_object in objects:
        for part in scene_object.parts:
            if box := scene_object.compute_bounding_box(part, time):
                yield scene_object, part, box


def _sample_bilinear(image: np.ndarray, coordinates: np.ndarray, border_mode: int = cv2.BORDER_REFLECT) -> np.ndarray:
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=border_mode)


def _compute_center_displacement(scene_object: SceneObject, part: ObjectPart, box: BoundingBox) -> np.ndarray:
    """Return the (dx, dy) by which the affine motion of `part` moves the center of `box` from time 0 to 1."""
    rows, columns = box
    center = np.array([[[(columns.start + columns.stop) / 2, (rows.start + rows.stop) / 2]]])
    start_to_end = np.linalg.inv(scene_object.get_transform(part, 1)) @ scene_object.get_transform(part, 0)
    return (cv2.transform(center, start_to_end[:2]) - center).ravel()


def _apply_motion_blur(image: np.ndarray, blur_vector: np.ndarray) -> np.ndarray:
    """Convolve `image` with a line kernel along `blur_vector`, (dx, dy) in pixels."""
    length = float(np.hypot(*blur_vector))
    if length < MIN_BLUR_LENGTH:
        return image
    half_vector = np.rint(blur_vector * min(length, MAX_BLUR_LENGTH) / length / 2).astype(int)
    center = np.abs(half_vector)
    kernel = cv2.line(np.zeros(2 * center[::-1] + 1, np.float32), center - half_vector, center + half_vector, 1)
    return cv2.filter2D(image, -1, kernel / kernel.sum())
