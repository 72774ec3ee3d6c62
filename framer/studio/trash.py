"""Soft deletion. Deleting a project or a render job only adds a marker file to its directory, so it can be undone."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MARKER_FILE = "deleted"
RETENTION_SECONDS = 24 * 3600


def is_deleted(directory: Path) -> bool:
    return (directory / MARKER_FILE).exists()


def set_deleted(directory: Path, deleted: bool) -> None:
    if deleted:
        (directory / MARKER_FILE).touch()
    else:
        (directory / MARKER_FILE).unlink(missing_ok=True)


def remove_expired(directories: Iterable[Path], min_age: float) -> None:
    """Permanently remove those of `directories` that were marked as deleted at least `min_age` seconds ago."""
    for directory in directories:
        if not is_deleted(directory):
            continue
        age = time.time() - (directory / MARKER_FILE).stat().st_mtime
        if age >= min_age:
            shutil.rmtree(directory, ignore_errors=True)


def remove_stale_paths(paths: Iterable[Path]) -> None:
    """Remove the files and directories among `paths` that have not been modified for `RETENTION_SECONDS`."""
    for path in list(paths):
        with suppress(OSError):  # A running task may remove its own temporary path at any time.
            if time.time() - path.lstat().st_mtime <= RETENTION_SECONDS:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
