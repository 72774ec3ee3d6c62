"""`align=False`: a backbone as it was published, on the full-resolution keyframes and without an initial flow."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from framer.flow.backbone import Backbone
from framer.flow.compositing import composite_frame
from framer.flow.distance import Reference
from framer.interpolators.backbone_inference import expand_residual, iterate_backbone
from framer.interpolators.interface import IntervalRenderer, KeyframeInterval
from framer.media.alpha import premultiply_alpha, unpremultiply_alpha
from framer.ops.arrays import saturate_cast
from framer.ops.tensors import to_array, to_tensor
from framer.utils.devices import autocast, guard_backbone_inference
from framer.utils.errors import FramerError
from framer.utils.networks import check_finite_outputs

BISECTION_TOLERANCE = 0.01  # in time, for a backbone that predicts only midpoints
MIDPOINT_CACHE_SIZE = 8  # exceeds the depth of the bisection, so that consecutive frames reuse their common midpoints

FramePredictor = Callable[[Tensor], Tensor]


def prepare_unaligned_interval(
    backbone: Backbone, interval: KeyframeInterval, dtype: torch.dtype, iterations: int | None = None
) -> IntervalRenderer:
    """The implementation of `InterpolationModel.prepare_interval` for `align=False`."""
    regions = interval.motion_control.regions
    if len(interval.motion_control.trajectories):
        raise FramerError("drags require alignment: remove --no-align or the drags")
    if regions and backbone.midpoints_only:
        raise FramerError("with a midpoint-only backbone, regions require alignment: remove --no-align or the regions")
    device = next(backbone.parameters()).device
    image_dtype = interval.start().dtype
    max_value = np.iinfo(image_dtype).max
    images = [interval.start(), interval.end()]
    keyframes = [to_tensor(image if interval.is_premultiplied else premultiply_alpha(image)) for image in images]
    with guard_backbone_inference(device):
        start, end = (keyframe.to(device) / max_value for keyframe in keyframes)
        predict_frame = make_frame_predictor(backbone, start, end, dtype, iterations)

    def render_frame(time: float) -> np.ndarray:
        distance = torch.full((1, 1, *start.shape[2:]), time, dtype=torch.float32)
        for region in regions:
            distance[0, 0, torch.from_numpy(region.mask)] = float(region.curve(time))
        with guard_backbone_inference(device):
            frame = (predict_frame(distance.to(device)) * max_value).cpu()
        image = saturate_cast(to_array(frame), image_dtype)
        return image if interval.is_premultiplied else unpremultiply_alpha(image)

    return IntervalRenderer(render_frame, interval.motion_control)


def make_frame_predictor(
    backbone: Backbone, start: Tensor, end: Tensor, dtype: torch.dtype = torch.float32, iterations: int | None = None
) -> FramePredictor:
    """Bind a backbone to two keyframes.

    Args:
        backbone: The network. If it predicts only midpoints, other times are reached by recursive bisection, and the
            distance map must be uniform.
        start, end: RGB or premultiplied RGBA keyframes [1, C, H, W] in [0, 1].
        dtype: The autocast dtype.
        iterations: The iteration count of a backbone that takes a reference frame, or None for its default.

    Returns:
        A function from a distance map [1, 1, H, W] to a frame [1, C, H, W], both in [0, 1].
    """
    if not backbone.midpoints_only:
        return _make_direct_predictor(backbone, start, end, dtype, iterations)

    @lru_cache(MIDPOINT_CACHE_SIZE)
    def predict_dyadic_frame(time: float) -> Tensor:
        """Predict the frame at `time` = k / 2^n as the midpoint of the frames at (k - 1) / 2^n and (k + 1) / 2^n."""
        if time in (0, 1):
            return end if time else start
        _, denominator = time.as_integer_ratio()
        earlier_frame = predict_dyadic_frame(time - 1 / denominator)
        later_frame = predict_dyadic_frame(time + 1 / denominator)
        predict_frame = _make_direct_predictor(backbone, earlier_frame, later_frame, dtype, iterations=1)
        return predict_frame(torch.full_like(start[:, :1], 0.5))

    def predict_by_bisection(distance: Tensor) -> Tensor:
        time = distance[0, 0, 0, 0].item()
        denominator = 1
        while abs(round(time * denominator) / denominator - time) > BISECTION_TOLERANCE:
            denominator *= 2
        return predict_dyadic_frame(round(time * denominator) / denominator)

    return predict_by_bisection


def _make_direct_predictor(
    backbone: Backbone, start: Tensor, end: Tensor, dtype: torch.dtype, iterations: int | None
) -> FramePredictor:
    with torch.inference_mode():
        encoded_pair = backbone.encode_pair(_composite_on_white(start), _composite_on_white(end))

    @torch.inference_mode()
    def predict_step(distance: Tensor, reference: Reference) -> Tensor:
        with autocast(dtype, start.device):
            reference = reference._replace(frame=_composite_on_white(reference.frame))
            blend = backbone.predict_flow(encoded_pair, distance, reference, None)[-1]
        check_finite_outputs(blend, dtype)
        if start.shape[1] == 4:
            blend = expand_residual(blend, channel_count=4)
        return composite_frame((start, end), blend, bicubic=False).clamp_(0, 1)

    return lambda distance: iterate_backbone(backbone, predict_step, start, distance, iterations)


def _composite_on_white(image: Tensor) -> Tensor:
    """Convert a premultiplied RGBA tensor [B, 4, H, W] to RGB. An RGB tensor is returned as it is."""
    return image if image.shape[1] == 3 else image[:, :3] + (1 - image[:, 3:])
