import cv2
import numpy as np
import pytest

from framer.flow.classical.consistency import FlowEstimate
from framer.flow.classical.learned_matches import apply_learned_matches
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.perception.matching import Matches
from tests.scenes import compute_radial_distance, load_photograph, make_texture, paste_disc

SHAPE = (160, 240)
BLACK_IMAGE = np.zeros((*SHAPE, 3), np.uint8)
NO_MATCHES = np.empty((0, 2, 2))
PAN_FLOW = np.full((*SHAPE, 2), (80, 0), np.float32)  # The right third of the image leaves the frame.
ZERO_CONFIDENCE_ESTIMATE = FlowEstimate(
    flow=PAN_FLOW,
    camera_flow=PAN_FLOW,
    confidence=np.zeros(SHAPE, np.float32),
    occlusion_mask=np.zeros(SHAPE, bool),
    constraint_mask=np.zeros(SHAPE, bool),
)


def make_static_matches(left, right):
    points = np.mgrid[left:right:6, 50:110:6].reshape(2, -1).T.astype(float)
    return np.stack([points, points], axis=1)


@pytest.mark.parametrize(
    ("learned_matches", "drags", "expected_dx"),
    [
        pytest.param(make_static_matches(180, 230), NO_MATCHES, 80, id="matches only in the outgoing region"),
        pytest.param(make_static_matches(130, 230), NO_MATCHES, 0, id="matches also outside the outgoing region"),
        pytest.param(NO_MATCHES, make_static_matches(180, 230), 0, id="drags"),
    ],
)
def test_matches_in_region_leaving_frame_require_support(learned_matches, drags, expected_dx):
    estimate = apply_learned_matches(ZERO_CONFIDENCE_ESTIMATE, BLACK_IMAGE, learned_matches, drags)
    assert estimate.flow[80, 205] == pytest.approx((expected_dx, 0), abs=1)


def test_learned_matches_move_unmatched_object_but_not_background():
    background = cv2.addWeighted(load_photograph(512, 288), 0.6, make_texture(512, 288), 0.4, 0)
    start, end = (paste_disc(background, (x, 150), make_texture(81, 81, seed=x)) for x in (130, 330))
    grid = np.mgrid[6:512:12, 6:288:12].reshape(2, -1).T
    is_on_object, is_occluded = (np.hypot(*(grid - (x, 150)).T) < 40 for x in (130, 330))
    points = np.stack([grid, grid + np.outer(is_on_object, (200, 0))], axis=1)[~is_occluded].astype(float)

    def estimate_flow(matcher):
        return PairAnalysis(start, end, matcher=matcher).layers[0].estimate.flow

    start_distance, end_distance = (compute_radial_distance((x, 150), start.shape) for x in (130, 330))
    object_mask = start_distance < 30
    background_mask = (start_distance > 60) & (end_distance > 60)
    assert np.abs(estimate_flow(None)[object_mask] - (200, 0)).mean() > 20
    flow = estimate_flow(lambda *_: Matches(points, np.ones(len(points))))
    assert np.abs(flow[object_mask] - (200, 0)).max() < 2
    assert np.abs(flow[background_mask]).max() < 1
