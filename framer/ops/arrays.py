"""Image operations on NumPy arrays. This module does not import torch.

Arrays are float32 [H, W] or [H, W, C] unless stated otherwise. Points are (x, y) in pixels, and a flow is
[H, W, 2] of (dx, dy) in pixels.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

KERNEL_3X3 = np.ones((3, 3), np.uint8)  # the structuring element for morphology on the 8-neighborhood
OPENCV_DEPTH_BY_ITEMSIZE = {1: cv2.CV_8U, 2: cv2.CV_16U}
ALPHA_VISIBILITY = 0.25  # the weight of the alpha channel in `to_rgb8`
MIN_PUSH_PULL_WEIGHT = 0.25  # one valid pixel in four makes a pixel of the next pyramid level valid
MEAN_BLOCK_SIZE = 12  # in pixels, for `compute_block_mean`


@lru_cache(maxsize=4)
def get_pixel_grid(height: int, width: int) -> np.ndarray:
    """Return the (x, y) coordinates of every pixel as a cached, read-only array [height, width, 2]."""
    grid = np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))
    grid.flags.writeable = False
    return grid


def compute_magnitude(vectors: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of `vectors` [..., 2]."""
    squares = vectors * vectors
    return np.sqrt(squares[..., 0] + squares[..., 1])


