"""The Python API. docs/python.md is its manual.

An image (`ImageInput`) is a path, a PIL image, an array [H, W, C] or [H, W], or a tensor [C, H, W]. Its values are
uint8, uint16, or floats in [0, 1]. Invalid input raises `FramerError`.
"""

import math
import os
import reprlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4

import numpy as np
from tqdm import tqdm

from framer.control.drags import build_drags
from framer.control.trajectories import TrajectoriesInput, is_list_like, parse_trajectories
from framer.control.video_edits import VideoEdit, parse_ratio
from framer.interpolators.bit_depth import BitDepthWrapper
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.motion import PairMotion, estimate_pair_motion
from framer.interpolators.regions import resolve_masks
from framer.interpolators.registry import check_options
from framer.interpolators.stills import MAX_FRAMES, FrameSequence, check_frame_count
from framer.media.alpha import add_alpha
from framer.media.arrays import FrameExporter, is_tensor
from framer.media.images import ImageInput, read_srgb_image, read_srgb_keyframes
from framer.media.masks import read_mask
from framer.media.resizing import Size, get_size, has_same_aspect_ratio, resize_image
from framer.perception.matching.registry import make_learned_matcher
from framer.retiming.request import CONTROL_NAMES, RetimeRequest
from framer.retiming.stream import make_source_frames, retime_frames
from framer.utils.concurrency import get_worker_count
from framer.utils.devices import resolve_device
from framer.utils.errors import FramerError, check_number

if TYPE_CHECKING:
    import torch

PathInput = str | os.PathLike[str]
Ratio = float | Fraction
FrameCallback = Callable[[int, int], None]  # called with the finished and the total frame count; an exception cancels
StreamRetimer = Callable[[ImageInput, Iterator[ImageInput]], Generator[np.ndarray, None, None]]


