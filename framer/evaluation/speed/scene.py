"""A synthetic video for speed benchmarks."""

from collections.abc import Iterator

import cv2
import numpy as np

from framer.media.resizing import Size

PAN_PERIOD = 300  # At the default speed, the pan covers the width in this many frames.
NOISE_RESOLUTIONS = (12, 50, 200)  # the width of each octave of the texture


def generate_moving_scene(size: Size, frame_count: int, speed: float | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 frames [H, W, 3] of a panning texture, with a rotating disc that moves in the opposite direction.

    `speed` is the pan in pixels per frame. By default it is proportional to the width.
    """
    width, height = size
    if speed is None:
        speed = width / PAN_PERIOD
    texture = _generate_noise_texture(size)
    for index in range(frame_count):
        background = np.roll(texture, round(speed * index), axis=1)
        disc_center = (round(width / 2 - 3 * speed * index) % width, height // 2)
        disc_transform = cv2.getRotationMatrix2D((width / 2, height / 2), 2 * index, 1)
        disc_transform[0, 2] += disc_center[0] - width / 2
        disc_texture = cv2.warpAffine(255 - texture, disc_transform, size)
        disc_mask = cv2.circle(np.zeros((height, width), np.uint8), disc_center, height // 4, 255, cv2.FILLED)
        yield cv2.copyTo(disc_texture, disc_mask, background)


def _generate_noise_texture(size: Size) -> np.ndarray:
    rng = np.random.default_rng(0)
    width, height = size
    octaves = []
    for resolution in NOISE_RESOLUTIONS:
        noise = rng.integers(0, 86, (resolution * height // width + 2, resolution, 3), np.uint8)
        octaves.append(cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC))
    return np.sum(octaves, axis=0).clip(0, 255).astype(np.uint8)
