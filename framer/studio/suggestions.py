"""Point correspondences for the editor: the match that a stroke snaps to, and the suggestions of Autopilot."""

from functools import cached_property, lru_cache

import cv2
import numpy as np

from framer.flow.classical.pair_analysis import PairAnalysis
from framer.media.alpha import composite_on_white
from framer.media.resizing import Size, get_size, rescale_points
from framer.ops.arrays import compute_channel_max, compute_magnitude, sample_nearest
from framer.perception.matching import Matches
from framer.perception.matching.dino import DINO_REPOSITORY
from framer.perception.matching.registry import make_learned_matcher
from framer.perception.matching.sift import match_sift_features
from framer.studio.images import EDITOR_SIZE, FINE_PREVIEW_SIZE, ImageReference
from framer.studio.match_refinement import refine_match
from framer.utils.devices import get_device_lock, resolve_device
from framer.utils.download import is_cached

MAX_SUGGESTIONS = 5

# Distances, as fractions of the image diagonal.
MIN_DISPLACEMENT = 0.006  # a point that moves less is static
NEIGHBOR_RADIUS = 0.04  # the learned matches within this distance of a point determine its displacement
BORDER_MARGIN = 0.04
AGREEMENT_TOLERANCE = 0.02  # two displacements that differ by less agree
MIN_SUGGESTION_SPACING = 0.06  # also the radius within which agreeing matches support each other

PATCH_SIZE = (15, 15)  # pixels, for the photometric error
PHOTOMETRIC_TOLERANCE = 6  # 8-bit levels by which an unchanged patch may differ
MIN_FLOW_CONFIDENCE = 0.5
MIN_RELATIVE_SCORE = 0.3  # of the best match's score


