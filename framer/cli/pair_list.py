"""The CSV file of `framer interpolate --pairs`. docs/cli.md specifies the format."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from framer.media.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from framer.media.formats import CONTAINERS
from framer.utils.csv_files import HEADER_SEARCH_LINES, read_rows
from framer.utils.errors import FramerError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 32 * 10**6
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | CONTAINERS.keys()
# The words that identify a column in a header. The order matters: "start name" is the start column.
COLUMN_WORDS = {
    "start": {"start", "first", "from", "begin", "before", "source"},
    "end": {"end", "last", "to", "second", "after", "target"},
    "name": {"name", "output", "out"},
}


class ImagePair(NamedTuple):
    start: Path
    end: Path
    name: str  # of the output; it may be empty, or lack a suffix

    def get_output_name(self, default_suffix: str) -> str:
        """Return `name` with a suffix. The ".5" of "take 1.5" is not one."""
        if Path(self.name).suffix.lower() in MEDIA_SUFFIXES:
            return self.name
        return (self.name or f"{self.start.stem}-{self.end.stem}") + default_suffix


def read_pairs(file: Path) -> list[ImagePair]:
    """Read the pairs, with paths relative to `file`. Leading rows that name no image are titles or headers."""
    if file.is_file() and file.stat().st_size > MAX_FILE_BYTES:
        raise FramerError(f"{file} is too large for a pair list: the limit is {MAX_FILE_BYTES // 10**6} MB")
    pairs: list[ImagePair] = []
    header_rows: list[tuple[int, list[str]]] = []
    columns = None
    for line_number, row in read_rows(file):
        if not pairs:
            if not any(_is_image_path(cell, file.parent) for cell in row):
                header_rows.append((line_number, row))
                if len(header_rows) > HEADER_SEARCH_LINES:
                    break
                continue
            columns = _parse_header_rows(header_rows, file)
        cells = [cell for cell in row if cell] if columns is None else _select_cells(row, columns)
        start, end, name = [*cells, "", ""][:3]
        if not (start and end) or len(cells) > 3 or Path(name).name != name or name == "..":
            expected = "START,END or START,END,NAME, where NAME has no directory"
            raise FramerError(f"line {line_number} of {file} must be {expected}")
        if not pairs and not all(_is_image_path(cell, file.parent) for cell in (start, end)):
            raise FramerError(f"line {line_number} of {file} must name two images, not {start!r} and {end!r}")
        pairs.append(ImagePair(file.parent / start, file.parent / end, name))
    if not pairs:
        raise FramerError(f"{file} has no pairs: expected lines such as start.png,end.png")
    return pairs


def _is_image_path(cell: str, directory: Path) -> bool:
    return Path(cell).suffix.lower() in MEDIA_SUFFIXES or os.path.isfile(directory / cell)  # noqa: PTH113 (never raises)


def _select_cells(row: list[str], columns: list[int]) -> list[str]:
    return [row[column] if column < len(row) else "" for column in columns]


def _parse_header_rows(rows: list[tuple[int, list[str]]], file: Path) -> list[int] | None:
    """Return the indices of the start, end and optional name columns, or None if no row names them."""
    columns = None
    for line_number, row in reversed(rows):
        location = f"line {line_number} of {file}"
        is_title = sum(map(bool, row)) < 2
        if columns is None and not is_title and (columns := _find_columns(row, location)):
            continue
        if not is_title:
            logger.warning("%s names no image, and is read as a header: %s", location, ",".join(row))
    return columns


def _find_columns(header: list[str], location: str) -> list[int] | None:
    """Identify the columns by COLUMN_WORDS. Unknown names stand for a missing start and end, in that order."""
    indices: dict[str | None, list[int]] = {role: [] for role in (*COLUMN_WORDS, None)}
    for index, cell in enumerate(header):
        words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", cell)}
        if cell:
            indices[next((role for role in COLUMN_WORDS if words & COLUMN_WORDS[role]), None)].append(index)
    unknown_indices = indices.pop(None)
    if not any(indices.values()):
        return None
    missing_roles = [role for role in ("start", "end") if not indices[role]]
    if len(missing_roles) == len(unknown_indices):
        indices |= {role: [index] for role, index in zip(missing_roles, unknown_indices, strict=True)}
    if len(indices["start"]) != 1 or len(indices["end"]) != 1 or len(indices["name"]) > 1:
        expected = "one start column, one end column and at most one name column"
        raise FramerError(f"the header on {location} must have {expected}, not {','.join(header)}")
    return indices["start"] + indices["end"] + indices["name"]
