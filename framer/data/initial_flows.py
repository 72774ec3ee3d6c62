"""Initial flows for training a flow network, with errors like those that it receives at inference.

An initial flow is [H / 2, W / 2, 4] on the grid of the target frame, in full-resolution pixels: the displacement from
the start keyframe to the end keyframe, and the trajectory offset from the straight line between them.
"""

import cv2
import numpy as np

from framer.data.shots.random_motion import sample_log_uniform, sample_smooth_noise
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.draft import DraftFrame
from framer.ops.arrays import compute_magnitude, scale_channels, warp_array

# The probability of each source. Classical motion estimation costs more than all the rest of a sample.
SOURCE_PROBABILITIES = {"classical": 0.22, "perturbed": 0.43, "camera": 0.17, "zero": 0.18}


def estimate_classical_flow(start: np.ndarray, end: np.ndarray, time: float, drags: list[np.ndarray]) -> np.ndarray:
    """Return the initial flow that classical motion estimation gives at `time`, constrained by `drags`."""
    pair = PairAnalysis(start, end, drags)
    distance = np.full(pair.work_size[::-1], time, np.float32)
    bilateral_flows = DraftFrame(pair.work_images, pair.splat(distance)).initial_flow[::2, ::2]
    flow_to_start, flow_to_end = bilateral_flows[..., :2], bilateral_flows[..., 2:]
    displacement = flow_to_end - flow_to_start
    trajectory_offset = flow_to_start + time * displacement
    return cv2.merge([displacement, trajectory_offset])


def simulate_drags(rng: np.random.Generator, bilateral_flows: np.ndarray) -> list[np.ndarray]:
    """Simulate up to four user drags, with Gaussian noise of one pixel. Points that move more are more probable.

    Args:
        rng: The random generator.
        bilateral_flows: [H / 2, W / 2, 4], the ground-truth flows from the target frame to both keyframes.

    Returns:
        For each drag [2, 2], its (x, y) in the start and end keyframes.
    """
    displacement = bilateral_flows[..., 2:] - bilateral_flows[..., :2]
    camera_displacement = np.median(displacement[::4, ::4], (0, 1))
    weights = compute_magnitude(displacement - camera_displacement).ravel().astype(float) + 1e-3
    drag_count = rng.integers(1, 5)
    pixel_indices = rng.choice(weights.size, drag_count, p=weights / weights.sum())
    y, x = np.unravel_index(pixel_indices, displacement.shape[:2])
    target_points = 2 * np.stack([x, y], axis=1)
    drags = target_points[:, None] + bilateral_flows[y, x].reshape(-1, 2, 2) + rng.normal(0, 1, (len(x), 2, 2))
    side_length = 2 * len(displacement)
    return [drag for drag in drags if 0 <= drag[0].min() <= drag[0].max() < side_length]


def extract_camera_flow(initial_flow: np.ndarray) -> np.ndarray:
    """Return a global translation by the median displacement, with no trajectory offset."""
    median_displacement = np.median(initial_flow[::4, ::4, :2], (0, 1))
    return np.full_like(initial_flow, [*median_displacement, 0, 0])


def perturb_flow(rng: np.random.Generator, flow: np.ndarray) -> np.ndarray:
    """Degrade a ground-truth initial `flow` with the typical errors of motion estimation."""
    side_length = len(flow)
    camera_flow = extract_camera_flow(flow)

    # Blocky flow, as from sparse matches: articulated motion is lost, and flow crosses object boundaries.
    if rng.random() < 0.5:
        grid_size = max(2, side_length // int(rng.integers(3, 12)))
        coarse = cv2.resize(flow, (grid_size, grid_size), interpolation=cv2.INTER_NEAREST)
        flow = cv2.resize(cv2.medianBlur(coarse, 3), (side_length, side_length), interpolation=cv2.INTER_NEAREST)

    # Displaced motion boundaries.
    jitter = sample_smooth_noise(rng, side_length, int(rng.integers(4, 24)), sample_log_uniform(rng, 0.5, 5))
    flow = warp_array(flow, jitter, cv2.INTER_NEAREST)

    # Outlier regions, with the camera's flow or that of another region.
    if rng.random() < 0.5:
        outlier_mask = sample_smooth_noise(rng, side_length, int(rng.integers(3, 10)), 1, 1) > rng.uniform(0, 1.5)
        shifted_flow = np.roll(flow, rng.integers(side_length, size=2).tolist(), (0, 1))
        shifted_flow = shifted_flow + rng.normal(0, [8, 8, 0, 0]).astype(np.float32)
        outlier_flow = camera_flow if rng.random() < 0.6 else shifted_flow
        flow = np.where(outlier_mask[..., None], outlier_flow, flow)

    # Blurred motion boundaries.
    if rng.random() < 0.4:
        kernel_size = (int(sample_log_uniform(rng, 2, 20)),) * 2
        flow = cv2.blur(cv2.blur(flow, kernel_size), kernel_size)

    # An error that grows with the motion relative to the camera, and an error that is independent of it.
    relative_error = sample_smooth_noise(rng, side_length, int(rng.integers(2, 10)), rng.choice([0, 0.03, 0.1, 0.2]))
    flow[..., :2] += scale_channels(relative_error, 8 + compute_magnitude(flow[..., :2] - camera_flow[..., :2]))
    if rng.random() < 0.5:
        flow[..., :2] += sample_smooth_noise(rng, side_length, int(rng.integers(2, 8)), sample_log_uniform(rng, 1, 16))
    return flow
