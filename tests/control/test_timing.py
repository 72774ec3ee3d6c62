import numpy as np
import pytest

from framer import FramerError
from framer.control.timing import parse_curve


@pytest.mark.parametrize(
    ("curve", "expected"),
    [("linear", 0.25), ("in", 1 / 16), ("ease-out", 7 / 16), ("in-out", 5 / 32), ("0.25:0.9,0.5:0.1", 0.9), ([], 0.25)],
)
def test_curve_has_expected_distance_at_quarter_time(curve, expected):
    np.testing.assert_allclose(parse_curve(curve)(np.array([0, 0.25, 1])), [0, expected, 1], atol=1e-12)


def test_curve_is_constant_between_equal_knots():
    assert parse_curve([[0, 0], [0.6, 0], [1, 1]])(np.linspace(0, 0.6, 9)).tolist() == [0] * 9


@pytest.mark.parametrize("seed", range(10))
def test_curve_interpolates_knots_without_overshoot(seed):
    rng = np.random.default_rng(seed)
    times, distances = np.sort(rng.random(4)), rng.random(4)
    curve = parse_curve(np.stack([times, distances], axis=1))
    np.testing.assert_allclose(curve(times), distances)
    samples = curve(np.linspace(times[1], times[2], 20))
    assert distances[1:3].min() - 1e-9 <= samples.min() <= samples.max() <= distances[1:3].max() + 1e-9


@pytest.mark.parametrize("curve", ["fast", "", "0.5", "0.5:nan", [[0.5, 2]], [[0, 1], [1, 0]], "0.6:0,0.4:1", 3, None])
def test_parse_curve_rejects_invalid_input(curve):
    with pytest.raises(FramerError, match="timing curve"):
        parse_curve(curve)
