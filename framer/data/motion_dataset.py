"""Training samples for the motion estimator: two keyframes, and the optical flow in both directions."""

import cv2
import numpy as np

from framer.data.clip_dataset import Sample
from framer.data.shots.scene_objects import render_ground_truth_motion
from framer.data.triplet_dataset import TripletDataset, pack_triplet
from framer.flow.classical.consistency import (
    estimate_checked_flows,
)

LABEL_UPSAMPLING = 2  # real footage is labelled at this multiple of the sample's size, which makes the labels precise
MIN_LABEL_CONFIDENCE = 0.9


class MotionDataset(TripletDataset):
    """A `TripletDataset` without intermediate frames.

    "flows" is the flow from the start to the end on the start's pixels, and the reverse flow on the end's. Synthetic
    scenes have the ground truth. Real footage has pseudo-labels from DIS, and NaN where those are unreliable.
    """

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        size = self.config.flow.crop
        rng = np.random.default_rng([0 if held_out else self.config.seed, held_out, index])
        shot = self.shot_pool.sample_shot(rng, size, held_out, real_upsampling=LABEL_UPSAMPLING)
        frames = [shot.get_frame(0), shot.get_frame(1)]
        if shot.objects:
            forward_flow = render_ground_truth_motion(shot.objects, 0)[..., 2:4]
            backward_flow = render_ground_truth_motion(shot.objects, 1)[..., :2]
            flows = np.dstack([forward_flow, backward_flow])
        else:
            flows = cv2.resize(_estimate_pseudo_labels(*frames), (size // 2, size // 2)) / LABEL_UPSAMPLING
            frames = [cv2.resize(frame, (size, size), interpolation=cv2.INTER_AREA) for frame in frames]
        no_distances = np.empty((0, size // 2, size // 2))
        return pack_triplet(frames, no_distances, np.zeros_like(flows), flows)


def _estimate_pseudo_labels(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return [H, W, 4]: the flows in both directions, with NaN where they fail a consistency check."""
    labels = []
    for flow, confidence in estimate_checked_flows(start, end):
        is_reliable = cv2.erode(confidence, None, iterations=3) > MIN_LABEL_CONFIDENCE
        labels.append(np.where(is_reliable[..., None], flow, np.nan))
    return np.dstack(labels)
