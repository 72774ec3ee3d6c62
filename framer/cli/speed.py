"""The arguments of `framer speed`. The implementation is in `framer.evaluation.speed`."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from framer.cli.arguments import add_command, check_size_argument, parse_size_argument
from framer.cli.model_options import add_device_options
from framer.utils.devices import resolve_device, resolve_dtype
from framer.utils.errors import FramerError, check_number


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "speed", "compare a model's speed with a baseline's on this machine")
    models = parser.add_subparsers(title="models", metavar="MODEL", required=True)

    diffusion = models.add_parser("diffusion", help="full-size random weights, against the authors' computation")
    _add_size_option(diffusion, "512x320", "the frame size, in multiples of 64")
    add = diffusion.add_argument
    add("--frames", type=int, default=14, metavar="N", help="the frame count (default: %(default)s)")
    add("--timed-steps", type=int, default=30, metavar="N", help="run N of the 30 steps, and extrapolate the total")
    add_device_options(diffusion)
    add("--compile", action="store_true", help="compile the optimized blocks first")
    diffusion.set_defaults(run=time_diffusion_model)

    wan = models.add_parser("wan", help="Wan VACE 1.3B with random weights, against diffusers' pipeline")
    _add_size_option(wan, "832x480", "the frame size, in multiples of 16")
    add = wan.add_argument
    add("--frames", type=int, default=17, metavar="N", help="the frame count, 4n + 1 (default: %(default)s)")
    add("--timed-steps", type=int, default=50, metavar="N", help="run N of the 50 steps, and extrapolate the total")
    add("--depth", type=float, default=1, metavar="FRACTION", help="keep this fraction of the layers (default: all)")
    add_device_options(wan)
    wan.set_defaults(run=time_wan_model)

    flow = models.add_parser("flow", help="the built-in models, against FFmpeg's minterpolate and RIFE 4.26")
    add = flow.add_argument
    add("video", nargs="?", type=Path, metavar="VIDEO", help="the input video (default: a synthetic scene)")
    _add_size_option(flow, "1280x720", "the size of the synthetic scene")
    add("--frames", type=int, default=24, metavar="N", help="the frame count (default: %(default)s)")
    flow.set_defaults(run=time_flow_models)

    backbones = models.add_parser("backbones", help="published backbones, each against its reference implementation")
    add = backbones.add_argument
    add(
        "names",
        nargs="*",
        default=["rife-4.26", "rife-hdv3"],
        metavar="NAME",
        help="a checkpoint, or an architecture such as ifrnet with random weights (default: rife-4.26 rife-hdv3)",
    )
    _add_size_option(backbones, "1280x720", "the frame size")
    add("--pairs", type=int, default=5, metavar="N", help="report the median over N pairs (default: %(default)s)")
    add_device_options(backbones)
    backbones.set_defaults(run=time_backbones)


def _add_size_option(parser: argparse.ArgumentParser, default: str, description: str) -> None:
    help_text = f"{description} (default: {default})"
    parser.add_argument("--size", type=parse_size_argument, default=default, metavar="WxH", help=help_text)


def time_diffusion_model(args: argparse.Namespace) -> None:
    if not all(128 <= length <= 2048 and length % 64 == 0 for length in args.size):
        width, height = args.size
        raise FramerError(f"each side of --size must be a multiple of 64 from 128 to 2048, not {width}x{height}")
    check_number("--frames", args.frames, 3, 128)
    check_number("--timed-steps", args.timed_steps, 2, 30)
    from framer.evaluation.speed.diffusion import measure_diffusion_speed

    device = resolve_device(args.device)
    dtype = resolve_dtype(args.dtype, device)
    _print_lines(measure_diffusion_speed(args.size, args.frames, args.timed_steps, device, dtype, args.compile))


def time_wan_model(args: argparse.Namespace) -> None:
    check_size_argument(args.size, 64, 2048)
    check_number("--frames", args.frames, 5, 81)
    check_number("--timed-steps", args.timed_steps, 2, 50)
    check_number("--depth", args.depth, 0.01, 1)
    width, height = args.size
    if width % 16 or height % 16 or args.frames % 4 != 1:
        raise FramerError(f"--size must be multiples of 16 and --frames 4n + 1, not {width}x{height} and {args.frames}")
    from framer.evaluation.speed.wan import measure_wan_speed
    from framer.interpolators.video_diffusion import resolve_video_dtype

    device = resolve_device(args.device)
    dtype = resolve_video_dtype(args.dtype, device)
    _print_lines(measure_wan_speed(args.size, args.frames, args.timed_steps, args.depth, device, dtype))


def time_flow_models(args: argparse.Namespace) -> None:
    check_size_argument(args.size, 64, 8192)
    check_number("--frames", args.frames, 4, 1000)
    from framer.evaluation.speed.flow import measure_flow_speed

    _print_lines(measure_flow_speed(args.video, args.size, args.frames))


def time_backbones(args: argparse.Namespace) -> None:
    check_size_argument(args.size, 64, 8192)
    check_number("--pairs", args.pairs, 1, 1000)
    from framer.evaluation.speed.backbones import measure_backbone_speed

    device = resolve_device(args.device)
    dtype = resolve_dtype(args.dtype, device)
    _print_lines(measure_backbone_speed(args.names, args.size, args.pairs, device, dtype))


def _print_lines(lines: Iterable[str]) -> None:
    """Print each line as soon as it is measured."""
    for line in lines:
        print(line, flush=True)
