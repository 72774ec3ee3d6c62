"""Restores the keyframes' detail and color in generated frames, wherever they show the same content.

A VAE does not only blur: it resynthesizes texture, with errors that grow with the texture's power. Where a warped
keyframe differs from the generated frame by no more than such errors, it is the better estimate, even at medium
frequencies. Each frequency band is therefore a weighted mean of the generated frame and both warped keyframes.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from framer.flow.classical.pair_analysis import PairAnalysis
from framer.media.resizing import Size, get_size, resize_image
from framer.ops.arrays import (
    compute_block_mean,
    compute_valid_mask_array,
    linear_step,
    saturate_cast,
    scale_channels,
    to_rgb8,
    warp_array_upsampled,
)
from framer.perception.optical_flow import refine_flow

# A keyframe's weight in each frequency band, relative to 1 for the generated frame. These and the exponents in
# `_compute_confidence` were fitted on 16 clips from the flow model's training videos and the examples, after a VAE.
SUPER_RESOLUTION_WEIGHT = 32  # frequencies above the generated frame's resolution
FINE_BAND_WEIGHT = 600
COARSE_BAND_WEIGHT = 120

# Standard deviations of Gaussian filters, in pixels of the generated frame.
FINE_BAND_SIGMA = 3  # separates the fine band from the coarse one
COLOR_OFFSET_SIGMA = 8  # separates the coarse band from changes of lighting
TEXTURE_POWER_SIGMA = 6
DISAGREEMENT_POWER_SIGMA = 2

OUT_OF_FRAME_FACTOR = 0.25  # on the confidence, where the flow leaves the keyframe
NEW_CONTENT_POWER_RANGE = (8**2, 16**2)  # of the low-frequency difference, from the same content to new content
# Color drift is measured on matching pixels: those with a high weighted confidence and a small color offset.
MATCH_CONFIDENCE_RANGE = (0.2, 1)
COLOR_OFFSET_RANGE = (16, 32)  # in 8-bit levels
MIN_MATCH_FRACTION = 0.05  # with fewer matching pixels, the matches may be spurious and the correction fades out


class DetailRestorer:
    """Transfers detail from two keyframes to the frames that a diffusion model generated between them.

    Args:
        start, end: uint8 or uint16 RGB keyframes [H, W, 3].
        size: The (width, height) at which the frames were generated.
    """

    def __init__(self, start: np.ndarray, end: np.ndarray, size: Size) -> None:
        self.keyframes = (start, end)
        self.size = min(size, get_size(start))
        self.resized_keyframes = [resize_image(to_rgb8(keyframe), self.size) for keyframe in self.keyframes]
        self.value_scale = np.iinfo(start.dtype).max // 255  # one 8-bit level, in the keyframes' dtype

    def restore_frame(self, frame: np.ndarray, time: float) -> np.ndarray:
        """Return the uint8 RGB `frame` at `time` in [0, 1], restored to the keyframes' size and dtype."""
        frame = resize_image(frame, self.size)
        full_size = get_size(self.keyframes[0])
        generated = frame.astype(np.float32)

        flows = [_estimate_flow(frame, keyframe) for keyframe in self.resized_keyframes]
        warped_full_size = [
            warp_array_upsampled(keyframe, flow) / np.float32(self.value_scale)
            for keyframe, flow in zip(self.keyframes, flows, strict=True)
        ]
        warped = [resize_image(image, self.size) for image in warped_full_size]
        # The lighting may change between the keyframes, so the lowest frequencies are excluded from the differences.
        color_offsets = [_blur_gaussian(image - generated, COLOR_OFFSET_SIGMA) for image in warped]
        differences = [image - generated - offset for image, offset in zip(warped, color_offsets, strict=True)]
        confidences = self._compute_keyframe_confidences(generated, differences, flows)

        def compute_weight(keyframe_index: int, band_weight: float) -> np.ndarray:
            return confidences[keyframe_index] / (1 / band_weight + confidences[0] + confidences[1])

        generated += _estimate_color_drift(color_offsets, confidences, time)
        for index, difference in enumerate(differences):
            coarse_band = _blur_gaussian(difference, FINE_BAND_SIGMA)
            fine_update = scale_channels(difference - coarse_band, compute_weight(index, FINE_BAND_WEIGHT))
            coarse_update = scale_channels(coarse_band, compute_weight(index, COARSE_BAND_WEIGHT))
            generated += fine_update + coarse_update

        restored = resize_image(generated, full_size)
        for index, high_frequencies in enumerate(warped_full_size):
            high_frequencies -= resize_image(warped[index], full_size)
            weight = cv2.resize(compute_weight(index, SUPER_RESOLUTION_WEIGHT), full_size)
            restored += scale_channels(high_frequencies, weight)
        return saturate_cast(restored * self.value_scale, self.keyframes[0].dtype)

    def _compute_keyframe_confidences(
        self, generated: np.ndarray, differences: Sequence[np.ndarray], flows: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        texture_power = _compute_local_power(generated - _blur_gaussian(generated, 1), TEXTURE_POWER_SIGMA)
        disagreement_power = _compute_local_power(differences[0] - differences[1], DISAGREEMENT_POWER_SIGMA)
        confidences = []
        for difference, flow in zip(differences, flows, strict=True):
            in_frame_factor = compute_valid_mask_array(flow).astype(np.float32).clip(OUT_OF_FRAME_FACTOR)
            confidence = _compute_confidence(difference, texture_power, disagreement_power)
            confidences.append(confidence * cv2.resize(in_frame_factor, self.size))
        return confidences


def _estimate_flow(frame: np.ndarray, keyframe: np.ndarray) -> np.ndarray:
    pair = PairAnalysis(frame, keyframe)
    frame_gray, keyframe_gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in pair.work_images)
    return refine_flow(frame_gray, keyframe_gray, pair.layers[0].estimate.flow)


