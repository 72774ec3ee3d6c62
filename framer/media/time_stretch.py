"""Pitch-preserving time stretching by waveform similarity overlap-add (WSOLA: Verhelst and Roelands, 1993)."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count

import cv2
import numpy as np

HOP_SECONDS = 0.0125  # the synthesis hop; a grain is two hops long
SEARCH_SECONDS = 0.008  # the radius of the similarity search: half a period at 62 Hz


class AudioBuffer:
    """A sliding window over a stream of float32 [channels, samples] chunks, zero-padded at both ends.

    A read discards the samples before its start.
    """

    def __init__(self, chunks: Iterable[np.ndarray], channel_count: int) -> None:
        self._chunks = iter(chunks)
        self._samples = np.zeros((channel_count, 0), np.float32)
        self._offset = 0  # the stream position of the first buffered sample
        self.sample_count: int | None = None  # the length of the stream, once a read has passed its end

    def read_samples(self, start: int, stop: int) -> np.ndarray:
        """Return float32 [channels, stop - start]."""
        while True:
            discard_count = min(max(0, start - self._offset), self._samples.shape[1])
            self._samples = self._samples[:, discard_count:]
            self._offset += discard_count
            buffered_stop = self._offset + self._samples.shape[1]
            if self.sample_count is not None or buffered_stop >= stop:
                break
            chunk = next(self._chunks, None)
            if chunk is None:
                self.sample_count = buffered_stop
            else:
                self._samples = np.concatenate([self._samples, chunk], axis=1)
        output = np.zeros((len(self._samples), stop - start), np.float32)
        padding = max(0, self._offset - start)
        available = self._samples[:, : max(0, stop - self._offset)]
        output[:, padding : padding + available.shape[1]] = available
        return output


def stretch_audio(
    buffer: AudioBuffer, sample_rate: int, to_source_time: Callable[[float], float]
) -> Iterator[np.ndarray]:
    """Yield time-stretched audio without end, as float32 [channels, hop] chunks.

    Args:
        buffer: The source audio.
        sample_rate: In Hz.
        to_source_time: An increasing function from output seconds to source seconds.
    """
    hop = round(HOP_SECONDS * sample_rate)
    search_radius = round(SEARCH_SECONDS * sample_rate)
    context_radius = search_radius + 2 * hop
    hann_window = np.float32(np.sin(np.pi * np.arange(2 * hop) / (2 * hop)) ** 2)
    overlap = None  # the second half of the previous windowed grain
    continuation = None  # the mono source one hop after the previous grain, which the next grain should resemble
    for index in count():
        center, next_center = (
            round(to_source_time(step * hop / sample_rate) * sample_rate) for step in (index, index + 1)
        )
        context = buffer.read_samples(center - context_radius, center + context_radius)
        start = context_radius - hop
        if continuation is not None and continuation.any():
            search_range = context[:, start - search_radius : start + search_radius + 2 * hop].sum(0, keepdims=True)
            start += int(cv2.matchTemplate(search_range, continuation, cv2.TM_SQDIFF).argmin()) - search_radius
        grain = context[:, start : start + 2 * hop]
        gain = _compute_transient_gain(context, grain, min(next_center - center, context_radius))
        grain = grain * hann_window * gain
        if overlap is not None:
            yield overlap + grain[:, :hop]
        overlap = grain[:, hop:]
        continuation = context[:, start + hop : start + 3 * hop].sum(0, keepdims=True)


def _compute_transient_gain(context: np.ndarray, grain: np.ndarray, analysis_hop: int) -> np.float32:
    """Return a gain in [0, 1] that suppresses pre-echo and post-echo.

    A grain includes samples on both sides of its center, which a large stretch would play long before or after their
    time. Its peak is therefore limited to twice the peak of the quieter half of `context`.
    """
    amplitude = np.abs(context).max(0)
    center = context.shape[1] // 2
    max_peak = 2 * min(amplitude[: center + analysis_hop].max(), amplitude[center - analysis_hop :].max())
    return np.float32(min(1, max_peak / max(np.abs(grain).max(), 1e-9)))
