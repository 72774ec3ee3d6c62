import numpy as np
import pytest

from framer import FramerError
from framer.control.trajectories import check_start_points, parse_trajectories, sample_trajectories


def test_control_points_are_evenly_spaced_in_time():
    tracks = sample_trajectories(parse_trajectories([[(0, 0), (10, 8), (20, 0)], [(3, 4)]]), 5)
    assert tracks[:, 0].tolist() == [
        [0, 0],
        [5, 6],
        [10, 8],
        [15, 6],
        [20, 0],
    ]  # PCHIP gives a parabola for these points
    assert tracks[:, 1].tolist() == [[3, 4]] * 5


@pytest.mark.parametrize("seed", range(20))
def test_trajectory_interpolates_control_points_without_overshoot(seed):
    rng = np.random.default_rng(seed)
    trajectory = rng.uniform(-500, 500, (rng.integers(2, 9), 2))
    track = sample_trajectories([trajectory], 10 * (len(trajectory) - 1) + 1)[:, 0]
    np.testing.assert_allclose(track[::10], trajectory)
    spans = track[:-1].reshape(-1, 10, 2)
    assert (spans >= np.minimum(trajectory[:-1], trajectory[1:])[:, None] - 1e-9).all()
    assert (spans <= np.maximum(trajectory[:-1], trajectory[1:])[:, None] + 1e-9).all()


@pytest.mark.parametrize(
    "trajectories",
    [
        5,
        "path",
        [[]],
        [[1, 2]],
        [[(1, 2, 3)]],
        [[("1", 2)]],
        [[(True, 2)]],
        [[(np.nan, 2)]],
        [[(1e30, 2)]],
        [[{"x": 1}]],
    ],
)
def test_parse_trajectories_rejects_malformed_input(trajectories):
    with pytest.raises(FramerError, match="must be"):
        parse_trajectories(trajectories)


def test_trajectory_may_leave_image_but_must_start_inside():
    check_start_points(parse_trajectories([[(0, 0), (-50, 900)], [(99, 49)]]), (100, 50))
    with pytest.raises(FramerError, match=r"track 2 starts at \(20, 51\), outside the 100x50 image"):
        check_start_points(parse_trajectories([[(0, 0)], [(20, 51), (20, 20)]]), (100, 50))
