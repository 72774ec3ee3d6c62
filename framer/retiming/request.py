"""The retiming options of the command line and the Python API, merged with a drags file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framer.control.video_edits import VideoEdit, build_edit, parse_ratio, read_edit
from framer.interpolators.interface import InterpolationModel
from framer.media.discovery import list_clips
from framer.media.masks import list_mask_files
from framer.media.source import VideoSource
from framer.retiming.job import RetimeResult, retime_video
from framer.utils.errors import FramerError

CONTROL_NAMES = ("factor", "fps", "speed", "start", "end", "shutter", "skip_repeats", "protect")


@dataclass(frozen=True)
class RetimeRequest:
    """Unparsed retiming options, which can be applied to several videos."""

    controls: dict[str, Any] = field(default_factory=dict)  # by CONTROL_NAMES; a value that is not None overrides drags
    drags: Path | dict[str, Any] | None = None  # a drags file, or its content
    input_fps: Any = None

    def __post_init__(self) -> None:
        timing_controls = self.controls | {"protect": None, "skip_repeats": None}
        changes_timing = VideoEdit().with_values(**timing_controls) != VideoEdit()
        if not (changes_timing or self.drags or self.input_fps or self.controls.get("skip_repeats")):
            raise FramerError("no retiming option is set: expected at least one of factor, fps and speed")

    def run(
        self,
        load_model: Callable[[], InterpolationModel],
        model_signature: Any,
        video: Path,
        output: Path,
        *,
        inputs: Iterable[Path] = (),
        **job_options: Any,
    ) -> RetimeResult:
        """Retime one video. The arguments, including `job_options`, are those of `retime_video`."""
        input_rate = None if self.input_fps is None else parse_ratio("input_fps", self.input_fps)
        if clips := list_clips(video, output):
            raise FramerError(f"{video} is a directory of videos, such as {clips[0].name}: pass one video or frames")
        source = VideoSource(video, input_rate)
        edit = VideoEdit()
        mask_directory = Path()
        inputs = list(inputs)
        if isinstance(self.drags, Path):
            edit = read_edit(self.drags, source.size)
            mask_directory = self.drags.parent
            inputs.append(self.drags)
        elif self.drags is not None:
            edit = build_edit(self.drags, source.size)
        edit = edit.with_values(**self.controls)
        region_masks = [region.mask for motion_control in edit.gaps.values() for region in motion_control.regions]
        inputs += list_mask_files([edit.protect, *region_masks], mask_directory)
        return retime_video(
            source,
            output,
            edit,
            load_model,
            model_signature,
            mask_directory=mask_directory,
            inputs=inputs,
            **job_options,
        )
