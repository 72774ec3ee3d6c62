"""Two keyframes with their motion: everything that the frames of one interval share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.keyframes import Keyframe, Keyframes
from framer.flow.motion.catmull_rom import ContextFlow, fit_tangent_residuals
from framer.flow.motion.estimation import make_estimator_inputs
from framer.flow.motion.field import MAX_DEPTH_LOGIT, Bounds, MotionField
from framer.flow.motion.lighting import estimate_gain, is_lighting_change
from framer.flow.motion.overlays import (
    compute_mask_coverage,
    detect_static_overlay,
    inpaint_keyframe,
    inpaint_motion,
    select_unexplained_overlay,
)
from framer.ops.tensors import download_image, downsample_tensor, to_array, upload_image
from framer.perception.letterbox import measure_letterbox

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class KeyframePair:
    """An analyzed pair. Its tensors are on one device.

    Attributes:
        keyframes: The start and the end.
        field: Their motion.
        bar_size: The height of their letterbox bars, and the width of their pillarbox bars.
        analysis: The classical estimate, if `field` comes from it.
        is_controlled: Whether drags or regions constrain the motion.
        inexact_bounds: The part of the frame on which a backbone runs. Outside it, `field` is exact.
        gain: From `estimate_gain`, if the lighting changes.
        overlay_masks: [2, 1, h, w] at the processing resolution, 1 where `remove_overlays` has inpainted a keyframe.
        tangent_residuals: The stacked result of `fit_splines`, at the size of `field`.
    """

    keyframes: Keyframes
    field: MotionField
    bar_size: tuple[int, int] = (0, 0)
    analysis: PairAnalysis | None = None
    is_controlled: bool = False
    inexact_bounds: Bounds = Bounds()
    gain: Tensor | None = None
    overlay_masks: Tensor | None = None
    tangent_residuals: Tensor | None = None

    @classmethod
    def from_analysis(cls, analysis: PairAnalysis, keyframes: Keyframes | None = None) -> Self:
        """Wrap a classical estimate. Without `keyframes`, the pair is on the CPU and is processed at its work size."""
        if keyframes is None:
            start, end = (
                Keyframe(upload_image(image, CPU), upload_image(work_image, CPU))
                for image, work_image in zip(analysis.images, analysis.work_images, strict=True)
            )
            keyframes = start, end
        field = MotionField.from_layers(analysis.layers, keyframes[0].image.device)
        return cls(keyframes, field, measure_letterbox(analysis.images), analysis)

    def measure_gain(self) -> Tensor | None:
        """Return the value of `gain` that `field` gives."""
        images = downsample_tensor(make_estimator_inputs(self.keyframes), 2)
        field = self.field.resize(images.shape[2:])
        gain = estimate_gain(images, field.flow, field.confidence)
        return gain if is_lighting_change(gain) else None

    @property
    def is_morph(self) -> bool:
        return self.analysis is not None and self.analysis.is_morph

    @cached_property
    def static_overlay_mask(self) -> Tensor | None:
        """The mask [1, 1, H, W] of the overlays and black bars that both keyframes have, or None."""
        return detect_static_overlay(self.keyframes, self.field, self.bar_size)

    def find_overlay_masks(self, previous_pair: Self | None, next_pair: Self | None) -> Tensor | None:
        """Return the stacked masks [2, 1, H, W] of the overlays in each keyframe, or None if there are none.

        A subtitle that changes within this pair is not static here, but it is in the adjacent pair.
        """
        own_mask = self.static_overlay_mask
        adjacent_masks = [pair.static_overlay_mask if pair else None for pair in (previous_pair, next_pair)]
        if all(mask is None for mask in (own_mask, *adjacent_masks)):
            return None
        image = self.keyframes[0].image
        masks = torch.zeros(2, 1, *image.shape[2:], dtype=torch.bool, device=image.device)
        if own_mask is not None:
            masks |= own_mask
        for index, adjacent_mask in enumerate(adjacent_masks):
            if adjacent_mask is not None:
                masks[index, None] |= select_unexplained_overlay(adjacent_mask, self.field.confidence[index, None])
        return masks if masks.any() else None

    def remove_overlays(self, masks: Tensor) -> Self:
        """Return a copy whose keyframes and motion are inpainted under the stacked `masks`."""
        start, end = map(inpaint_keyframe, self.keyframes, masks.split(1))
        overlap = compute_mask_coverage(masks, start.resized.shape[2:]).ceil()
        pair = replace(self, keyframes=(start, end), field=inpaint_motion(self.field, masks), overlay_masks=overlap)
        return replace(pair, analysis=pair._update_analysis())

    def _update_analysis(self) -> PairAnalysis | None:
        """Return `analysis` with the current images and motion."""
        if self.analysis is None:
            return None
        flow, confidence, depth_logit = (
            tensor.cpu() for tensor in (self.field.flow, self.field.confidence, self.field.depth_logit)
        )
        estimates = [
            replace(
                layer.estimate,
                flow=to_array(flow[index, None]),
                confidence=confidence[index, 0].numpy(),
                occlusion_mask=(depth_logit[index, 0] == -MAX_DEPTH_LOGIT).numpy(),
            )
            for index, layer in enumerate(self.analysis.layers)
        ]
        images = [self.analysis.resize_to_work_size(download_image(keyframe.resized)) for keyframe in self.keyframes]
        return self.analysis.with_motion(images, estimates)

    def fit_splines(self, before: ContextFlow | None, after: ContextFlow | None) -> Self:
        """Return a copy whose pixels follow Catmull-Rom splines through the keyframes `before` and `after`."""
        if not (before or after):
            return self
        return replace(self, tangent_residuals=fit_tangent_residuals(self.field, before, after))
