"""The arguments of `framer prepare`. The implementation is in `framer.data.preprocessing`."""

import argparse
from pathlib import Path
from typing import Any

from framer.cli.arguments import add_command, add_overwrite_option, check_size_argument, parse_size_argument
from framer.data.prepared_format import PreprocessConfig
from framer.diffusion.conditions import check_condition_names, list_condition_names
from framer.diffusion.settings import BASE_MODEL_ID
from framer.utils.errors import check_number


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "prepare", "cut videos into training clips and track points in them", resumable=True)
    defaults = PreprocessConfig()
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a directory of videos or of frames, or an OpenVid CSV")
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="the directory to use as training's data.path")
    add("--videos", type=Path, metavar="DIR", help="the directory of a CSV's videos (default: OpenVid's video/)")
    add(
        "--tracker",
        choices=["cotracker", "opencv"],
        default=defaults.tracker,
        help="the point tracker; opencv needs no weights (default: %(default)s)",
    )
    add(
        "--conditions",
        metavar="A,B",
        help=f"the ControlNet's conditions to store: {', '.join(list_condition_names())} (always: trajectories)",
    )
    add("--cache", action="store_true", help="also store latents and embeddings, so that training needs no encoders")
    add("--base", default=BASE_MODEL_ID, metavar="B", help="the VAE and image encoder for --cache (default: SVD-XT's)")
    add(
        "--size",
        type=parse_size_argument,
        default=defaults.size,
        metavar="WxH",
        help="center-crop and scale to this (default: 512x320)",
    )
    add("--frames", type=int, default=defaults.frames, metavar="N", help="frames per clip (default: %(default)s)")
    add("--interval", type=int, default=defaults.interval, metavar="N", help="the frame stride (default: %(default)s)")
    add("--max-clips", type=int, metavar="N", help="the maximum number of clips per video (default: no limit)")
    add("--timeout", type=float, default=120, metavar="S", help="seconds to decode one clip (default: %(default)s)")
    add_overwrite_option(parser)
    parser.set_defaults(run=run_prepare)


def run_prepare(args: argparse.Namespace) -> None:
    check_size_argument(args.size, 32, 4096)
    check_number("--frames", args.frames, 3, 128)
    check_number("--interval", args.interval, 1)
    check_number("--timeout", args.timeout, 1, 86_400)
    if args.max_clips is not None:
        check_number("--max-clips", args.max_clips, 1)
    conditions = []
    if args.conditions is not None:
        conditions = [name.strip() for name in args.conditions.split(",")]
        check_condition_names("--conditions", conditions)
    from framer.data.preprocessing import preprocess_videos

    width, height = args.size
    preprocess_videos(
        args.source,
        args.output,
        PreprocessConfig(width, height, args.frames, args.interval, args.tracker),
        video_directory=args.videos,
        cache_base=args.base if args.cache else None,
        max_clips=args.max_clips,
        timeout=args.timeout,
        overwrite=args.overwrite,
        conditions=conditions,
    )
