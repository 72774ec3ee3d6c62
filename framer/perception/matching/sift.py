"""SIFT matching with Lowe's ratio test."""

import cv2
import numpy as np

from framer.perception.matching import Matches
from framer.utils.concurrency import map_both_keyframes

MAX_DISTANCE_RATIO = 0.75  # of the nearest descriptor to the second nearest
MAX_DESCRIPTOR_DISTANCE = 512 * 2**0.5  # OpenCV's descriptors are non-negative and have a norm of 512


def match_sift_features(start: np.ndarray, end: np.ndarray, max_keypoints: int = 4000) -> Matches:
    """A `Matcher` with subpixel accuracy, which uses the `max_keypoints` strongest keypoints of each image."""
    grays = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (start, end)]
    (start_keypoints, start_descriptors), (end_keypoints, end_descriptors) = map_both_keyframes(
        lambda index: cv2.SIFT.create(max_keypoints, enable_precise_upscale=True).detectAndCompute(grays[index], None)
    )
    if len(start_keypoints) < 1 or len(end_keypoints) < 2:
        return Matches.make_empty()

    neighbors = cv2.BFMatcher().knnMatch(start_descriptors, end_descriptors, k=2)
    matches = [best for best, second in neighbors if best.distance < MAX_DISTANCE_RATIO * second.distance]
    matches.sort(key=lambda match: match.distance)
    point_pairs = [(start_keypoints[match.queryIdx].pt, end_keypoints[match.trainIdx].pt) for match in matches]
    points = np.array(point_pairs).reshape(-1, 2, 2)
    confidence = 1 - np.array([match.distance for match in matches]) / MAX_DESCRIPTOR_DISTANCE

    # SIFT duplicates a keypoint for each dominant orientation. Keep the best match at each pixel of either image.
    for image_index in (0, 1):
        _, first_indices = np.unique(np.rint(points[:, image_index]), axis=0, return_index=True)
        first_indices = np.sort(first_indices)
        points, confidence = points[first_indices], confidence[first_indices]
    return Matches(points, confidence)
