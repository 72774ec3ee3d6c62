"""Drawing tracks over frames."""

import cv2
import numpy as np

TRACK_COLORS = [(255, 64, 96), (64, 200, 255), (255, 208, 48), (112, 240, 128), (208, 128, 255), (255, 144, 48)]
SUBPIXEL_BITS = 4  # the fractional bits of OpenCV's fixed-point coordinates


def draw_tracks(frame: np.ndarray, tracks: np.ndarray, frame_index: int) -> np.ndarray:
    """Draw each track as a thin line, with its part up to `frame_index` thick and a dot at its current position.

    Args:
        frame: A uint8 or uint16 image [H, W, 3 or 4]. It is not modified.
        tracks: Positions [T, N, 2] in pixels.
        frame_index: The index of `frame` along T.
    """
    canvas = frame.copy()
    value_scale = np.iinfo(frame.dtype).max // 255
    white = (255 * value_scale,) * 4
    line_width = max(1, round(max(frame.shape[:2]) / 640))
    style = {"lineType": cv2.LINE_AA, "shift": SUBPIXEL_BITS}
    fixed_point_tracks = np.rint(tracks.swapaxes(0, 1) * 2**SUBPIXEL_BITS).astype(np.int32, order="C")
    for track_index, track in enumerate(fixed_point_tracks):
        rgb = TRACK_COLORS[track_index % len(TRACK_COLORS)]
        color = tuple(value * value_scale for value in (*rgb, 255))
        cv2.polylines(canvas, [track], False, white, line_width, **style)
        cv2.polylines(canvas, [track[: frame_index + 1]], False, color, 3 * line_width, **style)
        center = track[frame_index].tolist()
        for radius, fill_color in ((6 * line_width, white), (4 * line_width, color)):
            cv2.circle(canvas, center, radius << SUBPIXEL_BITS, fill_color, cv2.FILLED, **style)
    return canvas
