"""The arguments of `framer tally`. The implementation is in `framer.evaluation.tally`."""

import argparse
from pathlib import Path
from typing import Any

from framer.cli.arguments import add_command


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "tally", "count the votes of a user study")
    add = parser.add_argument
    add("study", type=Path, metavar="STUDY", help="the directory that `framer benchmark --study` wrote")
    add("votes", nargs="+", type=Path, metavar="VOTES", help="the participants' CSV files, or directories of them")
    parser.set_defaults(run=run_tally)


def run_tally(args: argparse.Namespace) -> None:
    from framer.evaluation.tally import tally_votes

    print(tally_votes(args.study, args.votes))
