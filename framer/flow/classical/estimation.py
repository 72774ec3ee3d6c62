"""Bidirectional flow estimation, by the method that suits the pair: layered motion or a morph."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from framer.flow.classical.consistency import (
    DirectedPairs,
    FlowCandidate,
    FlowEstimate,
    compute_confidence,
    make_directed_pairs,
)
from framer.flow.classical.fusion import (
    fill_occluded_flow,
    fuse_flows,
    make_initial_flow,
    propose_drag_motions,
    propose_rigid_motions,
)
from framer.flow.classical.learned_matches import apply_learned_matches, compute_match_spacing, densify_matches
from framer.flow.classical.morphing import estimate_line_drawing_flows, fit_thin_plate_flow, is_line_drawing
from framer.flow.classical.rigid_motion import fit_rigid_motions
from framer.flow.classical.silhouettes import align_contours, align_moments, compute_silhouette_sdf, extract_silhouettes
from framer.flow.classical.small_objects import match_small_objects
from framer.media.resizing import rescale_points
from framer.ops.arrays import (
    compute_channel_max,
    compute_flow_endpoints,
    compute_magnitude,
    get_pixel_grid,
    sample_nearest,
)
from framer.perception.matching import Matcher, Matches
from framer.perception.matching.global_alignment import match_global_motion
from framer.perception.matching.sift import match_sift_features
from framer.perception.optical_flow import estimate_dense_flow
from framer.perception.scene_cuts import is_scene_cut
from framer.utils.concurrency import cache_thread_safe, map_both_keyframes

# SIFT upsamples its input by 2. Without these limits it would take as long as all other steps together.
MAX_SIFT_AREA = 256 * 256
MAX_SIFT_KEYPOINTS = 1000
MIN_SIFT_MATCHES = 20  # with fewer, the whole images are also aligned
MIN_EXPOSURE_MATCHES = 8  # the number of matches required to estimate a change of exposure
MAX_SHARPNESS_RATIO = 2.5
BLUR_SIGMAS = (6, 3)  # for the sharper image and for the other

MIN_OBJECT_WINDOW = (21, 21)  # the smallest object that has keypoints of its own
MIN_OBJECT_CONFIDENCE = 0.1  # a window whose mean confidence is at most this contains an unmatched object
MIN_DENSE_CONFIDENCE = 0.75  # the mean confidence below which dense flow alone is rejected
MAX_MATCH_ERROR = 8  # the endpoint error, in pixels, above which dense flow has missed a SIFT match
CAMERA_SAMPLE_GRID = np.s_[8::16, 8::16]  # the pixels of a dense flow to which the camera motion is fitted

# Two images share a static background if more than MIN_STATIC_FRACTION of the pixels differ by less than STATIC_LEVELS.
STATIC_LEVELS = 12
MIN_STATIC_FRACTION = 0.3
# Two images show the same scene if at least MIN_SCENE_MATCHES learned matches exceed MIN_SCENE_MATCH_CONFIDENCE.
MIN_SCENE_MATCH_CONFIDENCE = 0.6
MIN_SCENE_MATCHES = 100
# The mean photometric cost above which a pair is morphed: inside a silhouette, and over the whole image.
SILHOUETTE_MORPH_COST = 0.55
IMAGE_MORPH_COST = 0.7

FlowPair = tuple[np.ndarray, np.ndarray]


def estimate_motion(
    start: np.ndarray, end: np.ndarray, drag_starts: np.ndarray, drag_ends: np.ndarray, matcher: Matcher | None = None
) -> tuple[FlowEstimate, FlowEstimate]:
    """Estimate the motion between two keyframes in both directions.

    Args:
        start, end: uint8 RGB [H, W, 3].
        drag_starts, drag_ends: [N, 2], the (x, y) of each drag in `start` and in `end`. N may be 0.
        matcher: A learned matcher, called only if SIFT and dense flow leave part of the pair unmatched.

    Returns:
        The estimates from `start` to `end` and from `end` to `start`.
    """
    pairs = make_directed_pairs(start, end)
    drags = np.stack([drag_starts, drag_ends], axis=1)
    get_sift_matches = cache_thread_safe(lambda: _match_keypoints(start, end))
    get_learned_matches = cache_thread_safe(lambda: matcher(start, end) if matcher else Matches.make_empty())

    def compute_mesh_flow(index: int) -> np.ndarray:
        """Warp the whole image smoothly: along the drags or, if there are none, along the learned matches."""
        matches = _orient_matches(drags if len(drags) else get_learned_matches().points, index)
        sources, targets = matches[:, 0], matches[:, 1]
        if len(drags) or not len(matches):
            return fit_thin_plate_flow(start.shape, sources, targets)
        return densify_matches(sources, targets - sources, start.shape, 2 * compute_match_spacing(start))

    def estimate_morph(index: int) -> FlowEstimate:
        flow = compute_mesh_flow(index)
        return _make_confident_estimate(flow, camera_flow=flow, is_morph=True)

    # A constant image is the end of a fade, and has nothing to match.
    if any((image == image[0, 0]).all() for image in (start, end)):
        return map_both_keyframes(estimate_morph)

    zero_flow = np.zeros((*start.shape[:2], 2), np.float32)
    dense_flows = None if len(drags) else _try_dense_flows(pairs, get_sift_matches)
    if len(drags) > 1 and all(is_line_drawing(pair.source_gray) for pair in pairs):
        flows = estimate_line_drawing_flows(pairs[0].source_gray, pairs[1].source_gray, drag_starts, drag_ends)
        return map_both_keyframes(lambda index: _make_confident_estimate(flows[index], zero_flow))
    if dense_flows is None and _are_keyframes_unrelated(pairs, get_sift_matches()):
        confident_match_count = np.sum(get_learned_matches().confidence > MIN_SCENE_MATCH_CONFIDENCE)
        if confident_match_count < MIN_SCENE_MATCHES:
            return map_both_keyframes(estimate_morph)

    estimates = _estimate_layered_motion(start, end, pairs, dense_flows, get_sift_matches, drags)
    if all(_are_all_objects_matched(estimate.confidence) for estimate in estimates):
        return estimates

    # Part of the pair is unmatched: either its content changes, or an object moves non-rigidly.
    costs = map_both_keyframes(lambda index: pairs[index].compute_photometric_cost(estimates[index].flow))
    silhouettes = extract_silhouettes(start, end)
    if silhouettes and max(np.average(costs[i], weights=silhouettes[i]) for i in (0, 1)) > SILHOUETTE_MORPH_COST:

        def estimate_silhouette_morph(index: int) -> FlowEstimate:
            source, target = silhouettes[index], silhouettes[1 - index]
            has_matches = len(drags) or len(get_learned_matches().points)
            initial_flow = compute_mesh_flow(index) if has_matches else align_moments(source, target)
            flow = align_contours(compute_silhouette_sdf(source), compute_silhouette_sdf(target), initial_flow)
            estimate = _make_confident_estimate(flow, zero_flow, is_morph=True)
            return replace(estimate, confidence=source, silhouette=source)

        return map_both_keyframes(estimate_silhouette_morph)
    if np.mean(costs) > IMAGE_MORPH_COST and not fit_rigid_motions(get_sift_matches(), start.shape, max_count=1):
        return map_both_keyframes(estimate_morph)

    learned_matches = get_learned_matches().points
    return map_both_keyframes(
        lambda index: apply_learned_matches(
            estimates[index],
            pairs[index].source,
            _orient_matches(learned_matches, index),
            _orient_matches(drags, index),
        )
    )


def _estimate_layered_motion(
    start: np.ndarray,
    end: np.ndarray,
    pairs: DirectedPairs,
    dense_flows: FlowPair | None,
    get_sift_matches: Callable[[], np.ndarray],
    drags: np.ndarray,
) -> tuple[FlowEstimate, FlowEstimate]:
    """Model the pair as objects over a background, each moving by a homography or by dense flow."""
    # If dense flow is sufficient, the candidates are similar and the exact boundaries between labels hardly matter.
    half_resolution = dense_flows is not None
    if dense_flows is None:
        pairs = make_directed_pairs(*_compensate_exposure(*_equalize_sharpness(start, end), get_sift_matches()))
        propose_rigid_motions(pairs, fit_rigid_motions(get_sift_matches(), start.shape))
    else:
        sources = get_pixel_grid(*start.shape[:2])[CAMERA_SAMPLE_GRID]
        targets = compute_flow_endpoints(dense_flows[0])[CAMERA_SAMPLE_GRID]
        flow_matches = np.stack([sources, targets], axis=2).reshape(-1, 2, 2)
        # The second motion is the camera's if dense flow has locked onto the wrong period of a repetitive pattern.
        propose_rigid_motions(pairs, fit_rigid_motions(flow_matches, start.shape, max_count=2), camera_only=True)
    propose_drag_motions(pairs, drags)

    def estimate_initialized_flow(index: int) -> np.ndarray:
        initial_flow = make_initial_flow(pairs[index])
        return estimate_dense_flow(pairs[index].source_gray, pairs[1 - index].source_gray, initial_flow)

    flows = dense_flows or map_both_keyframes(estimate_initialized_flow)
    fusions = map_both_keyframes(
        lambda index: fuse_flows(pairs[index], flows[index], flows[1 - index], half_resolution)
    )
    fused = [candidate for candidate, _ in fusions]
    constraint_masks = [constraint_mask for _, constraint_mask in fusions]
    confidences = map_both_keyframes(lambda index: compute_confidence(fused[index], fused[1 - index].flow))
    estimates = map_both_keyframes(
        lambda index: fill_occluded_flow(
            pairs[index],
            flow=fused[index].flow,
            confidence=confidences[index],
            reverse_flow=fused[1 - index].flow,
            reverse_confidence=confidences[1 - index],
            constraint_mask=constraint_masks[index],
        )
    )
    return match_small_objects(estimates, pairs)


def _orient_matches(matches: np.ndarray, source_index: int) -> np.ndarray:
    """Order the two points of each of `matches` [M, 2, 2] so that the one in keyframe `source_index` is first."""
    return matches[:, ::-1] if source_index else matches


def _make_confident_estimate(flow: np.ndarray, camera_flow: np.ndarray, is_morph: bool = False) -> FlowEstimate:
    shape = flow.shape[:2]
    return FlowEstimate(
        flow,
        camera_flow,
        confidence=np.ones(shape, np.float32),
        occlusion_mask=np.zeros(shape, bool),
        constraint_mask=np.ones(shape, bool),
        is_morph=is_morph,
    )


def _are_all_objects_matched(confidence: np.ndarray) -> bool:
    return bool(cv2.blur(confidence, MIN_OBJECT_WINDOW).min() > MIN_OBJECT_CONFIDENCE)


def _try_dense_flows(pairs: DirectedPairs, get_sift_matches: Callable[[], np.ndarray]) -> FlowPair | None:
    """Return zero-initialized dense flows if SIFT adds nothing to them, as for most consecutive video frames."""
    zero_flow = np.zeros((*pairs[0].source_gray.shape, 2), np.float32)
    flows = map_both_keyframes(
        lambda index: estimate_dense_flow(pairs[index].source_gray, pairs[1 - index].source_gray, zero_flow)
    )

    def compute_flow_confidence(index: int) -> np.ndarray:
        candidate = FlowCandidate(flows[index], pairs[index].compute_photometric_cost(flows[index]))
        return compute_confidence(candidate, flows[1 - index])

    confidences = map_both_keyframes(compute_flow_confidence)
    if all(map(_are_all_objects_matched, confidences)):
        return flows
    if confidences[0].mean() < MIN_DENSE_CONFIDENCE:
        return None

    matches = get_sift_matches()
    sources, targets = matches.swapaxes(0, 1)
    endpoint_errors = compute_magnitude(sources + sample_nearest(flows[0], sources) - targets)
    missed_motions = fit_rigid_motions(matches[endpoint_errors > MAX_MATCH_ERROR], zero_flow.shape, max_count=1)
    return None if missed_motions else flows


def _are_keyframes_unrelated(pairs: DirectedPairs, sift_matches: np.ndarray) -> bool:
    """Return whether the images share no static background, no rigid motion and no detail that flow can align."""
    start, end = pairs[0].source, pairs[1].source
    static_fraction = float(np.mean(compute_channel_max(cv2.absdiff(start, end)) < STATIC_LEVELS))
    return (
        static_fraction <= MIN_STATIC_FRACTION
        and not fit_rigid_motions(sift_matches, start.shape, max_count=1)
        and is_scene_cut(start, end)
    )


def _match_keypoints(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return SIFT matches [M, 2, 2], found at reduced resolution, in the pixels of `start` and `end`."""
    height, width = start.shape[:2]
    scale = min(1, (MAX_SIFT_AREA / width / height) ** 0.5)
    reduced_size = round(width * scale), round(height * scale)
    start, end = (cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA) for image in (start, end))
    points = match_sift_features(start, end, MAX_SIFT_KEYPOINTS).points
    if len(points) < MIN_SIFT_MATCHES:
        points = np.concatenate([points, match_global_motion(start, end).points])
    return rescale_points(points, reduced_size, (width, height))


