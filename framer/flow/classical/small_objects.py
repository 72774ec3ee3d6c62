"""Blob matching for objects that have no keypoints and move further than their own size, such as a ball or a bird.

Such an object appears in each keyframe as a small blob that neither the camera motion nor the flow explains. Blobs are
paired by mutual nearest neighbors in color, area and position.
"""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from framer.flow.classical.consistency import DirectedPair, DirectedPairs, FlowEstimate
from framer.ops.arrays import KERNEL_3X3, compute_magnitude, warp_array

MIN_CAMERA_COST = 0.9  # the photometric cost of the camera motion above which a pixel is an outlier
MAX_BLOB_CONFIDENCE = 0.5  # a blob with a higher mean flow confidence is already matched
MIN_BLOB_AREA = 12  # pixels
MAX_BLOB_AREA = 1200
MAX_BLOBS = 12  # more indicate foliage or spray, whose blobs match by chance
MAX_COMPONENTS = 4 * MAX_BLOBS  # of a suitable area, before the other tests
BLOB_MARGIN = 10  # the neighborhood around a blob's bounding box, in pixels
MAX_OUTLIER_RATIO = 2.3  # outliers in the neighborhood per blob pixel; above this, the blob is part of a larger object
MIN_BLOB_CONTRAST = 40  # against the neighborhood, in levels

COLOR_SCALE = 20  # the color difference, in levels, that adds 1 to the matching cost
DISTANCE_WEIGHT = 3  # the matching cost of a displacement of one image diagonal
MAX_MATCHING_COST = 1.2


class Blob(NamedTuple):
    label: int  # in the map of connected components
    centroid: np.ndarray  # (x, y)
    color: np.ndarray  # mean RGB
    area: int


def match_small_objects(
    estimates: tuple[FlowEstimate, FlowEstimate], pairs: DirectedPairs
) -> tuple[FlowEstimate, FlowEstimate]:
    """Return the `estimates` of both directions with a translation assigned to each matched blob."""
    (start_labels, start_blobs), (end_labels, end_blobs) = map(_detect_blobs, pairs, estimates)
    if not start_blobs or not end_blobs or max(len(start_blobs), len(end_blobs)) > MAX_BLOBS:
        return estimates

    diagonal = float(np.hypot(*start_labels.shape))
    costs = np.array(
        [[_compute_matching_cost(source, target, diagonal) for target in end_blobs] for source in start_blobs]
    )
    forward, backward = estimates
    for start_index, start_blob in enumerate(start_blobs):
        end_index = costs[start_index].argmin()
        is_mutual = costs[:, end_index].argmin() == start_index
        if is_mutual and costs[start_index, end_index] < MAX_MATCHING_COST:
            end_blob = end_blobs[end_index]
            start_mask = (start_labels == start_blob.label).view(np.uint8)
            end_mask = (end_labels == end_blob.label).view(np.uint8)
            forward = _assign_blob_flow(forward, start_mask, end_mask, end_blob.centroid - start_blob.centroid)
            backward = _assign_blob_flow(backward, end_mask, start_mask, start_blob.centroid - end_blob.centroid)
    return forward, backward


def _assign_blob_flow(
    estimate: FlowEstimate, source_mask: np.ndarray, target_mask: np.ndarray, displacement: np.ndarray
) -> FlowEstimate:
    """Move `source_mask` by `displacement`, and mark the background that `target_mask` covers as occluded."""
    occluded = warp_array(target_mask, estimate.camera_flow, cv2.INTER_NEAREST)
    occluded = cv2.dilate(occluded, KERNEL_3X3, iterations=2) > 0
    object_mask = cv2.dilate(source_mask, KERNEL_3X3) > 0
    # Dense flow is wrong around both positions of the blob, so it is reset to the camera flow there.
    reset_mask = cv2.dilate(source_mask | occluded, KERNEL_3X3, iterations=BLOB_MARGIN // 2) > 0
    flow = np.where(reset_mask[..., None], estimate.camera_flow, estimate.flow)
    flow[object_mask] = displacement
    return replace(
        estimate,
        flow=flow,
        confidence=np.where(reset_mask, object_mask | ~occluded, estimate.confidence).astype(np.float32),
        occlusion_mask=np.where(reset_mask, occluded & ~object_mask, estimate.occlusion_mask),
        constraint_mask=estimate.constraint_mask | object_mask,
    )


def _detect_blobs(pair: DirectedPair, estimate: FlowEstimate) -> tuple[np.ndarray, list[Blob]]:
    """Return the connected component labels [H, W] of the camera motion's outliers, and the components that qualify."""
    outliers = (pair.camera_candidate.cost > MIN_CAMERA_COST).view(np.uint8)
    outliers = cv2.morphologyEx(outliers, cv2.MORPH_OPEN, KERNEL_3X3)
    _, labels, stats, centroids = cv2.connectedComponentsWithStats(outliers)
    areas = stats[:, cv2.CC_STAT_AREA]
    small_labels = np.flatnonzero((areas >= MIN_BLOB_AREA) & (areas <= MAX_BLOB_AREA))
    if len(small_labels) > MAX_COMPONENTS:
        return labels, []

    blobs = []
    for label in small_labels:
        left, top, width, height, area = stats[label]
        rows = slice(max(top - BLOB_MARGIN, 0), top + height + BLOB_MARGIN)
        columns = slice(max(left - BLOB_MARGIN, 0), left + width + BLOB_MARGIN)
        window = (rows, columns)
        blob_mask = labels[window] == label
        background_mask = outliers[window] == 0
        if not background_mask.any() or outliers[window].sum() > MAX_OUTLIER_RATIO * area:
            continue
        if estimate.confidence[window][blob_mask].mean() > MAX_BLOB_CONFIDENCE:
            continue
        # An object in the target image also causes outliers here, but those have no contrast in the source image.
        color = pair.source[window][blob_mask].mean(0)
        background_color = pair.source[window][background_mask].mean(0)
        if np.abs(color - background_color).max() > MIN_BLOB_CONTRAST:
            blobs.append(Blob(int(label), centroids[label], color, int(area)))
    return labels, blobs


def _compute_matching_cost(source: Blob, target: Blob, diagonal: float) -> float:
    color_cost = np.abs(source.color - target.color).max() / COLOR_SCALE
    area_cost = abs(np.log2(source.area / target.area))
    distance_cost = DISTANCE_WEIGHT * compute_magnitude(source.centroid - target.centroid) / diagonal
    return float(color_cost + area_cost + distance_cost)
