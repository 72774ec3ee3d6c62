"""Import of a drags file into a project's state."""

from typing import Any

from pydantic import ValidationError

from framer.control.controls import MotionControl
from framer.control.drags import Drags, parse_document, parse_drags, parse_playback_settings, serialize_motion_control
from framer.control.video_edits import parse_edit
from framer.interpolators.regions import resolve_masks
from framer.media.images import read_keyframes
from framer.media.masks import encode_mask_data_url
from framer.studio.images import open_cached_video, read_display_frame
from framer.studio.projects import Project
from framer.studio.state import Segment, Settings, State
from framer.utils.errors import FramerError

SOURCE_NAME = "the drags file"  # in the parsers' error messages
PASS_THROUGH_KEYS = ("shutter", "skip_repeats", "protect")  # video options that the page keeps but cannot edit


def load_drags(project: Project, state: State, content: bytes) -> Drags:
    """Parse the drags file `content` for the keyframes of `state`, and resolve its regions to masks."""
    drags = parse_drags(content, SOURCE_NAME, state.size, state.pair_count, state.settings.frames)
    if not any(motion_control.regions for motion_control in drags.segments):
        return drags
    keyframes = read_keyframes(project.get_keyframe_paths(state), crop=True)
    return resolve_masks(drags, keyframes, None)


def _apply_drags(state: State, drags: Drags) -> State:
    """Return a copy of `state` with the segments and easing of `drags`. Any further segments of `state` are kept."""
    segments = [_serialize_segment(motion_control) for motion_control in drags.segments]
    segments += state.segments[len(segments) :]
    return State.model_validate(state.model_dump() | {"segments": segments, "ease": drags.ease.definition})


def import_drags_file(project: Project, state: State, content: bytes) -> State:
    """Return a copy of `state` with the motion controls and settings of the drags file `content`."""
    document = parse_document(content, SOURCE_NAME, lambda document: document)
    try:
        if state.video:
            return _import_video_edit(project, state, content, document)
        state = state.model_copy(update={"settings": _import_playback_settings(state, content, document)})
        return _apply_drags(state, load_drags(project, state, content))
    except ValidationError as error:
        first_error = error.errors()[0]
        field_name = ".".join(map(str, first_error["loc"]))
        raise FramerError(f"the studio does not support this value of {field_name}: {first_error['msg']}") from error


def _import_playback_settings(state: State, content: bytes, document: Any) -> Settings:
    frame_count, fps, loop = parse_playback_settings(content, SOURCE_NAME)
    segments = document.get("segments") if isinstance(document, dict) else None
    if loop is None and isinstance(segments, list):
        # The `loop` key is optional. Only a loop has as many segments as keyframes.
        loop = len(segments) == len(state.images)
    values = {"frames": frame_count, "fps": fps and float(fps), "loop": loop}
    overrides = {key: value for key, value in values.items() if value is not None}
    return Settings.model_validate(state.settings.model_dump() | overrides)


def _import_video_edit(project: Project, state: State, content: bytes, document: Any) -> State:
    edit = parse_edit(content, SOURCE_NAME, state.size)
    source = open_cached_video(project.get_media_path(state.media[0]))
    start = float(edit.start or 0)
    last_interval_index = max(edit.gaps, default=-1)
    if last_interval_index >= len(source.times) - 1:
        raise FramerError(
            f"gaps refers to frames {last_interval_index} and {last_interval_index + 1}, "
            f"but the video's last frame is {len(source.times) - 1}"
        )
    if start >= source.duration:
        raise FramerError(
            f"start must be less than the video's duration of {float(source.duration):g} s, not {start:g}"
        )

    end = float(edit.end) if edit.end and float(edit.end) < source.duration else None
    # The page has no separate slowdown factor, so it is folded into the speed curve.
    factor = float(edit.factor or 1)
    speed_knots = [(time, speed / factor) for time, speed in edit.speed or [(0, 1)]]
    extras = {key: document[key] for key in PASS_THROUGH_KEYS if key in document}
    extras["fps"] = edit.fps and float(edit.fps)

    segments = {}
    for frame_index, motion_control in edit.gaps.items():
        if motion_control.regions:
            start_frame = read_display_frame(source, frame_index)
            motion_control = resolve_masks(Drags([motion_control]), [start_frame], None).segments[0]
        segments[frame_index] = _serialize_segment(motion_control)

    fields = state.model_dump()
    fields["video"] |= {"start": start, "end": end, "speed": speed_knots, "gaps": segments, "extras": extras}
    return State.model_validate(fields)


def _serialize_segment(motion_control: MotionControl) -> Segment:
    return {"regions": [], **serialize_motion_control(motion_control, encode_mask_data_url)}