@dataclass
class Interpolator:
    """A loaded model, as `framer.load` returns it."""

    model: InterpolationModel
    spec: ModelSpec | None = None  # the specification that `model` was loaded from

    def interpolate(
        self,
        start: ImageInput | Sequence[ImageInput],
        end: ImageInput | None = None,
        frames: int = 14,
        tracks: TrajectoriesInput | None = None,
        *,
        times: Sequence[float] | None = None,
        ease: Any = "linear",
        regions: Sequence[Any] = (),
        segments: Sequence[dict[str, Any]] | None = None,
        loop: bool = False,
        crop: bool = False,
        alpha: bool = False,
        output_type: str = "np",
        on_frame: FrameCallback | None = None,
        **options: Any,
    ) -> Any:
        """Interpolate between two images, or through a sequence of keyframes.

        Args:
            start: The first image, which sets the output size. Without `end`, a list or batch of two or more images.
            end: The last image.
            frames: The number of frames from one keyframe to the next, including both.
            tracks: Trajectories, each a list of (x, y) points in pixels of the first image, or a tensor [N, K, 2].
            times: Render only the frames at these times, from 0 to 1 over the whole clip.
            ease: The timing curve of the whole clip: a name, or (time, distance) points.
            regions: Parts of the first image with their own timing curves, as in a drags file.
            segments: The `tracks` and `regions` of each pair of consecutive keyframes, as in a drags file.
            loop: Also interpolate from the last keyframe to the first.
            crop: Center-crop the other images to the aspect ratio of the first.
            alpha: Return RGBA. Otherwise transparent images are composited over white.
            output_type: "np", "pt" or "pil".
            on_frame: Called as `on_frame(done, total)` after each frame. An exception from it cancels the call.
            **options: Model options for this call, such as `seed` or `matcher`.

        Returns:
            The sRGB frames, including the keyframes. "np" is an array [T, H, W, C]: uint16 or float32 if the first
            image is an array or tensor of that kind, and otherwise uint8. "pt" is a tensor [T, C, H, W] in [0, 1] on
            the first image's device. "pil" is a list of images.
        """
        check_frame_count(frames)
        model = self._configure_model(options)
        if output_type == "pt" and not alpha:
            model = model.with_device_output()
        images = _collect_keyframes(start, end)
        exporter = FrameExporter(output_type, images[0])
        keyframes = read_srgb_keyframes(images, crop, keep_alpha=alpha and model.supports_alpha)
        width, height = get_size(keyframes[0])
        interval_count = len(keyframes) if loop else len(keyframes) - 1

        trajectories = parse_trajectories(tracks)
        document: dict[str, Any] = {"ease": ease}
        if segments is None:
            document |= {"tracks": trajectories, "regions": regions}
        elif trajectories or len(regions):
            raise FramerError("tracks and regions cannot be combined with segments: put them inside the segments")
        else:
            document["segments"] = list(segments)
        drags = build_drags(document, (width, height), interval_count, frames)
        drags = resolve_masks(drags, keyframes, Path(), self._device)
        sequence = FrameSequence(model, keyframes, frames, drags, alpha, loop, times=_parse_times(times))

        def generate_frames() -> Iterator[np.ndarray]:
            disable = None if model.options.progress else True  # None disables the bar only without a terminal
            progress_bar = tqdm(sequence, unit="frame", leave=False, disable=disable, delay=1)
            for finished_count, frame in enumerate(progress_bar, start=1):
                yield add_alpha(frame) if alpha else frame
                if on_frame:
                    on_frame(finished_count, len(sequence))

        return exporter.export_frames(generate_frames(), (len(sequence), height, width, 4 if alpha else 3))

    def stream(
        self, frames: Iterable[ImageInput], factor: Ratio | None = None, *, output_type: str = "np", **keywords: Any
    ) -> Iterator[Any]:
        """Retime a stream of frames lazily, as `framer.slowmo` retimes a video. Only a few frames are read ahead.

        Args:
            frames: Images with the same aspect ratio. The first sets the output size.
            factor: The output's duration divided by the input's. The default is 2, unless `fps` or `speed` is set.
            output_type: "np", "pt" or "pil".
            **keywords: `fps`, `input_fps` (24 by default), `speed`, `shutter`, `skip_repeats` and `protect` as for
                `framer.slowmo`, `alpha` as for `interpolate`, and model options.

        Returns:
            An iterator of frames: arrays [H, W, C], tensors [C, H, W] or PIL images, with the value ranges of
            `interpolate`.
        """
        retime_stream = self._make_stream_retimer(factor, output_type, **keywords)
        FrameExporter(output_type, None)  # validates `output_type` now, instead of at the first frame

        def generate_frames() -> Iterator[Any]:
            images = iter(frames)
            first_image = next(images, None)
            if first_image is not None:
                with closing(retime_stream(first_image, images)) as retimed_frames:
                    yield from map(FrameExporter(output_type, first_image).export_frame, retimed_frames)

        return generate_frames()

    def retime(
        self,
        frames: Iterable[ImageInput],
        factor: Ratio | None = None,
        *,
        output_type: str = "np",
        on_frame: FrameCallback | None = None,
        **keywords: Any,
    ) -> Any:
        """Retime frames eagerly. The other arguments are those of `stream`.

        Args:
            on_frame: Called after each output frame, with the number of input frames read so far and their total.
                If `frames` has no length, the total is also the number read so far.

        Returns:
            All frames that `stream` would yield, as one batch in the format of `interpolate`.
        """
        retime_stream = self._make_stream_retimer(factor, output_type, **keywords)
        read_count = 0

        def read_images() -> Iterator[ImageInput]:
            nonlocal read_count
            for image in frames:
                read_count += 1
                yield image

        images = read_images()
        first_image = next(images, None)
        if first_image is None:
            raise FramerError("frames is empty: expected at least one frame to retime")
        exporter = FrameExporter(output_type, first_image)
        output_frames = []
        with closing(retime_stream(first_image, images)) as retimed_frames:
            for frame in retimed_frames:
                output_frames.append(frame)
                if on_frame:
                    on_frame(read_count, len(frames) if isinstance(frames, Sized) else read_count)
        return exporter.export_frames(output_frames, (len(output_frames), *output_frames[0].shape))

    def motion(self, start: ImageInput, end: ImageInput, *, crop: bool = False, **options: Any) -> PairMotion:
        """Estimate the motion between two images, with the classical method that drags and regions use.

        Args:
            start, end: The images. `start` sets the size H x W of the result.
            crop: Center-crop `end` to the aspect ratio of `start`.
            **options: Model options. Only `matcher` has an effect.

        Returns:
            The optical `flow` [H, W, 2] in pixels, the `occlusion` mask [H, W], and the inlier `matches` [M, 2, 2].
        """
        matcher_name = getattr(self._configure_model(options).options, "matcher", None)
        start_image, end_image = read_srgb_keyframes([start, end], crop, keep_alpha=True)
        if start_image.shape != end_image.shape:  # only one has an alpha channel
            start_image, end_image = add_alpha(start_image), add_alpha(end_image)
        matcher = make_learned_matcher(matcher_name, resolve_device(self._device), False)
        return estimate_pair_motion(start_image, end_image, matcher)

    def to(self, device: "str | torch.device") -> Self:
        """Move the model to `device`, in place, and return `self`."""
        self.model.to(resolve_device(device))
        if self.spec is not None:
            self.spec = replace(self.spec, device=device)
        return self

    @property
    def _device(self) -> "str | torch.device | None":
        return None if self.spec is None else self.spec.device

    def _configure_model(self, options: dict[str, Any]) -> InterpolationModel:
        check_options(options)
        return self.model.with_options(**options)

    def _make_stream_retimer(
        self,
        factor: Ratio | None,
        output_type: str,
        *,
        fps: Ratio | None = None,
        input_fps: Ratio = 24,
        speed: Any = None,
        shutter: float | None = None,
        skip_repeats: bool = False,
        protect: Any = None,
        alpha: bool = False,
        **options: Any,
    ) -> StreamRetimer:
        """Validate the arguments eagerly. Return a generator function of the first image and the remaining images."""
        model = self._configure_model({"progress": False} | options)
        if output_type == "pt" and not (alpha or shutter) and protect is None:  # those process frames on the host
            model = model.with_device_output()
        input_rate = parse_ratio("input_fps", input_fps)
        if factor is None and fps is None and speed is None:
            factor = 2
        edit = VideoEdit().with_values(factor=factor, fps=fps, speed=speed, shutter=shutter, skip_repeats=skip_repeats)
        keep_alpha = alpha and model.supports_alpha

        def retime_stream(
            first_image: ImageInput, remaining_images: Iterator[ImageInput]
        ) -> Generator[np.ndarray, None, None]:
            first_frame = _read_stream_frame(first_image, None, keep_alpha)
            size = get_size(first_frame)
            resolved_edit = replace(edit, protect=None if protect is None else read_mask(protect, size, Path()))
            remaining_frames = (_read_stream_frame(image, size, keep_alpha) for image in remaining_images)
            source_frames = make_source_frames(chain([first_frame], remaining_frames), input_rate)
            worker_count = get_worker_count(math.prod(size))
            outputs = retime_frames(BitDepthWrapper(model), source_frames, input_rate, resolved_edit, worker_count)
            with closing(outputs):
                for _, frame in outputs:
                    yield add_alpha(frame) if alpha else frame

        return retime_stream


