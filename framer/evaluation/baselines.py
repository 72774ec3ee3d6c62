"""Non-learned baselines.

Each takes two uint8 RGB keyframes [H, W, 3] and returns uint8 [frame_count, H, W, 3], the keyframes included.
"""

from fractions import Fraction

import av
import numpy as np

from framer.media.decoding import apply_filters

# Bidirectional motion estimation and overlapped block motion compensation, without scene change detection.
MINTERPOLATE_OPTIONS = "mi_mode=mci:mc_mode=aobmc:me_mode=bidir:vsbmc=1:scd=none"


def interpolate_with_crossfade(start: np.ndarray, end: np.ndarray, frame_count: int) -> np.ndarray:
    blends = [(1 - time) * start + time * end for time in np.linspace(0, 1, frame_count)]
    return np.rint(blends).astype(np.uint8)


def interpolate_with_minterpolate(start: np.ndarray, end: np.ndarray, frame_count: int) -> np.ndarray:
    """Run FFmpeg's motion-compensated `minterpolate` filter."""
    # The filter needs a frame before and after the pair, so each keyframe is duplicated. The input is 1 fps.
    inputs = [av.VideoFrame.from_ndarray(image).reformat(format="yuv444p") for image in (start, start, end, end)]
    for index, frame in enumerate(inputs):
        frame.pts = index
        frame.time_base = Fraction(1)
    output_fps = frame_count - 1
    outputs = list(apply_filters(inputs, ("minterpolate", f"fps={output_fps}:{MINTERPOLATE_OPTIONS}")))
    intermediate_frames = [frame.to_ndarray(format="rgb24") for frame in outputs[output_fps + 1 : 2 * output_fps]]
    return np.stack([start, *intermediate_frames, end])


BASELINES = {"crossfade": interpolate_with_crossfade, "minterpolate": interpolate_with_minterpolate}