def _estimate_color_drift(
    color_offsets: Sequence[np.ndarray], confidences: Sequence[np.ndarray], time: float
) -> np.ndarray:
    """Return the smooth color correction [H, W, 3] that takes the generated frame to the keyframes' lighting."""
    drift = cv2.addWeighted(color_offsets[0], 1 - time, color_offsets[1], time, 0)
    same_content = linear_step(SUPER_RESOLUTION_WEIGHT * np.minimum(*confidences), *MATCH_CONFIDENCE_RANGE)
    same_lighting = 1 - linear_step(np.abs(drift).max(-1), *COLOR_OFFSET_RANGE)
    match_weight = same_content * same_lighting
    strength = min(1, float(match_weight.mean()) / MIN_MATCH_FRACTION)
    return compute_block_mean(drift, match_weight) * strength


def _compute_confidence(
    difference: np.ndarray, texture_power: np.ndarray, disagreement_power: np.ndarray
) -> np.ndarray:
    """Return the unnormalized weight [H, W] of a warped keyframe that differs by `difference` from the frame."""
    # A VAE displaces texture but keeps low frequencies, so a low-frequency difference is new content.
    low_frequency_power = _compute_local_power(_blur_gaussian(difference, 2), 1.5)
    same_content = 1 - linear_step(low_frequency_power, *NEW_CONTENT_POWER_RANGE)
    pixel_error = np.sqrt(_compute_local_power(difference, 1) * disagreement_power)
    region_error = _compute_local_power(difference, TEXTURE_POWER_SIGMA) ** 1.25
    return same_content**4 * texture_power**2 / (pixel_error * region_error)


def _compute_local_power(signal: np.ndarray, sigma: float) -> np.ndarray:
    """Return 1 plus the local mean square [H, W] of `signal` [H, W, 3]."""
    channel_mean = cv2.transform(signal * signal, np.full((1, 3), 1 / 3)).reshape(signal.shape[:2])
    return 1 + _blur_gaussian(channel_mean, sigma)


def _blur_gaussian(array: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(array, (0, 0), sigma)
