"""The layout of a benchmark's output directory, and the check that a run may resume in it."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from framer.diffusion.settings import DiffusionOptions
from framer.migrations.benchmark_settings import is_release_0_1, upgrade_settings
from framer.utils.errors import FramerError
from framer.utils.files import read_json
from framer.utils.fingerprints import find_first_difference
from framer.utils.outputs import OutputType

SETTINGS_FILE_NAME = "settings.json"
REPORT_FILE_NAMES = ("report.json", "report.md", "report.csv", "report.tex", "index.html")
PAGE_ASSETS_NAME = "index.files"  # It cannot collide with a run's directory, whose name never contains a dot.
CLIP_SETTING_KEYS = ("gap", "step", "size", "fit")  # These settings determine the ground-truth frames.
# A change in one of these settings does not prevent resuming. It only invalidates the cached frames.
IMPLEMENTATION_KEYS = ("weights", "code", "dtype", "framer")


def _is_report_directory(directory: Path) -> bool:
    try:
        return {"version", "data", "gap"} <= set(read_json(directory / SETTINGS_FILE_NAME))
    except (FramerError, TypeError):
        return False


def _is_comparison_directory(directory: Path) -> bool:
    return any(map(_is_report_directory, directory.iterdir()))


REPORT_OUTPUT = OutputType(
    "a report",
    (SETTINGS_FILE_NAME, "frames", "scores", "previews", "seeds", *REPORT_FILE_NAMES),
    _is_report_directory,
)
COMPARISON_OUTPUT = OutputType("reports", (PAGE_ASSETS_NAME, *REPORT_FILE_NAMES), _is_comparison_directory)


def check_settings_match(directory: Path, settings: dict[str, Any]) -> None:
    """Raise a FramerError if `directory` contains a run whose settings differ from `settings`."""
    if not _is_report_directory(directory):
        return
    stored_settings = read_json(directory / SETTINGS_FILE_NAME)
    ignored_keys = set(IMPLEMENTATION_KEYS)
    if is_release_0_1(stored_settings):
        diffusion_defaults = {option.name: option.default for option in fields(DiffusionOptions)}
        stored_settings = upgrade_settings(stored_settings, diffusion_defaults)
        ignored_keys.add("matcher")  # Release 0.1 had no such option.
    stored_settings = {key: value for key, value in stored_settings.items() if key not in ignored_keys}
    settings = {key: value for key, value in settings.items() if key not in ignored_keys}
    if difference := find_first_difference(stored_settings, settings):
        raise FramerError(
            f"{directory} contains a run with {difference}: choose another directory, or pass --overwrite"
        )
