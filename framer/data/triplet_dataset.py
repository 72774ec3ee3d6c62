"""Training samples for flow networks: two keyframes, an intermediate frame, its distance map and a reference frame."""

import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import count
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader

from framer.data.augmentation import augment_batch
from framer.data.clip_dataset import Batch, ClipDataset, Sample
from framer.data.config import DatasetConfig
from framer.data.initial_flows import (
    SOURCE_PROBABILITIES,
    estimate_classical_flow,
    extract_camera_flow,
    perturb_flow,
    simulate_drags,
)
from framer.data.shots.random_motion import sample_smooth_noise
from framer.data.shots.scene_objects import render_ground_truth_motion
from framer.data.shots.septuplets import SeptupletPool, find_training_list
from framer.data.shots.video_pool import Shot, VideoPool
from framer.flow.distance import (
    compute_ground_truth_distance,
    distance_map,
    estimate_flows_with_confidence,
)
from framer.ops.arrays import scale_channels, warp_array

NONUNIFORM_FRACTION = 0.25  # of synthetic scenes: each object has its own speed profile and curved trajectory
# Of the other shots, those with a measured distance map. The rest have a uniform map, which makes the network robust to
# motion that is only approximately uniform.
MEASURED_DISTANCE_FRACTION = 0.6
CHUNK_SIZE = 8  # the number of samples that a worker sends at once


