"""Writes benchmark results as JSON, Markdown, CSV, LaTeX and HTML."""

import csv
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from framer.evaluation.latex import format_latex_report
from framer.evaluation.markdown import escape_markdown, format_table_header, format_table_row
from framer.evaluation.metrics import METRICS, get_metrics
from framer.evaluation.protocol import Protocol
from framer.evaluation.summary import SECTIONS, Report
from framer.evaluation.tables import (
    build_tables,
    collect_warnings,
    compute_differences,
    format_legend,
    format_score,
    get_paper_results,
    list_metric_names,
)
from framer.utils.files import write_json, write_text

FORMULA_PREFIXES = ("=", "+", "-", "@")  # A spreadsheet evaluates a cell that starts with one of these.


def write_report(output_directory: Path, protocol: Protocol, label: str, report: Report) -> None:
    """Write one run's `report.*` and `index.html`. The page lists the worst clips first."""
    write_json(output_directory / "report.json", report, indent=1)
    _write_tables(output_directory, protocol, {label: report})
    metric_names = [name for name in report["metrics"] if not METRICS[name].is_frechet]
    clips = report["clips"]
    if metric_names:
        sort_metric = metric_names[0]
        sign = 1 if METRICS[sort_metric].higher_is_better else -1
        clips = sorted(clips, key=lambda clip: sign * clip["metrics"].get(sort_metric, 0))
    context = {
        "title": protocol.title,
        "label": label,
        "warnings": collect_warnings({label: report}),
        "metrics": get_metrics(protocol),
        "metric_names": metric_names,
        "format_score": format_score,
        "report": report,
        "clips": clips,
    }
    render_page("report.html", output_directory / "index.html", context)


def write_combined_report(output_directory: Path, protocol: Protocol, reports: dict[str, Report]) -> None:
    """Write `report.*` for several runs. `reports` is keyed by their labels."""
    differences: dict[str, Any] = {}
    for section in SECTIONS:
        for label, row in compute_differences(reports, section).items():
            differences.setdefault(label, {})[section] = {name: entry._asdict() for name, entry in row.items()}
    write_json(output_directory / "report.json", {"runs": reports, "differences": differences}, indent=1)
    _write_tables(output_directory, protocol, reports)


def read_asset(name: str) -> str:
    """Return the text of one of this package's templates or scripts."""
    return (files(__package__) / name).read_text(encoding="utf-8")


def render_page(template_name: str, output_path: Path, context: dict[str, Any]) -> None:
    """Render one of this package's Jinja templates to `output_path`."""
    write_text(output_path, jinja2.Template(read_asset(template_name), autoescape=True).render(context))


def format_markdown_report(protocol: Protocol, reports: dict[str, Report], paper: bool = True) -> str:
    """Format `reports`, keyed by run label, as Markdown. With `paper`, the paper's results follow the runs' rows."""
    clip_count = next(iter(reports.values()))["clip_count"]
    lines = [f"# {escape_markdown(protocol.title)}, {clip_count} clips", ""]
    for warning in collect_warnings(reports):
        lines += [f"**{escape_markdown(warning)}**", ""]

    metrics = get_metrics(protocol)
    for heading, metric_names, rows, section in build_tables(reports):
        lines += [f"## {escape_markdown(heading)}", ""]
        lines.append(format_table_header(["method", *(metrics[name].heading for name in metric_names)]))
        lines += [format_table_row([escape_markdown(label), *cells]) for label, cells in rows.items()]
        if paper:
            for label, scores in get_paper_results(protocol, section).items():
                values = [scores.get(name, "") for name in metric_names]
                lines.append(format_table_row([f"*paper:* {escape_markdown(label)}", *values]))
        lines.append("")
    lines += [format_legend(reports), ""]
    return "\n".join(lines)


def format_csv_report(reports: dict[str, Report]) -> str:
    """Return one row per run, with unrounded scores. A missing value is an empty cell."""
    has_seeds = any("seeds" in report for report in reports.values())
    rows = []
    for label, report in reports.items():
        row = {
            "method": f"'{label}" if label.lstrip().startswith(FORMULA_PREFIXES) else label,
            "clip_count": report["clip_count"],
            "comparable": str(report["comparable"]).lower(),
        }
        for section, prefix in zip(SECTIONS, ("", "middle_"), strict=True):
            for name in list_metric_names(reports, section):
                row[f"{prefix}{name}"] = report[section].get(name)
                row[f"{prefix}{name}_interval"] = report["intervals"][section].get(name)
                if has_seeds:
                    row[f"{prefix}{name}_seed_std"] = report.get("seed_std", {}).get(section, {}).get(name)
        rows.append(row)
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def _write_tables(output_directory: Path, protocol: Protocol, reports: dict[str, Report]) -> None:
    write_text(output_directory / "report.md", format_markdown_report(protocol, reports))
    write_text(output_directory / "report.csv", format_csv_report(reports))
    write_text(output_directory / "report.tex", format_latex_report(protocol, reports))
