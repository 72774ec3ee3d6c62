"""The method under evaluation: a model or a non-learned baseline."""

import math
import time
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from framer.control.controls import MotionControl
from framer.control.drags import Drags
from framer.diffusion.settings import MAX_SAMPLED_FRAMES
from framer.evaluation.baselines import BASELINES
from framer.evaluation.datasets import Clip
from framer.evaluation.memory_usage import track_peak_memory
from framer.flow.distance import compute_ground_truth_distance
from framer.interpolators.clip_diffusion import DiffusionModel
from framer.interpolators.flow import BackboneModel
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.stills import FrameSequence
from framer.interpolators.unaligned import make_frame_predictor
from framer.ops.arrays import saturate_cast
from framer.ops.tensors import to_array, to_tensor
from framer.utils.devices import resolve_device
from framer.utils.errors import FramerError
from framer.utils.source_digests import compute_modules_digest, list_rendering_modules

SAMPLING_MODULES = ("evaluation/methods.py", "evaluation/ground_truth_tracks.py")


@dataclass(frozen=True)
class MethodOutput:
    """A method's output for one clip.

    Attributes:
        frames: uint8 [T, H, W, 3]. The first and the last frame are the keyframes.
        trajectories: The trajectories that controlled the frames, each [point_count, 2] as (x, y) in pixels.
        usage: `latency` in seconds and `memory` in GB. Empty for precomputed frames.
        source_size: The (width, height) of precomputed frames before they were resized to the ground truth's.
    """

    frames: np.ndarray
    trajectories: list[np.ndarray] = field(default_factory=list)
    usage: dict[str, float] = field(default_factory=dict)
    source_size: tuple[int, int] | None = None


@dataclass
class InterpolationMethod:
    """A model or a baseline, and the ground-truth information that it receives.

    Attributes:
        model_spec: The model. Its name may also be a key of `BASELINES`.
        tracker: The name of the `GroundTruthTracker` whose tracks the model is conditioned on.
        true_distances: Whether the backbone receives the ground-truth distance map instead of a uniform one.
    """

    model_spec: ModelSpec
    tracker: str | None = None
    true_distances: bool = False

    @property
    def is_baseline(self) -> bool:
        return self.model_spec.model in BASELINES

    @property
    def is_stochastic(self) -> bool:
        return "seed" in self.list_option_names()

    def list_option_names(self) -> set[str]:
        """Return the names of the model options that the model reads."""
        if self.is_baseline:
            return set()
        return {option.name for option in fields(self.model_spec.entry.model_type.options_class)}

    def get_settings(self) -> dict[str, Any]:
        """Return everything that determines the output frames, for `settings.json`."""
        if self.is_baseline:
            return {"model": self.model_spec.model, "code": compute_modules_digest("evaluation/baselines.py")}
        code_digest = compute_modules_digest(*list_rendering_modules(), *SAMPLING_MODULES)
        settings = {**self.model_spec.get_signature(), "code": code_digest, "tracks": self.tracker}
        if self.true_distances:
            settings["true_distances"] = True
        return settings

    def __call__(self, clip: Clip, ground_truth: np.ndarray, trajectories: list[np.ndarray], seed: int) -> MethodOutput:
        """Interpolate between the first and the last frame of `ground_truth`, uint8 [T, H, W, 3]."""
        model = self._model  # Loading is excluded from the latency.
        start, end = ground_truth[0], ground_truth[-1]
        with track_peak_memory(resolve_device(self.model_spec.device)) as get_peak_memory:
            start_time = time.perf_counter()
            if self.true_distances:
                frames = interpolate_with_ground_truth_distances(model, ground_truth)
            elif model is None:
                frames = BASELINES[self.model_spec.model](start, end, len(ground_truth))
            else:
                gap = len(ground_truth) - 1
                frame_count = _prepare_exact_sampling(model, gap) if isinstance(model, DiffusionModel) else gap + 1
                model = model.with_options(seed=derive_clip_seed(clip, seed), progress=False)
                drags = Drags([MotionControl(trajectories)])
                times = [index / gap for index in range(gap + 1)]
                sequence = FrameSequence(model, [start, end], frame_count, drags, times=times)
                frames = np.stack(list(sequence))
                trajectories = list(sequence.used_drags.segments[0].trajectories)  # Includes autopilot's.
            usage = {"latency": time.perf_counter() - start_time, "memory": get_peak_memory()}
        return MethodOutput(frames, trajectories, usage)

    def unload_model(self) -> None:
        vars(self).pop("_model", None)

    @cached_property
    def _model(self) -> InterpolationModel | None:
        return None if self.is_baseline else self.model_spec.load()


def derive_clip_seed(clip: Clip, seed: int) -> int:
    """Mix a run's `seed` with the clip's into 32 bits, because torch's CPU generator ignores all higher bits."""
    if seed == 0:
        return clip.seed
    return int(np.random.SeedSequence([clip.seed, seed]).generate_state(1)[0])


def _prepare_exact_sampling(model: DiffusionModel, gap: int) -> int:
    """Lift a diffusion model's frame limit, and return a frame count that includes every time `index / gap`.

    Otherwise the flow model would interpolate between the sampled frames, and its output would be scored.
    """
    base_model = model.base_model
    frame_count = math.lcm(gap, base_model.frame_stride) + 1
    max_frame_count = max(base_model.trained_frames, MAX_SAMPLED_FRAMES)
    if frame_count > max_frame_count:
        raise FramerError(
            f"a gap of {gap} requires this model to sample {frame_count} frames, and the limit is {max_frame_count}: "
            f"make --gap a multiple of {base_model.frame_stride}"
        )
    base_model.trained_frames = max(base_model.trained_frames, frame_count)
    return frame_count


def interpolate_with_ground_truth_distances(model: InterpolationModel | None, ground_truth: np.ndarray) -> np.ndarray:
    """Run a backbone on ground-truth distance maps, as with `align=False`: the first protocol of Zhong et al. (2023).

    Args:
        model: A backbone that accepts a distance map.
        ground_truth: The clip, uint8 [T, H, W, 3].

    Returns:
        uint8 [T, H, W, 3], the keyframes included.
    """
    if not isinstance(model, BackboneModel) or model.backbone.midpoints_only:
        raise FramerError("--true-distances requires --model to be a backbone that takes a distance map")
    start, end = ground_truth[0], ground_truth[-1]
    start_tensor, end_tensor = (to_tensor(image).to(model.device) / 255 for image in (start, end))
    predict_frame = make_frame_predictor(
        model.backbone, start_tensor, end_tensor, model.dtype, model.options.iterations
    )
    frames = ground_truth.copy()
    last_index = len(ground_truth) - 1
    for index in range(1, last_index):
        distance_map = compute_ground_truth_distance(start, end, ground_truth[index], index / last_index)
        frame = predict_frame(to_tensor(distance_map).to(model.device))
        frames[index] = saturate_cast(to_array(255 * frame), ground_truth.dtype)
    return frames
