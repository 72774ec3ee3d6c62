"""The implementation of `framer interpolate`. All inputs are validated before the model is loaded."""

import argparse
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from framer.cli.batch import choose_output_suffix, make_output_paths, run_batch
from framer.cli.model_options import build_model_spec
from framer.cli.pair_list import read_pairs
from framer.control.controls import MotionControl
from framer.control.drags import Drags, format_drags, parse_drags, parse_playback_settings, read_document
from framer.control.timing import parse_curve
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.motion import estimate_pair_motion
from framer.interpolators.regions import resolve_masks
from framer.interpolators.stills import FrameSequence, check_frame_count
from framer.media.color import convert_bit_depth, convert_color_space
from framer.media.color_metadata import SRGB
from framer.media.formats import choose_encoding, choose_image_encoding, is_directory_output
from framer.media.images import read_keyframes_with_metadata
from framer.media.masks import encode_mask_data_url, list_mask_files
from framer.media.resizing import get_size
from framer.media.video import check_output_size, write_frames, write_image
from framer.utils.errors import FramerError, check_number
from framer.utils.files import write_text
from framer.utils.outputs import FRAMES_OUTPUT, LockedOutput, check_no_aliases, lock_output

logger = logging.getLogger(__name__)

DEFAULT_FRAME_COUNT, DEFAULT_FPS = 14, 12
MAX_SAVED_MATCHES = 16

ModelLoader = Callable[[bool], InterpolationModel]  # the argument is whether the output has alpha


def interpolate_images(args: argparse.Namespace) -> None:
    load_requested_model = cache(build_model_spec(args).load)
    load_flow_model = cache(lambda: build_model_spec(args, for_video=True).load())

    def load_model(needs_alpha: bool) -> InterpolationModel:
        """`auto` could select the diffusion model, which does not support alpha."""
        return load_flow_model() if needs_alpha and args.model == "auto" else load_requested_model()

    if args.pairs is None:
        _write_clip(args.images, args.output, args, load_model)
    else:
        _write_pair_clips(args, load_model)


def _write_pair_clips(args: argparse.Namespace, load_model: ModelLoader) -> None:
    if args.images or args.save_tracks:
        raise FramerError("--pairs cannot be combined with IMAGE arguments or with --save-tracks")
    pairs = read_pairs(args.pairs)
    suffix = ".png" if args.at is not None and not args.format else choose_output_suffix(args)
    outputs = make_output_paths(args.output, [pair.get_output_name(suffix) for pair in pairs])
    inputs = [args.pairs, *(image for pair in pairs for image in (pair.start, pair.end))]
    check_no_aliases(outputs, inputs)
    jobs = {
        output.name: partial(_write_clip, [pair.start, pair.end], output, args, load_model)
        for pair, output in zip(pairs, outputs, strict=True)
    }
    run_batch(jobs)


