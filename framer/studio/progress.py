"""Progress reporting and cooperative cancellation for tasks that run in background threads."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any

from framer.utils.download import DownloadError, report_download_progress
from framer.utils.errors import FramerError, format_error

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.1  # seconds
BYTES_PER_MB = 10**6


class TaskCancelledError(Exception):
    """Raised inside a task at its first progress report after cancellation."""


class Progress:
    """The state that a background task shares with the threads that observe or cancel it.

    Attributes:
        message: What the task is doing, for display.
        fraction: The completed fraction in [0, 1], or None if it is unknown.
        partial_result: A part of the result that the client can already use, or None.
        cancelled: Set by another thread to stop the task.
    """

    def __init__(self, message: str = "") -> None:
        self.message = message
        self.fraction: float | None = None
        self.partial_result: Any = None
        self.cancelled = threading.Event()

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise TaskCancelledError

    def report_progress(self, activity: str, completed: int = 0, total: int = 0, unit: str = "") -> None:
        """Update the progress; a `total` of 0 means that it is unknown. Each call is a cancellation point."""
        self.raise_if_cancelled()
        if total:
            self.message = f"{activity} {min(completed, total):,} of {total:,} {unit}".strip()
            self.fraction = min(1, completed / total)
        else:
            self.message = activity
            self.fraction = None

    def track_downloads(self) -> AbstractContextManager[None]:
        """Return a context in which downloads report to this object, and so can be cancelled."""

        def report_bytes(received_bytes: int, total_bytes: int) -> None:
            self.report_progress("downloading", received_bytes // BYTES_PER_MB, total_bytes // BYTES_PER_MB, "MB")

        return report_download_progress(report_bytes)

    def start_thread[Result](self, task: Callable[[], Result]) -> Future[Result]:
        """Run `task` in a daemon thread, which unlike an executor's thread does not delay the interpreter's exit."""
        future: Future[Result] = Future()

        def run_task() -> None:
            try:
                with self.track_downloads():
                    future.set_result(task())
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run_task, daemon=True).start()
        return future

    def run_cancellable[Result](self, task: Callable[[], Result]) -> Result:
        """Run a task that may block without reporting, such as a stalled download. Cancellation abandons its thread."""
        future = self.start_thread(task)
        while not wait([future], POLL_INTERVAL).done:
            self.raise_if_cancelled()
        return future.result()

    def to_dict(self) -> dict[str, Any]:
        return {"message": self.message, "fraction": self.fraction}


def format_task_error(error: BaseException, download_hint: str = "") -> str:
    """Return the message to show for `error`. Anything but a FramerError is unexpected, and is also logged.

    The page has no command-line flags, so a failed download gets `download_hint` in place of the library's advice.
    """
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, DownloadError):
        cause = cause.__cause__
    if cause is not None:
        return f"the download failed ({cause}). Check the network and try again{download_hint}"
    if isinstance(error, FramerError):
        return re.sub(r"(?<= )--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", " "), str(error))
    logger.error("unexpected error in a studio task", exc_info=error)
    if isinstance(error, MemoryError):
        return "out of memory: reduce the image size or the frame count"
    return format_error(error)