class PairCorrespondence:
    """The correspondences between two images, from classical optical flow and sparse matches.

    The public methods use the coordinates of `size`, and the private ones those of the flow's working resolution.
    A match is an array [2, 2] of its (x, y) in the start image and in the end image.

    Args:
        start: The start image.
        end: The end image.
        size: The (width, height) that the caller's points refer to.
        device: The device for the learned matcher.
    """

    def __init__(self, start: ImageReference, end: ImageReference, size: Size, device: str | None) -> None:
        start_image = composite_on_white(start.load_pixels(FINE_PREVIEW_SIZE))
        end_image = composite_on_white(end.load_pixels(FINE_PREVIEW_SIZE))
        analysis = PairAnalysis(start_image, end_image)
        self.references = start, end
        self.images = analysis.work_images
        self.flow_estimate = analysis.layers[0].estimate
        self.size = size
        self.work_size = get_size(self.images[0])
        self.diagonal = float(np.hypot(*self.work_size))
        self.device = resolve_device(device)
        # The flow of a morph between unrelated images is synthetic, so it is no evidence of correspondence.
        self.is_morph = self.flow_estimate.is_morph

    def match_point(self, point: np.ndarray, drawn_end: np.ndarray | None = None) -> np.ndarray | None:
        """Return the (x, y) in the end image that corresponds to `point`.

        The result is None if `point` is static or its match is uncertain, or if `drawn_end` fits as well as the match.
        """
        source = rescale_points(point, self.size, self.work_size)
        displacement = self._sample_confident_flow(source)
        if displacement is None:
            has_changed = self._compute_photometric_error(source, source) > PHOTOMETRIC_TOLERANCE
            if has_changed and is_learned_matcher_cached():
                displacement = self._estimate_displacement_from_matches(source)
        if displacement is None or compute_magnitude(displacement) < MIN_DISPLACEMENT * self.diagonal:
            return None

        start_image, end_image = (composite_on_white(image.load_pixels(EDITOR_SIZE)) for image in self.references)
        editor_size = get_size(start_image)
        match = refine_match(
            start_image,
            end_image,
            source=rescale_points(point, self.size, editor_size),
            estimate=rescale_points(source + displacement, self.work_size, editor_size),
            drawn_end=None if drawn_end is None else rescale_points(drawn_end, self.size, editor_size),
        )
        return None if match is None else rescale_points(match, editor_size, self.size)

    def suggest_trajectories(self) -> np.ndarray:
        """Return up to `MAX_SUGGESTIONS` straight trajectories [N, 2, 2], by greedy non-maximum suppression."""
        candidates = self._get_interior_matches() if self.is_morph else self._rank_moving_matches()
        min_distance = MIN_SUGGESTION_SPACING * self.diagonal
        selected: list[np.ndarray] = []
        for match in candidates:
            if len(selected) == MAX_SUGGESTIONS:
                break
            if all(compute_magnitude(match[0] - other[0]) > min_distance for other in selected):
                selected.append(match)
        trajectories = rescale_points(np.array(selected).reshape(-1, 2, 2), self.work_size, self.size)
        return trajectories.clip(0, np.subtract(self.size, 1))

    @cached_property
    def learned_matches(self) -> Matches:
        matcher = make_learned_matcher("auto", self.device)
        assert matcher is not None
        with get_device_lock(self.device):
            return matcher(*self.images)

    def _estimate_displacement_from_matches(self, source: np.ndarray) -> np.ndarray | None:
        """Return the median displacement of the learned matches near `source`, or None if there is none."""
        starts, ends = self.learned_matches.points.swapaxes(0, 1)
        is_near = compute_magnitude(starts - source) < NEIGHBOR_RADIUS * self.diagonal
        return np.median((ends - starts)[is_near], axis=0) if is_near.any() else None

    def _get_interior_matches(self) -> np.ndarray:
        """Return the learned matches by descending confidence, except at the border, where only position matches."""
        matches = self.learned_matches.points
        margin = BORDER_MARGIN * self.diagonal
        is_interior = (matches > margin) & (matches < np.subtract(self.work_size, margin))
        return matches[is_interior.all(axis=(1, 2))]

    def _rank_moving_matches(self) -> np.ndarray:
        """Return the matches on moving objects, best first.

        A match's gain is the reduction in photometric error relative to the background flow. Its score is the
        geometric mean of its own gain and the summed gain of the nearby matches that agree with it.
        """
        candidates = np.concatenate([self.learned_matches.points, match_sift_features(*self.images).points])
        verified = [self._verify_match(match) for match in candidates]
        matches = np.array([match for match in verified if match is not None]).reshape(-1, 2, 2)
        starts = matches[:, 0]
        displacements = matches[:, 1] - starts
        is_near = compute_magnitude(starts[:, None] - starts) < MIN_SUGGESTION_SPACING * self.diagonal
        agrees = compute_magnitude(displacements[:, None] - displacements) < AGREEMENT_TOLERANCE * self.diagonal
        supports = is_near & agrees
        np.fill_diagonal(supports, False)

        # If nothing moves relative to the camera, fall back to the matches that follow the camera's own motion.
        camera_flow = self.flow_estimate.camera_flow
        for background_flow in (camera_flow, np.zeros_like(camera_flow)):
            gains = np.array(
                [self._compute_gain(match, sample_nearest(background_flow, match[0])) for match in matches]
            )
            scores = np.sqrt(gains * (supports @ gains))
            if scores.any():
                ranking = np.argsort(-scores)
                return matches[ranking[scores[ranking] > MIN_RELATIVE_SCORE * scores.max()]]
        return matches[:0]

    def _verify_match(self, match: np.ndarray) -> np.ndarray | None:
        """Where the flow is confident, refine a match that agrees with it, and reject (None) one that does not."""
        source, target = match
        displacement = self._sample_confident_flow(source)
        if displacement is None:
            return match
        if compute_magnitude(source + displacement - target) < AGREEMENT_TOLERANCE * self.diagonal:
            return source + np.array([(0, 0), displacement])
        return None

    def _compute_gain(self, match: np.ndarray, background_displacement: np.ndarray) -> float:
        """Return by how many 8-bit levels beyond the tolerance `match` fits better than the background's motion."""
        source, target = match
        background_target = source + background_displacement
        if compute_magnitude(background_target - target) < 2 * MIN_DISPLACEMENT * self.diagonal:
            return 0
        background_error = self._compute_photometric_error(source, background_target)
        match_error = self._compute_photometric_error(source, target)
        return max(0, background_error - match_error - PHOTOMETRIC_TOLERANCE)

    def _compute_photometric_error(self, source: np.ndarray, target: np.ndarray) -> float:
        """Return the mean over a patch of the largest absolute difference among the color channels."""
        start_image, end_image = self.images
        source_patch = cv2.getRectSubPix(start_image, PATCH_SIZE, source.tolist())
        target_patch = cv2.getRectSubPix(end_image, PATCH_SIZE, target.tolist())
        return float(compute_channel_max(cv2.absdiff(source_patch, target_patch)).mean())

    def _sample_confident_flow(self, source: np.ndarray) -> np.ndarray | None:
        estimate = self.flow_estimate
        is_confident = not self.is_morph and sample_nearest(estimate.confidence, source) > MIN_FLOW_CONFIDENCE
        return sample_nearest(estimate.flow, source) if is_confident else None


def is_learned_matcher_cached() -> bool:
    """Snapping a stroke must not start a download. Only Autopilot does, since it shows progress."""
    return is_cached(DINO_REPOSITORY, "model.safetensors")


@lru_cache(maxsize=8)
def get_correspondence(
    start: ImageReference, end: ImageReference, size: Size, device: str | None
) -> PairCorrespondence:
    return PairCorrespondence(start, end, size, device)
