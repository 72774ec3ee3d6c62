"""The inputs of `RefinementUNet`. Trained weights depend on the order and scale of the feature channels."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from framer.flow.distance import Reference
from framer.flow.draft import DraftFrame
from framer.ops.arrays import apply_tent_filter, compute_magnitude, linear_step, scale_channels, to_rgb8, warp_array

FEATURE_CHANNELS = 24
REFERENCE_FEATURE_CHANNELS = 4
UNCERTAINTY_CHANNEL, DISTANCE_CHANNEL, SPEED_CHANNEL = range(3)  # the features that also scale the network's output


class RefinerInputs(NamedTuple):
    """The maps of a `DraftFrame`, as arrays [H, W, C] or as tensors [B, C, H, W]."""

    flows: Any
    start_weight: Any
    holes: Any
    smooth_flows: Any  # `flows` without their discontinuities, which tear the image where they are wrong
    inpainted: Any
    gain: Any
    features: Any  # the U-Net's input, at half size


def make_refiner_inputs(draft: DraftFrame, reference: Reference | None = None) -> RefinerInputs:
    """Return the inputs for `draft` as arrays. `reference` has a frame and a distance map of the draft's size."""
    start, end = draft.splats
    resize_to_half = draft.resize_to_half
    flows = resize_to_half(draft.flows)
    distance = resize_to_half(draft.distance)
    smooth_flows = apply_tent_filter(flows, 11)
    displacement = smooth_flows[..., 2:] - smooth_flows[..., :2]  # from start to end: a trajectory offset cancels
    keyframe_fade = linear_step(distance * (1 - distance), 0, 0.08)  # corrections vanish at the keyframes
    photometric_error = cv2.cvtColor(cv2.absdiff(*map(to_rgb8, draft.warped)), cv2.COLOR_RGB2GRAY)
    masks = [start.valid_mask, start.occlusion_mask, end.valid_mask, end.occlusion_mask]
    features = [
        draft.uncertainty * keyframe_fade,
        distance,
        compute_magnitude(displacement) / 32,
        *map(_normalize_image, draft.warped_rgb),
        resize_to_half(photometric_error) / 32,
        np.tanh(displacement / 32),
        np.tanh((smooth_flows - flows) / 8),
        np.tanh(resize_to_half(start.depth - end.depth) / 8),
        resize_to_half(draft.start_weight),
        *draft.confidences,
        *(resize_to_half(mask.astype(np.float32)) for mask in masks),
    ]
    if reference is not None:
        # The reference is warped to this frame along straight lines. Its misalignment shows how trajectories curve.
        distance_to_reference = resize_to_half(reference.distance) - distance
        flow_to_reference = scale_channels(flows[..., 2:] - flows[..., :2], distance_to_reference / 2)  # half size
        warped_reference = warp_array(resize_to_half(to_rgb8(reference.frame)), flow_to_reference)
        features += [_normalize_image(warped_reference), distance_to_reference]
    return RefinerInputs(
        flows=draft.flows,
        start_weight=draft.start_weight[..., None],
        holes=draft.holes[..., None],
        smooth_flows=cv2.resize(smooth_flows, draft.size),
        inpainted=draft.inpainted,
        gain=draft.gain,
        features=cv2.merge(features),
    )


def _normalize_image(image: np.ndarray) -> np.ndarray:
    """Map [0, 255] to about [-2, 2]."""
    return image / 64 - 2
