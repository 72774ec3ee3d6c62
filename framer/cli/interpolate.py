"""The arguments of `framer interpolate`. The implementation is in `framer.cli.interpolate_job`."""

import argparse
from pathlib import Path
from typing import Any

from framer.cli.arguments import add_command, add_encoding_options, parse_ratio_argument
from framer.cli.model_options import add_model_options


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "interpolate", "render the frames between two or more images")
    add = parser.add_argument
    add("images", nargs="*", type=Path, metavar="IMAGE", help="two or more keyframes; the first sets the size")
    add("-o", "--output", required=True, type=Path, metavar="OUT", help=".mp4, .mov, .webm, .gif, .webp or a directory")
    add("--pairs", type=Path, metavar="FILE", help="a CSV of START,END lines: one clip per line, in the directory OUT")
    add("--at", type=float, metavar="T", help="write only the frame at this time, from 0 to 1, as an image")
    add("--frames", type=int, metavar="N", help="frames from one keyframe to the next, including both (default: 14)")
    add("--fps", type=parse_ratio_argument, metavar="RATE", help="frame rate, such as 24 or 30000/1001 (default: 12)")
    add("--drags", type=Path, metavar="FILE", help='trajectories to follow, as JSON: {"tracks": [[[x, y], ...], ...]}')
    add("--ease", metavar="CURVE", help="the clip's timing curve: in, out, in-out, or points such as 0.5:0.2,0.8:0.9")
    add("--loop", action="store_true", default=None, help="also interpolate from the last image to the first")
    add("--crop", action="store_true", help="center-crop the other images to the aspect ratio of the first")
    add("--draw-tracks", action="store_true", help="draw the tracks over the output frames")
    add("--save-tracks", type=Path, metavar="FILE", help="save the tracks used, including autopilot's, as a drags file")
    add_encoding_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run_interpolate)


def run_interpolate(args: argparse.Namespace) -> None:
    from framer.cli.interpolate_job import interpolate_images

    interpolate_images(args)
