"""Frames of a morph between unrelated keyframes. A backbone would find spurious matches and tear the images."""

import cv2
import numpy as np

from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.classical.silhouettes import align_contours, compute_silhouette_sdf
from framer.flow.compositing import Blend
from framer.ops.arrays import warp_array
from framer.ops.tensors import to_tensor

CONTOUR_STIFFNESS = 0.008  # low, because the final contour alignment is small and must be exact


def compute_morph_blend(pair: PairAnalysis, distance: np.ndarray) -> Blend:
    """Warp and cross-dissolve both keyframes. If they have silhouettes, align both with the interpolated outline.

    Args:
        pair: A pair for which `is_morph` is true.
        distance: The distance map [h, w] in [0, 1], at the pair's work size.
    """
    splats = pair.splat(distance)
    flows = [splat.backward_flow for splat in splats]
    weights = [1 - splat.distance_map + 1e-4 for splat in splats]
    silhouettes = [layer.estimate.silhouette for layer in pair.layers if layer.estimate.silhouette is not None]
    if silhouettes:
        # The weighted mean of the signed distance fields (SDFs) defines the intermediate outline.
        sdfs = [compute_silhouette_sdf(warp_array(mask, flow)) for mask, flow in zip(silhouettes, flows, strict=True)]
        target_sdf = (weights[0] * sdfs[0] + weights[1] * sdfs[1]) / (weights[0] + weights[1])
        target_coverage = (target_sdf + 0.5).clip(0, 1)
        for index, sdf in enumerate(sdfs):
            correction = align_contours(target_sdf, sdf, np.zeros_like(flows[index]), CONTOUR_STIFFNESS)
            flows[index] = correction + warp_array(flows[index], correction)
            # Where a keyframe's silhouette still misses the outline, only the other keyframe is used.
            coverage = (warp_array(sdf, correction) + 0.5).clip(0, 1)
            mismatch = cv2.dilate(np.abs(coverage - target_coverage), None)
            weights[index] *= 1.001 - cv2.GaussianBlur(mismatch, (0, 0), 0.7)
    start_weight = weights[0] / (weights[0] + weights[1])
    return Blend.from_start_weight(to_tensor(cv2.merge(flows)), to_tensor(start_weight))
