"""The implementation of `framer benchmark`. All runs are validated before the first one starts."""

import argparse
import logging
from contextlib import ExitStack
from dataclasses import replace

from accelerate import PartialState

from framer.cli.model_options import build_model_spec
from framer.evaluation.comparison import write_comparison
from framer.evaluation.datasets import BenchmarkDataset
from framer.evaluation.ground_truth_tracks import GroundTruthTracker
from framer.evaluation.methods import InterpolationMethod
from framer.evaluation.metrics import METRICS
from framer.evaluation.precomputed import PrecomputedResults, export_inputs
from framer.evaluation.protocol import Protocol, load_protocol
from framer.evaluation.report import format_markdown_report, write_combined_report, write_report
from framer.evaluation.report_directory import COMPARISON_OUTPUT, REPORT_OUTPUT
from framer.evaluation.run import BenchmarkRun
from framer.evaluation.study import PAGE_DIRECTORY_NAME, STUDY_OUTPUT, write_study
from framer.interpolators.registry import BACKBONE_MODEL_TYPE, DIFFUSION_MODEL_TYPE
from framer.utils.devices import resolve_device
from framer.utils.distributed import init_process_group
from framer.utils.errors import FramerError, check_number
from framer.utils.outputs import lock_output

logger = logging.getLogger(__name__)

MAX_SEED_COUNT = 100


def run_job(args: argparse.Namespace, args_by_label: dict[str, argparse.Namespace], default_metrics: str) -> None:
    """Export the inputs and evaluate the runs, as `args` requests. `args_by_label` is empty without --runs."""
    protocol = load_protocol(args.dataset)
    _check_directories(args)
    state = init_process_group(args.device)
    if not state.is_main_process:
        logging.getLogger("framer").setLevel(logging.ERROR)
    if args.root and protocol.layout == "scenes":
        logger.warning("ROOT is not used, because the scenes are generated")

    if args.export_inputs and state.is_main_process:
        dataset = _make_dataset(args, protocol)
        clip_count = export_inputs(dataset, _make_tracker(args, state), args.export_inputs, args.overwrite)
        message = "wrote the inputs of %d clips to %s; --results expects %d frames per clip, keyframes included"
        logger.info(message, clip_count, args.export_inputs, dataset.protocol.gap + 1)
    if args.output:
        runs = {label: _make_run(run_args, protocol, state) for label, run_args in args_by_label.items()}
        if not args.runs:
            run = _make_run(args, protocol, state)
            runs = {_get_default_label(run): run}
            args_by_label = dict.fromkeys(runs, args)
        _check_unused_options(runs, args_by_label)
        if args.study:
            _check_study_runs(runs)
        metric_names = {
            label: _parse_metric_names(run_args.metrics, runs[label].dataset, default_metrics)
            for label, run_args in args_by_label.items()
        }
        _evaluate_runs(args, protocol, runs, metric_names, state)
    state.destroy_process_group()


def _evaluate_runs(
    args: argparse.Namespace,
    protocol: Protocol,
    runs: dict[str, BenchmarkRun],
    metric_names: dict[str, list[str]],
    state: PartialState,
) -> None:
    for run in runs.values():
        run.check_output_directory(args.overwrite)
    output_types = {run.output_directory: REPORT_OUTPUT for run in runs.values()}
    if args.runs:
        output_types[args.output] = COMPARISON_OUTPUT
    if args.study:
        if args.study.resolve() in [directory.resolve() for directory in output_types]:
            raise FramerError(f"--study needs its own directory, but {args.study} is that of a report")
        output_types[args.study] = STUDY_OUTPUT
    inputs = [run.method.directory for run in runs.values() if isinstance(run.method, PrecomputedResults)]

    with ExitStack() as locks:
        for directory in sorted(output_types):
            output_type = output_types[directory]
            locks.enter_context(lock_output(directory, output_type, args.overwrite, inputs, state.is_main_process))
        state.wait_for_everyone()
        reports = {}
        for label, run in runs.items():
            reports[label] = run(metric_names[label], args.weights)
            if state.is_main_process:
                write_report(run.output_directory, run.dataset.protocol, label, reports[label])
        if not state.is_main_process:
            return
        if args.runs:
            write_combined_report(args.output, protocol, reports)
            write_comparison(args.output, runs, reports)
        print(format_markdown_report(protocol, reports, paper=False), end="")
        logger.info("wrote %s and report.md, .json, .csv and .tex", args.output / "index.html")
        if args.study:
            write_study(args.study, runs, reports, args.overwrite)
            logger.info("wrote the user study: give the participants only %s", args.study / PAGE_DIRECTORY_NAME)


def _check_directories(args: argparse.Namespace) -> None:
    outputs = {"--output": args.output, "--export-inputs": args.export_inputs, "--study": args.study}
    for flag, directory in outputs.items():
        if args.root and directory and directory.resolve().is_relative_to(args.root.resolve()):
            raise FramerError(f"{flag} must be outside {args.root}, or its frames would become part of the dataset")
    if args.export_inputs and args.output and args.export_inputs.resolve() == args.output.resolve():
        raise FramerError(f"--export-inputs and --output must be different directories, but both are {args.output}")
    if args.weights and not args.weights.is_dir():
        raise FramerError(f"--weights must be a directory, but {args.weights} is not")


