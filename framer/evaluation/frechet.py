"""The Fréchet distance between two sets of features, as used by FID and FVD, and its bootstrap distribution."""

from collections.abc import Sequence

import numpy as np

BOOTSTRAP_REPLICATE_COUNT = 50  # enough for a standard error (Efron and Tibshirani, 1993, section 6.4)
CHUNK_ROW_COUNT = 4096  # the number of feature vectors that are converted to float64 at a time


def compute_frechet_distance(first: np.ndarray, second: np.ndarray, counts: np.ndarray | None = None) -> float:
    """Return |m1 - m2|^2 + tr(C1 + C2 - 2 (C1 C2)^1/2).

    For any factors with C = F^T F, tr((C1 C2)^1/2) is the nuclear norm of F1 F2^T. That is stable for singular
    covariances, which occur whenever there are fewer samples than features, as with FVD on DAVIS-7.

    Args:
        first, second: Feature vectors [N, D].
        counts: How often each row occurs in both sets, [N]. By default, once.
    """
    if counts is None:
        counts = np.ones(len(first))
    first_mean, first_factor = _compute_moments(first, counts)
    second_mean, second_factor = _compute_moments(second, counts)
    product = first_factor @ second_factor.T
    nuclear_norm = np.sqrt(np.linalg.eigvalsh(product @ product.T).clip(0)).sum()
    trace_sum = np.square(first_factor).sum() + np.square(second_factor).sum()
    return max(0.0, float(np.square(first_mean - second_mean).sum() + trace_sum - 2 * nuclear_norm))


def bootstrap_frechet_distance(first: np.ndarray, second: np.ndarray, sequences: Sequence[str]) -> np.ndarray:
    """Return the distances [BOOTSTRAP_REPLICATE_COUNT] of a cluster bootstrap, which resamples whole sequences.

    `first` and `second` are [N, D], and `sequences` names the sequence of each row. The resamples depend only on
    `sequences`, so they are the same for every run on a dataset.
    """
    names, sequence_indices = np.unique(sequences, return_inverse=True)
    probabilities = np.full(len(names), 1 / len(names))
    resamples = np.random.default_rng(0).multinomial(len(names), probabilities, BOOTSTRAP_REPLICATE_COUNT)
    return np.array([compute_frechet_distance(first, second, counts[sequence_indices]) for counts in resamples])


def _compute_moments(features: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean [D], and a factor F [min(N, D), D] of the covariance F^T F, in float64."""
    rows = np.flatnonzero(counts)
    chunks = [rows[start : start + CHUNK_ROW_COUNT] for start in range(0, len(rows), CHUNK_ROW_COUNT)]
    mean = np.sum([counts[chunk] @ features[chunk].astype(np.float64) for chunk in chunks], axis=0) / counts.sum()
    row_scales = np.sqrt(counts / (counts.sum() - 1))[:, None]
    feature_count = features.shape[1]
    if len(rows) <= feature_count:
        return mean, (features[rows] - mean) * row_scales[rows]
    covariance = np.zeros((feature_count, feature_count))
    for chunk in chunks:
        centered = (features[chunk] - mean) * row_scales[chunk]
        covariance += centered.T @ centered
    try:
        return mean, np.linalg.cholesky(covariance, upper=True)
    except np.linalg.LinAlgError:  # The covariance is singular.
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        return mean, (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
