"""The index of a project's video for the timeline: frame timestamps, scene cuts and a JPEG proxy of each frame."""

from contextlib import closing
from pathlib import Path
from typing import Any

from framer.media.source import VideoSource
from framer.perception.scene_cuts import is_scene_cut
from framer.studio.images import convert_for_display, encode_jpeg, open_cached_video
from framer.studio.progress import Progress
from framer.studio.projects import Project
from framer.studio.state import State
from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_atomically, write_json

INDEX_FILE = "index.json"
PROXY_MAX_SIDE = 720
PROXY_JPEG_QUALITY = 80
MAX_FRAME_COUNT = 108_000  # one hour at 30 fps


def get_proxy_path(project: Project, video_file: str, frame_index: int) -> Path:
    return get_cache_directory(project, video_file) / f"{frame_index}.jpg"


def analyze_video(project: Project, state: State, progress: Progress) -> dict[str, Any]:
    """Return the index of `state.video`. The first call decodes the video and caches the index and the proxies.

    Returns:
        A dictionary with these keys, which are also those of the cached file:
            times: The start time of each frame in seconds.
            cuts: The index of the last frame before each scene cut.
            rate: The frame rate.
            duration: The end time of the last frame in seconds.
            cutShort: Whether the file is truncated.
            pixelAspectRatio: The width of a pixel divided by its height.
    """
    if not state.video:
        raise FramerError("the project has no video to analyze: add a video first")
    cache_directory = get_cache_directory(project, state.video.file)
    if not (cache_directory / INDEX_FILE).exists():
        source = open_cached_video(project.get_media_path(state.video))
        if len(source.times) > MAX_FRAME_COUNT:
            raise FramerError(
                f"the video has {len(source.times):,} frames, and the studio supports at most {MAX_FRAME_COUNT:,}: "
                "use `framer slowmo`"
            )
        with write_atomically(cache_directory) as temp_directory:
            temp_directory.mkdir()
            index = _write_proxies_and_build_index(source, temp_directory, progress)
            write_json(temp_directory / INDEX_FILE, index)
    index = read_json(cache_directory / INDEX_FILE)
    if "pixelAspectRatio" not in index:
        source = open_cached_video(project.get_media_path(state.video))
        index["pixelAspectRatio"] = float(source.color_metadata.pixel_aspect_ratio)
        write_json(cache_directory / INDEX_FILE, index)
    return index


def _write_proxies_and_build_index(source: VideoSource, output_directory: Path, progress: Progress) -> dict[str, Any]:
    scale = min(1, PROXY_MAX_SIDE / max(source.size))
    width, height = (max(1, round(length * scale)) for length in source.size)
    times = []
    cuts = []
    previous_proxy = None
    with closing(source.iter_frames(size=(width, height))) as frames:
        for frame in frames:
            progress.report_progress("frame", frame.index + 1, len(source.times))
            proxy = convert_for_display(frame.get_pixels(), source.color_metadata)
            (output_directory / f"{frame.index}.jpg").write_bytes(encode_jpeg(proxy, PROXY_JPEG_QUALITY))
            if previous_proxy is not None and is_scene_cut(previous_proxy, proxy):
                cuts.append(frame.index - 1)
            times.append(float(frame.time))
            previous_proxy = proxy
    return {
        "times": times,
        "cuts": cuts,
        "rate": float(source.rate),
        "duration": float(frame.end_time),
        "cutShort": bool(source.timeline and source.timeline.is_truncated),
    }


def get_cache_directory(project: Project, video_file: str) -> Path:
    return project.directory / "cache" / Path(video_file).stem
