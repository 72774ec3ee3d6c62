"""The parser class, argument types, and the arguments that several commands share."""

import argparse
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NoReturn

from framer.utils.errors import check_number
from framer.utils.options import parse_quotient, parse_size

RESUME_HELP = " Run it again to resume, or under `accelerate launch -m framer` to shard."
CODECS = ("h264", "hevc", "av1", "vp9", "prores", "prores422", "prores4444", "ffv1", "png", "tiff", "exr")


class CommandParser(argparse.ArgumentParser):
    """A parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"framer: error: {message} (see `{self.prog} --help`)\n")


def add_command(commands: Any, name: str, summary: str, resumable: bool = False) -> argparse.ArgumentParser:
    """Add a subparser to `commands`, the result of `add_subparsers`."""
    description = summary.capitalize() + "." + (RESUME_HELP if resumable else "")
    return commands.add_parser(name, help=summary, description=description)


def add_overwrite_option(parser: Any) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace files that are not this job's earlier result")


def add_encoding_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    add = group.add_argument
    add(
        "--codec", type=str.lower, choices=CODECS, metavar="C", help=f"{', '.join(CODECS)} (default: to suit the input)"
    )
    add("--quality", type=int, metavar="Q", help="from 1 to 100 (default: 80)")
    add("--format", metavar="SUFFIX", help="the container of each output, if there are several: mp4, mov, gif, ...")
    add_overwrite_option(group)


def make_argument_type[Value](parse: Callable[[str], Value], expected: str) -> Callable[[str], Value]:
    """Wrap `parse` so that argparse's error message names the `expected` form instead of the function."""

    def parse_argument(text: str) -> Value:
        try:
            return parse(text)
        except (ValueError, ArithmeticError) as error:
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}") from error

    return parse_argument


def _parse_fraction(text: str) -> Fraction:
    return Fraction(parse_quotient(text)).limit_denominator(1001)


# Values of both types are range-checked where they are used.
parse_size_argument = make_argument_type(parse_size, "WxH")
parse_ratio_argument = make_argument_type(_parse_fraction, "a number or a ratio such as 30000/1001")


def check_size_argument(size: tuple[int, int], minimum: int, maximum: int) -> None:
    for length in size:
        check_number("each side of --size", length, minimum, maximum)
