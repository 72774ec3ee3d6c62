"""The classical motion estimate of an image pair, as `Interpolator.motion` returns it."""

from typing import NamedTuple

import cv2
import numpy as np

from framer.flow.classical.pair_analysis import PairAnalysis
from framer.media.alpha import premultiply_alpha
from framer.media.resizing import rescale_points
from framer.ops.arrays import sample_nearest, to_rgb8
from framer.perception.matching import Matcher
from framer.perception.matching.sift import match_sift_features

MAX_MATCH_ERROR = 3  # the endpoint error between an inlier match and the flow, in pixels at the pair's work size


class PairMotion(NamedTuple):
    flow: np.ndarray  # float32 [H, W, 2]: the optical flow from start to end, as (x, y) in pixels
    occlusion: np.ndarray  # bool [H, W]: the pixels of the start image that are not visible in the end image
    matches: np.ndarray  # [M, 2, 2]: (start point, end point) pairs that agree with the flow, most confident first


def estimate_pair_motion(start: np.ndarray, end: np.ndarray, matcher: Matcher | None = None) -> PairMotion:
    """Estimate the motion between two uint8 or uint16 images [H, W, 3 or 4]. The default `matcher` is SIFT."""
    pair = PairAnalysis(premultiply_alpha(start), premultiply_alpha(end), (), matcher)
    estimate = pair.layers[0].estimate

    def is_inlier(match: np.ndarray) -> bool:
        start_point, end_point = match
        predicted_point = start_point + sample_nearest(estimate.flow, start_point)
        return np.hypot(*(predicted_point - end_point)) < MAX_MATCH_ERROR

    match_features = matcher or match_sift_features
    matches = match_features(to_rgb8(pair.work_images[0]), to_rgb8(pair.work_images[1])).points
    inliers = np.reshape(list(filter(is_inlier, matches)), (-1, 2, 2))
    flow_scale = np.divide(pair.size, pair.work_size).astype(np.float32)
    return PairMotion(
        flow=cv2.resize(estimate.flow, pair.size) * flow_scale,
        occlusion=cv2.resize(estimate.occlusion_mask.astype(np.float32), pair.size) > 0.5,
        matches=rescale_points(inliers, pair.work_size, pair.size),
    )
