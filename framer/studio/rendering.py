"""Rendering a job at full resolution, and exporting its output in each download format."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from framer.control.video_edits import VideoEdit, build_edit
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.stills import FrameSequence
from framer.media.color_metadata import ColorMetadata
from framer.media.discovery import list_images
from framer.media.formats import choose_encoding
from framer.media.images import read_keyframes_with_metadata
from framer.media.muxing import Muxer
from framer.media.source import VideoSource
from framer.media.video import write_frames
from framer.retiming.job import retime_video
from framer.retiming.time_remap import TimeRemap
from framer.studio.drags_import import load_drags
from framer.studio.images import convert_for_display
from framer.studio.model_catalog import ModelCatalog
from framer.studio.progress import Progress
from framer.studio.projects import Project
from framer.studio.render_jobs import JobRecord, RenderJob, list_download_formats
from framer.utils.errors import FramerError
from framer.utils.files import write_atomically

# Paths within a job's directory.
FRAMES_DIRECTORY = "frames"
OUTPUT_VIDEO = "clip.mp4"
PLAYBACK_VIDEO = "play.mp4"
SILENT_VIDEO = "silent.mp4"  # an intermediate file

BROWSER_ENCODING = ("h264", 8, "420")  # the codec, bit depth and chroma subsampling that every browser plays
MAX_RATE_DENOMINATOR = 1001  # that of the NTSC frame rates


def render_job(catalog: ModelCatalog, project: Project, job: RenderJob, record: JobRecord, progress: Progress) -> None:
    """Render `record.state` into the job's directory. This may update `record.state` and `record.note`."""
    settings = record.state.settings
    progress.report_progress("loading the model")
    model = progress.run_cancellable(lambda: catalog.load_model(settings.model, settings.options))
    step_count = getattr(model.options, "step_count", 0)  # Only diffusion models have sampling steps.
    model = model.with_options(
        on_step=lambda step_index, _: progress.report_progress("step", step_index + 1, step_count)
    )
    with progress.track_downloads():  # A matcher is downloaded on first use.
        if record.state.video:
            _render_video(model, project, job, record, progress)
        else:
            _render_keyframes(model, project, job, record, progress)
    _write_playback_copy(job, progress)


def _render_keyframes(
    model: InterpolationModel, project: Project, job: RenderJob, record: JobRecord, progress: Progress
) -> None:
    state = record.state
    drags = load_drags(project, state, json.dumps(state.to_drags_document()).encode())
    keyframes, color_metadata = read_keyframes_with_metadata(project.get_keyframe_paths(state), crop=True)
    has_alpha = color_metadata.has_alpha and model.supports_alpha
    color_metadata = replace(color_metadata, has_alpha=has_alpha)
    sequence = FrameSequence(
        model, keyframes, state.settings.frames, drags, has_alpha, state.settings.loop, color_metadata=color_metadata
    )
    frames = _report_frame_progress(sequence, len(sequence), "frame", progress)
    write_frames(job.directory / FRAMES_DIRECTORY, frames, _get_frame_rate(record), color_metadata)
    state.segments += [{} for _ in range(state.pair_count - len(state.segments))]
    for segment, motion_control in zip(state.segments, sequence.used_drags.segments, strict=False):
        if motion_control.trajectories and not segment.get("tracks"):  # Autopilot found them.
            segment["tracks"] = [trajectory.tolist() for trajectory in motion_control.trajectories]
    _encode_frames(job, record, job.directory / OUTPUT_VIDEO, progress)


def _render_video(
    model: InterpolationModel, project: Project, job: RenderJob, record: JobRecord, progress: Progress
) -> None:
    state = record.state
    video = state.media[0]
    input_path = project.get_media_path(video)
    output_path = job.directory / OUTPUT_VIDEO
    edit = build_edit(state.to_drags_document(), state.size)
    on_frame = partial(progress.report_progress, "frame")
    result = retime_video(input_path, output_path, edit, lambda: model, None, on_frame=on_frame, progress=False)
    if result.ended_early and edit.end is None:
        record.note = f"{video.name} is truncated, and so is this take: add a complete copy of the video"


def _write_playback_copy(job: RenderJob, progress: Progress) -> None:
    """Transcode the output to `BROWSER_ENCODING`, with its audio, unless it already has that encoding."""
    source = VideoSource(job.directory / OUTPUT_VIDEO)
    metadata = source.color_metadata
    if (metadata.codec, metadata.bit_depth, metadata.chroma_subsampling) == BROWSER_ENCODING:
        return
    display_frames = (convert_for_display(frame.get_pixels(), metadata) for frame in source)
    frames = _report_frame_progress(display_frames, len(source.times), "a copy for the browser: frame", progress)
    playback_metadata = ColorMetadata(pixel_aspect_ratio=metadata.pixel_aspect_ratio)
    silent_path = job.directory / SILENT_VIDEO
    encoding = choose_encoding(silent_path, source.rate, playback_metadata)
    write_frames(silent_path, frames, source.rate, playback_metadata, encoding)
    muxer = Muxer(source, TimeRemap(VideoEdit()), source.rate, encoding, ".mp4", metadata.pixel_aspect_ratio)
    muxer.write_output({0: silent_path}, len(source.times), job.directory / PLAYBACK_VIDEO)
    silent_path.unlink()


def export_output(job: RenderJob, output_format: str) -> Path:
    """Return the file with a finished job's output, creating it on the first request.

    Args:
        job: The render job.
        output_format: "mp4", "gif", "zip" for the PNG frames, or "play" for a video that every browser can play.
    """
    record = job.read_record()
    if record.status != "done":
        raise FramerError(f"take {job.id} has no output: its status is {record.status!r}, not 'done'")
    available_formats = ["play", *list_download_formats(record.state)]
    if output_format not in available_formats:
        raise FramerError(f"format must be one of {', '.join(available_formats)} for this take, not {output_format!r}")
    if output_format == "play":
        playback_path = job.directory / PLAYBACK_VIDEO
        return playback_path if playback_path.exists() else job.directory / OUTPUT_VIDEO

    output_path = (job.directory / OUTPUT_VIDEO).with_suffix(f".{output_format}")
    if output_path.exists():
        return output_path
    if output_format == "zip":
        with write_atomically(output_path) as temp_path, zipfile.ZipFile(temp_path, "w") as archive:
            for frame_path in list_images(job.directory / FRAMES_DIRECTORY):
                archive.write(frame_path, frame_path.name)
    else:
        _encode_frames(job, record, output_path, Progress())
    return output_path


def _encode_frames(job: RenderJob, record: JobRecord, output_path: Path, progress: Progress) -> None:
    """Encode the job's PNG frames in the format that the suffix of `output_path` selects."""
    source = VideoSource(job.directory / FRAMES_DIRECTORY)
    images = (frame.get_pixels() for frame in source)
    frames = _report_frame_progress(images, len(source.times), "encoding: frame", progress)
    write_frames(output_path, frames, _get_frame_rate(record), source.color_metadata)


def _report_frame_progress(
    frames: Iterable[np.ndarray], frame_count: int, activity: str, progress: Progress
) -> Iterator[np.ndarray]:
    for completed_count, frame in enumerate(frames, start=1):
        progress.report_progress(activity, completed_count, frame_count)
        yield frame


def _get_frame_rate(record: JobRecord) -> Fraction:
    return Fraction(record.state.settings.fps).limit_denominator(MAX_RATE_DENOMINATOR)
