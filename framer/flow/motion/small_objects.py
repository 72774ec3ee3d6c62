"""Matching of objects that move further than their own size, such as a ball. Coarse-to-fine flow loses them.

Such an object is a compact blob that contrasts with its surroundings, and that the camera motion does not explain. The
strongest blobs of both keyframes are paired by mutual nearest neighbors. Their count is fixed, so the host never waits
for the device.
"""

import math

import torch
from torch import Tensor

from framer.flow.motion.field import (
    BACKGROUND_DEPTH_LOGIT,
    MAX_DEPTH_LOGIT,
    MotionField,
    swap_keyframes,
    warp_other_keyframe,
)
from framer.ops.filters import blur_tensor, dilate_tensor, fill_push_pull_tensor
from framer.ops.tensors import downsample_tensor, make_pixel_grid, resize_nearest, resize_tensor

# Lengths are in pixels of the field.
BLOB_COUNT = 8  # per keyframe
BLOB_RADIUS = 3
NEIGHBORHOOD_RADIUS = 6
MIN_CAMERA_COST = 0.9  # the photometric cost of the camera motion above which a pixel is an outlier
MIN_CONTRAST = 40 / 255  # against the surroundings
MIN_BLOB_AREA = 0.2
MAX_NEIGHBORHOOD_RATIO = 1.3  # of the blob pixels in the neighborhood to the blob's own; more indicate a larger object
MIN_BACKGROUND_FRACTION = 0.5  # of the neighborhood
MAX_BLOB_CONFIDENCE = 0.5  # a blob with a higher mean flow confidence is already matched
COLOR_SCALE = 25 / 255  # the color difference that adds 1 to the matching cost
DISTANCE_WEIGHT = 3  # the matching cost of a displacement of one image diagonal
MAX_MATCHING_COST = 1.2