def _write_clip(images: list[Path], output: Path, args: argparse.Namespace, load_model: ModelLoader) -> None:
    if len(images) < 2:
        raise FramerError(f"expected at least two images, not {len(images)}")
    keyframes, color_metadata = read_keyframes_with_metadata(images, args.crop)
    size = get_size(keyframes[0])
    drags = _read_drags(args, size, len(images))
    frame_count = drags.frames or DEFAULT_FRAME_COUNT
    fps = Fraction(DEFAULT_FPS if drags.fps is None else drags.fps)
    if args.at is None:
        encoding = choose_encoding(output, fps, color_metadata, args.codec, args.quality)
        output_count = len(drags.segments) * (frame_count - 1) + (0 if drags.loop else 1)
    else:
        check_number("--at", args.at, 0, 1)
        encoding = choose_image_encoding(output, args.quality)
        output_count = 1
    check_output_size(encoding, size, output_count)
    model_inputs = (getattr(args, name, None) for name in ("control", "lora"))
    inputs = [Path(path) for path in model_inputs if path]
    if args.drags:
        masks = [region.mask for motion_control in drags.segments for region in motion_control.regions]
        inputs += [args.drags, *list_mask_files(masks, args.drags.parent)]

    with _lock_outputs(output, args, images, inputs) as (locked_output, locked_tracks):
        if args.drags:  # segmentation needs 8-bit sRGB images
            srgb_images = (convert_color_space(keyframe, color_metadata, SRGB) for keyframe in keyframes)
            srgb8_images = [convert_bit_depth(image, high_bit_depth=False) for image in srgb_images]
            drags = resolve_masks(drags, srgb8_images, args.drags.parent, args.device)
        if losses := encoding.list_unsupported_properties(color_metadata):
            logger.warning("not kept in %s (%s): %s", output.name, encoding.codec_name, "; ".join(losses))
        keep_alpha = color_metadata.has_alpha and encoding.supports_alpha
        model = load_model(keep_alpha)
        if keep_alpha and not model.supports_alpha:
            logger.warning("this model does not support transparency: the images are composited over white")
            keep_alpha = False
        color_metadata = replace(color_metadata, has_alpha=keep_alpha)
        times = None if args.at is None else [args.at]
        sequence = FrameSequence(
            model, keyframes, frame_count, drags, keep_alpha, bool(drags.loop), args.draw_tracks, times, color_metadata
        )
        frames: Iterator[np.ndarray] = iter(tqdm(sequence, unit="frame", leave=False, disable=None, delay=1))
        with locked_output.write_result() as temp_path:
            if args.at is None:
                write_frames(temp_path, frames, fps, color_metadata, encoding)
            else:
                (frame,) = frames
                write_image(temp_path, frame, color_metadata, encoding)
        if locked_tracks:
            saved_drags = sequence.used_drags if args.drags else _add_feature_matches(sequence)
            with locked_tracks.write_result() as temp_path:
                write_text(temp_path, format_drags(saved_drags, encode_mask_data_url))
    logger.info("wrote %d frame%s of %dx%d to %s", output_count, "" if output_count == 1 else "s", *size, output)


@contextmanager
def _lock_outputs(
    output: Path, args: argparse.Namespace, images: list[Path], other_inputs: list[Path]
) -> Iterator[tuple[LockedOutput, LockedOutput | None]]:
    """Lock `output` and the --save-tracks file."""
    with ExitStack() as locks:
        lock = partial(lock_output, overwrite=args.overwrite, sources=images)
        output_type = FRAMES_OUTPUT if is_directory_output(output, args.codec) else None
        locked_output = locks.enter_context(lock(output, output_type, inputs=other_inputs))
        locked_tracks = None
        if args.save_tracks:
            if args.save_tracks.resolve().is_relative_to(output.resolve()) or args.save_tracks.is_dir():
                raise FramerError(f"--save-tracks must be a file outside the output, not {args.save_tracks}")
            locked_tracks = locks.enter_context(lock(args.save_tracks, inputs=[*other_inputs, Path(args.model)]))
        yield locked_output, locked_tracks


def _add_feature_matches(sequence: FrameSequence) -> Drags:
    """Return the drags that were used, with the most confident matches in each interval that has no trajectories."""
    segments = []
    for interval, motion_control in zip(sequence.intervals, sequence.used_drags.segments, strict=True):
        if not motion_control.trajectories:
            matches = estimate_pair_motion(interval.start(), interval.end()).matches
            motion_control = MotionControl(list(matches[:MAX_SAVED_MATCHES].round(2)))
        segments.append(motion_control)
    return replace(sequence.used_drags, segments=segments)


def _read_drags(args: argparse.Namespace, size: tuple[int, int], image_count: int) -> Drags:
    """Read the --drags file, if any. --frames, --fps, --loop and --ease override its keys."""
    content = read_document(args.drags) if args.drags else None
    frame_count, fps, loop = None, None, None
    if content is not None:
        frame_count, fps, loop = parse_playback_settings(content, str(args.drags))
    if args.frames is not None:
        frame_count = args.frames
    if args.fps is not None:
        fps = args.fps
    loop = args.loop or loop
    if frame_count is not None:
        check_frame_count(frame_count)
    interval_count = image_count if loop else image_count - 1
    if content is None:
        drags = Drags([MotionControl()] * interval_count)
    else:
        drags = parse_drags(content, str(args.drags), size, interval_count, frame_count or DEFAULT_FRAME_COUNT)
    ease = drags.ease if args.ease is None else parse_curve(args.ease)
    return replace(drags, ease=ease, frames=frame_count, fps=fps, loop=loop)
