import numpy as np
import pytest

from framer.evaluation.frechet import bootstrap_frechet_distance, compute_frechet_distance


def make_features(mean, factor):
    """Return 50 samples whose mean is exactly `mean`, and whose covariance is exactly factor^T factor."""
    samples = np.random.default_rng(0).normal(size=(50, len(factor)))
    whitened, _ = np.linalg.qr(samples - samples.mean(0))
    return mean + np.sqrt(49) * whitened @ np.array(factor, float)


@pytest.mark.parametrize("feature_count", [4, 40])
def test_counts_equal_repeated_rows(feature_count, monkeypatch):
    rng = np.random.default_rng(0)
    first, second = rng.normal(100, 1, (2, 30, feature_count)).astype(np.float32)
    first[:, 0] = 0  # a dead unit, which makes the covariance singular
    counts = rng.integers(0, 4, 30)
    expected = compute_frechet_distance(first.repeat(counts, 0), second.repeat(counts, 0))
    monkeypatch.setattr("framer.evaluation.frechet.CHUNK_ROW_COUNT", 7)
    assert compute_frechet_distance(first, second, counts) == pytest.approx(expected, rel=1e-5)


def test_bootstrap_estimates_standard_error_of_clustered_samples():
    rng = np.random.default_rng(0)

    def draw_features():
        """Return 60 sequences of 5 identical rows. Ignoring the clusters would underestimate the error by sqrt(5)."""
        return rng.normal([[[0]], [[2]]], 1, (2, 60, 3)).repeat(5, axis=1)

    expected = np.std([compute_frechet_distance(*draw_features()) for _ in range(300)])
    replicates = bootstrap_frechet_distance(*draw_features(), np.arange(60).repeat(5))
    assert replicates.std() == pytest.approx(expected, rel=0.3)


def test_frechet_distance_matches_closed_form_for_noncommuting_covariances():
    factors = np.array([[2, 1], [0, 1]]), np.array([[1, -2], [1, 3]])
    first_covariance, second_covariance = (factor.T @ factor for factor in factors)
    product = first_covariance @ second_covariance
    # For a 2x2 matrix M, tr sqrt(M) = sqrt(tr M + 2 sqrt(det M)).
    cross_term = np.sqrt(np.trace(product) + 2 * np.sqrt(np.linalg.det(product)))
    expected = 25 + np.trace(first_covariance + second_covariance) - 2 * cross_term
    first = make_features((1, 1), factors[0])
    second = make_features((4, 5), factors[1])
    assert compute_frechet_distance(first, second) == pytest.approx(expected)


def test_frechet_distance_handles_singular_covariance():
    features = np.random.default_rng(0).normal(size=(20, 400))
    total_variance = features.var(0, ddof=1).sum()
    mean = features.mean(0)
    scaled_and_shifted = mean + 3 * (features - mean) + 1
    assert compute_frechet_distance(features, features) == pytest.approx(0, abs=1e-5)
    assert compute_frechet_distance(features, scaled_and_shifted) == pytest.approx(400 + 4 * total_variance)
