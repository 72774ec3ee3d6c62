"""The two methods of Zhong et al. (2023), independent of any network.

Distance indexing: a network gets a distance map D_t instead of the time t, I_t = F(I_0, I_1, D_t). Training measures
D_t from the ground-truth frame, with `distance_map`. Inference uses D_t = t, or an edited map for re-timing.

Iterative reference-based estimation: `estimate_iteratively` splits a long-range prediction into short-range steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np

from framer.ops.arrays import fill_push_pull, linear_step, warp_array
from framer.perception.optical_flow import estimate_dense_flow

STATIC_FLOW_LENGTH = 1.0  # in pixels: for flows shorter than this, the distance ratio tends to the time
PHOTOMETRIC_ERROR_RANGE = (8, 24)  # in 8-bit levels: the confidence of a flow falls from 1 to 0 over this range


class Reference(NamedTuple):
    """The paper's I_ref and D_ref: a known frame and its distance map, as arrays or tensors."""

    frame: Any
    distance: Any


def distance_map(to_frame: np.ndarray, to_end: np.ndarray, time: float, confidence: np.ndarray) -> np.ndarray:
    """Compute the paper's distance ratio D_t = |V_0t| cos(theta) / |V_01|, which is dot(V_0t, V_01) / |V_01|^2.

    The ratio is undefined for static pixels, so it is regularized toward t with eps = STATIC_FLOW_LENGTH:
    D_t = (dot(V_0t, V_01) + t * eps^2) / (|V_01|^2 + eps^2). The result is also smoothed.

    Args:
        to_frame: The optical flow V_0t [H, W, 2] from the start keyframe to the frame at `time`, in pixels.
        to_end: The optical flow V_01 [H, W, 2] from the start keyframe to the end keyframe.
        time: The frame's time t, in [0, 1].
        confidence: The confidence of the flows [H, W], in [0, 1]. Where it is 0, D_t is inpainted.

    Returns:
        D_t [H, W] in [0, 1], aligned with the flows.
    """
    # `deviation` is D_t - t: how far each pixel is ahead of constant speed.
    projection = np.sum((to_frame - time * to_end) * to_end, axis=-1)
    squared_length = np.sum(to_end**2, axis=-1)
    deviation = np.clip(projection / (squared_length + STATIC_FLOW_LENGTH**2), -time, 1 - time)
    deviation = fill_push_pull(deviation[..., None], confidence)[..., 0]
    return cv2.blur(time + deviation, (9, 9)).clip(0, 1)


def compute_ground_truth_distance(start: np.ndarray, end: np.ndarray, frame: np.ndarray, time: float) -> np.ndarray:
    """Measure the distance map of a known frame. The optical flows are OpenCV's DIS, where the paper uses RAFT.

    Args:
        start, end, frame: uint8 RGB images [H, W, 3].
        time: The time of `frame`, in [0, 1].

    Returns:
        D_t as float32 [H, W] in [0, 1], aligned with `start`.
    """
    (to_frame, to_end), confidence = estimate_flows_with_confidence(start, (frame, end))
    return distance_map(to_frame, to_end, time, confidence).astype(np.float32)


def estimate_flows_with_confidence(
    source: np.ndarray, targets: tuple[np.ndarray, np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Estimate the optical flows [H, W, 2] from `source` to two `targets`, all uint8 RGB [H, W, 3].

    Returns:
        The flows, and their joint confidence [H, W] in [0, 1], from the larger photometric error.
    """
    source_gray = cv2.cvtColor(source, cv2.COLOR_RGB2GRAY)
    flows, errors = [], []
    for target in targets:
        target_gray = cv2.cvtColor(target, cv2.COLOR_RGB2GRAY)
        flow = estimate_dense_flow(source_gray, target_gray, np.zeros((*source_gray.shape, 2), np.float32))
        flows.append(flow)
        errors.append(cv2.absdiff(source_gray, warp_array(target_gray, flow)))
    photometric_error = cv2.blur(np.maximum(*errors), (5, 5))
    return flows, 1 - linear_step(photometric_error, *PHOTOMETRIC_ERROR_RANGE)


def estimate_iteratively(
    backbone: Callable[[Any, Reference], Any],
    start: Any,
    distance: Any,
    steps: int,
    make_reference: Callable[[Any, Any], Reference] = Reference,
) -> Any:
    """Iterative reference-based estimation: reach `distance` in equal steps, each with the last result as reference.

    With 2 steps, these are the paper's I_t/2 = F(I_0, I_1, D_t/2, I_0, D_0) and I_t = F(I_0, I_1, D_t, I_t/2, D_t/2).

    Args:
        backbone: F with the keyframes bound, called as `backbone(distance, reference)`.
        start: The start keyframe I_0, or the first `Reference`.
        distance: The distance map D_t in [0, 1], as a number, array or tensor.
        steps: The iteration count, at least 1.
        make_reference: Converts an intermediate result and its distance map to the next reference. The default suits
            a `backbone` that returns a frame.

    Returns:
        The result of the last step, which receives `distance` itself.
    """
    reference = start if isinstance(start, Reference) else Reference(start, 0 * distance)
    for step in range(1, steps):
        step_distance = distance * (step / steps)
        reference = make_reference(backbone(step_distance, reference), step_distance)
    return backbone(distance, reference)