def load(
    model: PathInput = "auto",
    base: PathInput | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    compile: bool = False,
    **options: Any,
) -> Interpolator:
    """Load a model.

    Args:
        model: "flow", "draft", "rife", "film", "diffusion", "wan", "tiny", or a checkpoint's path or Hugging Face Hub
            ID. "auto" is "diffusion" on a GPU with enough memory, and otherwise "flow".
        base: The directory or Hub ID of a diffusion model's VAE, image encoder and scheduler.
        device: A torch device, such as "cpu", "mps", "xpu" or "cuda:1". The default is the GPU, if there is one.
        dtype: "float32", "float16" or "bfloat16". The default is half precision where it is faster.
        compile: Compile the diffusion model's blocks with `torch.compile`.
        **options: Model options, which become the defaults of the model's calls.

    Returns:
        The model, with the methods `interpolate`, `stream`, `retime`, `motion` and `to`.
    """
    spec = ModelSpec(os.fspath(model), os.fspath(base) if base else None, device, dtype, compile, options)
    return Interpolator(spec.load(), spec)


def slowmo(
    video: PathInput,
    output: PathInput,
    model: PathInput | Interpolator = "auto",
    *,
    factor: Ratio | None = None,
    fps: Ratio | None = None,
    speed: Any = None,
    start: float | str | None = None,
    end: float | str | None = None,
    shutter: float | None = None,
    skip_repeats: bool | None = None,
    protect: ImageInput | None = None,
    drags: PathInput | dict[str, Any] | None = None,
    input_fps: Ratio | None = None,
    size: Size | None = None,
    codec: str | None = None,
    quality: int | None = None,
    overwrite: bool = False,
    on_frame: FrameCallback | None = None,
    **options: Any,
) -> None:
    """Retime a video file, as the `framer slowmo` command does. An interrupted call resumes when it is repeated.

    Args:
        video: A video file, or a directory of frames.
        output: The output file, whose suffix selects the container, or a directory for frames.
        model: A loaded model, or a name or path as for `load`. Here "auto" is always "flow".
        factor: The output's duration divided by the input's.
        fps: The output's frame rate. The default is the input's.
        speed: A constant speed, or a speed ramp of (source seconds, speed) points.
        start, end: The part of the video to use, in seconds or as text such as "1:23.5".
        shutter: The shutter angle of synthetic motion blur, from 0 to 360 degrees.
        skip_repeats: Interpolate across duplicate frames.
        protect: A mask of the pixels that are not interpolated.
        drags: A drags file, or its content as a dict. The arguments above override its keys.
        input_fps: Overrides the input's frame rate.
        size: The output's (width, height).
        codec: A codec name, as for `--codec`.
        quality: The encoding quality, from 1 to 100.
        overwrite: Replace an output that Framer did not write, or wrote from another video.
        on_frame: Called as `on_frame(done, total)` after each frame. An exception from it cancels the call.
        **options: Model options.
    """
    if isinstance(protect, str | os.PathLike):
        protect = Path(protect)
    controls = dict(zip(CONTROL_NAMES, (factor, fps, speed, start, end, shutter, skip_repeats, protect), strict=True))
    request = RetimeRequest(controls, Path(drags) if isinstance(drags, str | os.PathLike) else drags, input_fps)
    job_options: dict[str, Any] = {
        "size": size,
        "codec": codec,
        "quality": quality,
        "overwrite": overwrite,
        "progress": options.get("progress", True),
    }
    if on_frame:
        job_options["on_frame"] = on_frame
    if isinstance(model, Interpolator):
        configured_model = model._configure_model(options)
        # A model without a spec cannot be identified, so a random signature prevents the job from resuming.
        signature = model.spec.with_options(**options).get_signature() if model.spec else uuid4()
        request.run(lambda: configured_model, signature, Path(video), Path(output), **job_options)
    else:
        spec = ModelSpec(os.fspath(model), options=options, for_video=True)
        request.run(spec.load, spec.get_signature(), Path(video), Path(output), **job_options)


