"""The settings of a retiming job, validated and resolved before the model is loaded."""

import math
from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from framer.control.controls import MotionControl
from framer.control.video_edits import VideoEdit
from framer.interpolators.regions import resolve_regions
from framer.media.alpha import has_alpha
from framer.media.color import convert_bit_depth, convert_color_space
from framer.media.color_metadata import SRGB
from framer.media.formats import choose_encoding
from framer.media.image_files import MAX_SIDE, check_size
from framer.media.masks import read_mask
from framer.media.resizing import ResizeTransform, Size, compute_padding, has_same_aspect_ratio, rescale_points
from framer.media.source import VideoSource
from framer.media.video import check_output_size
from framer.media.yuv import LUMA_COEFFICIENTS, has_pixel_format
from framer.retiming.schedule import count_output_frames
from framer.retiming.time_remap import TimeRemap
from framer.utils.errors import FramerError, check_number
from framer.utils.fingerprints import compute_code_digest, compute_file_digest, compute_fingerprint


class RetimePlan:
    """The resolved arguments of `retime_video`.

    Attributes:
        rate: The output frame rate.
        render_size: The size at which frames are interpolated.
        canvas_size: The output size, which is `render_size` plus any letterboxing.
        color_metadata: That of the rendered frames.
        edit: The edit, with its start snapped to a frame, and its masks and trajectories at `render_size`.
        expected_frame_count: The length of the output, unless the source is damaged.
    """

    def __init__(
        self,
        source: VideoSource,
        output: Path,
        edit: VideoEdit,
        size: Size | None = None,
        codec: str | None = None,
        quality: int | None = None,
        mask_directory: Path | None = None,
    ) -> None:
        self.source = source
        self.rate = edit.fps or source.rate
        self.encoding = choose_encoding(output, self.rate, source.color_metadata, codec, quality)
        self.render_size = self.canvas_size = source.size
        self.color_metadata = source.color_metadata
        if size is not None:
            self._set_output_size(size)
        # Motion blur needs full-range RGB for linear light, and leaves no source frame unchanged.
        reversible_yuv = size is None and not edit.shutter and self._can_use_reversible_yuv()
        self.color_metadata = replace(self.color_metadata, reversible_yuv=reversible_yuv)
        self.edit = self._resolve_controls(self._resolve_trim(edit), mask_directory)
        self.time_remap = TimeRemap(self.edit)
        self.expected_frame_count = count_output_frames(self.edit.end or source.duration, self.time_remap, self.rate)
        check_output_size(self.encoding, self.canvas_size, self.expected_frame_count)

    def compute_signature(self, model_signature: Any) -> str:
        """Return a digest of everything that determines the rendered frames."""
        source = self.source
        files = source.image_paths or [source.path]
        # A file digest only samples a large file, so the modification times are included too.
        file_stats = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        inputs = file_stats, compute_file_digest(files[0])
        settings = self.color_metadata, self.canvas_size, self.encoding, source.rate, source.has_rate_override
        return compute_fingerprint([compute_code_digest(), model_signature, inputs, settings, self.edit])

    def finalize_frame(self, image: np.ndarray) -> Any:
        """Return the input for `write_frames`: the decoded YUV of an unchanged source frame, or `image` letterboxed."""
        color_metadata = self.color_metadata
        decoded = self.source.find_decoded_frame(image)
        if decoded is not None and has_pixel_format(decoded, self.encoding.get_pixel_format(color_metadata)):
            return decoded
        if self.render_size == self.canvas_size:
            return image
        black_pixel = convert_color_space(np.zeros((1, 1, 3), np.uint8), SRGB, color_metadata)
        border_color = convert_bit_depth(black_pixel, color_metadata.high_bit_depth)[0, 0].tolist()
        if has_alpha(image):
            border_color.append(0)
        top, bottom, left, right = compute_padding(self.canvas_size, self.render_size)
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=border_color)

    def _can_use_reversible_yuv(self) -> bool:
        """Return whether each YUV sample of the source maps to exactly one sample of the output."""
        metadata = self.source.color_metadata
        subsampling = metadata.chroma_subsampling
        if not subsampling or metadata.matrix not in LUMA_COEFFICIENTS or metadata.has_alpha:
            return False
        if self.source.has_mixed_formats:
            return False
        keeps_subsampling = subsampling == self.encoding.get_chroma_subsampling(metadata)
        keeps_dtype = metadata.high_bit_depth == (self.encoding.get_bit_depth(metadata) > 8)
        has_even_size = all(side % 2 == 0 for side in self.render_size)
        changes_chroma_grid = self.source.is_reoriented and subsampling == "422"
        return keeps_subsampling and keeps_dtype and has_even_size and not changes_chroma_grid

    def _set_output_size(self, size: Size) -> None:
        """Scale to `size` in square pixels. A source with another aspect ratio is letterboxed."""
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise FramerError(f"size must be (width, height), not {size!r}")
        width, height = size
        check_number("the width in size", width, 16, MAX_SIDE, integer=True)
        check_number("the height in size", height, 16, MAX_SIDE, integer=True)
        check_size("the output", width, height)
        display_size = round(self.source.size[0] * self.color_metadata.pixel_aspect_ratio), self.source.size[1]
        self.render_size = self.canvas_size = width, height
        if not has_same_aspect_ratio(display_size, self.canvas_size):
            self.render_size = ResizeTransform.from_padding(display_size, self.canvas_size).scaled_size
        self.color_metadata = replace(self.color_metadata, pixel_aspect_ratio=Fraction(1))

    def _resolve_trim(self, edit: VideoEdit) -> VideoEdit:
        """Snap the start to a source frame, so that as many output frames as possible coincide with source frames."""
        source = self.source
        start = edit.start or Fraction(0)
        if start >= source.duration:
            raise FramerError(
                f"start must be less than the duration of {source.path.name} ({float(source.duration):g} s), "
                f"not {float(start):g} s"
            )
        index = bisect_left(source.times, start)
        nearest = min(source.times[max(0, index - 1) : index + 1], key=lambda time: abs(time - start))
        if abs(nearest - start) <= 1 / source.rate and nearest < (edit.end or math.inf):
            start = nearest
        end = edit.end if edit.end and edit.end < source.duration else None
        return replace(edit, start=start, end=end)

    def _resolve_controls(self, edit: VideoEdit, mask_directory: Path | None) -> VideoEdit:
        """Replace mask files and point prompts with arrays, and scale masks and trajectories to `render_size`."""
        last_index = len(self.source.times) - 1
        gaps = {}
        for index, motion_control in edit.gaps.items():
            if index >= last_index:
                raise FramerError(f"gaps: there is no gap after frame {index}, because the last frame is {last_index}")
            try:
                gaps[index] = self._resolve_motion_control(index, motion_control, mask_directory)
            except FramerError as error:
                raise FramerError(f"the gap after frame {index}: {error}") from error
        if edit.protect is None:
            return replace(edit, gaps=gaps)
        try:
            protect_mask = read_mask(edit.protect, self.source.size, mask_directory)
        except FramerError as error:
            raise FramerError(f"protect: {error}") from error
        return replace(edit, gaps=gaps, protect=self._resize_mask(protect_mask))

    def _resolve_motion_control(
        self, frame_index: int, motion_control: MotionControl, mask_directory: Path | None
    ) -> MotionControl:
        source = self.source
        if motion_control.regions:
            keyframe = convert_color_space(source.get_frame(frame_index).get_pixels(), source.color_metadata, SRGB)
            keyframe = convert_bit_depth(keyframe, high_bit_depth=False)
            motion_control = resolve_regions(motion_control, keyframe, mask_directory)
        return MotionControl(
            [rescale_points(trajectory, source.size, self.render_size) for trajectory in motion_control.trajectories],
            [replace(region, mask=self._resize_mask(region.mask)) for region in motion_control.regions],
        )

    def _resize_mask(self, mask: np.ndarray) -> np.ndarray:
        return cv2.resize(mask.astype(np.float32), self.render_size, interpolation=cv2.INTER_AREA) > 0.5