def _equalize_sharpness(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blur both images if only one has motion blur, which would raise the photometric error of correct matches."""
    details = [
        cv2.absdiff(image, cv2.GaussianBlur(image, (0, 0), 2)).mean() / (image.std() + 1) for image in (start, end)
    ]
    if max(details) <= MAX_SHARPNESS_RATIO * min(details):
        return start, end
    start_sigma, end_sigma = BLUR_SIGMAS if details[0] > details[1] else BLUR_SIGMAS[::-1]
    return cv2.GaussianBlur(start, (0, 0), start_sigma), cv2.GaussianBlur(end, (0, 0), end_sigma)


def _compensate_exposure(start: np.ndarray, end: np.ndarray, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove a change of exposure or white balance, which would raise the photometric error of correct matches."""
    if len(matches) < MIN_EXPOSURE_MATCHES:
        return start, end
    start_colors = sample_nearest(cv2.blur(start, (5, 5)), matches[:, 0]) + 1.0
    end_colors = sample_nearest(cv2.blur(end, (5, 5)), matches[:, 1]) + 1.0
    channel_gains = np.median(start_colors / end_colors, axis=0)
    # In each channel, the brighter image is darkened, so that no value clips.
    start_gains = np.minimum(1 / channel_gains, 1)
    end_gains = np.minimum(channel_gains, 1)
    return cv2.transform(start, np.diag(start_gains)), cv2.transform(end, np.diag(end_gains))
