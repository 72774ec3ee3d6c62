"""Processing several inputs in one run. An input that fails does not stop the others."""

import argparse
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import av

from framer.media.formats import CONTAINERS, IMAGE_SEQUENCE
from framer.utils.errors import FramerError

logger = logging.getLogger(__name__)


def choose_output_suffix(args: argparse.Namespace, preferred_suffix: str = ".mp4") -> str:
    """Return the suffix of --format, or of the first container that supports --codec. An image sequence has none."""
    if args.format:
        return "." + args.format.lstrip(".")
    if args.codec in IMAGE_SEQUENCE.codecs:
        return ""

    def supports_codec(suffix: str) -> bool:
        return suffix in CONTAINERS and any(codec.startswith(args.codec or "") for codec in CONTAINERS[suffix].codecs)

    return next(filter(supports_codec, (preferred_suffix.lower(), *CONTAINERS)))


def make_output_paths(output_directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the path of each output. The names must be distinct on a case-insensitive file system."""
    if output_directory.suffix.lower() in CONTAINERS or output_directory.is_file():
        raise FramerError(f"with several inputs, --output must be a directory, not {output_directory}")
    for name, count in Counter(map(str.lower, names)).items():
        if count > 1:
            raise FramerError(f"two inputs would both be written to {output_directory / name}: rename one")
    return [output_directory / name for name in names]


def run_batch(jobs: Mapping[str, Callable[[], object]]) -> None:
    """Run all `jobs`, which are keyed by input name, and then raise a FramerError that lists any that failed."""
    failed_names = []
    for name, job in jobs.items():
        try:
            job()
        except (FramerError, av.FFmpegError) as error:
            logger.warning("skipping %s: %s", name, error)
            failed_names.append(name)
    if failed_names:
        raise FramerError(f"skipped {len(failed_names)} of {len(jobs)} inputs: {', '.join(failed_names)}")
