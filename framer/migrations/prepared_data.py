"""Directories that earlier releases of `framer prepare` wrote."""

from contextlib import suppress
from pathlib import Path

from framer.utils.errors import FramerError
from framer.utils.files import read_json

FIRST_TINY_ENCODERS = "41522b43d34a0f22"  # the encoder fingerprint of the model "tiny-0.1"


def has_legacy_tiny_cache(directory: Path) -> bool:
    """Return whether the latents in `directory` were cached with "tiny-0.1", which release 0.1 named "tiny"."""
    with suppress(FramerError, KeyError, TypeError):  # the code that opens the directory reports a damaged one
        settings = read_json(directory / "settings.json")
        return settings["version"] == 1 and settings["recipe"]["cached_with"] == FIRST_TINY_ENCODERS
    return False


def is_video_older_than_record(video_mtime_ns: int | None, record_file: Path) -> bool:
    """Return whether a video was last modified before its `record_file` was written.

    Release 0.1 stored no digest of a video, so only the modification times show whether its clips are up to date.
    """
    return record_file.exists() and video_mtime_ns is not None and video_mtime_ns <= record_file.stat().st_mtime_ns