class TripletDataset(ClipDataset):
    """Samples from real videos and synthetic scenes.

    A sample has these keys, where R is 2 for iterative reference-based estimation, and otherwise 1:

    - "frames": uint8 [2 + R, 3, H, W]: the start, the end, the ground truth and, if R is 2, the reference frame.
    - "distances": [R, H / 2, W / 2], the distance maps of the ground truth and the reference frame.
    - "initial_flow": [4, H / 2, W / 2], the displacement and the trajectory offset; see `framer.data.initial_flows`.
    - "flows": [4, H / 2, W / 2], the ground-truth flows from the target frame to both keyframes; NaN for real videos.
    """

    frame_count = 3

    def __init__(self, config: DatasetConfig) -> None:
        self.config = config
        training_list = find_training_list(config.data.path)
        self.shot_pool = SeptupletPool(training_list) if training_list else VideoPool(config)
        self.size = (config.flow.crop, config.flow.crop)

    def __getitem__(self, index: int) -> Sample:
        return self.get_sample(index)

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        """A held-out sample is as at inference: a uniform distance map, the classical flow, and no true reference."""
        flow_config = self.config.flow
        rng = np.random.default_rng([0 if held_out else self.config.seed, held_out, index])
        shot = self.shot_pool.sample_shot(rng, flow_config.crop, held_out)
        is_nonuniform = shot.objects is not None and rng.random() < NONUNIFORM_FRACTION and not held_out
        if shot.objects and is_nonuniform:
            for scene_object in shot.objects[1:]:  # the first is the background
                scene_object.distance_offset = rng.uniform(-0.25, 0.25)
                scene_object.trajectory_offset = rng.normal(0, rng.choice([0, 12]), 2)

        times = rng.choice(shot.times, min(flow_config.iterations, 2)).tolist()  # of the target and the reference
        frames = [shot.get_frame(time) for time in (0, 1, *times)]
        start, end = frames[:2]
        intermediates = list(zip(frames[2:], times, strict=True))
        map_shape = (flow_config.crop // 2, flow_config.crop // 2)
        initial_flow = np.zeros((*map_shape, 4), np.float32)
        distances = [np.full(map_shape, time, np.float32) for time in times]
        uses_true_distance = flow_config.index == "distance" and not held_out
        if flow_config.guided:
            motions = [_compute_motion(shot, start, end, frame, time) for frame, time in intermediates]
            initial_flow = _sample_initial_flow(rng, shot, start, end, times[0], motions[0], is_nonuniform, held_out)
            if uses_true_distance and (is_nonuniform or rng.random() < MEASURED_DISTANCE_FRACTION):
                distances = [jitter_distance_map(rng, motion[..., 4]) for motion in motions]
        elif uses_true_distance:
            distances = [
                compute_ground_truth_distance(start, end, frame, time)[::2, ::2] for frame, time in intermediates
            ]

        if len(times) == 2 and (held_out or times[0] == times[1]):  # the start frame becomes the reference
            frames[3] = start
            distances[1] = np.zeros(map_shape, np.float32)
        flows = np.full((*map_shape, 4), np.nan, np.float32)
        if shot.objects:
            motion = motions[0] if flow_config.guided else render_ground_truth_motion(shot.objects, times[0])
            flows = motion[..., :4]
        return pack_triplet(frames, distances, initial_flow, flows)

    def iterate_batches(self, indices: range, batch_size: int, device: torch.device) -> Generator[Batch, None, None]:
        """Yield augmented batches from a shuffle buffer on `device`.

        Generating a sample costs more than training on it. Each sample is therefore drawn `flow.crops_per_pair` times
        on average, with a new augmentation each time (data echoing). Each process has its own buffer.
        """
        window, reuse_count = self.config.flow.window, self.config.flow.crops_per_pair
        capacity = window + 2 * CHUNK_SIZE
        ring_buffer: Batch = {}
        world_size = indices.step
        first_draw, rank = divmod(indices.start, world_size)
        # A resumed run regenerates the samples that its first batch can draw.
        generated_count = max(0, (first_draw // reuse_count + batch_size) // CHUNK_SIZE * CHUNK_SIZE - window)
        sample_indices = count(generated_count * world_size + rank, world_size)

        with closing(self._load_chunks(sample_indices, device)) as chunks:
            for draw_count in count(first_draw, batch_size):
                window_end = draw_count // reuse_count + batch_size
                while generated_count < window_end:
                    slots = torch.arange(generated_count, generated_count + CHUNK_SIZE, device=device) % capacity
                    for key, chunk in next(chunks).items():
                        if key not in ring_buffer:
                            ring_buffer[key] = chunk.new_empty(capacity, *chunk.shape[1:], device=device)
                        ring_buffer[key][slots] = chunk.to(device, non_blocking=True)
                    generated_count += CHUNK_SIZE
                rng = np.random.default_rng([self.config.seed, 2, rank, draw_count])
                window_start = max(0, window_end - window)
                slots = torch.from_numpy(rng.integers(window_start, window_end, batch_size) % capacity).to(device)
                batch = {key: tensor[slots] for key, tensor in ring_buffer.items()}
                yield augment_batch(batch, rng, allow_time_reversal=self.config.flow.guided)

    def _load_chunks(self, indices: Iterator[int], device: torch.device) -> Generator[Batch, None, None]:
        worker_count = self.config.data.workers
        uses_workers = worker_count > 1
        loader: DataLoader[Sample] = DataLoader(
            self,  # type: ignore[arg-type]
            CHUNK_SIZE,
            sampler=indices,
            num_workers=worker_count if uses_workers else 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=_initialize_worker,
            # Forked workers share the videos in memory. Other start methods copy them to each worker.
            multiprocessing_context="fork" if uses_workers and sys.platform == "linux" else None,
            prefetch_factor=4 if uses_workers else None,
        )
        chunks: Any = iter(loader)
        try:
            yield from chunks
        finally:
            if uses_workers:  # at exit, multiprocessing would send the workers SIGTERM and then wait for them forever
                chunks._shutdown_workers()


def pack_triplet(
    frames: Sequence[np.ndarray], distances: ArrayLike, initial_flow: np.ndarray, flows: np.ndarray
) -> Sample:
    """Convert channels-last arrays to the layout of a `TripletDataset` sample."""
    return {
        "frames": np.stack(frames).transpose(0, 3, 1, 2).copy(),
        "distances": np.array(distances, np.float16),
        "initial_flow": initial_flow.transpose(2, 0, 1).astype(np.float16, order="C"),
        "flows": flows.transpose(2, 0, 1).astype(np.float16, order="C"),
    }


def jitter_distance_map(rng: np.random.Generator, distance: np.ndarray) -> np.ndarray:
    """Displace the edges of a distance map, so that it does not leak object outlines that are unknown at inference."""
    jitter = sample_smooth_noise(rng, len(distance), 12, 1.5)
    return warp_array(distance, jitter, cv2.INTER_NEAREST)


def _compute_motion(shot: Shot, start: np.ndarray, end: np.ndarray, frame: np.ndarray, time: float) -> np.ndarray:
    """Return [H / 2, W / 2, 5]: the flows from `frame` to `start` and to `end`, and its distance map.

    These are exact for a synthetic scene, and estimated by optical flow for a real video.
    """
    if shot.objects:
        return render_ground_truth_motion(shot.objects, time)
    flows, confidence = estimate_flows_with_confidence(frame, (start, end))
    flow_to_start, flow_to_end = (flow[::2, ::2] for flow in flows)
    distance = distance_map(-flow_to_start, flow_to_end - flow_to_start, time, confidence[::2, ::2])
    return cv2.merge([flow_to_start, flow_to_end, distance.astype(np.float32)])


def _sample_initial_flow(
    rng: np.random.Generator,
    shot: Shot,
    start: np.ndarray,
    end: np.ndarray,
    time: float,
    motion: np.ndarray,
    is_nonuniform: bool,
    held_out: bool,
) -> np.ndarray:
    """Return an initial flow from a random source. `motion` is the result of `_compute_motion` at `time`."""
    bilateral_flows, distance = motion[..., :4], motion[..., 4]
    displacement = bilateral_flows[..., 2:] - bilateral_flows[..., :2]
    if shot.objects:
        trajectory_offset = bilateral_flows[..., :2] + scale_channels(displacement, distance)
    else:
        trajectory_offset = 0 * displacement
    true_flow = cv2.merge([displacement, trajectory_offset])

    source = "classical" if held_out else rng.choice(list(SOURCE_PROBABILITIES), p=list(SOURCE_PROBABILITIES.values()))
    if is_nonuniform:  # only the ground truth has the curved trajectories
        return perturb_flow(rng, true_flow)
    if source == "classical":
        has_drags = shot.objects is not None and rng.random() < 0.4 and not held_out
        drags = simulate_drags(rng, bilateral_flows) if has_drags else []
        return estimate_classical_flow(start, end, time, drags)
    if source == "perturbed":
        return perturb_flow(rng, true_flow * np.array([1, 1, 0, 0], np.float32))  # without the trajectory offset
    return extract_camera_flow(true_flow if source == "camera" else 0 * true_flow)


def _initialize_worker(worker_id: int) -> None:
    cv2.setNumThreads(0)
    # These signals are sent to the whole process group, and the trainer needs its workers until it has saved.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
