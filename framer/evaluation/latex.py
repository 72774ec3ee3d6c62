"""Formats benchmark results as booktabs tables, in ASCII, so that they compile with any engine and font encoding."""

import re
import unicodedata
from typing import NamedTuple

from framer.evaluation.metrics import METRICS, get_metrics
from framer.evaluation.protocol import Protocol
from framer.evaluation.report_directory import CLIP_SETTING_KEYS
from framer.evaluation.summary import USAGE_REDUCERS, Report
from framer.evaluation.tables import (
    SECTION_HEADINGS,
    collect_warnings,
    format_legend,
    format_score,
    get_paper_results,
    list_metric_names,
)

# \thetable is defined by the document class, so the preamble is skipped if the file is included in a document.
PREAMBLE = r"""% Compile this file with pdflatex, or \input it in a document that loads booktabs.
\ifdefined\thetable\else
  \documentclass{article}
  \usepackage[landscape,margin=15mm]{geometry}
  \usepackage{booktabs,graphicx}
  \pagestyle{empty}
  \def\FramerEndDocument{\end{document}}
  \begin{document}
\fi
% With graphicx, a table that is wider than the line is scaled down.
\providecommand{\FramerFit}[1]{\sbox0{#1}\ifdim\wd0>\linewidth
  \ifdefined\resizebox\resizebox{\linewidth}{!}{#1}\else#1\fi\else#1\fi}
"""
POSTAMBLE = r"\csname FramerEndDocument\endcsname"

SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After \\, these would start its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{RIGHTWARDS ARROW}": r"$\rightarrow$",
    "\N{DAGGER}": r"$\dagger$",
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    **{
        letter: f"\\{command}{{}}"
        for letter, command in zip("ßæÆøØłŁ", ("ss", "ae", "AE", "o", "O", "l", "L"), strict=True)
    },
    **{
        unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}"): f"$\\{name}$"
        for name in ("alpha", "beta", "gamma", "delta", "epsilon", "eta", "theta", "lambda", "mu", "sigma", "tau")
    },
}
# The accent command of each combining character.
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


class _Row(NamedTuple):
    label: str
    scores: dict[str, float]
    cells: dict[str, str]  # the formatted scores, each of which starts with its mean
    clip_settings: list[object]  # Only rows with equal settings are ranked against each other.


def format_latex_report(protocol: Protocol, reports: dict[str, Report]) -> str:
    """Return one table per section of `reports`, which are keyed by run label."""
    sections = [section for section in SECTION_HEADINGS if list_metric_names(reports, section)]
    tables = [_format_table(protocol, reports, section) for section in sections]
    return "\n".join([PREAMBLE, *(tables or ["No metric was computed.\n"]), POSTAMBLE, ""])


def escape_latex(text: str) -> str:
    """Return `text` as one line of LaTeX. A character that the standard fonts lack becomes its code point."""
    single_line = " ".join(unicodedata.normalize("NFC", text).split())
    escaped = "".join(map(_escape_character, single_line))
    return re.sub(r"-(?=-)", "-{}", escaped)  # prevents the dash ligatures


def _escape_character(character: str) -> str:
    if character in SYMBOLS:
        return SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"(U+{ord(character):04X})"


def _format_table(protocol: Protocol, reports: dict[str, Report], section: str) -> str:
    metrics = get_metrics(protocol)
    names = list_metric_names(reports, section)
    run_rows = [
        _Row(
            label,
            report[section],
            {name: format_score(report, section, name) for name in report[section]},
            [report["clip_count"], *(report["settings"][key] for key in CLIP_SETTING_KEYS)],
        )
        for label, report in reports.items()
    ]
    paper_rows = []
    if all(report["comparable"] for report in reports.values()):
        for label, paper_scores in get_paper_results(protocol, section).items():
            # The paper's latency is from other hardware.
            scores = {name: value for name, value in paper_scores.items() if name not in USAGE_REDUCERS}
            cells = {name: str(value) for name, value in scores.items()}
            paper_rows.append(_Row(f"{label} (paper)", scores, cells, run_rows[0].clip_settings))

    clip_count = next(iter(reports.values()))["clip_count"]
    title = f"{protocol.title}, {clip_count} clips: {SECTION_HEADINGS[section].lower()}."
    # A skipped metric has no column, and its reason is of no use in a paper.
    warnings = collect_warnings({label: report | {"not_computed": {}} for label, report in reports.items()})
    caption = " ".join([title, format_legend(reports, paired=False), *warnings])
    headings = [
        escape_latex(metrics[name].heading) + (r" $\uparrow$" if metrics[name].higher_is_better else r" $\downarrow$")
        for name in names
    ]
    lines = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{escape_latex(caption)}}}", r"\smallskip"]
    lines += [rf"\FramerFit{{\begin{{tabular}}{{l{'c' * len(names)}}}", r"\toprule"]
    lines.append(" & ".join(["Method", *headings]) + r" \\")
    for rows in filter(None, (run_rows, paper_rows)):
        lines.append(r"\midrule")
        for row in rows:
            row_cells = [_format_cell(row, name, run_rows + paper_rows) for name in names]
            lines.append(" & ".join([escape_latex(row.label), *row_cells]) + r" \\")
    lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(lines)


def _format_cell(row: _Row, metric_name: str, rows: list[_Row]) -> str:
    """Format a score, in bold if it is the best of at least two. Scores that are printed alike are tied."""
    if metric_name not in row.scores:
        return "--"
    metric = METRICS[metric_name]
    ranked_rows = [other for other in rows if other.clip_settings == row.clip_settings and metric_name in other.scores]
    select_best = max if metric.higher_is_better else min
    best_score = select_best(other.scores[metric_name] for other in ranked_rows)
    mean, _, uncertainty = row.cells[metric_name].partition(" ")
    if len(ranked_rows) > 1 and metric.format_value(row.scores[metric_name]) == metric.format_value(best_score):
        mean = rf"\textbf{{{mean}}}"
    return rf"{mean} {{\scriptsize {escape_latex(uncertainty)}}}" if uncertainty else mean
