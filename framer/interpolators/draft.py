"""The `draft` model: classical motion estimation, splatting and a small refinement network, for interactive use."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from framer.control.controls import MotionControl
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.distance import Reference, estimate_iteratively
from framer.flow.motion.pair import KeyframePair
from framer.flow.refiner import RefinementUNet
from framer.flow.settings import MotionOptions
from framer.flow.splatters import make_draft_splatter
from framer.flow.synthesis import synthesize_frame
from framer.interpolators.interface import KeyframeInterval, KeyframeLoader
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.warping import DistanceRenderer, WarpingModel
from framer.ops.tensors import download_image
from framer.perception.matching.registry import make_learned_matcher
from framer.utils.devices import autocast, resolve_dtype
from framer.utils.networks import check_finite_outputs

CPU = torch.device("cpu")


class DraftModel(WarpingModel[MotionOptions]):
    options = MotionOptions()

    def __init__(self, refiner: RefinementUNet, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.refiner = refiner
        self.dtype = dtype

    def to(self, device: torch.device) -> None:
        """Set the matcher's device. The refiner stays on the CPU, because it is too small to benefit from a GPU."""
        self.device = device

    def analyze_pair(
        self, start: KeyframeLoader, end: KeyframeLoader, interval: KeyframeInterval, control: MotionControl
    ) -> KeyframePair:
        matcher = make_learned_matcher(self.options.matcher, self.device, interval.in_video)
        start_image, end_image = map(interval.load_premultiplied, (start, end))
        return KeyframePair.from_analysis(PairAnalysis(start_image, end_image, control.trajectories, matcher))

    def make_renderer(self, pair: KeyframePair) -> DistanceRenderer:
        analysis = pair.analysis
        assert analysis is not None
        make_draft = make_draft_splatter(pair)

        def predict_frame(distance: np.ndarray, reference: Reference) -> Tensor:
            resized_reference = None
            if self.refiner.iterations > 1:
                resized_frame = analysis.resize_to_work_size(download_image(reference.frame))
                resized_reference = Reference(resized_frame, analysis.make_distance_maps(reference.distance)[0])
            draft = make_draft(distance)
            with autocast(self.dtype, CPU):
                blend = self.refiner.refine_draft(draft, resized_reference)
            check_finite_outputs(blend, self.dtype)
            return synthesize_frame(pair, blend)

        start = pair.keyframes[0].image
        return lambda distance: estimate_iteratively(predict_frame, start, distance, self.refiner.iterations)


def load_model(weights: str, spec: ModelSpec) -> DraftModel:
    dtype = resolve_dtype(spec.dtype, CPU)
    if dtype != torch.float32:
        dtype = resolve_dtype(None, CPU)  # a request for half precision gets the one that is fast on this CPU, if any
    return DraftModel(RefinementUNet.from_file(Path(weights)), dtype)
