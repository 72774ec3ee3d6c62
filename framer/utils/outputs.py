"""Output locking and overwrite protection: Framer replaces only its own unmodified result of the same source.

An output directory records its origin in a hidden marker file. For a single output file, the digests are recorded in
the user's state directory instead.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from framer.utils.errors import FramerError, format_error
from framer.utils.files import TEMP_PREFIX, read_json, write_atomically, write_json, write_text
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint

MARKER_FILE, MARKER_VERSION = ".framer", 1
MAX_NAME_BYTES = 200  # so that sidecar names stay under the 255-byte limit of most file systems
FRAME_NAME_PATTERN = r"frame_\d+\.(png|tif|exr)"
SYSTEM_FILES = ("Thumbs.db", "desktop.ini", "lost+found")  # ignored in output directories, like hidden files


@dataclass(frozen=True)
class OutputType:
    """A type of output directory.

    Attributes:
        name: The type's name in the marker file.
        managed_names: The entries that a resumable job writes. None is for a directory that is written in one step.
        is_legacy_output: Returns whether a release that predates marker files wrote a directory.
    """

    name: str
    managed_names: tuple[str, ...] | None = None
    is_legacy_output: Callable[[Path], bool] = lambda directory: False


FRAMES_OUTPUT = OutputType("frames")


class LockedOutput:
    """An output that is written in one step: a file, or a directory of frames. `lock_output` creates it.

    Attributes:
        written_path: Where `write_result` has put the result, or None before that.
    """

    def __init__(self, path: Path, output_type: OutputType | None, overwrite: bool, source_digest: str | None) -> None:
        self.path = path
        self.output_type = output_type
        self.overwrite = overwrite
        self.source_digest = source_digest
        self.written_path: Path | None = None
        self._initial_stats = self._stat_replaceable_files()

    @contextmanager
    def write_result(self) -> Iterator[Path]:
        """Yield a temporary path for the result, and then rename it to the output.

        If that would replace a file that was created or modified during the job, the result gets an unused name.
        """
        written_path = self.path

        def choose_target(target: Path) -> Path:
            nonlocal written_path
            if self.overwrite or self._stat_replaceable_files().items() <= self._initial_stats.items():
                return target
            written_path = _find_unused_path(target, keep_suffix=self.output_type is None)
            return written_path

        with write_atomically(self.path, FRAME_NAME_PATTERN, choose_target) as temp_path:
            yield temp_path
        self.written_path = written_path
        _record_digests(written_path, self.output_type, self.source_digest)

    def _stat_replaceable_files(self) -> dict[Path, tuple[int, int, int]]:
        """Return the inode, size and modification time of each existing file that the result would replace."""
        paths = _list_frames(self.path) if self.output_type and self.path.is_dir() else [self.path]
        stats = {path: path.stat() for path in paths if path.exists()}
        return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


@contextmanager
def lock_output(
    path: Path,
    output_type: OutputType | None = None,
    overwrite: bool = False,
    inputs: Iterable[Path] = (),
    is_main_process: bool = True,
    sources: Sequence[Path] = (),
) -> Iterator[LockedOutput]:
    """Check that `path` can be written, and lock it during the block.

    Args:
        path: The output file or directory.
        output_type: The type of an output directory, or None for a file.
        overwrite: Whether to allow replacing content that Framer did not write, or wrote from other `sources`.
        inputs: The job's input paths, which are never overwritten.
        is_main_process: Every process of a distributed job runs the checks, but only the main one locks and records.
        sources: The input files whose content identifies the job. They are never overwritten either.

    Yields:
        The output. Unless `output_type` has `managed_names`, write it with `LockedOutput.write_result`.

    Raises:
        FramerError: On entry, if `path` is not writable, is locked, or would replace an input or foreign content.
            On exit, if the result had to be written under another name.
    """
    with ExitStack() as stack:
        try:
            _check_output_path(path, output_type, [*sources, *inputs])
            if is_main_process:
                if output_type and output_type.managed_names and not path.exists():
                    path.mkdir(parents=True)
                    stack.callback(_remove_empty_output_directory, path)
                stack.enter_context(_acquire_lock(path))
            source_digest = compute_fingerprint(list(map(compute_file_digest, sources))) if sources else None
            output = LockedOutput(path, output_type, overwrite, source_digest)
            if not overwrite and (conflict := _find_conflict(path, output_type, source_digest)):
                raise FramerError(f"{conflict}: choose another output, or pass --overwrite")
            if is_main_process and output_type and output_type.managed_names:
                _write_marker(path, output_type)
        except (OSError, RuntimeError) as error:  # RuntimeError is a symlink loop
            raise FramerError(f"cannot write {path}: {format_error(error)}") from error
        yield output
        if output.written_path not in (None, path):
            raise FramerError(
                f"{path} changed during the job and was not replaced: the result is {output.written_path}"
            )


def check_no_aliases(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise a FramerError if an input is one of `outputs` or is inside one, by its path or through any link."""
    outputs_by_identity: dict[Any, Path] = {}
    for output in outputs:
        entries = output.iterdir() if output.is_dir() else ()
        outputs_by_identity |= {_get_file_identity(path): output for path in (output, *entries)}
    for input_path in dict.fromkeys(inputs):
        for path in (input_path, *Path(os.path.realpath(input_path)).parents):
            if aliased_output := outputs_by_identity.get(_get_file_identity(path)):
                raise FramerError(f"writing {aliased_output} would overwrite the input {input_path}")


