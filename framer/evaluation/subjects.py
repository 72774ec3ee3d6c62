"""Scores a model on the moving subjects of DAVIS, at 480p.

DISTS is computed on a crop around the subject. It tolerates a sharp double image, so the PSNR of the whole frame is
reported with it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import torch

from framer.evaluation.metrics import make_subject_crop_scorer
from framer.evaluation.neural_metrics import load_dists
from framer.interpolators.interface import ContextFrame, InterpolationModel, KeyframeInterval
from framer.interpolators.render import FrameRequest, render_frames
from framer.media.images import read_image
from framer.perception.vgg import VGG
from framer.utils.errors import FramerError

TARGET_FRAME_INDICES = (4, 13, 22)  # The frames of each sequence that are interpolated.
# Each task's input frames, relative to the target frame: both keyframes, then the context frames before and after.
TASK_INPUT_OFFSETS = {"video": (-1, 1, -3, 3), "pair": (-4, 4)}


def format_subject_scores(root: Path, model: InterpolationModel) -> Iterator[str]:
    """Yield one line per task."""
    for task, (dists, psnr) in score_subjects(root, model).items():
        yield f"{task}: subject DISTS {dists:.4f}, frame PSNR {psnr:.2f} dB"


def score_subjects(root: Path, model: InterpolationModel) -> dict[str, np.ndarray]:
    """Return each task's mean (DISTS, PSNR). `root` is DAVIS 2016, with at least the target frames' masks."""
    sequences = sorted(directory.name for directory in (root / "Annotations/480p").glob("*"))
    if not sequences:
        raise FramerError(f"{root} must be a DAVIS directory, but has no sequences in Annotations/480p")
    device = torch.device("cpu")
    compute_subject_dists = make_subject_crop_scorer(load_dists(VGG.resolve_path(None), device), device)

    def read_frame(sequence: str, index: int) -> np.ndarray:
        return read_image(root / f"JPEGImages/480p/{sequence}/{index:05}.jpg")

    mean_scores = {}
    for task, offsets in TASK_INPUT_OFFSETS.items():
        scores = []
        for sequence, index in product(sequences, TARGET_FRAME_INDICES):
            ground_truth = read_frame(sequence, index)
            frame = _interpolate_midpoint(model, [read_frame(sequence, index + offset) for offset in offsets])
            mask = read_image(root / f"Annotations/480p/{sequence}/{index:05}.png")[..., 0] > 0
            scores.append((compute_subject_dists(ground_truth, frame, mask), cv2.PSNR(ground_truth, frame)))
        mean_scores[task] = np.mean(scores, axis=0)
    return mean_scores


def _interpolate_midpoint(model: InterpolationModel, images: Sequence[np.ndarray]) -> np.ndarray:
    """`images` are both keyframes, optionally followed by the context frames before and after them."""
    load_start, load_end, *context_loaders = (partial(np.asarray, image) for image in images)
    before, after = map(ContextFrame, context_loaders) if context_loaders else (None, None)
    interval = KeyframeInterval(load_start, load_end, in_video=bool(context_loaders), before=before, after=after)
    (frame,) = render_frames(model, [FrameRequest(interval, 0.5)], 1)
    return frame
