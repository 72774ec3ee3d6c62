"""Motion extrapolation for the interval before a scene cut, whose end keyframe belongs to the next shot."""

from collections.abc import Callable

import cv2
import numpy as np

from framer.flow.classical.pair_analysis import PairAnalysis
from framer.flow.motion.field import MotionField
from framer.flow.motion.pair import KeyframePair
from framer.interpolators.interface import KeyframeInterval
from framer.interpolators.scene_cuts import is_cut_between
from framer.media.alpha import premultiply_alpha, unpremultiply_alpha
from framer.media.color import convert_bit_depth
from framer.ops.arrays import apply_tent_filter, warp_array_upsampled
from framer.ops.filters import fill_push_pull_tensor
from framer.ops.tensors import download_image, to_array

SMOOTHING_RADIUS = 0.06  # as a fraction of the frame's longer side


def make_extrapolator(interval: KeyframeInterval) -> Callable[[float], np.ndarray]:
    """Return a function from a time in (0, 1) to the start keyframe, moved on at the velocity it had before.

    The start keyframe is held if its shot has no earlier frame, or if that frame gives no motion.
    """
    start = interval.start()
    if interval.before is None:
        return lambda _: start
    previous = convert_bit_depth(interval.before.image(), start.dtype == np.uint16)
    time_offset = interval.before.time_offset
    if np.array_equal(previous, start) or is_cut_between(interval.before.image, interval.start):
        return lambda _: start
    keyframes = (previous, start) if interval.is_premultiplied else map(premultiply_alpha, (previous, start))
    previous_image, start_image = keyframes
    pair = KeyframePair.from_analysis(PairAnalysis(previous_image, start_image))
    if pair.is_morph:
        return lambda _: start

    overlay_masks = pair.find_overlay_masks(None, None)
    if overlay_masks is not None:
        pair = pair.remove_overlays(overlay_masks)
    image = download_image(pair.keyframes[1].image)
    backward_flow = _smooth_backward_flow(pair.field) / time_offset  # per interval length

    def render_frame(time: float) -> np.ndarray:
        frame = warp_array_upsampled(image, time * backward_flow)
        if not interval.is_premultiplied:
            frame = unpremultiply_alpha(frame)
        return frame if overlay_masks is None else cv2.copyTo(start, overlay_masks[1, 0].byte().numpy(), frame)

    return render_frame


def _smooth_backward_flow(field: MotionField) -> np.ndarray:
    """Return the end keyframe's camera flow plus the low-pass filtered confident flow relative to it, [h, w, 2].

    No second keyframe is available to fill disocclusions, so a flow with discontinuities would tear objects.
    """
    camera_flow = field.camera_flow[1:]
    relative_flow = to_array(fill_push_pull_tensor(field.flow[1:] - camera_flow, field.confidence[1:]))
    box_size = 2 * round(SMOOTHING_RADIUS * max(field.shape)) + 1
    return to_array(camera_flow) + apply_tent_filter(relative_flow, box_size)
