"""The entry point: parses the command line, runs the command, and reports an error as one line."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from framer import __version__
from framer.cli import benchmark, interpolate, prepare, slowmo, speed, studio, tally, train
from framer.cli.allocator import configure_allocator
from framer.cli.arguments import CommandParser
from framer.utils.errors import FramerError


def build_parser() -> CommandParser:
    parser = CommandParser(prog="framer", description="Controllable frame interpolation.")
    parser.add_argument("--version", action="version", version=f"framer {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (interpolate, slowmo, studio, prepare, train, benchmark, tally, speed):
        command.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle torch threads would spin on cores that OpenCV needs
    return run_command(lambda: args.run(args))


def run_command(command: Callable[[], None]) -> int:
    """Set up the process as a command-line program, run `command`, and return the exit status."""
    configure_allocator()
    try:
        with _log_to_stderr(), _interrupt_on_sigterm():
            command()
    except FramerError as error:
        print("framer: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except MemoryError:
        print("framer: error: out of memory: try smaller images or fewer frames", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("framer: interrupted", file=sys.stderr)
        return 130
    return 0


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("framer: %(message)s"))
    logger = logging.getLogger("framer")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that temporary files are removed as they are after Ctrl-C."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
