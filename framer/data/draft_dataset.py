"""Training samples for the refinement network of the `draft` model: crops of its inputs, and of the ground truth."""

from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

from framer.data.clip_dataset import ClipDataset, Sample
from framer.data.config import DatasetConfig
from framer.data.shots.video_pool import VideoPool
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.distance import Reference, distance_map
from framer.flow.draft import DraftFrame
from framer.flow.refiner_inputs import UNCERTAINTY_CHANNEL, make_refiner_inputs
from framer.perception.optical_flow import estimate_dense_flow

FRAME_SIZE = 256
CROP_SIZE = 128
FRAMES_PER_SHOT = 2


class DraftDataset(ClipDataset):
    """Motion estimation costs more than a training step, so each pair gives many crops, through a shuffle buffer.

    A sample has the fields of `RefinerInputs`; "ground_truth", uint8 [H, W, 3]; both uncropped "keyframes", uint8
    [256, 256, 6]; and "crop_origin" [1, 1, 2], the (x, y) of the crop in them.
    """

    size = (FRAME_SIZE, FRAME_SIZE)
    frame_count = 3

    def __init__(self, config: DatasetConfig) -> None:
        self.config = config
        self.video_pool = VideoPool(config)
        cache_size = config.flow.window + config.validation.clips + 8
        self._get_shot_samples = lru_cache(cache_size)(self._make_shot_samples)

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        """A held-out sample is a whole frame, with a uniform distance map and no true reference, as at inference."""
        if held_out:
            return self._get_shot_samples(index, True)[0]
        rng = np.random.default_rng([self.config.seed, 2, index])
        shot_index = index // self.config.flow.crops_per_pair + int(rng.integers(self.config.flow.window))
        sample = self._get_shot_samples(shot_index, False)[rng.integers(FRAMES_PER_SHOT)]

        # Hard example mining: of two random crops, take the more uncertain. The features are at half resolution.
        features = sample["features"]
        origins = rng.integers((FRAME_SIZE - CROP_SIZE) // 2 + 1, size=(2, 2)).tolist()
        feature_crops = [_crop_square(features, x, y, CROP_SIZE // 2) for x, y in origins]
        selected = int(np.argmax([crop[..., UNCERTAINTY_CHANNEL].mean(dtype=float) for crop in feature_crops]))
        x, y = (2 * coordinate for coordinate in origins[selected])

        cropped = {key: _crop_square(array, x, y, CROP_SIZE) for key, array in sample.items()}
        cropped["features"] = feature_crops[selected]
        cropped["keyframes"] = sample["keyframes"]
        cropped["crop_origin"] = np.array([[[x, y]]], np.float32)
        return cropped

    def _make_shot_samples(self, shot_index: int, held_out: bool) -> list[Sample]:
        """Analyze the keyframes of one shot, and return uncropped samples at random times between them."""
        rng = np.random.default_rng([0 if held_out else self.config.seed, held_out, shot_index])
        get_frame, times = self._sample_augmented_shot(rng, held_out)
        pair = PairAnalysis(get_frame(0), get_frame(1))
        sample_count = 1 if held_out else FRAMES_PER_SHOT
        samples = []
        for time, reference_time in rng.choice(times, (sample_count, 2)).tolist():
            ground_truth = get_frame(time)
            reference = None
            if self.config.flow.iterations > 1:
                if held_out or reference_time == time:  # the target cannot be its own reference: use the start frame
                    reference = Reference(pair.images[0], np.zeros(self.size, np.float32))
                else:
                    frame = get_frame(reference_time)
                    reference = Reference(frame, self._compute_index_map(pair, frame, reference_time))
            if held_out:
                distance = np.full(self.size, time, np.float32)
            else:
                distance = self._compute_index_map(pair, ground_truth, time)
            inputs = make_refiner_inputs(DraftFrame(pair.work_images, pair.splat(distance)), reference)
            sample = {key: array.astype(np.float16) for key, array in inputs._asdict().items()}
            sample["ground_truth"] = ground_truth
            sample["keyframes"] = np.dstack(pair.images)
            sample["crop_origin"] = np.zeros((1, 1, 2), np.float32)
            samples.append(sample)
        return samples

    def _sample_augmented_shot(
        self, rng: np.random.Generator, held_out: bool
    ) -> tuple[Callable[[float], np.ndarray], np.ndarray]:
        """Return a function from time to frame, and the intermediate times at which it is defined."""
        shot = self.video_pool.sample_shot(rng, FRAME_SIZE, held_out)
        is_reversed = rng.integers(2)
        column_step = rng.choice([-1, 1])
        channel_permutation = np.eye(3)[rng.permutation(3)]
        brightness = rng.uniform(0.8, 1.2)
        log_exposure_std = rng.choice([0, 0, 0, 0.15])
        start_gain, end_gain = brightness * np.exp(rng.normal(0, log_exposure_std, (2, 1)))

        def get_augmented_frame(time: float) -> np.ndarray:
            frame = shot.get_frame(1 - time if is_reversed else time)[:, ::column_step]
            gain = (1 - time) * start_gain + time * end_gain
            return cv2.transform(frame, channel_permutation * gain)

        return get_augmented_frame, shot.times

    def _compute_index_map(self, pair: PairAnalysis, frame: np.ndarray, time: float) -> np.ndarray:
        """Return the distance map [H, W] of `frame`, or the constant `time` for time indexing."""
        if self.config.flow.index == "time":
            return np.full(self.size, time, np.float32)
        estimate = pair.layers[0].estimate
        start_gray, frame_gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (pair.images[0], frame))
        flow_to_frame = estimate_dense_flow(start_gray, frame_gray, time * estimate.flow)
        return distance_map(flow_to_frame, estimate.flow, time, estimate.confidence)


def _crop_square(array: np.ndarray, x: int, y: int, side_length: int) -> np.ndarray:
    return array[y : y + side_length, x : x + side_length]
