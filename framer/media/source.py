"""A video file or an image sequence, read as a stream of frames with exact timestamps."""

import heapq
import math
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
import numpy as np
from PIL.ImageCms import PyCMSError

from framer.media.alpha import add_alpha, is_transparent
from framer.media.color import convert_bit_depth, convert_color_space, flatten_alpha, merge_color_metadata, resize_frame
from framer.media.color_metadata import ColorMetadata, Orientation, frame_to_rgb, get_frame_side_data, get_orientation
from framer.media.decoding import apply_filters, decode_packets, demux_packets, get_video_stream, open_video
from framer.media.discovery import list_frames
from framer.media.icc import classify_icc_profile
from framer.media.image_files import check_size, read_frame_header
from framer.media.images import read_image_with_metadata
from framer.media.interlacing import PROGRESSIVE, PROGRESSIVE_SAMPLE_COUNT, detect_scan_type
from framer.media.resizing import ResizeTransform, Size, get_size, has_same_aspect_ratio, resize_image
from framer.media.side_data import read_side_data
from framer.media.timeline import DEFAULT_RATE, Timeline, to_fraction
from framer.utils.concurrency import cache_thread_safe
from framer.utils.errors import FramerError

REORDER_WINDOW = 4  # frames; some files permute the timestamps of neighboring frames
ANIMATION_CODECS = ("gif", "apng", "webp_anim")  # these decode with an alpha channel even if it is unused
MIN_HOLD_PERIODS = 1.5  # a shorter stored frame duration is treated as one frame period with rounding error
ASPECT_RATIO_TOLERANCE = 0.03  # relative
EXCERPT_COUNT = 4  # evenly spaced parts of a video in which interlacing is sought if its start is static
MAX_EXCERPT_STRIDE = 900  # frames between excerpts, in a video that cannot be seeked


@dataclass(frozen=True)
class SourceFrame:
    time: Fraction  # in seconds from the first frame
    end_time: Fraction  # applies if no frame follows
    get_pixels: Callable[[], np.ndarray]  # uint8 or uint16 [H, W, 3 or 4]; converted on the first call
    index: int = 0


