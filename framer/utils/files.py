"""Atomic writes, and JSON and YAML readers that report every failure as a FramerError."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from framer.utils.errors import FramerError, format_error

TEMP_PREFIX = ".framer-"


def remove_temp_files(directory: Path) -> None:
    """Remove the temporary directories that killed processes left. No other process may be writing to `directory`."""
    for temp_directory in directory.glob(TEMP_PREFIX + "*"):
        shutil.rmtree(temp_directory, ignore_errors=True)


@contextmanager
def write_atomically(
    path: Path, stale_pattern: str | None = None, choose_target: Callable[[Path], Path] = lambda target: target
) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. If the block succeeds, sync it to disk and rename it to `path`.

    An existing directory is merged into, not replaced, because it may be a mount point. Its entries are removed only
    if the new directory has one of the same name, or if their name matches the regular expression `stale_pattern`.
    `choose_target` is called with the resolved `path` just before the rename, and can return another destination.
    """
    try:
        target = path.resolve()  # writes through a symlink, as `open` would
        target.parent.mkdir(parents=True, exist_ok=True)
        temp_parent = target if target.is_dir() else target.parent
        with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=temp_parent) as temp_directory:
            temp_path = Path(temp_directory, "output" + path.suffix)
            yield temp_path
            _apply_umask_to_weights(temp_path)
            _sync_files(temp_path)
            target = choose_target(target)
            if temp_path.is_dir() and target.is_dir():
                _merge_directory(temp_path, target, stale_pattern)
                return
            if target.is_file():
                shutil.copymode(target, temp_path)  # a private file stays private
            if target.parent == temp_parent:
                temp_path.replace(target)
            else:  # out of a directory, which may be a mount point
                shutil.move(temp_path, target)
    except OSError as error:
        raise FramerError(f"cannot write {path}: {format_error(error)}") from error


def _apply_umask_to_weights(temp_path: Path) -> None:
    """Give safetensors files the default permissions. The library ignores the umask and makes them owner-only."""
    for file in [temp_path, *temp_path.rglob("*")]:
        if file.suffix == ".safetensors":
            mode_reference = temp_path.with_name("mode-reference")
            mode_reference.touch()
            shutil.copymode(mode_reference, file)


def _sync_files(temp_path: Path) -> None:
    """Call fsync on each file. Otherwise a power failure after the rename could leave an empty file."""
    for file in filter(Path.is_file, [temp_path, *temp_path.rglob("*")]):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def _merge_directory(source: Path, target: Path, stale_pattern: str | None) -> None:
    """Move the entries of `source` into `target`, and roll back if any move fails."""
    backup = source.with_name("backup")
    backup.mkdir()
    new_names = {entry.name for entry in source.iterdir()}
    replaced_entries = [
        entry
        for entry in target.iterdir()
        if entry.name in new_names or (stale_pattern and re.fullmatch(stale_pattern, entry.name))
    ]
    moves = [(entry, backup / entry.name) for entry in replaced_entries]
    moves += [(source / name, target / name) for name in new_names]
    with ExitStack() as rollback:
        for old_path, new_path in moves:
            old_path.rename(new_path)
            rollback.callback(new_path.rename, old_path)
        rollback.pop_all()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FramerError(f"cannot read {path}: {format_error(error)}") from error


def read_config[Config](file: Path, schema: type[Config], overrides: Sequence[str] = ()) -> Config:
    """Merge the defaults of the dataclass `schema`, the YAML `file`, and `overrides` such as "optimizer.lr=3e-5"."""
    from omegaconf import OmegaConf  # takes 0.1 s to import, and most commands do not need it
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
    from yaml import YAMLError

    for override in overrides:
        if "=" not in override:
            raise FramerError(f"an override must have the form key=value, not {override!r}")
    try:
        with file.open("rb") as stream:
            merged = OmegaConf.merge(schema, OmegaConf.load(stream), OmegaConf.from_dotlist(list(overrides)))
        return cast(Config, OmegaConf.to_object(merged))
    except MissingMandatoryValue as error:
        raise FramerError(f"{file} is missing a required setting: add {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        location = error.full_key or f"in {file}"
        raise FramerError(f"invalid setting {location}: {format_error(error)}") from error
    except YAMLError as error:
        raise FramerError(f"cannot read {file}: {' '.join(str(error).split())}") from error
    except (OSError, ValueError, TypeError) as error:
        raise FramerError(f"cannot read {file}: {format_error(error)}") from error
