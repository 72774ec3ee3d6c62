"""The arguments of `framer benchmark`. The implementation is in `framer.cli.benchmark_job`."""

import argparse
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framer.cli.arguments import (
    CommandParser,
    add_command,
    add_overwrite_option,
    make_argument_type,
    parse_size_argument,
)
from framer.cli.model_options import add_model_options
from framer.evaluation.protocol import PROTOCOL_NAMES
from framer.utils.errors import FramerError
from framer.utils.files import read_config

DEFAULT_METRICS = "psnr, ssim, lpips, dists, fid, fvd, latency, memory"
EXCLUSIVE_OPTIONS = (("model", "results"), ("seed", "seeds"))


@dataclass
class RunsConfig:
    """The schema of the --runs file."""

    runs: dict[str, str] = field(default_factory=dict)  # each run's label, and its command-line options


def add_parser(commands: Any) -> None:
    summary = "evaluate a model, a baseline or a directory of results on a dataset"
    parser = add_command(commands, "benchmark", summary, resumable=True)
    add = parser.add_argument
    add("dataset", metavar="DATASET", help=f"{', '.join(PROTOCOL_NAMES)}, or a YAML file")
    add("root", nargs="?", type=Path, metavar="ROOT", help="the dataset as downloaded, or VIDIM's directories")
    add("-o", "--output", type=Path, metavar="REPORT", help="the directory for frames and reports")
    add("--runs", type=Path, metavar="FILE", help="runs to compare with the first, as in configs/benchmarks/")
    add("--weights", type=Path, metavar="DIR", help="a directory with the metrics' weights, to avoid downloading them")
    add(
        "--export-inputs",
        type=Path,
        metavar="DIR",
        help="write each clip's start.png, end.png and, with --tracks, drags.json; without -o, evaluate nothing",
    )
    add("--study", type=Path, metavar="DIR", help="write a blind user study of the --runs, for `framer tally`")
    add_overwrite_option(parser)
    _add_run_options(parser)
    parser.set_defaults(run=run_benchmark)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that each run in the --runs file can override."""
    add = parser.add_argument
    add(
        "--metrics",
        metavar="A,B",
        help=f"by default {DEFAULT_METRICS}, and subject_psnr and subject_dists if there are masks; also ssim2d, niqe, "
        "lpips_vgg, lpips_alex, track_error, position_error, colour_error and strays",
    )
    add("--gap", type=int, metavar="N", help="the keyframe spacing in frames: 8 is 8x (default: the dataset's)")
    add("--size", type=parse_size_argument, metavar="WxH", help="resize the frames to this (default: the dataset's)")
    add("--clips", type=int, metavar="N", help="evaluate only the first N clips")
    add(
        "--tracks",
        choices=["cotracker", "opencv", "known"],
        help="condition on 5 ground-truth tracks from this source; known is for synthetic scenes",
    )
    add("--true-distances", action="store_true", help="give a backbone the ground-truth distance map")
    add(
        "--results",
        type=Path,
        metavar="DIR",
        help="evaluate DIR/CLIP.mp4 or DIR/CLIP/, of any size, instead of a model",
    )
    add(
        "--seeds",
        type=make_argument_type(_parse_seeds, "integers such as 0,1,2"),
        metavar="A,B",
        help="sample each clip with each seed, and report the mean and the standard deviation",
    )
    add_model_options(parser, extra_help="; also the baselines crossfade and minterpolate")


def _parse_seeds(text: str) -> list[int]:
    return sorted(map(int, text.split(",")))


def run_benchmark(args: argparse.Namespace) -> None:
    if args.output is None and (args.runs or args.results or not args.export_inputs):
        raise FramerError("-o REPORT is required, except to only export the inputs with --export-inputs")
    if args.study and not args.runs:
        raise FramerError("--study requires --runs, with at least two runs")
    _check_exclusive_options({name for name, value in vars(args).items() if value is not None} - {"model"}, "")
    args_by_label = _parse_runs(args) if args.runs else {}

    from framer.cli.benchmark_job import run_job

    run_job(args, args_by_label, DEFAULT_METRICS)


def _parse_runs(args: argparse.Namespace) -> dict[str, argparse.Namespace]:
    """Return each run's arguments by label. Their `own_options` names those from the file, not the command line."""
    parser = CommandParser(prog="framer benchmark")
    _add_run_options(parser)
    unset_options = dict.fromkeys(vars(parser.parse_args([])))
    args_by_label = {}
    for label, text in read_config(args.runs, RunsConfig).runs.items():
        try:
            parsed = parser.parse_args(shlex.split(text), argparse.Namespace(**unset_options))
        except ValueError as error:
            raise FramerError(f"{args.runs}: cannot parse the options of {label}: {error}") from error
        own_options = {name: value for name, value in vars(parsed).items() if value is not None}
        _check_exclusive_options(set(own_options), f"{args.runs}: {label}: ")
        options = vars(args) | own_options
        for first_name, second_name in EXCLUSIVE_OPTIONS:
            if first_name in own_options:  # Otherwise the inherited second option would take precedence.
                options[second_name] = None
        slug = re.sub(r"\W+", "-", label.lower()).strip("-")
        options["output"] = args.output / (slug or "run")
        args_by_label[label] = argparse.Namespace(**options, own_options=set(own_options))
    output_directories = {run_args.output for run_args in args_by_label.values()}
    if not args_by_label or len(output_directories) < len(args_by_label):
        raise FramerError(f"{args.runs} needs `runs:` with labels that differ in their letters or digits")
    return args_by_label


def _check_exclusive_options(names: set[str], message_prefix: str) -> None:
    for first_name, second_name in EXCLUSIVE_OPTIONS:
        if {first_name, second_name} <= names:
            raise FramerError(f"{message_prefix}--{first_name} and --{second_name} cannot be combined")
