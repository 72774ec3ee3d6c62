"""The distance map and iterative reference-based estimation."""

import numpy as np

from framer.flow.distance import Reference, distance_map, estimate_iteratively

FULL_CONFIDENCE = np.ones((20, 60), np.float32)


def make_flow(*vectors):
    """Return a flow [20, 60, 2] with one of three `vectors` in each third of its width."""
    return np.tile(np.repeat(np.float32(vectors), 20, axis=0), (20, 1, 1))


def test_distance_map_is_clipped_projection_or_time_if_static():
    to_end = make_flow((30, 40), (0, 0), (50, 0))
    to_frame = make_flow((6 + 8, 8 - 6), (0.01, 0), (70, 0))
    distance = distance_map(to_frame, to_end, 0.6, FULL_CONFIDENCE)
    np.testing.assert_allclose(distance[10, [10, 30, 50]], [0.2, 0.6, 1], atol=1e-3)


def test_distance_map_inpaints_pixels_without_confidence():
    confidence = FULL_CONFIDENCE.copy()
    confidence[:, 20:40] = 0
    to_frame = make_flow((10, 0), (45, 0), (10, 0))
    to_end = make_flow((50, 0), (50, 0), (50, 0))
    np.testing.assert_allclose(distance_map(to_frame, to_end, 0.5, confidence), 0.2, atol=1e-3)


def test_estimate_iteratively_takes_equal_steps():
    calls = []

    def predict_frame(distance, reference):
        calls.append((round(distance, 6), reference.frame, round(reference.distance, 6)))
        return f"frame {len(calls)}"

    assert estimate_iteratively(predict_frame, "start", 0.6, steps=3) == "frame 3"
    assert calls == [(0.2, "start", 0), (0.4, "frame 1", 0.2), (0.6, "frame 2", 0.4)]


def test_estimate_iteratively_converts_only_intermediate_results():
    references = []

    def predict_blend(distance, reference):
        references.append(reference)
        return f"blend at {distance}"

    def make_reference(blend, distance):
        return Reference(f"frame of {blend}", distance)

    first_reference = Reference("start", "zeros")
    assert estimate_iteratively(predict_blend, first_reference, 0.5, 2, make_reference) == "blend at 0.5"
    assert references == [first_reference, Reference("frame of blend at 0.25", 0.25)]
