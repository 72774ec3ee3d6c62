"""A retiming job: a video file is rendered in resumable chunks, which are then muxed into the output."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from framer.control.video_edits import VideoEdit
from framer.interpolators.interface import InterpolationModel
from framer.media.decoding import get_video_stream, open_video
from framer.media.formats import is_directory_output
from framer.media.image_sequences import concatenate_sequences
from framer.media.muxing import Muxer
from framer.media.resizing import Size
from framer.media.side_data import SideData, list_side_data_losses, read_side_data
from framer.media.source import VideoSource
from framer.media.video import write_frames
from framer.retiming.chunks import ChunkStore
from framer.retiming.plan import RetimePlan
from framer.retiming.stream import retime_frames
from framer.utils.concurrency import get_worker_count
from framer.utils.distributed import SINGLE_PROCESS, ProcessGroup
from framer.utils.errors import FramerError
from framer.utils.outputs import FRAMES_OUTPUT, LockedOutput, lock_output

logger = logging.getLogger(__name__)

CHUNK_FRAMES = 120
PRE_ROLL_FRAMES = 16  # source frames read before the start, as motion context and for duplicate detection


class RetimeResult(NamedTuple):
    frame_count: int
    rate: Fraction
    ended_early: bool  # the source is truncated or damaged


def retime_video(
    video: Path | VideoSource,
    output: Path,
    edit: VideoEdit,
    load_model: Callable[[], InterpolationModel],
    model_signature: Any,
    *,
    size: Size | None = None,
    codec: str | None = None,
    quality: int | None = None,
    overwrite: bool = False,
    mask_directory: Path | None = None,
    inputs: Iterable[Path] = (),
    on_frame: Callable[[int, int], None] = lambda done, total: None,
    progress: bool = True,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> RetimeResult:
    """Retime `video` and write it to `output`, resuming an interrupted job with the same arguments.

    Args:
        video: A video file, an image sequence directory, or an open source.
        output: A video or animation file, or a directory for an image sequence.
        edit: The speed, trim, frame rate and motion controls.
        load_model: Called once, after all other arguments have been validated.
        model_signature: A value that identifies the weights and options. Chunks are reused only if it is unchanged.
        size: The output (width, height). By default, that of the source.
        codec: See `choose_encoding`.
        quality: From 1 to 100.
        overwrite: See `lock_output`.
        mask_directory: The base directory of the mask files in `edit`. If None, mask file names are rejected.
        inputs: Other input files, which `output` must not replace.
        on_frame: Called as `on_frame(done, total)` after each frame. An exception from it cancels the job.
        progress: Whether to show a progress bar on a terminal.
        process_group: The processes across which chunks are distributed. Each of them must call this function.
    """
    source = video if isinstance(video, VideoSource) else VideoSource(video)
    is_main_process = process_group.is_main_process
    output_type = FRAMES_OUTPUT if is_directory_output(output, codec) else None
    source_files = source.image_paths or [source.path]
    with lock_output(output, output_type, overwrite, inputs, is_main_process, source_files) as locked_output:
        plan = RetimePlan(source, output, edit, size, codec, quality, mask_directory)
        job = _RetimeJob(plan, locked_output, model_signature, process_group)
        try:
            if is_main_process:
                job.log_conversions(job.check_encoding())
            process_group.barrier()
            job.render_chunks(load_model, on_frame, progress and is_main_process)
            process_group.barrier()
            if is_main_process:
                job.concatenate_chunks()
        finally:
            job.chunks.remove_empty_directories()
    is_truncated = bool(source.timeline and source.timeline.is_truncated)
    ended_early = job.frame_count < 0.9 * plan.expected_frame_count or is_truncated
    if is_main_process:
        if ended_early and plan.edit.end is None:
            logger.warning("%s ends early: the file is truncated or damaged", source.path)
        logger.info("wrote %d frames at %g fps to %s", job.frame_count, plan.rate, output)
    return RetimeResult(job.frame_count, plan.rate, ended_early)


class _RetimeJob:
    def __init__(
        self, plan: RetimePlan, locked_output: LockedOutput, model_signature: Any, process_group: ProcessGroup
    ) -> None:
        self.plan = plan
        self.locked_output = locked_output
        self.output = output = locked_output.path
        self.process_group = process_group
        chunk_suffix = "" if plan.encoding.is_image_sequence else plan.encoding.codec.chunk_suffix
        self.chunks = ChunkStore(output, plan.compute_signature([CHUNK_FRAMES, model_signature]), chunk_suffix)
        pixel_aspect_ratio = plan.color_metadata.pixel_aspect_ratio
        self.muxer = Muxer(plan.source, plan.time_remap, plan.rate, plan.encoding, output.suffix, pixel_aspect_ratio)
        self.frame_count = 0  # of the output; set once the source has been read to its end

    def log_conversions(self, output_side_data: SideData) -> None:
        """Log any deinterlacing, and everything that the output format cannot store."""
        source, encoding = self.plan.source, self.plan.encoding
        if source.scan_type.description:
            logger.info("%s %s", source.path, source.scan_type.description)
        side_data_losses = list_side_data_losses(source.side_data, output_side_data)
        if (
            losses := encoding.list_unsupported_properties(self.plan.color_metadata)
            + side_data_losses
            + self.muxer.losses
        ):
            logger.warning("not kept in %s (%s): %s", self.output.name, encoding.codec_name, "; ".join(losses))

    def check_encoding(self) -> SideData:
        """Encode and mux one blank frame, so that errors are raised before rendering. Return the side data it kept."""
        plan, color_metadata = self.plan, self.plan.color_metadata
        if not plan.encoding.container.audio_codecs:  # animations and image sequences are not muxed
            return {}
        width, height = plan.canvas_size
        channel_count = 4 if color_metadata.has_alpha else 3
        blank_frame = np.zeros((height, width, channel_count), np.uint16 if color_metadata.high_bit_depth else np.uint8)
        with tempfile.TemporaryDirectory() as directory:
            chunk = Path(directory, "chunk" + self.chunks.suffix)
            write_frames(chunk, [blank_frame], plan.rate, color_metadata, plan.encoding)
            output = Path(directory, "output" + self.output.suffix)
            self.muxer.write_output({0: chunk}, 1, output, dry_run=True)
            with open_video(output) as file:
                return read_side_data(get_video_stream(file))

    def render_chunks(
        self, load_model: Callable[[], InterpolationModel], on_frame: Callable[[int, int], None], show_progress: bool
    ) -> None:
        """Render the missing chunks that are assigned to this process.

        An animation has no chunks: the main process writes it directly to the output.
        """
        plan, group = self.plan, self.process_group
        color_metadata, total = plan.color_metadata, plan.expected_frame_count
        is_chunk_complete = cache(self.chunks.is_complete)
        complete_chunk_count = sum(map(is_chunk_complete, range(math.ceil(total / CHUNK_FRAMES))))
        resumed_frame_count = min(total, CHUNK_FRAMES * complete_chunk_count)
        if resumed_frame_count and group.is_main_process:
            logger.info("resuming after %d frames", resumed_frame_count)

        def should_render(frame_index: int) -> bool:
            if plan.encoding.is_animation:
                return group.is_main_process
            chunk_index = frame_index // CHUNK_FRAMES
            return chunk_index % group.world_size == group.rank and not is_chunk_complete(chunk_index)

        def set_frame_count(frame_count: int) -> None:
            self.frame_count = frame_count

        def finalize_frames(indexed_images: Iterable[tuple[int, np.ndarray]]) -> Iterator[Any]:
            for frame_index, image in indexed_images:
                yield plan.finalize_frame(image)
                progress_bar.update(group.world_size)
                on_frame(frame_index + 1, total)

        model = load_model().with_options(progress=False)
        if color_metadata.has_alpha and not model.supports_alpha:
            logger.warning("this model does not support alpha: frames are composited on white")
        keeps_alpha = color_metadata.has_alpha and model.supports_alpha and plan.encoding.supports_alpha
        start_time = plan.time_remap.to_source_time(-1 / plan.rate) - PRE_ROLL_FRAMES / plan.source.nominal_rate
        frames = plan.source.iter_frames(start_time, replace(color_metadata, has_alpha=keeps_alpha), plan.render_size)
        worker_count = get_worker_count(math.prod(plan.render_size) * (2 if color_metadata.high_bit_depth else 1))
        disable = None if show_progress else True  # with None, tqdm shows the bar only on a terminal
        edit = replace(plan.edit, fps=plan.rate)
        rendered = retime_frames(
            model, frames, plan.source.nominal_rate, edit, worker_count, should_render, set_frame_count, color_metadata
        )
        with (
            closing(frames),
            closing(rendered),
            tqdm(total=total, initial=resumed_frame_count, unit="frame", leave=False, disable=disable) as progress_bar,
        ):
            if plan.encoding.is_animation and group.is_main_process:
                with self.locked_output.write_result() as temp_path:
                    write_frames(temp_path, finalize_frames(rendered), plan.rate, color_metadata, plan.encoding)
            for chunk_index, chunk in groupby(rendered, lambda item: item[0] // CHUNK_FRAMES):
                chunk_path = self.chunks.get_path(chunk_index)
                write_frames(chunk_path, finalize_frames(chunk), plan.rate, color_metadata, plan.encoding)
                self.chunks.mark_complete(chunk_index)

    def concatenate_chunks(self) -> None:
        if self.plan.encoding.is_animation:
            return
        if not self.frame_count:
            raise FramerError(f"cannot read {self.plan.source.path}: no frame can be decoded")
        chunk_paths = {
            first_index: self.chunks.get_verified_path(first_index // CHUNK_FRAMES)
            for first_index in range(0, self.frame_count, CHUNK_FRAMES)
        }
        with self.locked_output.write_result() as temp_path:
            if self.plan.encoding.is_image_sequence:
                concatenate_sequences(chunk_paths.values(), temp_path)
            else:
                self.muxer.write_output(chunk_paths, self.frame_count, temp_path)
        self.chunks.remove_chunks()
