"""Random textures (uint8 RGB [size, size, 3]) and masks (uint8 [size, size]) for synthetic scenes.

Numeric literals are the parameters of the sampling distributions.
"""

import string
from collections.abc import Sequence

import cv2
import numpy as np

from framer.data.shots.random_motion import sample_log_uniform, sample_smooth_noise

CAPTION_CHARACTERS = list(string.ascii_uppercase + string.ascii_lowercase + string.digits + " " * 7)
CONTOUR_HARMONICS = 7


def sample_color(rng: np.random.Generator) -> np.ndarray:
    """Sample a uint8 RGB color, biased toward low saturation."""
    brightness = rng.uniform(0, 255)
    chroma_std = rng.choice([10, 30, 80])
    return (brightness + rng.normal(0, chroma_std, 3)).clip(0, 255).astype(np.uint8)


def make_solid_texture(color: np.ndarray, size: int) -> np.ndarray:
    return cv2.resize(color[None, None], (size, size), interpolation=cv2.INTER_NEAREST)


def sample_photo_texture(rng: np.random.Generator, photos: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Sample a square crop of one of `photos`, with reduced contrast in a third of the samples."""
    photo = photos[int(rng.integers(len(photos)))]
    crop_size = max(1, round(min(photo.shape[:2]) * sample_log_uniform(rng, 0.35, 1)))
    top, left = rng.integers(np.subtract(photo.shape[:2], crop_size - 1))
    crop = photo[top : top + crop_size, left : left + crop_size]
    if crop_size > 2 * size:  # Prevents aliasing.
        crop = cv2.pyrDown(crop)
    crop = cv2.resize(crop, (size, size))
    contrast = rng.choice([1, 1, rng.uniform(0.2, 1)])
    color_transform = np.column_stack([contrast * np.eye(3), (1 - contrast) * sample_color(rng)])
    return cv2.transform(crop, color_transform)


def sample_cartoon_texture(
    rng: np.random.Generator, size: int, outline_color: np.ndarray, paper_color: np.ndarray | None
) -> np.ndarray:
    """Sample outlined blobs of flat color. If `paper_color` is set, it is every fill color, which gives line art."""

    def sample_fill_color() -> np.ndarray:
        return sample_color(rng) if paper_color is None else paper_color

    texture = make_solid_texture(sample_fill_color(), size)
    for _ in range(rng.integers(24)):
        center = rng.uniform(0, size, 2)
        radius = sample_log_uniform(rng, 0.015, 0.25) * size
        contours = [_sample_blob_contour(rng, center, radius)]
        cv2.fillPoly(texture, contours, sample_fill_color().tolist(), cv2.LINE_AA)
        if paper_color is not None or rng.random() < 0.6:
            thickness = int(rng.integers(1, 3))
            cv2.polylines(texture, contours, True, outline_color.tolist(), thickness, cv2.LINE_AA)
    return texture


def sample_blob_mask(rng: np.random.Generator, size: int, center: np.ndarray, radius: float) -> np.ndarray:
    """Sample a star-shaped blob of about `radius` pixels around `center`."""
    mask = np.zeros((size, size), np.uint8)
    return cv2.fillPoly(mask, [_sample_blob_contour(rng, center, radius)], 255, cv2.LINE_AA)


def draw_line_mask(size: int, start: np.ndarray, end: np.ndarray, thickness: float) -> np.ndarray:
    mask = np.zeros((size, size), np.uint8)
    return cv2.line(mask, start.astype(int), end.astype(int), 255, max(1, round(thickness)), cv2.LINE_AA)


def sample_fence_mask(rng: np.random.Generator, size: int) -> np.ndarray:
    """Sample parallel bars or a lattice, covering the whole frame or its lower part."""
    mask = np.zeros((size, size), np.uint8)
    period = sample_log_uniform(rng, 8, 90)
    base_angle = rng.choice([0, rng.uniform(0, 3)])
    thickness = max(1, round(period * sample_log_uniform(rng, 0.05, 0.45)))
    direction_count = rng.integers(1, 3)
    for angle in [base_angle, base_angle + np.pi / 2][:direction_count]:
        normal = np.array([np.cos(angle), np.sin(angle)])
        half_bar = size * np.array([-np.sin(angle), np.cos(angle)])
        bar_centers = size / 2 + np.arange(-size, size, period)[:, None] * normal
        bars = np.stack([bar_centers - half_bar, bar_centers + half_bar], axis=1).astype(np.int32)
        cv2.polylines(mask, bars, False, 255, thickness, cv2.LINE_AA)
    first_row = rng.integers(2) * rng.integers(size // 2)
    mask[:first_row] = 0
    return mask


def sample_foliage_mask(rng: np.random.Generator, size: int) -> np.ndarray:
    """Sample irregular clusters by thresholding two octaves of noise."""
    coarse_noise = sample_smooth_noise(rng, size, cell_count=4, std=1, channels=1)
    fine_noise = sample_smooth_noise(rng, size, cell_count=int(rng.integers(12, 60)), std=0.8, channels=1)
    threshold = rng.uniform(0.8, 1.6)
    return cv2.convertScaleAbs((400 * (coarse_noise + fine_noise - threshold)).clip(0, 255))


def sample_overlay_mask(rng: np.random.Generator, size: int) -> np.ndarray:
    """Sample captions, and optionally a HUD rectangle and a letterbox bar."""
    mask = np.zeros((size, size), np.uint8)
    for _ in range(rng.integers(1, 4)):
        text = "".join(rng.choice(CAPTION_CHARACTERS, rng.integers(2, 24)))
        origin = (rng.uniform(-0.1, 0.9, 2) * size).astype(int).tolist()
        font_scale = sample_log_uniform(rng, 0.35, 1.4)
        thickness = int(rng.integers(1, 3))
        cv2.putText(mask, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, 255, thickness, cv2.LINE_AA)
    if rng.random() < 0.4:
        corners = rng.integers(size, size=(2, 2)).tolist()
        cv2.rectangle(mask, *corners, 255, int(rng.integers(1, 4)))
    if rng.random() < 0.4:
        mask[: rng.integers(size // 4)] = 255
    return mask


def _sample_blob_contour(rng: np.random.Generator, center: np.ndarray, radius: float) -> np.ndarray:
    """Return int32 vertices [N, 2] of a closed curve whose log radius is a random Fourier series."""
    vertex_count = rng.choice([5, 9, 48, 48, 48])
    angles = np.linspace(0, 2 * np.pi, vertex_count)
    frequencies = np.arange(1, CONTOUR_HARMONICS + 1)[:, None]
    amplitudes = rng.normal(0, rng.choice([0.03, 0.25, 0.25]) / frequencies)
    phases = rng.uniform(0, 7, (CONTOUR_HARMONICS, 1))
    radii = radius * np.exp((amplitudes * np.cos(frequencies * angles + phases)).sum(0))
    directions = np.stack([np.cos(angles), np.sin(angles)], 1)
    return (center + radii[:, None] * directions).astype(np.int32)
