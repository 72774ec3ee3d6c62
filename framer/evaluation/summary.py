"""Aggregates per-frame scores into a report, with confidence intervals and paired differences."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from framer.evaluation.frechet import bootstrap_frechet_distance, compute_frechet_distance
from framer.evaluation.metrics import METRICS
from framer.evaluation.report_directory import CLIP_SETTING_KEYS

# The content of report.json. It has two sections of scores: "metrics" for all intermediate frames, and "middle".
Report = dict[str, Any]
SECTIONS = ("metrics", "middle")

# How resource usage is reduced over clips; all other metrics are averaged. The median discards the warm-up.
USAGE_REDUCERS: dict[str, Callable[..., Any]] = {"latency": np.median, "memory": np.max}
WHOLE_CLIP_METRICS = ("fvd", *USAGE_REDUCERS)  # These have no value for the middle frame.


class ClipResult(NamedTuple):
    """What a report needs of a clip, apart from its stored scores."""

    name: str
    sequence: str
    is_static: bool
    resizing: str | None  # how precomputed frames were resized
    usage_by_seed: dict[int, dict[str, float]]


class SeedSummary(NamedTuple):
    clips: list[dict[str, Any]]  # as in report.json
    totals: dict[str, dict[str, float]]  # by section and metric name
    replicates: dict[tuple[str, str], np.ndarray]  # of each Fréchet distance, by (section, metric name)


class PairedDifference(NamedTuple):
    mean: float
    interval: float | None  # The half-width of the 95% confidence interval, or None with a single sequence.


def summarize_seed(
    results: Sequence[ClipResult],
    seed: int,
    load_scores: Callable[[str], dict[str, np.ndarray]],
    metric_names: Sequence[str],
    gap: int,
) -> SeedSummary:
    """Reduce the scores of one `seed` over frames and clips. `load_scores` returns a clip's scorer outputs."""
    middle_index = (gap - 1) // 2  # among the intermediate frames
    section_frames = {"metrics": slice(None), "middle": slice(middle_index, middle_index + 1)}
    clips = []
    features: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)  # [2, N, D] per clip
    for result in results:
        scores: dict[str, Any] = {**load_scores(result.name), **result.usage_by_seed[seed]}
        clip: dict[str, Any] = {"name": result.name, "sequence": result.sequence, "static": result.is_static}
        clips.append(clip)
        for section, frames in section_frames.items():
            clip[section] = {}
            for name in metric_names:
                if name not in scores or (section == "middle" and name in WHOLE_CLIP_METRICS):
                    continue
                if METRICS[name].is_frechet:
                    features[section, name].append(scores[name][:, frames])
                    continue
                values = np.atleast_1d(scores[name])[frames]
                finite_values = values[np.isfinite(values)]
                if finite_values.size:
                    clip[section][name] = float(finite_values.mean())

    summary = SeedSummary(clips, {section: {} for section in SECTIONS}, {})
    sequences = [result.sequence for result in results]
    for section, totals in summary.totals.items():
        for name in metric_names:
            if (section, name) in features and len(clips) > 1:
                true_features, output_features = np.concatenate(features.pop((section, name)), axis=1)
                totals[name] = compute_frechet_distance(true_features, output_features)
                if len(set(sequences)) > 1:
                    row_sequences = np.repeat(sequences, len(true_features) // len(clips)).tolist()
                    replicates = bootstrap_frechet_distance(true_features, output_features, row_sequences)
                    summary.replicates[section, name] = replicates
            elif scored_clips := _select_scored_clips(clips, section, name):
                reduce_values = USAGE_REDUCERS.get(name, np.mean)
                totals[name] = float(reduce_values([clip[section][name] for clip in scored_clips]))
    return summary


def combine_seeds(summaries: dict[int, SeedSummary]) -> Report:
    """Return the keys of a report that contain scores: their means over the seeds, their intervals and their spread."""
    clips = [
        seed_clips[0] | _reduce_sections(seed_clips, np.mean)
        for seed_clips in zip(*(summary.clips for summary in summaries.values()), strict=True)
    ]
    seed_totals = [summary.totals for summary in summaries.values()]
    totals = _reduce_sections(seed_totals, np.mean)

    intervals: dict[str, dict[str, float]] = {section: {} for section in SECTIONS}
    for section in SECTIONS:
        for name in totals[section]:
            scored_clips = clips if METRICS[name].is_frechet else _select_scored_clips(clips, section, name)
            sequences = [clip["sequence"] for clip in scored_clips]
            sequence_count = len(set(sequences))
            if name in USAGE_REDUCERS or sequence_count < 2:
                continue
            if METRICS[name].is_frechet:
                # Duplicates bias every replicate upwards, so percentiles could exclude the estimate itself.
                replicates = np.mean([summary.replicates[section, name] for summary in summaries.values()], axis=0)
                intervals[section][name] = float(stdtrit(sequence_count - 1, 0.975) * replicates.std(ddof=1))
            else:
                values = np.array([clip[section][name] for clip in scored_clips])
                intervals[section][name] = compute_confidence_interval(values, sequences)

    report: Report = {**totals, "intervals": intervals, "clips": clips}
    if len(summaries) > 1:
        report["seed_std"] = _reduce_sections(seed_totals, lambda values: np.std(values, ddof=1), min_count=2)
        report["seeds"] = {str(seed): summary.totals for seed, summary in summaries.items()}
    return report


def _reduce_sections(
    entries: Sequence[dict[str, Any]], reduce_values: Callable[[list[float]], Any], min_count: int = 1
) -> dict[str, dict[str, float]]:
    """Reduce each metric of each section over those `entries` that have it, if at least `min_count` do."""
    reduced: dict[str, dict[str, float]] = {section: {} for section in SECTIONS}
    for section in SECTIONS:
        for name in dict.fromkeys(name for entry in entries for name in entry[section]):
            values = [entry[section][name] for entry in entries if name in entry[section]]
            if len(values) >= min_count:
                reduced[section][name] = float(reduce_values(values))
    return reduced


def _select_scored_clips(clips: Sequence[dict[str, Any]], section: str, metric_name: str) -> list[dict[str, Any]]:
    """Return the clips that count towards the mean of a metric."""
    excludes_static_clips = METRICS[metric_name].excludes_static_clips
    return [clip for clip in clips if metric_name in clip[section] and not (excludes_static_clips and clip["static"])]


def compute_confidence_interval(values: np.ndarray, sequences: Sequence[str]) -> float:
    """Return the half-width of the 95% confidence interval of the mean of `values` [N].

    Clips of one sequence are correlated, so this is a Student's t interval with a cluster-robust standard error.
    `sequences` names the cluster of each value.
    """
    _, sequence_indices = np.unique(sequences, return_inverse=True)
    residual_sums = np.bincount(sequence_indices, values - values.mean())
    sequence_count = len(residual_sums)
    correction = sequence_count / (sequence_count - 1)
    standard_error = np.sqrt(correction * np.square(residual_sums).sum()) / len(values)
    return float(stdtrit(sequence_count - 1, 0.975) * standard_error)


def compute_paired_difference(
    reference: Report, report: Report, section: str, metric_name: str
) -> PairedDifference | None:
    """Return `report` minus `reference` on the clips that both have scored, or None if there are none.

    Pairing cancels the variance between clips, so the interval is narrower than that of either run.
    """
    reference_scores = {
        clip["name"]: clip[section][metric_name] for clip in reference["clips"] if metric_name in clip[section]
    }
    scored_clips = _select_scored_clips(report["clips"], section, metric_name)
    clips = [clip for clip in scored_clips if clip["name"] in reference_scores]
    if not clips:
        return None
    differences = np.array([clip[section][metric_name] - reference_scores[clip["name"]] for clip in clips])
    sequences = [clip["sequence"] for clip in clips]
    interval = compute_confidence_interval(differences, sequences) if len(set(sequences)) > 1 else None
    return PairedDifference(float(differences.mean()), interval)


def select_comparable_reports(reports: dict[str, Report]) -> dict[str, Report]:
    """Return the reports with the same clip settings as the first, in which equal clip names mean equal frames."""
    first_settings = next(iter(reports.values()))["settings"]
    return {
        label: report
        for label, report in reports.items()
        if all(report["settings"][key] == first_settings[key] for key in CLIP_SETTING_KEYS)
    }


def list_per_clip_metrics(report: Report, section: str = "metrics") -> list[str]:
    """Return the names of the metrics whose total is a mean over the clips."""
    return [name for name in report[section] if not METRICS[name].is_frechet and name not in USAGE_REDUCERS]


def explain_undefined_metric(name: str) -> str:
    """Return why a metric that was computed has no value."""
    if METRICS[name].is_frechet:
        return "a Fréchet distance requires at least two clips"
    if name in USAGE_REDUCERS:
        return "the frames are precomputed"
    if name == "track_error":
        return "the method used no trajectories"
    return "it is undefined for these frames"