def _collect_keyframes(start: Any, end: Any) -> list[Any]:
    if end is not None:
        return [start, end]
    is_sequence = isinstance(start, list | tuple) or getattr(start, "ndim", 0) == 4
    images = list(start) if is_sequence else [start]
    if len(images) < 2:
        raise FramerError(f"expected a start and an end image, or a list of two or more images, not {len(images)}")
    return images


def _parse_times(times: Any) -> list[float] | None:
    if times is None:
        return None
    if is_tensor(times):
        times = times.tolist()
    if not is_list_like(times) or not 1 <= len(times) <= MAX_FRAMES:
        raise FramerError(f"times must be a list of 1 to {MAX_FRAMES} numbers, not {reprlib.repr(times)}")
    for time in times:
        check_number("each value of times", time, 0, 1)
    return list(map(float, times))


def _read_stream_frame(image: ImageInput, size: Size | None, keep_alpha: bool) -> np.ndarray:
    """Convert `image` to an sRGB frame of `size`, which is None for the first frame of a stream."""
    frame = read_srgb_image(image, keep_alpha)
    if frame is image or frame.base is not None:
        frame = frame.copy()  # a source such as a camera may reuse its buffer for the next frame
    width, height = get_size(frame)
    if size and not has_same_aspect_ratio((width, height), size):
        raise FramerError(f"a frame is {width}x{height}: expected the aspect ratio of the first, {size[0]}x{size[1]}")
    frame = resize_image(frame, size or (width, height))
    return add_alpha(frame) if keep_alpha else frame
