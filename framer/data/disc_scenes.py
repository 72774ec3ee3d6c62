"""Synthetic scenes with ground-truth tracks, for the tiny model: textured discs over a dark, translating background.

The styles are the values of `data.scene_look`:

- "plain": a yellow disc, and sometimes a blue one, on randomly curved trajectories.
- "swapped": the same with the two colors exchanged.
- "varied": discs of any hue. In a scene with a floor their motion is ballistic, so the keyframes determine it. Two
  discs may have the same color, so that only their textures identify them.
- "hanging": the ballistic scenes upside down.
"""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from framer.ops.arrays import compute_magnitude, get_pixel_grid

SCENE_STYLES = ("plain", "swapped", "varied", "hanging")
BACKGROUND_POINT_COUNT = 4
PLAIN_COLORS = np.array([(255, 200, 40), (60, 140, 255)], np.float32)
FLOOR_COLOR = (95, 80, 60)
TEXTURE_SIZE = 16  # in the style "varied"
MIN_COLOR_DISTANCE = 130  # between two discs of different colors, in 8-bit levels

BALLISTIC_PROBABILITY = 0.7
TWO_DISC_PROBABILITY = 0.6
SAME_COLOR_PROBABILITY = 0.3  # given two discs

# Lengths, as fractions of the frame's shorter side.
ARC_HEIGHT = 0.22
MAX_MIDPOINT_OFFSET = 0.3
FLOOR_HEIGHT = 0.08
MARGIN = 1 / 7
MIN_DISC_SEPARATION = 0.27

# Disc detection, for the metrics.
FOREGROUND_THRESHOLD = 20  # in 8-bit levels above the brightest background; a brighter pixel is entirely foreground
MIN_OBJECT_AREA = 0.1  # of a spurious object, as a fraction of a disc's area
DETECTION_RADIUS = 1.25  # in disc radii: pixels within this distance of a disc's center belong to it


