"""Random affine motions and deformation fields. The sampling ranges exceed those of real video on purpose."""

from collections.abc import Callable

import cv2
import numpy as np

# Maps a time in [0, 1] to the 3x3 matrix from frame coordinates to texture coordinates.
AffineMotion = Callable[[float], np.ndarray]

# The standard deviations of rotation, log scale, log aspect ratio and shear, relative to that of rotation.
RELATIVE_LINEAR_STDS = np.array([1, 0.35, 0.3, 0.2])


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_affine_motion(
    rng: np.random.Generator, center: np.ndarray, translation_std: float, rotation_std: float
) -> AffineMotion:
    """Sample a constant-velocity affine motion that is the identity at time 0.5.

    Args:
        rng: The random generator.
        center: The (x, y) of the center of rotation, in pixels.
        translation_std: The standard deviation of the translation from time 0 to 1, in pixels.
        rotation_std: The same for the rotation, in radians. It also scales the zoom, the change of aspect ratio and the
            shear, which imitate out-of-plane rotation.
    """
    translation = rng.normal(0, translation_std, 2)
    angle, log_scale, log_aspect, shear = rng.normal(0, rotation_std * RELATIVE_LINEAR_STDS)

    def get_transform(time: float) -> np.ndarray:
        offset = time - 0.5
        cos, sin = np.cos(offset * angle), np.sin(offset * angle)
        rotation = np.array([[cos, -sin], [sin, cos]])
        distortion = np.array([[np.exp(offset * log_aspect), offset * shear], [0, np.exp(-offset * log_aspect)]])
        linear = np.exp(offset * log_scale) * distortion @ rotation
        affine = np.column_stack([linear, center - linear @ (center + offset * translation)])
        return np.vstack([affine, (0, 0, 1)])

    return get_transform


def compose_motions(first: AffineMotion, second: AffineMotion) -> AffineMotion:
    """Return the motion that applies `first`, then `second`."""
    return lambda time: second(time) @ first(time)


def sample_smooth_noise(
    rng: np.random.Generator, size: int, cell_count: int, std: float, channels: int = 2
) -> np.ndarray:
    """Upsample Gaussian noise from a grid of `cell_count` per side to float32 [size, size, channels].

    With one channel, the result is [size, size].
    """
    coarse = rng.normal(0, std, (cell_count, cell_count, channels)).astype(np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)
