"""Reading CSV files in the dialects that spreadsheets export."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from framer.utils.errors import FramerError, format_error

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = (
    20  # the number of leading lines that are inspected: title lines must end and the table begin within them
)
MAX_LINE_LENGTH = 1_000_000


def read_rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the whitespace-stripped cells of each non-empty row. The delimiter is detected."""
    try:
        # Invalid UTF-8 is tolerated, because it may be confined to columns that are not used, such as captions.
        with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as stream:
            lines = _read_lines(stream, file)
            leading_lines = list(islice(lines, HEADER_SEARCH_LINES))
            if leading_lines and (directive := re.fullmatch(r'"?sep=(.)"?\s*', leading_lines[0])):
                delimiter = directive[1]
                leading_lines[0] = "\n"  # drops Excel's "sep=" line without changing the line numbers
            else:
                delimiter = _detect_delimiter(leading_lines)
            rows = csv.reader(chain(leading_lines, lines), delimiter=delimiter, skipinitialspace=True, strict=True)
            for row in rows:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield rows.line_num, cells
    except (OSError, csv.Error) as error:
        raise FramerError(f"cannot read {file}: {format_error(error)}") from error


def _read_lines(stream: TextIO, file: Path) -> Iterator[str]:
    while line := stream.readline(MAX_LINE_LENGTH + 1):
        if "\0" in line:
            raise FramerError(f"{file} must be a CSV in UTF-8, but contains NUL bytes")
        if len(line) > MAX_LINE_LENGTH:
            raise FramerError(f"{file} must be a CSV, but has a line of more than {MAX_LINE_LENGTH:,} characters")
        yield line


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that occurs on the most lines. Counting occurrences would favor the commas in captions."""
    return max(DELIMITERS, key=lambda delimiter: sum(delimiter in line for line in lines))