def scale_channels(array: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Multiply `array` [H, W, C] by `factor` [H, W]. NumPy's broadcasting is several times slower for small C."""
    return array * cv2.merge([factor] * array.shape[2]).reshape(array.shape)


def alpha_blend(foreground: np.ndarray, background: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `alpha * foreground + (1 - alpha) * background` in the images' dtype, for `alpha` [H, W] in [0, 1]."""
    if foreground.dtype == np.uint16:  # OpenCV blends only uint8 and float32.
        blended = alpha_blend(foreground.astype(np.float32), background.astype(np.float32), alpha)
        return saturate_cast(blended, foreground.dtype)
    return cv2.blendLinear(foreground, background, alpha, 1 - alpha)


def saturate_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round `values` and clip them to the range of `dtype`, which is uint8 or uint16."""
    return cv2.add(values, (0, 0, 0, 0), dtype=OPENCV_DEPTH_BY_ITEMSIZE[dtype.itemsize]).reshape(values.shape)


def to_rgb8(image: np.ndarray) -> np.ndarray:
    """Convert a uint8 or uint16 image, RGB or premultiplied RGBA, to uint8 RGB for motion analysis.

    Alpha is mixed into the colors, so that both black and white objects contrast with a transparent background.
    """
    if image.dtype == np.uint16:
        image = cv2.convertScaleAbs(image, alpha=1 / 257)
    if image.shape[2] == 3:
        return image
    rgba_to_rgb = np.hstack([(1 - ALPHA_VISIBILITY) * np.eye(3), np.full((3, 1), ALPHA_VISIBILITY)])
    return cv2.transform(image, rgba_to_rgb)


def compute_channel_max(image: np.ndarray) -> np.ndarray:
    """Return the per-pixel maximum [H, W] over the channels of `image` [H, W, 3]."""
    red, green, blue = cv2.split(image)
    return cv2.max(cv2.max(red, green), blue)


def linear_step[Values: (np.ndarray, "Tensor")](values: Values, low: float | Values, high: float | Values) -> Values:
    """The soft threshold that is 0 up to `low`, 1 from `high`, and linear in between. It also takes tensors."""
    return ((values - low) / (high - low)).clip(0, 1)


def apply_tent_filter(array: np.ndarray, box_size: int) -> np.ndarray:
    """Approximate a Gaussian blur by two box filters, at a cost that does not depend on `box_size`."""
    return cv2.blur(cv2.blur(array, (box_size, box_size)), (box_size, box_size))


def compute_squared_distance(point: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the squared distance [H, W] from `point` to every pixel of an image of `shape`."""
    x, y = point
    offsets_x = (np.arange(shape[1]) - x).astype(np.float32)
    offsets_y = (np.arange(shape[0]) - y).astype(np.float32)
    return offsets_x**2 + offsets_y[:, None] ** 2


def make_gaussian_weights(center: np.ndarray, shape: tuple[int, ...], radius: float) -> np.ndarray:
    """Return a Gaussian [H, W] that is 1 at `center` and 1/e at a distance of `radius` pixels."""
    return np.exp(compute_squared_distance(center, shape) / -(float(radius) ** 2))


def compute_signed_distance(coverage: np.ndarray, kernel_size: int, max_distance: float) -> np.ndarray:
    """Compute the signed distance field (SDF) of a soft mask.

    Args:
        coverage: [H, W] in [0, 1]. Pixels above 0.5 are inside.
        kernel_size: The mask size of OpenCV's distance transform, 3 or 5. 5 is more accurate.
        max_distance: The magnitude at which the result is clipped.

    Returns:
        [H, W], the distance in pixels to the nearest pixel across the contour: positive inside, negative outside.
    """
    inside = (coverage > 0.5).view(np.uint8)
    inner_distance = cv2.distanceTransform(inside, cv2.DIST_L2, kernel_size)
    outer_distance = cv2.distanceTransform(1 - inside, cv2.DIST_L2, kernel_size)
    return (inner_distance - outer_distance).clip(-max_distance, max_distance)


def sample_nearest(array: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample `array` at the pixels nearest to `points`, [2] or [N, 2], clamped to the border."""
    last_pixel = (array.shape[1] - 1, array.shape[0] - 1)
    x, y = np.rint(points).clip(0, last_pixel).astype(int).T
    return array[y, x]


def fill_push_pull(array: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fill holes from their surroundings by push-pull interpolation on an image pyramid.

    Args:
        array: [H, W, C].
        weight: [H, W], bool or in [0, 1]. `array` is kept where it is 1 and replaced where it is 0.

    Returns:
        The filled array [H, W, C].
    """
    weight = weight.astype(np.float32)
    return _fill_pyramid_level(scale_channels(array, weight), weight)


def _fill_pyramid_level(premultiplied: np.ndarray, weight: np.ndarray) -> np.ndarray:
    height, width = weight.shape
    if max(height, width) == 1:
        return premultiplied / max(weight.item(), 1e-12)
    if weight.min() > 0.999:
        return premultiplied

    half_size = ((width + 1) // 2, (height + 1) // 2)
    coarse_weight = cv2.resize(weight, half_size)
    normalization = 1 / np.maximum(coarse_weight, MIN_PUSH_PULL_WEIGHT)
    coarse = cv2.resize(premultiplied, half_size).reshape(*coarse_weight.shape, -1)
    coarse_filled = _fill_pyramid_level(scale_channels(coarse, normalization), coarse_weight * normalization)

    upsampled = cv2.resize(coarse_filled, (width, height)).reshape(premultiplied.shape)
    return premultiplied + scale_channels(upsampled, 1 - weight)


def compute_block_mean(array: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Average `array` [H, W, C] over blocks, weighted by `weight` [H, W], and upsample the means to [H, W, C].

    Blocks with zero weight are filled from their neighbors.
    """
    height, width = weight.shape
    grid_size = max(1, width // MEAN_BLOCK_SIZE), max(1, height // MEAN_BLOCK_SIZE)
    block_values = cv2.resize(scale_channels(array, weight), grid_size, interpolation=cv2.INTER_AREA)
    block_weights = cv2.resize(weight, grid_size, interpolation=cv2.INTER_AREA)
    block_means = scale_channels(block_values, 1 / (block_weights + 1e-6))
    return cv2.resize(fill_push_pull(block_means, block_weights), (width, height))


def compute_flow_endpoints(flow: np.ndarray) -> np.ndarray:
    """Return the (x, y) [H, W, 2] to which `flow` maps each pixel."""
    return get_pixel_grid(*flow.shape[:2]) + flow


def warp_array(array: np.ndarray, flow: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Backward-warp `array`: `result[p] = array[p + flow[p]]`, with border replication.

    `framer.ops.tensors.warp_tensor` is the batched, differentiable counterpart.
    """
    return cv2.remap(array, compute_flow_endpoints(flow), None, interpolation, borderMode=cv2.BORDER_REPLICATE)


def warp_array_upsampled(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Resize `flow` to the resolution of `image`, then backward-warp `image` with bicubic sampling."""
    height, width = image.shape[:2]
    x = cv2.resize(flow[..., 0] * (width / flow.shape[1]), (width, height))
    y = cv2.resize(flow[..., 1] * (height / flow.shape[0]), (width, height))
    x += np.arange(width, dtype=np.float32)
    y += np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def compute_valid_mask_array(flow: np.ndarray) -> np.ndarray:
    """Return bool [H, W], true where `flow` ends inside the frame."""
    height, width = flow.shape[:2]
    return cv2.inRange(compute_flow_endpoints(flow), (-0.5, -0.5), (width - 0.5, height - 0.5)) > 0


def compute_forward_backward_error(flow: np.ndarray, reverse_flow: np.ndarray) -> np.ndarray:
    """Return the forward-backward consistency error `|flow[p] + reverse_flow[p + flow[p]]|`, [H, W] in pixels."""
    return compute_magnitude(flow + warp_array(reverse_flow, flow, cv2.INTER_NEAREST))


def homography_to_flow(homography: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the flow that the 3x3 `homography` induces on an image of `shape`."""
    grid = get_pixel_grid(*shape[:2])
    return cv2.perspectiveTransform(grid, homography) - grid