def match_small_objects(
    field: MotionField, images: Tensor, cost: Tensor, camera_cost: Tensor, is_background: Tensor
) -> MotionField:
    """Return `field` with a translation assigned to each matched blob.

    Args:
        field: The motion, of size h x w.
        images: The stacked keyframes [2, 3, 2h, 2w], with equal lighting.
        cost: The photometric cost [2, 1, 2h, 2w] of the flow, in [0, 1].
        camera_cost: That of the camera flow.
        is_background: [2, 1, h, w], true where a pixel follows the camera. A blob on a moving object is a part of it.
    """
    height, width = field.shape
    is_outlier = camera_cost > MIN_CAMERA_COST
    # An object in the other keyframe also causes outliers, but those have no contrast in this one.
    inlier_weight = 1 - dilate_tensor(downsample_tensor(is_outlier.float(), 2).ceil())
    surroundings = fill_push_pull_tensor(downsample_tensor(images, 2), inlier_weight)
    contrast = (images - resize_tensor(surroundings, images.shape[2:])).abs_().amax(1, keepdim=True)
    fine_mask = (is_outlier & (contrast > MIN_CONTRAST)).float()
    mask = downsample_tensor(fine_mask, 2)

    # The blobs are the local maxima of the area, where the neighborhood has no other part of the mask.
    area = _sum_window(mask, BLOB_RADIUS)
    is_compact = _sum_window(mask, NEIGHBORHOOD_RADIUS) < MAX_NEIGHBORHOOD_RATIO * area
    is_compact &= blur_tensor(is_background.float(), 2 * NEIGHBORHOOD_RADIUS + 1) > MIN_BACKGROUND_FRACTION
    rows, columns = (torch.arange(side, device=mask.device) for side in field.shape)
    tie_breaker = 1e-3 * ((rows[:, None] + columns) / (height + width) + 0.1 * columns / width)
    score = (area + blur_tensor(area, 3) + tie_breaker) * (is_compact & (area > MIN_BLOB_AREA))
    peak_scores, peak_indices = (score * (score == dilate_tensor(score, BLOB_RADIUS))).flatten(1).topk(BLOB_COUNT)
    peak_rows, peak_columns = peak_indices[..., None] // width, peak_indices[..., None] % width

    def make_windows(radius: int) -> Tensor:
        """Return the mask of the square around each peak, as [2, BLOB_COUNT, h * w]."""
        row_masks, column_masks = (rows - peak_rows).abs() <= radius, (columns - peak_columns).abs() <= radius
        return (row_masks.float()[..., None] * column_masks.float()[:, :, None]).flatten(2)

    # The contrast is proportional to a pixel's coverage, so weighting by it locates a blob to a fraction of a pixel.
    fine_weight = fine_mask * contrast
    fine_positions = make_pixel_grid(images).expand(len(images), -1, -1, -1) / 2
    fine_confidence = resize_nearest(field.confidence, images.shape[2:]) * (cost < MIN_CAMERA_COST)
    attributes = torch.cat([torch.ones_like(fine_weight), images, fine_confidence, fine_positions], dim=1)
    maps = downsample_tensor(fine_weight * attributes, 2)
    masses, colors, confidences, centroids = (make_windows(BLOB_RADIUS) @ maps.flatten(2).mT).split([1, 3, 1, 2], dim=2)
    masses = masses + 1e-5
    colors, confidences, centroids = colors / masses, confidences / masses, centroids / masses
    is_blob = (peak_scores > 0) & (confidences[..., 0] < MAX_BLOB_CONFIDENCE)

    # Each of these is [2, own blobs, other keyframe's blobs].
    displacements = swap_keyframes(centroids)[:, None] - centroids[:, :, None]
    costs = (
        (swap_keyframes(colors)[:, None] - colors[:, :, None]).abs().amax(3) / COLOR_SCALE
        + (swap_keyframes(masses).mT / masses).log2().abs()
        + DISTANCE_WEIGHT * displacements.norm(dim=3) / math.hypot(height, width)
    ).masked_fill(~(is_blob[:, :, None] & swap_keyframes(is_blob)[:, None]), math.inf)
    is_match = (costs == costs.amin(2, keepdim=True)) & (costs == costs.amin(1, keepdim=True))
    is_match &= costs < MAX_MATCHING_COST

    blob_values = torch.cat([(displacements * is_match[..., None]).sum(2), is_match.sum(2, keepdim=True)], dim=2)
    summed_flow, match_count = (blob_values.mT @ make_windows(BLOB_RADIUS + 1)).split([2, 1], dim=1)
    blob_flow = (summed_flow / match_count.clamp(min=1)).unflatten(2, field.shape)
    is_object = (match_count.unflatten(2, field.shape) > 0) & dilate_tensor(mask > 0)
    return _assign_object_flow(field, is_object, blob_flow)


def _assign_object_flow(field: MotionField, is_object: Tensor, object_flow: Tensor) -> MotionField:
    """Put the objects in front. The network's flow is wrong around both their positions, so it is reset there."""
    is_occluded = (warp_other_keyframe(is_object.float(), field.camera_flow) > 0.5) & ~is_object
    is_reset = dilate_tensor(is_object | is_occluded, BLOB_RADIUS)
    background_logit = field.depth_logit.clamp(max=BACKGROUND_DEPTH_LOGIT).masked_fill(is_occluded, -MAX_DEPTH_LOGIT)
    return field._replace(
        flow=torch.where(is_object, object_flow, torch.where(is_reset, field.camera_flow, field.flow)),
        confidence=torch.where(is_reset, ~is_occluded, field.confidence),
        depth_logit=torch.where(is_reset, background_logit, field.depth_logit).masked_fill(is_object, MAX_DEPTH_LOGIT),
        exact_mask=field.exact_mask.masked_fill(is_reset, 1),
        constraint_mask=is_object.float(),
    )


def _sum_window(tensor: Tensor, radius: int) -> Tensor:
    size = 2 * radius + 1
    return size**2 * blur_tensor(tensor, size)
