"""Drags files: the motion control of a clip, as JSON. docs/drags.md specifies the format."""

import json
import re
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from framer.control.controls import MotionControl, Region, parse_regions
from framer.control.timing import TimingCurve, parse_curve
from framer.control.trajectories import check_start_points, parse_trajectories, sample_trajectories, starts_inside_image
from framer.utils.errors import FramerError, check_number, format_error

VERSION = 1
MAX_BYTES = 64 * 2**20

PlaybackSettings = tuple[int | None, Fraction | None, bool | None]  # the file's "frames", "fps" and "loop"
MaskEncoder = Callable[[np.ndarray], str]  # converts a bool mask [H, W] to the value of a "mask" key


@dataclass(frozen=True)
class Drags:
    """The content of a drags file. The fields are named after its keys."""

    segments: list[MotionControl]  # one per keyframe interval
    ease: TimingCurve = field(default_factory=TimingCurve)  # the timing of the whole clip
    # Defaults for the command-line options of the same names.
    frames: int | None = None
    fps: Fraction | None = None
    loop: bool | None = None


def read_drags(file: Path, size: tuple[int, int], segment_count: int, frame_count: int) -> Drags:
    """Read a drags file. See `build_drags` for the other arguments."""
    return parse_drags(read_document(file), str(file), size, segment_count, frame_count)


def parse_drags(content: bytes, name: str, size: tuple[int, int], segment_count: int, frame_count: int) -> Drags:
    """Parse a drags file's `content`. Errors start with `name`. See `build_drags` for the other arguments."""

    def convert_document(document: Any) -> Drags:
        frames, fps, loop = _pop_playback_settings(document)
        drags = build_drags(document, size, segment_count, frame_count)
        return replace(drags, frames=frames, fps=fps, loop=loop)

    return parse_document(content, name, convert_document)


def parse_playback_settings(content: bytes, name: str) -> PlaybackSettings:
    """Parse only "frames", "fps" and "loop", on which the arguments of `parse_drags` may depend."""
    return parse_document(content, name, _pop_playback_settings)


def parse_trajectory_text(text: str) -> list[np.ndarray]:
    """Parse a text field that is blank, or contains a drags file with nothing but trajectories."""

    def convert_document(document: Any) -> list[np.ndarray]:
        document = _normalize_document(document)
        if not isinstance(document, dict) or document.keys() != {"tracks"}:
            raise FramerError(f"expected only trajectories, as in [[[x, y], [x, y]]], not {reprlib.repr(document)}")
        return parse_trajectories(document["tracks"])

    if not text.strip():
        return []
    return parse_document(text.encode(errors="replace"), "tracks", convert_document)


def build_drags(document: Any, size: tuple[int, int], segment_count: int, frame_count: int) -> Drags:
    """Validate a decoded drags file that has no "version" and no playback settings.

    Args:
        document: The decoded JSON. Its "ease" key is removed.
        size: The (width, height) of the keyframes.
        segment_count: The number of keyframe intervals in the clip.
        frame_count: The number of frames per interval, including both keyframes.
    """
    document = _normalize_document(document)
    ease = TimingCurve()
    if isinstance(document, dict) and "ease" in document:
        ease = parse_curve(document.pop("ease"))
        document = document or {"tracks": []}
    if isinstance(document, dict) and document.keys() == {"segments"}:
        segments = document["segments"]
        if not isinstance(segments, list) or len(segments) != segment_count:
            expected = f"a list of {segment_count}, one per pair of consecutive images"
            raise FramerError(f'"segments" must be {expected}, not {reprlib.repr(segments)}')
        return Drags([parse_motion_control(segment, size) for segment in segments], ease)
    motion_control = parse_motion_control(document, size)
    if segment_count == 1:
        return Drags([motion_control], ease)
    if motion_control.regions:
        raise FramerError(f'with {segment_count} pairs of images, "regions" must be inside "segments"')
    return Drags(_split_trajectories(motion_control.trajectories, size, segment_count, frame_count), ease)


def parse_motion_control(document: Any, size: tuple[int, int]) -> MotionControl:
    """Validate an object with the keys "tracks", "regions" or both."""
    expected = 'expected {"tracks": [[[x, y], ...], ...]}'
    if isinstance(document, dict):
        for key in document:
            if key not in ("tracks", "regions"):
                raise FramerError(f"{expected}, but found the key {key!r}")
    if not isinstance(document, dict) or not document or any(value is None for value in document.values()):
        raise FramerError(f"{expected}, not {reprlib.repr(document)}")
    trajectories = parse_trajectories(document.get("tracks"))
    check_start_points(trajectories, size)
    return MotionControl(trajectories, parse_regions(document.get("regions", []), size))


