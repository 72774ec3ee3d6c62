"""Downloads of weights. All of them check the cache first and are locked across processes."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from tqdm import tqdm

from framer.utils.errors import FramerError, format_error

logger = logging.getLogger(__name__)

# Called with the downloaded and the total byte count. An exception from it cancels the download.
ProgressCallback = Callable[[int, int], None]

_progress_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


class DownloadError(FramerError):
    """A failed download. The message is only the cause: the caller adds what was requested, and a hint."""


@contextmanager
def report_download_progress(callback: ProgressCallback) -> Iterator[None]:
    """Report the progress of Hugging Face Hub downloads in this context to `callback`."""
    token = _progress_callback.set(callback)
    try:
        yield
    finally:
        _progress_callback.reset(token)


def is_cached(repository: str, filename: str) -> bool:
    return isinstance(try_to_load_from_cache(repository, filename), str)


def fetch_file_if_exists(repository: str, filename: str) -> Path | None:
    """Return the local path of a file on the Hugging Face Hub, or None if `repository` has no such file."""
    # The cache also records missing files. Without a network, a request would block for almost a minute.
    cache_entry = try_to_load_from_cache(repository, filename)
    if cache_entry is not None:
        return Path(cache_entry) if isinstance(cache_entry, str) else None
    callback = _progress_callback.get()
    callback_errors: list[Exception] = []

    class DownloadProgressBar(tqdm):
        def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
            super().__init__(
                desc=filename, total=total, initial=initial, unit="B", unit_scale=True, delay=1, disable=None
            )
            self.downloaded_bytes = initial  # tqdm does not count while it is disabled

        def update(self, n: Any = 1) -> None:
            super().update(n)
            self.downloaded_bytes += int(n or 0)
            try:
                if callback:
                    callback(self.downloaded_bytes, self.total or 0)
            except Exception as error:
                callback_errors.append(error)  # the Hub client may wrap it in an exception of its own
                raise

    try:
        with _disable_xet() if callback else nullcontext():
            return Path(hf_hub_download(repository, filename, tqdm_class=DownloadProgressBar))  # it locks the file
    except Exception as error:  # an HTTP error, a full disk, or anything else that the client's HTTP library raises
        if callback_errors:
            raise callback_errors[0] from None
        if isinstance(error, LocalEntryNotFoundError):
            raise DownloadError(format_error(error.__cause__ or error)) from error
        if isinstance(error, EntryNotFoundError):
            return None
        raise DownloadError(format_error(error)) from error


@contextmanager
def _disable_xet() -> Iterator[None]:
    """Use plain HTTP. The Xet transport reports progress from its own threads, where an exception cannot cancel it."""
    was_disabled = constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_XET = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = was_disabled


def fetch_file(repository: str, filename: str) -> Path:
    """Return the local path of a file on the Hugging Face Hub. A missing file is a DownloadError."""
    path = fetch_file_if_exists(repository, filename)
    if path is None:
        raise DownloadError(f"repository {repository} has no file {filename}")
    return path


def fetch_model(repository: str) -> Path:
    """Return the local directory of a transformers model."""
    if not is_cached(repository, "model.safetensors"):
        logger.info("downloading %s", repository)
    fetch_file(repository, "config.json")
    return fetch_file(repository, "model.safetensors").parent


@contextmanager
def lock_torch_hub() -> Iterator[Path]:
    """Lock and yield the cache directory of torch.hub, whose own downloads take no lock."""
    import torch

    directory = Path(torch.hub.get_dir())
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "framer.lock"):
            yield directory
    except OSError as error:
        raise DownloadError(format_error(error)) from error


@dataclass(frozen=True)
class PretrainedWeights:
    """A weights file that is downloaded unless the user provides it in a directory."""

    filename: str  # in the user's directory
    source: str  # a URL, or "owner/repository/file" on the Hugging Face Hub
    sha256: str | None = None  # set for files that execute code when they are loaded

    def resolve_path(self, directory: Path | None, option: str = "--weights") -> Path:
        """Return the verified file from `directory`, or download it. `option` is the flag that error messages name."""
        if directory and (directory / self.filename).is_file():
            path = directory / self.filename
        else:
            try:
                path = self._download_file()
            except DownloadError as error:
                hint = f"save it as {self.filename} in the {option} directory"
                raise FramerError(f"cannot get {self.source} ({error}): {hint}") from error
        with path.open("rb") as stream:
            if self.sha256 and hashlib.file_digest(stream, "sha256").hexdigest() != self.sha256:
                raise FramerError(f"{path} is not the published file: expected SHA-256 {self.sha256}")
        return path

    def _download_file(self) -> Path:
        if not self.source.startswith("https://"):
            repository, filename = self.source.rsplit("/", 1)
            return fetch_file(repository, filename)
        import torch

        with lock_torch_hub() as directory:
            path = directory / "checkpoints" / self.filename
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                torch.hub.download_url_to_file(self.source, str(path))
        return path
