"""Semantic matching of DINOv2 patch features, which is robust to changes of pose and of object identity."""

import hashlib
import math
import threading

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from framer.media.resizing import rescale_points
from framer.ops.tensors import normalize_imagenet
from framer.perception.matching import Matches
from framer.utils.devices import get_device_lock
from framer.utils.download import fetch_model
from framer.utils.networks import NETWORK_CREATION_LOCK

DINO_REPOSITORY = "facebook/dinov2-small"
PATCH_SIZE = 14  # pixels
TARGET_PATCH_COUNT = 1000  # images are resized to about this many patches
MIN_GRID_SIDE = 4  # patches
MAX_GRID_SIDE = 128
FEATURE_LAYERS = (6, 9, 12)  # early layers localize well, and late layers are semantic
MAX_CYCLE_ERROR = 1.5  # the forward-backward error of a match, in patches
SOFT_ARGMAX_TEMPERATURE = 0.05
NEIGHBOR_COUNT = 8  # a match is kept if MIN_CONSISTENT_NEIGHBORS of this many nearest matches agree with it
MIN_CONSISTENT_NEIGHBORS = 4
MAX_STRETCH_DISTANCE = 3  # the distance in patches up to which the tolerance between neighbors grows
CACHE_SIZE = 16  # the earlier image pairs that are kept when a new one is matched


class DinoMatcher:
    """A `Matcher` that returns semi-dense matches, accurate to a few pixels."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        model_directory = fetch_model(DINO_REPOSITORY)
        from transformers import Dinov2Model
        from transformers.utils import logging

        logging.disable_progress_bar()
        # `from_pretrained` makes its dtype the default of the whole process while it runs, so it must be float32.
        with NETWORK_CREATION_LOCK:
            network = Dinov2Model.from_pretrained(model_directory, use_safetensors=True, dtype=torch.float32)
        self.network = network.to(device, dtype)
        self.device = device
        self.cache: dict[bytes, Matches] = {}  # An editor matches the same pair again after every edit.
        self.lock = threading.Lock()  # One forward pass already uses all cores.

    def __call__(self, start: np.ndarray, end: np.ndarray) -> Matches:
        """Match two uint8 RGB images [H, W, 3]. The result is cached by their content."""
        key = hashlib.sha256(repr(start.shape).encode() + start.tobytes() + end.tobytes()).digest()
        with get_device_lock(self.device), self.lock:
            if key not in self.cache:
                matches = self._compute_matches(start, end)
                self.cache = dict(list(self.cache.items())[-CACHE_SIZE:])
                self.cache[key] = matches
            return self.cache[key]

    def _compute_matches(self, start: np.ndarray, end: np.ndarray) -> Matches:
        size = start.shape[1], start.shape[0]
        patches_per_pixel = math.sqrt(TARGET_PATCH_COUNT / math.prod(size))
        grid_size = np.rint(np.multiply(size, patches_per_pixel)).clip(MIN_GRID_SIDE, MAX_GRID_SIDE)
        column_count, row_count = grid_size.astype(int)
        input_size = (PATCH_SIZE * column_count, PATCH_SIZE * row_count)
        with torch.inference_mode():
            start_features, end_features = self._extract_features([start, end], input_size)
            similarity = (start_features @ end_features.T).cpu().numpy()  # cosine similarity, [patches, patches]

        # Nearest neighbors that pass the forward-backward (cycle) consistency check.
        grid = np.stack(np.meshgrid(np.arange(column_count), np.arange(row_count)), axis=-1).reshape(-1, 2)
        forward = similarity.argmax(1)
        backward = similarity.argmax(0)
        is_consistent = np.linalg.norm(grid[backward[forward]] - grid, axis=1) <= MAX_CYCLE_ERROR
        sources = grid[is_consistent]
        forward = forward[is_consistent]
        similarity = similarity[is_consistent]
        confidence = similarity.max(1)

        # Sub-patch refinement: a soft argmax over the 3x3 patches around the best one.
        is_in_window = np.abs(grid - grid[forward, None]).max(2) <= 1
        weights = np.exp((similarity - confidence[:, None]) / SOFT_ARGMAX_TEMPERATURE) * is_in_window
        targets = weights @ grid / weights.sum(1, keepdims=True)

        points = np.stack([sources, targets], axis=1)
        inliers = [index for index in np.argsort(-confidence) if _is_locally_consistent(points, index)]
        return Matches(rescale_points(points[inliers], (column_count, row_count), size), confidence[inliers].clip(0, 1))

    def _extract_features(self, images: list[np.ndarray], size: tuple[int, int]) -> Tensor:
        """Return unit-norm patch features [2, patches, C] of two `images` resized to `size`."""
        resized = np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images])
        pixels = normalize_imagenet(torch.from_numpy(resized).permute(0, 3, 1, 2) / 255)
        pixels = pixels.to(self.network.device, self.network.dtype)
        hidden_states = self.network(pixels, output_hidden_states=True).hidden_states
        layer_features = []
        for layer in FEATURE_LAYERS:
            patch_tokens = functional.normalize(hidden_states[layer][:, 1:].float(), dim=2)  # Token 0 is [CLS].
            centered = patch_tokens - patch_tokens.mean((0, 1))
            layer_features.append(functional.normalize(centered, dim=2))
        return torch.cat(layer_features, dim=2) / math.sqrt(len(FEATURE_LAYERS))


def _is_locally_consistent(points: np.ndarray, index: int) -> bool:
    """Return whether enough neighbors of match `index` in `points` [M, 2, 2] have a similar displacement."""
    distances = np.linalg.norm(points[:, 0] - points[index, 0], axis=1)
    neighbors = np.argsort(distances)[1 : NEIGHBOR_COUNT + 1]
    displacements = points[:, 1] - points[:, 0]
    differences = np.linalg.norm(displacements[neighbors] - displacements[index], axis=1)
    tolerances = 1 + distances[neighbors].clip(0, MAX_STRETCH_DISTANCE) / 2  # Objects may stretch.
    return np.sum(differences < tolerances) >= MIN_CONSISTENT_NEIGHBORS
