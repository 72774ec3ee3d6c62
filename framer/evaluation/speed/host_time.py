"""An estimate, from a run on the CPU, of the CPU time that `flow` would still need if it ran on a GPU."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
import torch

from framer.control.video_edits import VideoEdit
from framer.flow.loading import load_backbone
from framer.flow.settings import WEIGHTS_DIRECTORY, WEIGHTS_NAME
from framer.interpolators.flow import BackboneModel
from framer.media.resizing import resize_image
from framer.retiming.stream import make_source_frames, retime_frames
from framer.utils.devices import resolve_dtype

THUMBNAIL_SIZE = (64, 64)  # so small that the time of a tensor operation is that of calling it
FRAME_RATE = Fraction(25)


class DeviceTimedModel(BackboneModel):
    """Accumulates the CPU time of its tensor code. It must be used by one thread at a time."""

    device_seconds = 0.0

    @contextmanager
    def guard_device(self, device: torch.device) -> Iterator[None]:
        start_time = time.process_time()
        yield
        self.device_seconds += time.process_time() - start_time


def measure_host_time(images: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the CPU seconds per new frame of slowing `images` down 2x: in total, and the host's part.

    That part is everything outside the tensor code, plus the cost of launching the tensor operations. The latter is
    measured as the whole time of the tensor code on thumbnails.
    """
    model = DeviceTimedModel(load_backbone(WEIGHTS_DIRECTORY / WEIGHTS_NAME), resolve_dtype(None, torch.device("cpu")))

    def time_stream(frames: Sequence[np.ndarray]) -> np.ndarray:
        model.device_seconds = 0
        start_time = time.process_time()
        list(
            retime_frames(model, make_source_frames(frames, FRAME_RATE), FRAME_RATE, VideoEdit().with_values(factor=2))
        )
        return np.array([time.process_time() - start_time, model.device_seconds]) / (len(frames) - 1)

    time_stream(images[:2])  # warm-up
    total_seconds, device_seconds = time_stream(images)
    _, launch_seconds = time_stream([resize_image(image, THUMBNAIL_SIZE) for image in images])
    return total_seconds, total_seconds - device_seconds + launch_seconds
