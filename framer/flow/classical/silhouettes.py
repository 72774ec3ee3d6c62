"""Contour alignment for a morph of one object on a uniform background, so that its frames have a single contour."""

import cv2
import numpy as np

from framer.ops.arrays import (
    compute_channel_max,
    compute_signed_distance,
    get_pixel_grid,
    linear_step,
    scale_channels,
    warp_array,
)

FOREGROUND_CONTRAST_RANGE = (10, 30)  # the difference from the background color, in levels, from background to object
MIN_UNIFORM_BORDER_FRACTION = 0.9  # of the border pixels that must have the background color
MIN_AREA_FRACTION = 0.005  # of the image that the object covers
MAX_AREA_FRACTION = 0.6
MIN_LARGEST_COMPONENT_FRACTION = 0.8  # of the foreground that must be connected

SDF_BLUR_SIGMA = 0.8  # pixels
DEFAULT_STIFFNESS = 0.02
ALIGNMENT_ITERATIONS = 6
CONTOUR_BAND_WIDTH = 2  # the distance from the contour, in pixels, at which a pixel's weight is 1/e
GRADIENT_DAMPING = 0.3  # added to the squared SDF gradient, which limits the step where the gradient vanishes
NORMALIZATION_FLOOR = 0.1  # relative to the peak contour density; it makes updates decay away from the contour


def extract_silhouettes(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return soft masks [H, W] in [0, 1] if both uint8 RGB images show one object on a uniform background."""
    start_silhouette = _extract_silhouette(start)
    end_silhouette = _extract_silhouette(end)
    if start_silhouette is None or end_silhouette is None:
        return None
    return start_silhouette, end_silhouette


def align_moments(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the flow [H, W, 2] that gives the silhouette `source` the centroid and per-axis spread of `target`."""
    grid = get_pixel_grid(*source.shape)
    source_centroid, source_std = _compute_moments(source)
    target_centroid, target_std = _compute_moments(target)
    endpoints = target_centroid + (grid - source_centroid) * target_std / source_std
    return (endpoints - grid).astype(np.float32)


def compute_silhouette_sdf(silhouette: np.ndarray) -> np.ndarray:
    """Return the smoothed signed distance field [H, W] of `silhouette`, in pixels and positive inside."""
    distance = compute_signed_distance(silhouette, kernel_size=5, max_distance=sum(silhouette.shape))
    # The contour lies half way between an inside and an outside pixel.
    return cv2.GaussianBlur(distance - 0.5 * np.sign(distance), (0, 0), SDF_BLUR_SIGMA)


def align_contours(
    source_sdf: np.ndarray, target_sdf: np.ndarray, flow: np.ndarray, stiffness: float = DEFAULT_STIFFNESS
) -> np.ndarray:
    """Refine a flow so that it maps one contour onto another, by demons-style registration of their SDFs.

    Args:
        source_sdf, target_sdf: [H, W], from `compute_silhouette_sdf`.
        flow: [H, W, 2], the initial flow from the source to the target.
        stiffness: The sigma of the Gaussian that smooths each update, as a fraction of the image diagonal.

    Returns:
        The refined flow [H, W, 2].
    """
    sigma = stiffness * float(np.hypot(*source_sdf.shape))
    contour_weight = np.exp(-np.square(source_sdf / CONTOUR_BAND_WIDTH))
    contour_density = cv2.GaussianBlur(contour_weight, (0, 0), sigma)
    normalization = 1 / (contour_density + NORMALIZATION_FLOOR * contour_density.max() + 1e-9)
    for _ in range(ALIGNMENT_ITERATIONS):
        warped_sdf = warp_array(target_sdf, flow)
        gradient_x = cv2.Sobel(warped_sdf, -1, 1, 0, scale=1 / 8)
        gradient_y = cv2.Sobel(warped_sdf, -1, 0, 1, scale=1 / 8)
        gradient = cv2.merge([gradient_x, gradient_y])
        step_size = (source_sdf - warped_sdf) * contour_weight / (np.square(gradient).sum(2) + GRADIENT_DAMPING)
        smoothed_step = cv2.GaussianBlur(scale_channels(gradient, step_size), (0, 0), sigma)
        update = scale_channels(smoothed_step, normalization).clip(-sigma, sigma)
        flow = update + warp_array(flow, update)  # Compose the two warps.
    return flow


def _compute_moments(silhouette: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid and the standard deviation, which is at least 1 pixel, each as (x, y)."""
    points = get_pixel_grid(*silhouette.shape).reshape(-1, 2)
    weights = silhouette.ravel()
    centroid = np.average(points, 0, weights)
    variance = np.average((points - centroid) ** 2, 0, weights)
    return centroid, np.sqrt(variance + 1)


def _extract_silhouette(image: np.ndarray) -> np.ndarray | None:
    border = np.vstack([image[0], image[-1], image[:, 0], image[:, -1]])
    background_color = np.median(border, axis=0)
    is_background = np.abs(border - background_color).max(1) < FOREGROUND_CONTRAST_RANGE[0]
    if np.mean(is_background) < MIN_UNIFORM_BORDER_FRACTION:
        return None

    contrast = compute_channel_max(cv2.absdiff(image, (*background_color, 0))).astype(np.float32)
    silhouette = linear_step(contrast, *FOREGROUND_CONTRAST_RANGE)
    _, _, stats, _ = cv2.connectedComponentsWithStats((silhouette > 0.5).view(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA]
    is_connected = areas.max(initial=0) >= MIN_LARGEST_COMPONENT_FRACTION * areas.sum()
    return silhouette if is_connected and MIN_AREA_FRACTION < silhouette.mean() < MAX_AREA_FRACTION else None
