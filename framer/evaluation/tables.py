"""The tables and notes of a report, independent of the output format."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from framer.evaluation.metrics import METRICS, STATIC_PSNR
from framer.evaluation.protocol import Protocol
from framer.evaluation.summary import (
    PairedDifference,
    Report,
    compute_paired_difference,
    list_per_clip_metrics,
    select_comparable_reports,
)

SECTION_HEADINGS = {"metrics": "All generated frames", "middle": "The middle frame"}  # by the key in report.json


@dataclass(frozen=True)
class TableCell:
    text: str
    verdict: str = ""  # "better" or "worse" for a statistically significant difference

    def __str__(self) -> str:
        return f"{self.text} {self.verdict}".strip()


class ResultTable(NamedTuple):
    heading: str
    metric_names: list[str]
    rows: dict[str, list[TableCell]]  # run label -> one cell per metric
    section: str | None = None  # None for a table of paired differences


def build_tables(reports: dict[str, Report]) -> Iterator[ResultTable]:
    """Yield each section's scores, followed by the paired differences between each later run and the first."""
    first_label = next(iter(reports))
    for section, heading in SECTION_HEADINGS.items():
        if metric_names := list_metric_names(reports, section):
            rows = {
                label: [TableCell(format_score(report, section, name)) for name in metric_names]
                for label, report in reports.items()
            }
            yield ResultTable(heading, metric_names, rows, section)

        differences = compute_differences(reports, section)
        if paired_names := [name for name in METRICS if any(name in row for row in differences.values())]:
            rows = {
                label: [_make_difference_cell(name, row.get(name)) for name in paired_names]
                for label, row in differences.items()
            }
            yield ResultTable(f"{heading}, minus {first_label}", paired_names, rows)


def compute_differences(reports: dict[str, Report], section: str) -> dict[str, dict[str, PairedDifference]]:
    """Return the paired difference from the first run, by the label of each later run and by metric name."""
    (_, first_report), *other_reports = select_comparable_reports(reports).items()
    return {
        label: {
            name: difference
            for name in list_per_clip_metrics(first_report, section)
            if (difference := compute_paired_difference(first_report, report, section, name))
        }
        for label, report in other_reports
    }


def list_metric_names(reports: dict[str, Report], section: str) -> list[str]:
    return [name for name in METRICS if any(name in report[section] for report in reports.values())]


def get_paper_results(protocol: Protocol, section: str | None) -> dict[str, dict[str, float]]:
    return {"metrics": protocol.paper, "middle": protocol.paper_middle}.get(section or "", {})


def format_score(report: Report, section: str, metric_name: str) -> str:
    """Return "score ± interval (SD over seeds)", omitting what is missing."""
    format_value = METRICS[metric_name].format_value
    sources = (report[section], report["intervals"][section])
    text = " ± ".join(format_value(source[metric_name]) for source in sources if metric_name in source)
    seed_std = report.get("seed_std", {}).get(section, {}).get(metric_name)
    return text if seed_std is None else f"{text} (SD {format_value(seed_std)})"


def format_legend(reports: dict[str, Report], paired: bool = True) -> str:
    """Explain the notation of the tables. `paired` is whether they include the paired differences."""
    sentences = ["± is the 95% confidence interval over sequences."]
    if any(METRICS[name].is_frechet for name in list_metric_names(reports, "metrics")):
        sentences.append("For FID and FVD, it is a bootstrap interval.")
    if any("seeds" in report for report in reports.values()):
        sentences.append("SD is the standard deviation over seeds.")
    if paired and len(reports) > 1:
        sentences.append("Differences are paired by clip, and marked better or worse if their interval excludes 0.")
    return " ".join(sentences)


def collect_warnings(reports: dict[str, Report]) -> list[str]:
    """Return what a reader must know about the scores, as sentences. One that concerns only some runs names them."""
    first_clip_count = next(iter(reports.values()))["clip_count"]
    comparable_reports = select_comparable_reports(reports)
    labels_by_warning = defaultdict(list)
    for label, report in reports.items():
        warnings = list(_list_warnings(report))
        if label not in comparable_reports:
            warnings.append("The gap or the size differs from the first run's.")
        elif report["clip_count"] != first_clip_count:
            warnings.append(f"The scores are on {report['clip_count']} clips, not {first_clip_count}.")
        for warning in warnings:
            labels_by_warning[warning].append(label)
    return [
        warning if len(labels) == len(reports) else f"{', '.join(labels)}: {warning}"
        for warning, labels in labels_by_warning.items()
    ]


def _list_warnings(report: Report) -> Iterator[str]:
    if report["caveats"]:
        yield f"This run is not comparable with the paper: {'; '.join(report['caveats'])}."
    if "seeds" in report:
        yield f"The scores are means over the seeds {', '.join(report['seeds'])}."
    for resizing, clip_count in report["resized"].items():
        yield f"The results for {clip_count} of {report['clip_count']} clips were resized {resizing}."
    static_count = sum(clip["static"] for clip in report["clips"])
    if static_count and any(METRICS[name].excludes_static_clips for name in report["metrics"]):
        yield (
            f"The mean PSNR excludes {static_count} of {report['clip_count']} clips as static: each of their "
            f"ground-truth frames has at least {STATIC_PSNR:.0f} dB against the first."
        )
    for name, reason in report["not_computed"].items():
        yield f"{name} is not computed: {reason}."


def _make_difference_cell(metric_name: str, difference: PairedDifference | None) -> TableCell:
    if difference is None:
        return TableCell("")
    metric = METRICS[metric_name]
    text = metric.format_value(difference.mean, signed=True)
    if difference.interval is None:
        return TableCell(text)
    text += f" ± {metric.format_value(difference.interval)}"
    if abs(difference.mean) <= difference.interval:
        return TableCell(text)
    is_better = (difference.mean > 0) == metric.higher_is_better
    return TableCell(text, "better" if is_better else "worse")
