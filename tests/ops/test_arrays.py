import numpy as np
import pytest

from framer.ops.arrays import fill_push_pull


@pytest.mark.parametrize("seed", range(10))
def test_fill_push_pull_preserves_valid_pixels_and_value_range(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 70, 2))
    valid_mask = rng.random(shape) < 0.03
    valid_mask[-1, -1] = True
    array = np.where(valid_mask[..., None], rng.uniform(5, 9, (*shape, 2)), 1000).astype(np.float32)
    filled = fill_push_pull(array, valid_mask)
    np.testing.assert_array_equal(filled[valid_mask], array[valid_mask])
    assert 4.99 < filled.min() <= filled.max() < 9.01
