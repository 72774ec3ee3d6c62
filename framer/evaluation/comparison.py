"""The HTML page that compares several benchmark runs: their frames side by side, and their paired differences."""

from pathlib import Path
from urllib.parse import quote

import numpy as np

from framer.evaluation.clip_cache import save_frames
from framer.evaluation.datasets import Clip
from framer.evaluation.metrics import Metric, get_metrics
from framer.evaluation.precomputed import PrecomputedResults
from framer.evaluation.report import read_asset, render_page
from framer.evaluation.report_directory import PAGE_ASSETS_NAME
from framer.evaluation.run import BenchmarkRun
from framer.evaluation.summary import Report, list_per_clip_metrics, select_comparable_reports
from framer.evaluation.tables import build_tables, collect_warnings, format_legend
from framer.media.discovery import list_images
from framer.utils.files import write_atomically

MAX_CLIP_COUNT = 100  # The page needs a copy of each listed clip's ground truth.

ScoresByClip = dict[str, dict[str, float]]  # clip name -> metric name -> value


def write_comparison(output_directory: Path, runs: dict[str, BenchmarkRun], reports: dict[str, Report]) -> None:
    """Write `index.html` and its assets. `runs` and `reports` are keyed by the runs' labels.

    The tables list every run. The player shows only the runs that have the same clips as the first.
    """
    dataset = next(iter(runs.values())).dataset
    metrics = get_metrics(dataset.protocol)
    comparable_reports = select_comparable_reports(reports)
    comparable_runs = [runs[label] for label in comparable_reports]
    first_report = next(iter(comparable_reports.values()))
    metric_names = list_per_clip_metrics(first_report)
    sort_metric = metric_names[0] if metric_names else None
    run_scores = [{clip["name"]: clip["metrics"] for clip in report["clips"]} for report in comparable_reports.values()]
    clip_names = _sort_clips_by_score_range(run_scores, sort_metric)[:MAX_CLIP_COUNT]

    with write_atomically(output_directory / PAGE_ASSETS_NAME) as assets_directory:
        assets_directory.mkdir(exist_ok=True)
        frame_urls = {
            clip.name: _export_clip_frames(clip, comparable_runs, assets_directory)
            for clip in dataset
            if clip.name in clip_names
        }

    clips = []
    for name in clip_names:
        captions = [_format_caption(scores[name], metric_names, metrics) for scores in run_scores]
        clips.append({"name": name, "frameUrls": frame_urls[name], "captions": captions})
    context = {
        "title": dataset.protocol.title,
        "warnings": collect_warnings(reports),
        "metrics": metrics,
        "legend": format_legend(reports),
        "tables": list(build_tables(reports)),
        "sort_heading": metrics[sort_metric].heading if sort_metric else None,
        "clip_count": first_report["clip_count"],
        "player_data": {"labels": ["ground truth", *comparable_reports], "clips": clips},
        "script": read_asset("comparison.js"),
    }
    render_page("comparison.html", output_directory / "index.html", context)


def _sort_clips_by_score_range(run_scores: list[ScoresByClip], metric_name: str | None) -> list[str]:
    """Return the names of the clips that all runs have, by descending range of `metric_name` over the runs."""

    def compute_score_range(clip_name: str) -> float:
        clip_scores = [scores[clip_name] for scores in run_scores]
        values = [scores[metric_name] for scores in clip_scores if metric_name in scores]
        return float(np.ptp(values or [0]))

    common_names = [name for name in run_scores[0] if all(name in scores for scores in run_scores)]
    return sorted(common_names, key=compute_score_range, reverse=True)


def _export_clip_frames(clip: Clip, runs: list[BenchmarkRun], assets_directory: Path) -> list[list[str]]:
    """Return the relative frame URLs of each panel: the ground truth first, then each run.

    Frames from outside the report are copied to `assets_directory`, so the report can be moved.
    """

    def copy_frames(frames: np.ndarray, panel_index: int) -> list[str]:
        directory = assets_directory / str(panel_index) / clip.name
        save_frames(directory, frames)
        return _list_frame_urls(directory, PAGE_ASSETS_NAME, str(panel_index), clip.name)

    ground_truth = clip.load_frames()
    urls = [copy_frames(ground_truth, 0)]
    for panel_index, run in enumerate(runs, start=1):
        if isinstance(run.method, PrecomputedResults):
            urls.append(copy_frames(run.load_output(clip, ground_truth).frames, panel_index))
        else:
            directory = run.first_cache.get_frames_directory(clip)
            urls.append(_list_frame_urls(directory, run.output_directory.name, "frames", clip.name))
    return urls


def _list_frame_urls(directory: Path, *url_segments: str) -> list[str]:
    return [
        "/".join(quote(segment, errors="surrogateescape") for segment in (*url_segments, path.name))
        for path in list_images(directory)
    ]


def _format_caption(scores: dict[str, float], metric_names: list[str], metrics: dict[str, Metric]) -> str:
    """Join the scores with non-breaking spaces inside each, so that a line wraps only between metrics."""
    entries = [
        f"{metrics[name].heading} {metrics[name].format_value(scores[name])}" for name in metric_names if name in scores
    ]
    return " · ".join(entry.replace(" ", "\N{NO-BREAK SPACE}") for entry in entries)
