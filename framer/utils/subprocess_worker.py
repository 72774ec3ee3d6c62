"""A worker process for calls that may hang or crash, such as decoding a corrupt video."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from framer.utils.errors import FramerError, format_error

STARTUP_TIMEOUT = 300  # in seconds: imports can be slow on a cluster's file system
STDERR_FILENO = 2


class SubprocessWorker:
    """A process that starts on first use, and restarts after a crash or a call that exceeds `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._process_and_connection: tuple[Any, Connection] | None = None

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, computed in the worker. An exception, crash or timeout is a FramerError."""
        try:
            connection = self._ensure_started()
            connection.send((function, arguments))
            _receive_message(connection, STARTUP_TIMEOUT)  # importing `function` does not count toward `timeout`
            succeeded, result = _receive_message(connection, self.timeout)
        except (OSError, EOFError) as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise FramerError(f"the worker process timed out after {self.timeout:g} s") from error
            raise FramerError("the worker process crashed") from error
        if not succeeded:
            raise FramerError(result)
        return result

    def close(self) -> None:
        if self._process_and_connection is None:
            return
        process, connection = self._process_and_connection
        self._process_and_connection = None
        process.kill()
        process.join()
        connection.close()

    def _ensure_started(self) -> Connection:
        if self._process_and_connection is None:
            context = multiprocessing.get_context("spawn")  # a fork would inherit the CUDA context and held locks
            parent_connection, child_connection = context.Pipe()
            process = context.Process(target=_serve_calls, args=(child_connection,), daemon=True)
            process.start()
            child_connection.close()
            self._process_and_connection = process, parent_connection
        return self._process_and_connection[1]


def _receive_message(connection: Connection, timeout: float) -> Any:
    if not connection.poll(timeout):
        raise TimeoutError
    return connection.recv()


def _serve_calls(connection: Connection) -> None:
    # Signals are sent to the whole process group. The parent handles them, and the worker exits when the parent does.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR_FILENO)  # decoders print a line for every corrupt block
    while True:
        function, arguments = connection.recv()
        connection.send(None)  # acknowledges that `function` is imported
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, format_error(error)))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