def _get_file_identity(path: Path) -> tuple[int, int] | str:
    """Return the device and inode of the file that `path` leads to, or the resolved path if it has none."""
    with suppress(OSError):
        stat = path.stat()
        if stat.st_ino:  # some network file systems report 0
            return stat.st_dev, stat.st_ino
    return os.path.realpath(path)


def get_sidecar_path(path: Path, purpose: str) -> Path:
    """Return a hidden path on the same file system as `path`: inside it if it is a directory, or else next to it."""
    path = path.resolve()
    return path / f".framer.{purpose}" if path.is_dir() else path.with_name(f".{path.name}.framer-{purpose}")


def _get_written_paths(path: Path, output_type: OutputType | None) -> list[Path]:
    if output_type and output_type.managed_names:
        return [path / name for name in output_type.managed_names]
    return [path]


def _check_output_path(path: Path, output_type: OutputType | None, inputs: Iterable[Path]) -> None:
    name_bytes = len(os.fsencode(path.name))
    if name_bytes > MAX_NAME_BYTES:
        raise FramerError(f"the output name is too long: {name_bytes} bytes, and the limit is {MAX_NAME_BYTES}")
    with suppress(FileNotFoundError):
        path.stat()  # raises for a symlink loop, which `exists` would hide
    if not path.exists():
        return
    check_no_aliases(filter(Path.exists, _get_written_paths(path, output_type)), filter(os.path.exists, inputs))
    if not (path.is_dir() if output_type else path.is_file()):
        raise FramerError(f"{path} exists, and is not a {'directory' if output_type else 'file'}")
    has_write_bit = path.stat().st_mode & 0o222  # `os.access` is always true for root
    if not (os.access(path, os.W_OK) and has_write_bit):
        raise FramerError(f"cannot write {path}: it is read-only")


@contextmanager
def _acquire_lock(path: Path) -> Iterator[None]:
    lock_path = get_sidecar_path(path, "lock")
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=lock_path.parent):
        pass  # fails early if the directory is not writable
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise FramerError(f"{path} is locked by another Framer job: wait for it, or choose another output") from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _find_conflict(path: Path, output_type: OutputType | None, source_digest: str | None) -> str | None:
    """Describe the existing content of `path` that must not be replaced, or return None if there is none."""
    if not path.exists():
        return None
    if output_type:
        conflict = _find_directory_conflict(path, output_type)
        recorded_source = _read_marker(path).get("source") if _list_frames(path) else None
    elif path.stat().st_size == 0:
        return None
    else:
        recorded_digest, recorded_source = _read_digest_record(path)
        is_unmodified = recorded_digest == compute_file_digest(path)
        conflict = None if is_unmodified else f"{path} exists, and was modified or not written by Framer"
    has_other_source = recorded_source and recorded_source != source_digest  # earlier releases recorded none
    return conflict or (f"{path} is the result of another source" if has_other_source else None)


def _read_digest_record(file: Path) -> tuple[str, str]:
    """Return the recorded digests of the output `file` and of its sources. A missing one is ""."""
    try:
        file_digest, _, source_digest = _get_digest_record_path(file).read_text().partition(" ")
    except (OSError, ValueError):
        return "", ""
    return file_digest, source_digest


def _find_directory_conflict(directory: Path, output_type: OutputType) -> str | None:
    marker = _read_marker(directory)
    if marker and marker.get("kind") != output_type.name:
        return f"{directory} contains output of type {marker.get('kind')!r}, not {output_type.name!r}"
    if output_type.managed_names:
        if marker or output_type.is_legacy_output(directory):
            return None
        entries = _get_written_paths(directory, output_type)
    else:
        entries = sorted(directory.glob("[!.]*"))
    digests = marker.get("files", {})
    for entry in entries:
        is_unmodified = entry.name in digests and digests[entry.name] == compute_file_digest(entry)
        if entry.exists() and entry.name not in SYSTEM_FILES and not is_unmodified:
            return f"{directory} contains other files than Framer's output, such as {entry.name}"
    return None


def _list_frames(directory: Path) -> list[Path]:
    return [path for path in directory.glob("frame_*") if re.fullmatch(FRAME_NAME_PATTERN, path.name)]


def _find_unused_path(path: Path, keep_suffix: bool) -> Path:
    stem, suffix = (path.stem, path.suffix) if keep_suffix else (path.name, "")
    candidates = (path.with_name(f"{stem}-{number}{suffix}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _record_digests(path: Path, output_type: OutputType | None, source_digest: str | None) -> None:
    if output_type is None:
        with suppress(FramerError):  # without a writable state directory, the next run needs --overwrite
            write_text(_get_digest_record_path(path), f"{compute_file_digest(path)} {source_digest or ''}")
    else:
        digests = {file.name: compute_file_digest(file) for file in _list_frames(path)}
        _write_marker(path, output_type, files=digests, source=source_digest)


def _write_marker(directory: Path, output_type: OutputType, **extra_fields: Any) -> None:
    write_json(directory / MARKER_FILE, {"version": MARKER_VERSION, "kind": output_type.name, **extra_fields})


def _read_marker(directory: Path) -> dict[str, Any]:
    try:
        return dict(read_json(directory / MARKER_FILE))
    except (ValueError, TypeError):
        return {}


def _get_digest_record_path(file: Path) -> Path:
    return user_state_path("framer") / "outputs" / compute_fingerprint(str(file.resolve()))


def _remove_empty_output_directory(directory: Path) -> None:
    """Remove a new output directory if the job ended before writing anything to it."""
    with suppress(OSError):
        if [entry.name for entry in directory.iterdir()] == [MARKER_FILE]:
            (directory / MARKER_FILE).unlink()
        directory.rmdir()