def read_document(file: Path) -> bytes:
    """Read just enough of `file` for `parse_document` to detect that it is too large."""
    try:
        with file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise FramerError(f"cannot read {file}: {format_error(error)}") from error


def parse_document[Parsed](content: bytes, name: str, convert_document: Callable[[Any], Parsed]) -> Parsed:
    """Decode a drags file for images or video, check and remove its "version", and apply `convert_document`."""
    if len(content) > MAX_BYTES:
        raise FramerError(f"{name} is too large for a drags file: the limit is {MAX_BYTES // 2**20} MB")
    try:
        document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        version = document.pop("version", VERSION) if isinstance(document, dict) else VERSION
        if version != VERSION:
            raise FramerError(f"the format version is {version!r}, but this release of Framer reads version {VERSION}")
        return convert_document(document)
    except FramerError as error:
        raise FramerError(f"{name}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise FramerError(f"{name} is not valid JSON: {format_error(error)}") from error


def format_drags(drags: Drags, encode_mask: MaskEncoder) -> str:
    """Return the text of a drags file. The regions' masks must be resolved."""
    document: dict[str, Any] = {"version": VERSION}
    if drags.ease != TimingCurve():
        document["ease"] = drags.ease.definition
    playback_settings = {"frames": drags.frames, "fps": drags.fps and float(drags.fps), "loop": drags.loop}
    document |= {key: value for key, value in playback_settings.items() if value}
    segments = [serialize_motion_control(motion_control, encode_mask) for motion_control in drags.segments]
    document |= segments[0] if len(segments) == 1 else {"segments": segments}
    return format_json(document)


def serialize_motion_control(motion_control: MotionControl, encode_mask: MaskEncoder) -> dict[str, Any]:
    """The inverse of `parse_motion_control`."""
    document: dict[str, Any] = {"tracks": [trajectory.tolist() for trajectory in motion_control.trajectories]}
    if motion_control.regions:
        document["regions"] = [_serialize_region(region, encode_mask) for region in motion_control.regions]
    return document


def format_json(document: dict[str, Any]) -> str:
    """Format `document` with a line break before each trajectory and each object in a list."""
    return re.sub(r'(?<=[\[,]) ?(?=\[\[[^\[]|\{")', "\n  ", json.dumps(document)) + "\n"


def _serialize_region(region: Region, encode_mask: MaskEncoder) -> dict[str, Any]:
    prompts = {"points": region.points, "exclude": region.exclude}
    non_empty_prompts = {key: points.tolist() for key, points in prompts.items() if len(points)}
    return {"curve": region.curve.definition, **non_empty_prompts, "mask": encode_mask(region.mask)}


def _reject_duplicate_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    json_object: dict[str, Any] = {}
    for key, value in items:
        if key in json_object:
            raise FramerError(f"the key {key!r} appears twice")
        json_object[key] = value
    return json_object


def _pop_playback_settings(document: Any) -> PlaybackSettings:
    if not isinstance(document, dict):
        return None, None, None
    frames, fps, loop = (document.pop(key, None) for key in ("frames", "fps", "loop"))
    if frames is not None:
        check_number('"frames"', frames, 1, integer=True)
    if fps is not None:
        check_number('"fps"', fps, 0.01, 1000)
        fps = Fraction(fps).limit_denominator(1001)
    if loop not in (None, True, False):
        raise FramerError(f'"loop" must be true or false, not {reprlib.repr(loop)}')
    if not document and (frames, fps, loop) != (None, None, None):
        document["tracks"] = []  # a file with only playback settings is valid
    return frames, fps, loop


def _normalize_document(document: Any) -> Any:
    """Wrap the forms of ComfyUI's spline editor in {"tracks": ...}: a point, a trajectory or a list of trajectories."""
    if isinstance(document, dict) and document.keys() == {"x", "y"}:
        document = [document]
    if not isinstance(document, list):
        return document
    is_single_trajectory = bool(document) and isinstance(document[0], dict)
    return {"tracks": [document] if is_single_trajectory else document}


def _split_trajectories(
    trajectories: Sequence[np.ndarray], size: tuple[int, int], segment_count: int, frame_count: int
) -> list[MotionControl]:
    """Split trajectories that span a whole clip at its keyframes, dropping the parts that start outside the image."""
    stride = frame_count - 1
    tracks = sample_trajectories(trajectories, segment_count * stride + 1)
    segments = []
    for first_frame in range(0, segment_count * stride, stride):
        parts = tracks[first_frame : first_frame + frame_count].swapaxes(0, 1)
        segments.append(MotionControl([part for part in parts if starts_inside_image(part, size)]))
    return segments