@dataclass(frozen=True)
class DiscScene:
    """A scene of K discs. Positions are (x, y) in pixels, and colors are RGB from 0 to 255."""

    background: np.ndarray  # [2 H, 2 W, 3]; the first frame shows its center
    background_shift: np.ndarray  # [2], the background's displacement over the clip
    is_ballistic: bool  # if so, the scene has a floor
    textures: np.ndarray  # [K, S, S, 3]
    colors: np.ndarray  # [K, 3]
    radii: np.ndarray  # [K]
    waypoints: np.ndarray  # [K, 3, 2]: each disc follows the parabola through its start, middle and end points
    background_points: np.ndarray  # [N, 2], tracked points on the background
    is_upside_down: bool = False

    @classmethod
    def generate_random(cls, rng: np.random.Generator, size: tuple[int, int], style: str = "plain") -> Self:
        """Generate a scene of `size` (width, height) in one of the `SCENE_STYLES`."""
        if style == "varied":
            return cls._generate_varied(rng, size, BALLISTIC_PROBABILITY)
        if style == "hanging":
            scene = cls._generate_varied(rng, size, ballistic_probability=1)
            flipped_waypoints = scene.waypoints * (1, -1) + (0, size[1] - 1)
            return replace(scene, waypoints=flipped_waypoints, is_upside_down=True)
        return cls._generate_plain(rng, size, {"plain": PLAIN_COLORS, "swapped": PLAIN_COLORS[::-1]}[style])

    @classmethod
    def _generate_plain(cls, rng: np.random.Generator, size: tuple[int, int], palette: np.ndarray) -> Self:
        shorter_side = min(size)
        disc_count = int(rng.choice([1, 1, 2]))
        background = _sample_background(rng, size, brightness_range=(15, 105), color_noise=12, max_tint=12)
        colors = palette[:disc_count]
        waypoints = _sample_waypoints(rng, size, disc_count, is_ballistic=False, min_separation=0)
        return cls(
            background=background,
            background_shift=rng.uniform(-0.1, 0.1, 2) * shorter_side,
            is_ballistic=False,
            textures=(colors[:, None, None] * rng.uniform(0.55, 1.1, (disc_count, 6, 6, 1))).astype(np.float32),
            colors=colors,
            radii=rng.uniform(0.1, 0.13, disc_count) * shorter_side,
            waypoints=waypoints,
            background_points=rng.uniform(0, np.subtract(size, 1), (BACKGROUND_POINT_COUNT, 2)),
        )

    @classmethod
    def _generate_varied(cls, rng: np.random.Generator, size: tuple[int, int], ballistic_probability: float) -> Self:
        shorter_side = min(size)
        disc_count = 2 if rng.random() < TWO_DISC_PROBABILITY else 1
        is_ballistic = rng.random() < ballistic_probability
        background = _sample_background(rng, size, brightness_range=(18, 58), color_noise=6, max_tint=10)
        colors = _sample_colors(rng, disc_count)
        return cls(
            background=background,
            background_shift=rng.uniform(-0.1, 0.1, 2) * shorter_side,
            is_ballistic=is_ballistic,
            textures=np.stack([color * _sample_brightness_texture(rng)[..., None] for color in colors]),
            colors=colors,
            radii=np.full(disc_count, rng.uniform(0.11, 0.135) * shorter_side),
            waypoints=_sample_waypoints(rng, size, disc_count, is_ballistic, MIN_DISC_SEPARATION),
            background_points=rng.uniform(0, np.subtract(size, 1), (BACKGROUND_POINT_COUNT, 2)),
        )

    def with_midpoints(self, midpoints: np.ndarray) -> Self:
        """Return a scene with the same keyframes, in which the discs are at `midpoints` [K, 2] at time 0.5."""
        return replace(self, waypoints=np.stack([self.waypoints[:, 0], midpoints, self.waypoints[:, 2]], axis=1))

    def compute_tracks(self, frame_count: int) -> np.ndarray:
        """Return [T, K + N, 2]: the tracks of the disc centers, followed by those of the background points."""
        t = np.linspace(0, 1, frame_count)[:, None, None]
        start, middle, end = self.waypoints.swapaxes(0, 1)
        midpoint_offset = middle - (start + end) / 2
        disc_tracks = start + t * (end - start) + 4 * t * (1 - t) * midpoint_offset
        background_tracks = self.background_points + t * self.background_shift
        return np.concatenate([disc_tracks, background_tracks], axis=1)

    def render_frames(self, frame_count: int) -> np.ndarray:
        """Return uint8 [T, H, W, 3], at evenly spaced times from 0 to 1."""
        height, width = (side // 2 for side in self.background.shape[:2])
        crop_centers = np.array([width, height]) - np.linspace(0, 1, frame_count)[:, None] * self.background_shift
        crops = [cv2.getRectSubPix(self.background, (width, height), center) for center in crop_centers.tolist()]
        frames = np.stack(crops)
        if self.is_ballistic:
            floor_height = round(FLOOR_HEIGHT * min(width, height))
            floor_rows = slice(floor_height) if self.is_upside_down else slice(-floor_height, None)
            frames[:, floor_rows] = FLOOR_COLOR
        for frame, points in zip(frames, self.compute_tracks(frame_count).tolist(), strict=True):
            for texture, radius, (x, y) in zip(self.textures, self.radii.tolist(), points, strict=False):
                _draw_disc(frame, texture, radius, x, y)
        return np.rint(frames.clip(0, 255)).astype(np.uint8)

    def locate_discs(self, frame: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Detect the discs by their colors.

        Args:
            frame: uint8 [H, W, 3].
            expected: [K, 2], the true centers. They are used only to order two discs of the same color.

        Returns:
            [K, 2], the detected centers.
        """
        pixels = get_pixel_grid(*frame.shape[:2])
        foreground = self._compute_foreground_mask(frame)
        centers = []
        for color, radius in zip(self.colors, self.radii.tolist(), strict=True):
            similarity = np.exp(-((_compute_color_distance(frame, color) / (MIN_COLOR_DISTANCE / 2)) ** 2))
            scores = foreground * similarity + 1e-12  # the epsilon keeps the weighted mean defined
            blurred_scores = cv2.GaussianBlur(scores, (0, 0), radius / 2, borderType=cv2.BORDER_CONSTANT)
            peak = cv2.minMaxLoc(blurred_scores)[3]
            is_near_peak = compute_magnitude(pixels - peak) < DETECTION_RADIUS * radius
            center = np.average(pixels[is_near_peak], axis=0, weights=scores[is_near_peak])
            centers.append(center)
            foreground = np.where(compute_magnitude(pixels - center) < radius, 0, foreground)
        has_same_colors = np.array_equal(self.colors[0], self.colors[-1])
        assignments = np.array([centers, centers[::-1]] if has_same_colors else [centers])
        return min(assignments, key=lambda assignment: compute_magnitude(assignment - expected).sum())

    def compute_color_error(self, frame: np.ndarray, expected: np.ndarray) -> float:
        """Return the mean RGB distance, in 8-bit levels, between the true and the detected color of each disc."""
        pixels = get_pixel_grid(*frame.shape[:2])
        errors = []
        for color, radius, center in zip(self.colors, self.radii, self.locate_discs(frame, expected), strict=True):
            is_interior = compute_magnitude(pixels - center) < radius / 2
            errors.append(np.median(_compute_color_distance(frame[is_interior], color)))
        return float(np.mean(errors))

    def count_spurious_objects(self, frame: np.ndarray, expected: np.ndarray) -> int:
        """Count the connected foreground regions of `frame` that are not part of a detected disc."""
        pixels = get_pixel_grid(*frame.shape[:2])
        spurious_mask = self._compute_foreground_mask(frame) > 0.5
        for radius, center in zip(self.radii, self.locate_discs(frame, expected), strict=True):
            spurious_mask &= compute_magnitude(pixels - center) > DETECTION_RADIUS * radius
        component_stats = cv2.connectedComponentsWithStats(spurious_mask.astype(np.uint8))[2]
        areas = component_stats[1:, cv2.CC_STAT_AREA]  # component 0 is the background
        return int((areas >= MIN_OBJECT_AREA * np.pi * self.radii.min() ** 2).sum())

    def _compute_foreground_mask(self, frame: np.ndarray) -> np.ndarray:
        """Return a soft mask [H, W], from 0 to 1, of the pixels that are brighter than the background and the floor."""
        max_background = max(self.background.max(), *FLOOR_COLOR)
        return np.interp(frame.max(-1), (max_background, max_background + FOREGROUND_THRESHOLD), (0, 1))


def _compute_color_distance(pixels: np.ndarray, color: np.ndarray) -> np.ndarray:
    """Return the RGB distance from `color` to `pixels` [..., 3], normalized to full brightness to remove texture."""
    normalized = pixels / np.maximum(pixels.max(-1, keepdims=True), 1) * 255
    return np.linalg.norm(normalized - color, axis=-1)


def _sample_background(
    rng: np.random.Generator,
    size: tuple[int, int],
    brightness_range: tuple[float, float],
    color_noise: float,
    max_tint: float,
) -> np.ndarray:
    """Return a smooth random image at twice `size`."""
    brightness = rng.uniform(*brightness_range, (10, 10, 1))
    noise = rng.uniform(-color_noise, color_noise, (10, 10, 3))
    tint = rng.uniform(-max_tint, max_tint, 3)
    coarse = (brightness + noise + tint).astype(np.float32)
    return cv2.resize(coarse, (2 * size[0], 2 * size[1]), interpolation=cv2.INTER_CUBIC)


def _sample_colors(rng: np.random.Generator, disc_count: int) -> np.ndarray:
    """Return [K, 3] colors at full brightness, which are either equal or at least `MIN_COLOR_DISTANCE` apart."""
    use_same_color = rng.random() < SAME_COLOR_PROBABILITY
    while True:
        colors = rng.random((disc_count, 3), np.float32) + 1e-6
        colors *= 255 / colors.max(1, keepdims=True)
        if use_same_color or disc_count == 1:
            return colors[[0] * disc_count]
        if np.linalg.norm(colors[0] - colors[1]) >= MIN_COLOR_DISTANCE:
            return colors


def _sample_brightness_texture(rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise [S, S] from 0.52 to 1, of a random spatial frequency."""
    grid_shape = tuple(rng.integers(4, 8, 2))
    coarse = rng.uniform(0.35, 1.2, grid_shape).astype(np.float32)
    return cv2.resize(coarse, (TEXTURE_SIZE, TEXTURE_SIZE), interpolation=cv2.INTER_CUBIC).clip(0.52, 1)


def _sample_waypoints(
    rng: np.random.Generator, size: tuple[int, int], disc_count: int, is_ballistic: bool, min_separation: float
) -> np.ndarray:
    """Return [K, 3, 2]. In both keyframes, the discs are `min_separation` times the shorter side apart, or more."""
    shorter_side = min(size)
    lower_bound = np.full(2, MARGIN * shorter_side)
    upper_bound = np.subtract(size, 1 + MARGIN * shorter_side)
    arc_height = np.array([0, ARC_HEIGHT * shorter_side if is_ballistic else 0])
    while True:  # rejection sampling
        endpoints = rng.uniform(lower_bound + arc_height, upper_bound, (disc_count, 2, 2))
        separation = np.linalg.norm(endpoints[0] - endpoints[-1], axis=-1).min()
        if disc_count == 1 or separation >= min_separation * shorter_side:
            break
    midpoint_offsets: np.ndarray
    if is_ballistic:
        midpoint_offsets = -arc_height
    else:
        midpoint_offsets = rng.uniform(-MAX_MIDPOINT_OFFSET, MAX_MIDPOINT_OFFSET, (disc_count, 2)) * shorter_side
    midpoints = np.clip(endpoints.mean(1) + midpoint_offsets, lower_bound, upper_bound)
    return np.stack([endpoints[:, 0], midpoints, endpoints[:, 1]], axis=1)


def _draw_disc(frame: np.ndarray, texture: np.ndarray, radius: float, x: float, y: float) -> None:
    """Alpha-blend an antialiased disc with its center at (x, y) into the float `frame`, in place."""
    left, right = max(0, int(x - radius)), max(0, int(x + radius) + 2)
    top, bottom = max(0, int(y - radius)), max(0, int(y + radius) + 2)
    patch = frame[top:bottom, left:right]
    if patch.size == 0:
        return
    rows, columns = np.indices(patch.shape[:2], np.float32)
    u = (columns + (left - x)) / radius  # from -1 to 1 across the disc
    v = (rows + (top - y)) / radius
    half_size = (len(texture) - 1) / 2
    colors = cv2.remap(texture, half_size * (u + 1), half_size * (v + 1), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    alpha = (radius * (1 - np.hypot(u, v)) + 0.5).clip(0, 1)
    patch += alpha[..., None] * (colors - patch)
