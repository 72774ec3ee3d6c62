"""Markdown formatting for reports and measurement scripts."""

import re
from collections.abc import Iterable, Sequence


def format_table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_table_header(headings: Sequence[str]) -> str:
    """Return two lines: the column headings and the delimiter row."""
    return format_table_row(headings) + "\n" + format_table_row(["---"] * len(headings))


def escape_markdown(text: str) -> str:
    """Collapse whitespace and escape the characters that Markdown would interpret."""
    single_line = " ".join(text.split())
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", single_line)
