"""A flow network (backbone) as an `InterpolationModel`.

The motion of each pair comes from the built-in network, or from classical estimation where that is needed. For each
frame it is splatted to the requested distance map, which gives the backbone's initial flow. So drags and regions
control any backbone. `select_blend` then keeps the initial flow where it is more accurate than the backbone's, and
`synthesize_frame` renders the result at full resolution.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from framer.control.controls import MotionControl
from framer.flow.backbone import Backbone
from framer.flow.blend_selection import inpaint_holes, select_blend
from framer.flow.checkpoint_paths import find_motion_weights
from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.compositing import Blend, composite_frame
from framer.flow.distance import Reference
from framer.flow.keyframes import Keyframe, Keyframes
from framer.flow.loading import load_backbone, load_motion_estimator
from framer.flow.motion.estimation import build_motion_field, make_estimator_inputs
from framer.flow.motion.field import swap_keyframes
from framer.flow.motion.lighting import equalize_lighting, relight_blend
from framer.flow.motion.pair import KeyframePair
from framer.flow.motion.splatting import SplattedMotion
from framer.flow.motion.summary import MotionSummary, summarize_motion
from framer.flow.motion_estimator import MotionEstimator
from framer.flow.settings import BackboneOptions
from framer.flow.splatters import make_motion_splatter
from framer.flow.synthesis import synthesize_frame
from framer.interpolators.backbone_inference import expand_residual, iterate_backbone
from framer.interpolators.interface import IntervalRenderer, KeyframeInterval, KeyframeLoader
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.pair_cache import PairCache
from framer.interpolators.unaligned import prepare_unaligned_interval
from framer.interpolators.warping import DistanceRenderer, WarpingModel
from framer.ops.tensors import download_image, normalize_image, quantize_image, resize_flows, resize_tensor
from framer.perception.letterbox import measure_letterbox
from framer.perception.matching.registry import make_learned_matcher
from framer.utils.devices import autocast, resolve_device, resolve_dtype
from framer.utils.networks import check_finite_outputs

MAX_NETWORK_AREA = 1024 * 540  # larger images are downsampled by an integer factor for the network


class _Prediction(NamedTuple):
    """The result of one backbone iteration."""

    blend: Blend
    distance: Tensor  # the distance map [1, 1, h, w], aligned with the predicted frame
    motion: SplattedMotion  # that the backbone started from


class BackboneModel(WarpingModel[BackboneOptions]):
    options = BackboneOptions()

    def __init__(self, backbone: Backbone, dtype: torch.dtype, motion_estimator: MotionEstimator | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.motion_estimator = motion_estimator or load_motion_estimator()
        self.dtype = dtype
        self.keyframe_cache = PairCache[Keyframe]()

    def to(self, device: torch.device) -> None:
        self.device = device
        self.pair_cache, self.keyframe_cache = PairCache(), PairCache()
        with self.guard_device(device):
            self.backbone.to(device)
            self.motion_estimator.to(device)

    def with_options(self, **overrides: Any) -> Self:
        model = super().with_options(**overrides)
        model.keyframe_cache = PairCache()
        return model

    def prepare_interval(self, interval: KeyframeInterval) -> IntervalRenderer:
        if not self.options.align:
            return prepare_unaligned_interval(self.backbone, interval, self.dtype, self.options.iterations)
        return super().prepare_interval(interval)

    def analyze_pair(
        self, start: KeyframeLoader, end: KeyframeLoader, interval: KeyframeInterval, control: MotionControl
    ) -> KeyframePair:
        keyframes = self._upload_keyframe(start, interval), self._upload_keyframe(end, interval)
        images = [interval.load_premultiplied(load_keyframe) for load_keyframe in (start, end)]
        bar_size = measure_letterbox(images)
        is_controlled = bool(len(control.trajectories) or control.regions)
        gain = None
        if not is_controlled and self.options.flow_source == "network":
            pair, summary = self._run_motion_estimator(keyframes, bar_size, interval.in_video)
            if summary.is_mostly_matched and not summary.has_unmatched_object:
                return pair
            if summary.is_mostly_matched and pair.gain is not None:  # classical matching needs equal lighting
                gain = pair.gain
                with self.guard_device(self.device):
                    equalized = 255 * equalize_lighting(keyframes, gain)
                    images = [download_image(quantize_image(image, torch.uint8)) for image in equalized.split(1)]

        matcher = make_learned_matcher(self.options.matcher, self.device, interval.in_video)
        analysis = PairAnalysis(images[0], images[1], control.trajectories, matcher)
        with self.guard_device(self.device):
            pair = KeyframePair.from_analysis(analysis, keyframes)
            gain = pair.measure_gain() if gain is None else gain
        return replace(pair, bar_size=bar_size, gain=gain, is_controlled=is_controlled)

    def _run_motion_estimator(
        self, keyframes: Keyframes, bar_size: tuple[int, int], in_video: bool
    ) -> tuple[KeyframePair, MotionSummary]:
        with self.guard_device(self.device):
            images = make_estimator_inputs(keyframes)
            with autocast(self.dtype, self.device):
                flow = self.motion_estimator(images, swap_keyframes(images))[-1]
            check_finite_outputs([flow], self.dtype)
            field, gain = build_motion_field(keyframes, images, flow)
            summary = summarize_motion(field, gain, in_video)
        pair = KeyframePair(keyframes, field, bar_size, inexact_bounds=summary.inexact_bounds)
        return replace(pair, gain=gain if summary.lighting_changes else None), summary

    def _upload_keyframe(self, load_keyframe: KeyframeLoader, interval: KeyframeInterval) -> Keyframe:
        def upload(*_: KeyframeLoader) -> Keyframe:
            image = interval.load_premultiplied(load_keyframe)
            default_scale = 1 / math.ceil(math.sqrt(math.prod(image.shape[:2]) / MAX_NETWORK_AREA))
            scale = self.options.flow_scale or default_scale
            height, width = (max(1, round(scale * length)) for length in image.shape[:2])
            with self.guard_device(self.device):
                return Keyframe.from_array(image, (height, width), self.device)

        return self.keyframe_cache.get(load_keyframe, load_keyframe, upload)

    @torch.inference_mode()
    def make_renderer(self, pair: KeyframePair) -> DistanceRenderer:
        inputs = [keyframe.rgb for keyframe in pair.keyframes]
        if pair.gain is not None:
            inputs = list(equalize_lighting(pair.keyframes, pair.gain).chunk(2))
        shape = inputs[0].shape[2:]
        grays = [image.mean(1, keepdim=True) for image in inputs]
        window = pair.inexact_bounds.to_window(shape)
        inputs = [window.crop(image).contiguous() for image in inputs]
        with autocast(self.dtype, self.device):
            encoded_pair = self.backbone.encode_pair(*inputs)
        start_reference = Reference(inputs[0], torch.zeros_like(inputs[0][:, :1]))
        splat_at_distance = make_motion_splatter(pair)

        def predict_step(distance: np.ndarray, reference: Reference) -> _Prediction:
            motion = splat_at_distance(distance)
            distance_map = window.crop(resize_tensor(motion.distance, shape))
            hypotheses = window.crop(resize_flows(motion.hypotheses, shape))
            with autocast(self.dtype, self.device):
                blend = self.backbone.estimate_from_hypotheses(encoded_pair, distance_map, reference, hypotheses)
            return _Prediction(Blend(*(tensor.float() for tensor in blend)), distance_map, motion)

        def make_reference(prediction: _Prediction, _: np.ndarray) -> Reference:
            return Reference(composite_frame(inputs, prediction.blend), prediction.distance)

        @torch.inference_mode()
        def render_frame(distance: np.ndarray) -> Tensor:
            blend, _, motion = iterate_backbone(
                self.backbone, predict_step, start_reference, distance, self.options.iterations, make_reference
            )
            check_finite_outputs(blend, self.dtype)
            blend = select_blend(blend, window, motion, grays, pair.is_controlled)
            blend = _premultiply_residual(blend, pair.keyframes)
            if pair.gain is not None:
                blend = relight_blend(blend, pair.keyframes, pair.gain, resize_tensor(motion.distance, shape))
            blend = inpaint_holes(blend, motion, pair.keyframes)
            return synthesize_frame(pair, blend, restores_texture=True)

        return render_frame


def _premultiply_residual(blend: Blend, keyframes: Keyframes) -> Blend:
    """Expand the residual to the channels of `keyframes`. For RGBA, also multiply it by the blended frame's alpha."""
    channel_count = keyframes[0].image.shape[1]
    blend = expand_residual(blend, channel_count)
    if channel_count == 3:
        return blend
    alpha_channels = [normalize_image(keyframe.resized[:, 3:]) for keyframe in keyframes]
    alpha = composite_frame(alpha_channels, blend._replace(residual=0 * blend.residual[:, :1]), bicubic=False)
    return blend._replace(residual=blend.residual * alpha)


def load_model(weights: str, spec: ModelSpec) -> BackboneModel:
    device = resolve_device(spec.device)
    backbone, motion_estimator = load_backbone(Path(weights)), load_motion_estimator(find_motion_weights(Path(weights)))
    model = BackboneModel(backbone, resolve_dtype(spec.dtype, device), motion_estimator)
    model.to(device)
    return model