class VideoSource:
    """A seekable reader that applies deinterlacing and display rotation.

    Args:
        path: A video file, or a directory of images.
        rate: A constant frame rate that overrides the file's timestamps.
    """

    size: Size  # after display rotation
    color_metadata: ColorMetadata
    rate: Fraction  # the constant frame rate that keeps every frame
    nominal_rate: Fraction  # less than `rate` if a variable-rate video has a short, faster burst
    times: list[Fraction]  # the frame timestamps, as far as they are known without decoding
    duration: Fraction

    def __init__(self, path: Path, rate: Fraction | None = None) -> None:
        self.path = path
        self.has_rate_override = rate is not None
        self.image_paths = list_frames(path) if path.is_dir() else []
        self.timeline = None if path.is_dir() else Timeline(path)
        self.start_time = Fraction(0)  # the file's timestamp of the first frame
        self.playback_speed = Fraction(1)  # `rate` divided by the file's own frame rate
        self.scan_type = PROGRESSIVE
        self.is_reoriented = False
        self.has_mixed_formats = False  # whether the color space, matrix, range or bit depth changes midstream
        self.side_data: dict[str, bytes] = {}
        self._decoded_frames: dict[int, av.VideoFrame] = {}  # keyed by the id of the RGB array
        if self.timeline is None:
            self._probe_images(rate or DEFAULT_RATE)
        else:
            self._probe_video(self.timeline, rate)

    def __iter__(self) -> Iterator[SourceFrame]:
        return self.iter_frames()

    def iter_frames(
        self, start: Fraction | float = 0, color_metadata: ColorMetadata | None = None, size: Size | None = None
    ) -> Generator[SourceFrame, None, None]:
        """Yield the frames in order.

        Args:
            start: In seconds. Iteration begins at the frame at this time, or at an earlier one.
            color_metadata: The source's own metadata, optionally with `has_alpha` or `reversible_yuv` changed.
            size: The size to resize the frames to.
        """
        color_metadata = color_metadata or self.color_metadata
        size = size or self.size
        period = 1 / self.rate
        first_index = max(0, bisect_left(self.times, start) - 1)
        if self.timeline is None:
            for index in range(first_index, len(self.image_paths)):
                get_pixels = cache_thread_safe(partial(self._read_image, self.image_paths[index], color_metadata, size))
                yield SourceFrame(index * period, (index + 1) * period, get_pixels, index)
            return
        is_progressive = self.scan_type is PROGRESSIVE
        can_seek = self.timeline.supports_exact_seek and is_progressive and not self.has_rate_override
        should_seek = can_seek and first_index > 0
        with closing(self._decode_frames(self.times[first_index] if should_seek else None)) as frames:
            for position, (timestamp, frame) in enumerate(_assign_timestamps(frames, period * self.playback_speed)):
                time = self._snap_to_frame_grid(timestamp - self.start_time)
                duration = frame.duration * to_fraction(frame.time_base)
                index = bisect_left(self.times, time) if should_seek else position
                if self.has_rate_override:
                    time, duration = index * period, period
                is_held = is_progressive and duration > MIN_HOLD_PERIODS * period
                end_time = time + (duration if is_held else period)
                get_pixels = cache_thread_safe(partial(self._convert_frame, frame, color_metadata, size))
                yield SourceFrame(time, end_time, get_pixels, index)

    def get_frame(self, index: int) -> SourceFrame:
        if 0 <= index < len(self.times):
            with closing(self.iter_frames(self.times[index])) as frames:
                for frame in frames:
                    if frame.index == index:
                        return frame
        raise FramerError(f"{self.path.name} has no frame {index}: expected an index from 0 to {len(self.times) - 1}")

    def find_decoded_frame(self, image: np.ndarray) -> av.VideoFrame | None:
        """Return the YUV frame behind `image`, if that is an untransformed array read with `reversible_yuv`."""
        return self._decoded_frames.get(id(image))

    def _probe_images(self, rate: Fraction) -> None:
        headers = list(map(read_frame_header, self.image_paths))
        color_metadata = merge_color_metadata(headers)
        if len({header.color_space for header in headers}) > 1:
            color_metadata = replace(color_metadata, bit_depth=16)  # so that converted frames lose no precision
        alpha_paths = (path for path, header in zip(self.image_paths, headers, strict=True) if header.has_alpha)
        has_alpha = any(read_image_with_metadata(path)[1].has_alpha for path in alpha_paths)
        self.rate = self.nominal_rate = rate
        self.size = get_size(read_image_with_metadata(self.image_paths[0])[0])
        self.color_metadata = replace(color_metadata, has_alpha=has_alpha)
        self._set_uniform_times(len(self.image_paths))

    def _probe_video(self, timeline: Timeline, rate_override: Fraction | None) -> None:
        check_size(str(self.path), *timeline.coded_size)
        with closing(self._decode_frames()) as frames, closing(self._iter_excerpts(timeline)) as excerpts:
            self.scan_type = detect_scan_type(frames, excerpts)
        self.nominal_rate = timeline.nominal_rate * self.scan_type.rate_multiplier
        self.rate = timeline.rate if self.scan_type is PROGRESSIVE else self.nominal_rate
        with closing(self._decode_frames()) as frames:
            self.start_time, first_frame = next(_assign_timestamps(frames, 1 / self.rate))
        self.color_metadata = self._probe_color_metadata(first_frame)
        orientation = get_orientation(first_frame)
        width, height = max(timeline.coded_size, (first_frame.width, first_frame.height), key=math.prod)
        self.size = (height, width) if orientation.is_transposed else (width, height)
        self.is_reoriented = orientation != Orientation()
        self._compute_frame_times(timeline, rate_override)

    def _iter_excerpts(self, timeline: Timeline) -> Generator[Iterator[av.VideoFrame], None, None]:
        """Yield up to EXCERPT_COUNT runs of frames after the first run, evenly spaced up to the end of the video."""
        length = PROGRESSIVE_SAMPLE_COUNT
        last_index = timeline.frame_count - length
        indices = sorted({max(length, last_index * number // EXCERPT_COUNT) for number in range(1, EXCERPT_COUNT + 1)})
        can_seek = timeline.has_timestamps and len(timeline.segments) == 1
        for number, index in enumerate(indices, start=1):
            if index >= timeline.frame_count - 1:
                return
            start = timeline.times[index] if can_seek else None
            with closing(self._decode_frames(start, is_probe=True)) as frames:
                if start is None:
                    yield islice(islice(frames, min(index, number * MAX_EXCERPT_STRIDE), None), length)
                else:
                    yield islice(dropwhile(partial(_is_before, start), frames), length)

    def _probe_color_metadata(self, first_frame: av.VideoFrame) -> ColorMetadata:
        with open_video(self.path) as container:
            stream = get_video_stream(container)
            codec = stream.codec_context.codec.canonical_name
            codec_tag = stream.codec_context.codec_tag
            pixel_aspect_ratio = to_fraction(stream.sample_aspect_ratio) or Fraction(1)
            self.side_data = read_side_data(stream, first_frame)
        assert self.timeline is not None
        samples = [ColorMetadata.from_frame(first_frame), *self.timeline.keyframe_metadata]
        formats = {(sample.color_space, sample.matrix, sample.full_range, sample.bit_depth) for sample in samples}
        self.has_mixed_formats = len(formats) > 1
        metadata = merge_color_metadata(samples)
        if get_orientation(first_frame).is_transposed:
            pixel_aspect_ratio = 1 / pixel_aspect_ratio
        metadata = replace(metadata, pixel_aspect_ratio=pixel_aspect_ratio)
        if codec in ANIMATION_CODECS and (icc_profile := get_frame_side_data(first_frame, "ICC_PROFILE")):
            with suppress(PyCMSError):
                profile_metadata = classify_icc_profile(icc_profile)
                metadata = replace(
                    metadata,
                    primaries=profile_metadata.primaries,
                    transfer=profile_metadata.transfer,
                    icc_profile=profile_metadata.icc_profile,
                )
        metadata = replace(metadata, codec=codec, codec_tag=codec_tag if codec == "prores" else "")
        if metadata.has_alpha and (codec in ANIMATION_CODECS or first_frame.format.has_palette):
            uses_alpha = any(is_transparent(frame_to_rgb(frame, metadata)) for frame in self._decode_frames())
            return replace(metadata, has_alpha=uses_alpha)
        return metadata

    def _compute_frame_times(self, timeline: Timeline, rate_override: Fraction | None) -> None:
        """Set `times` and `duration`, and apply `rate_override` to `rate` and `playback_speed`."""
        uses_timestamps = timeline.has_timestamps and rate_override is None
        if uses_timestamps and self.scan_type is PROGRESSIVE:
            times = [time - self.start_time for time in timeline.times if time >= self.start_time]
            self.times = list(map(self._snap_to_frame_grid, times)) or [Fraction(0)]
            is_last_frame_held = timeline.last_duration > MIN_HOLD_PERIODS / self.rate
            self.duration = self.times[-1] + (timeline.last_duration if is_last_frame_held else 1 / self.rate)
            return
        duration = timeline.times[-1] - self.start_time + 1 / timeline.nominal_rate if uses_timestamps else 0
        frame_count = round(duration * self.rate or timeline.frame_count * self.scan_type.rate_multiplier)
        if rate_override:
            self.playback_speed = rate_override / self.nominal_rate
            self.rate = self.nominal_rate = rate_override
        self._set_uniform_times(frame_count)

    def _set_uniform_times(self, frame_count: int) -> None:
        self.times = [index / self.rate for index in range(frame_count)]
        self.duration = frame_count / self.rate

    def _snap_to_frame_grid(self, time: Fraction) -> Fraction:
        """Undo the rounding of `time` to the file's time base."""
        assert self.timeline is not None
        nearest = round(time * self.rate) / self.rate
        tolerance = min(max(self.timeline.time_base, Fraction(1, 1000)), 1 / (3 * self.rate))
        return nearest if abs(nearest - time) <= tolerance else time

    def _decode_frames(
        self, start: Fraction | None = None, is_probe: bool = False
    ) -> Generator[av.VideoFrame, None, None]:
        """Yield progressive frames, from a keyframe before `start` seconds. A probe does not report damage."""
        assert self.timeline is not None
        with open_video(self.path) as container:
            stream = get_video_stream(container)
            if start is not None:
                # The first packet carries the encoder version, which enables the decoder's bug workarounds.
                with suppress(av.FFmpegError):
                    stream.decode(next(demux_packets(container, stream), None))
                # Seek one second early, because frames in an open GOP reference frames before its keyframe.
                seek_time = self.start_time + max(Fraction(0), start - 1)
                container.seek(math.floor(seek_time / self.timeline.time_base), stream=stream)
            packets = self.timeline.read_packets(container, stream)
            frames = decode_packets(stream, packets, None if is_probe else str(self.path))
            if self.scan_type.filters:
                frames = apply_filters(frames, *self.scan_type.filters, rate=self.timeline.nominal_rate)
            yield from frames

    def _read_image(self, path: Path, color_metadata: ColorMetadata, size: Size) -> np.ndarray:
        image, image_metadata = read_image_with_metadata(path)
        if not has_same_aspect_ratio(get_size(image), self.size):
            raise FramerError(
                f"{path} is {image.shape[1]}x{image.shape[0]}: "
                f"expected the aspect ratio of {self.image_paths[0].name} ({self.size[0]}x{self.size[1]})"
            )
        image = convert_color_space(
            convert_bit_depth(image, color_metadata.high_bit_depth), image_metadata, color_metadata
        )
        image = resize_frame(image, size, color_metadata)
        return add_alpha(image) if color_metadata.has_alpha else flatten_alpha(image, color_metadata)

    def _convert_frame(self, frame: av.VideoFrame, color_metadata: ColorMetadata, size: Size) -> np.ndarray:
        image = frame_to_rgb(frame, replace(color_metadata, has_alpha=self.color_metadata.has_alpha))
        if self.has_mixed_formats:
            image = convert_color_space(image, ColorMetadata.from_frame(frame), color_metadata)
            image = convert_bit_depth(image, color_metadata.high_bit_depth)
        if not color_metadata.has_alpha:
            image = flatten_alpha(image, color_metadata)
        width, height = get_size(image)
        if (width, height) != self.size:  # the resolution changed midstream
            aspect_ratio_error = abs(math.log(width / height * self.size[1] / self.size[0]))
            if aspect_ratio_error < ASPECT_RATIO_TOLERANCE:
                image = resize_image(image, self.size)
            else:
                image = ResizeTransform.from_padding((width, height), self.size).transform_image(image)
        elif color_metadata.reversible_yuv and not self.is_reoriented:
            self._decoded_frames[id(image)] = frame
            weakref.finalize(image, self._decoded_frames.pop, id(image))
        return resize_image(image, size)


def _is_before(time: Fraction, frame: av.VideoFrame) -> bool:
    return (frame.time or 0) < time


def _assign_timestamps(frames: Iterator[av.VideoFrame], period: Fraction) -> Iterator[tuple[Fraction, av.VideoFrame]]:
    """Pair `frames`, which are in presentation order, with strictly increasing timestamps in seconds.

    A frame without a usable timestamp follows the previous frame by `period`.
    """
    pending_frames: deque[av.VideoFrame] = deque()
    pending_times: list[Fraction] = []  # a min-heap
    input_time = -period
    output_time = None
    for frame in chain(frames, [None] * REORDER_WINDOW):
        if frame is not None:
            time_base = to_fraction(frame.time_base)
            if frame.pts is None or not time_base:
                input_time += period
            else:
                # Soft telecine alternates frames of 3 and 2 fields. An offset of half a field evens them out.
                telecine_offset = period / 5 if frame.repeat_pict == 1 else 0
                input_time = frame.pts * time_base + telecine_offset
            pending_frames.append(frame)
            heapq.heappush(pending_times, input_time)
        if len(pending_frames) > (0 if frame is None else REORDER_WINDOW):
            time = heapq.heappop(pending_times)
            output_time = time if output_time is None or time > output_time else output_time + period
            yield output_time, pending_frames.popleft()
