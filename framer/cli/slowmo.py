"""The arguments of `framer slowmo`. The implementation is in `framer.retiming`."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from framer.cli.arguments import add_command, add_encoding_options, parse_ratio_argument, parse_size_argument
from framer.cli.model_options import add_model_options, build_model_spec
from framer.utils.distributed import ProcessGroup, init_process_group


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "slowmo", "slow a video down, or change its frame rate", resumable=True)
    add = parser.add_argument
    add("videos", nargs="+", type=Path, metavar="VIDEO", help="a video, or a directory of frames or of videos")
    add(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="OUT",
        help=".mp4, .mov, .mkv, .webm, .gif, .webp or a directory",
    )
    add("--factor", type=parse_ratio_argument, metavar="K", help="multiply the duration by K")
    add(
        "--fps",
        type=parse_ratio_argument,
        metavar="RATE",
        help="the output frame rate, such as 60 or 60000/1001 (default: the video's)",
    )
    add("--speed", metavar="RAMP", help="a speed ramp of source second:speed points, such as 0:1,2:0.25,3:1")
    add("--start", metavar="TIME", help="the start time in the source, such as 83.5 or 1:23.5")
    add("--end", metavar="TIME", help="the end time in the source")
    add("--size", type=parse_size_argument, metavar="WxH", help="scale to this size, letterboxing if necessary")
    add("--shutter", type=float, metavar="DEGREES", help="the shutter angle of motion blur in speed-ups; film uses 180")
    add("--drags", type=Path, metavar="FILE", help="drags and regions for selected intervals, as the studio saves them")
    add("--protect", type=Path, metavar="MASK", help="an image that is white where pixels must not be interpolated")
    add(
        "--skip-repeats",
        action="store_true",
        default=None,
        help="interpolate across duplicate frames, as in animation on twos",
    )
    add(
        "--input-fps",
        type=parse_ratio_argument,
        metavar="RATE",
        help="override the input frame rate (default for images: 24)",
    )
    add_encoding_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run_slowmo)


def run_slowmo(args: argparse.Namespace) -> None:
    """With several processes, shard a single video by chunk, and several videos by video."""
    from framer.cli.batch import choose_output_suffix, make_output_paths, run_batch
    from framer.media.discovery import list_clips, list_images
    from framer.retiming.request import CONTROL_NAMES, RetimeRequest

    request = RetimeRequest({name: getattr(args, name) for name in CONTROL_NAMES}, args.drags, args.input_fps)
    videos = [video for path in args.videos for video in list_clips(path, args.output) or [path]]
    inputs = [*videos, *(image for video in videos if video.is_dir() for image in list_images(video))]
    state = init_process_group(args.device)
    process_group = ProcessGroup.from_state(state)
    spec = build_model_spec(args, device=args.device or state.device, for_video=True)
    job_options = {name: getattr(args, name) for name in ("size", "codec", "quality", "overwrite")}
    retime_video: Callable[..., object] = partial(
        request.run, cache(spec.load), spec.get_signature(), inputs=inputs, **job_options
    )
    try:
        if len(videos) == 1 and videos == args.videos:
            retime_video(videos[0], args.output, process_group=process_group)
            return
        output_names = [_get_clip_name(video) + choose_output_suffix(args, video.suffix) for video in videos]
        outputs = make_output_paths(args.output, output_names)
        shard = list(zip(videos, outputs, strict=True))[process_group.rank :: process_group.world_size]
        run_batch({str(video): partial(retime_video, video, output) for video, output in shard})
    finally:
        state.destroy_process_group()


def _get_clip_name(video: Path) -> str:
    """Return the name without its suffix. A dot in a directory's name, as in shot.001, does not start a suffix."""
    return video.absolute().name if video.is_dir() else video.stem