def _parse_metric_names(text: str | None, dataset: BenchmarkDataset, default_metrics: str) -> list[str]:
    if text is None:
        text = default_metrics + (", subject_psnr, subject_dists" if dataset.annotation_directory else "")
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in names:
        if name not in METRICS:
            raise FramerError(f"{name!r} is not a metric: --metrics accepts {', '.join(METRICS)}")
    return names


def _make_dataset(args: argparse.Namespace, protocol: Protocol) -> BenchmarkDataset:
    gap = protocol.gap if args.gap is None else args.gap
    size = list(args.size) if args.size else protocol.size
    if (gap, size) != (protocol.gap, protocol.size):
        caveat = "; ".join(filter(None, (protocol.caveat, "its gap or size is not the paper's")))
        protocol = replace(protocol, gap=gap, size=size, caveat=caveat)
    if args.clips is not None:
        check_number("--clips", args.clips, 1)
    if args.tracks == "known" and protocol.layout != "scenes":
        raise FramerError("--tracks known supports only generated scenes: use --tracks cotracker or opencv")
    return BenchmarkDataset(protocol, args.root, args.clips)


def _make_tracker(args: argparse.Namespace, state: PartialState) -> GroundTruthTracker:
    return GroundTruthTracker(args.tracks, resolve_device(args.device or state.device))


def _make_run(args: argparse.Namespace, protocol: Protocol, state: PartialState) -> BenchmarkRun:
    dataset = _make_dataset(args, protocol)
    tracker = _make_tracker(args, state)
    seeds = args.seeds or [getattr(args, "seed", 0)]
    check_number("the number of --seeds", len(seeds), 1, MAX_SEED_COUNT)
    for seed in seeds:
        check_number("each seed", seed, 0, 2**63 - 1, integer=True)
    if len(set(seeds)) < len(seeds):
        raise FramerError(f"--seeds must be distinct, not {','.join(map(str, seeds))}")
    if args.results:
        return BenchmarkRun(dataset, PrecomputedResults(args.results), tracker, [0], args.output, state)

    spec = build_model_spec(args, device=args.device or state.device).with_options(seed=seeds[0])
    method = InterpolationMethod(spec, args.tracks, args.true_distances)
    if args.true_distances and (method.is_baseline or spec.entry.model_type is not BACKBONE_MODEL_TYPE):
        raise FramerError(f"--true-distances requires --model to be a backbone, not {args.model}")
    if args.true_distances and args.tracks:
        raise FramerError("--true-distances and --tracks cannot be combined")
    return BenchmarkRun(dataset, method, tracker, seeds if method.is_stochastic else [0], args.output, state)


def _get_default_label(run: BenchmarkRun) -> str:
    method = run.method
    if isinstance(method, PrecomputedResults):
        return str(method.directory)
    spec = method.model_spec
    label = f"auto ({spec.name})" if spec.model == "auto" else spec.model
    if method.true_distances:
        return f"{label} with true distances"
    return f"{label} with {method.tracker} tracks" if method.tracker and not method.is_baseline else label


def _list_unused_options(run: BenchmarkRun, args: argparse.Namespace) -> set[str]:
    """Return the names of the options in `args` that cannot affect `run`."""
    names = set(build_model_spec(args).options)
    names |= {name for name in ("seeds", "base", "dtype", "compile", "true_distances") if getattr(args, name)}
    method = run.method
    if isinstance(method, PrecomputedResults):
        return names if args.model == "auto" else names | {"model"}
    if method.is_baseline:
        return names
    names -= {"dtype", "true_distances", *method.list_option_names()}
    if method.is_stochastic:
        names -= {"seeds", "compile"}
    return names - {"base"} if method.model_spec.entry.model_type is DIFFUSION_MODEL_TYPE else names


def _check_unused_options(runs: dict[str, BenchmarkRun], args_by_label: dict[str, argparse.Namespace]) -> None:
    """Refuse an unused option in the --runs file, whose label would misdescribe the run. Warn about the others."""

    def format_flag(name: str) -> str:
        return ("--no-" if name in ("detail", "align") else "--") + name.replace("_", "-")

    unused_names = {label: _list_unused_options(run, args_by_label[label]) for label, run in runs.items()}
    for label, names in unused_names.items():
        if own_names := names & getattr(args_by_label[label], "own_options", set()):
            raise FramerError(
                f"the run {label!r} sets {format_flag(min(own_names))}, which has no effect on "
                f"{_get_default_label(runs[label])}: remove it, or choose another --model"
            )
    for name in sorted(set.intersection(*unused_names.values())):
        logger.warning("%s has no effect on %s", format_flag(name), " or ".join(runs))


def _check_study_runs(runs: dict[str, BenchmarkRun]) -> None:
    if len(runs) < 2:
        raise FramerError(f"--study requires at least two runs, not {len(runs)}")
    protocols = [run.dataset.protocol for run in runs.values()]
    if any((protocol.gap, protocol.size) != (protocols[0].gap, protocols[0].size) for protocol in protocols):
        raise FramerError("--study requires all runs to have the same --gap and --size")
