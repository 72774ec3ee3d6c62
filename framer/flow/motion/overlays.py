"""Detection and removal of static overlays on moving video: logos, HUDs, subtitles and letterbox bars.

Overlays are inpainted in the keyframes, so that warping leaves no moving copy of them. The interpolator composites them
onto each new frame. A mask is bool [B, 1, H, W], at the keyframes' full resolution.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from framer.flow.keyframes import Keyframe, Keyframes
from framer.flow.motion.field import MotionField, to_depth_logit, warp_other_keyframe
from framer.ops.filters import (
    blur_tensor,
    compute_morphological_gradient,
    dilate_tensor,
    erode_tensor,
    fill_push_pull_tensor,
)
from framer.ops.tensors import (
    Shape,
    compute_magnitude_tensor,
    copy_masked,
    normalize_image,
    quantize_image,
    resize_flows,
    resize_image_area,
    resize_nearest,
    resize_tensor,
    warp_tensor,
)

# Thresholds in 8-bit levels.
MAX_STATIC_DIFFERENCE = 10  # the difference that compression noise causes between equal pixels
MAX_MEAN_EDGE_DIFFERENCE = 3  # its mean over the edges of an overlay
MAX_FLAT_DIFFERENCE = 4  # its maximum in a flat region
MIN_EDGE_CONTRAST = 60
MIN_CAMERA_ERROR = 25  # the mean photometric error of the camera flow on the edges of an overlay

# Lengths in pixels at the analysis resolution.
MAX_ANALYSIS_AREA = 512 * 288
MIN_CAMERA_MOTION = 0.75  # below this, an overlay cannot be distinguished from the scene
SUBPIXEL_OFFSETS = (0, 0.4, -0.4)  # the camera flow's error is the minimum over these diagonal offsets
DETECTION_WINDOW = 9
STROKE_RADIUS = 2  # the distance from a static edge within which static pixels join the overlay

MIN_STATIC_EDGE_FRACTION = 0.3  # of the edge pixels in a window; low, since the outer side of a static edge changes
MIN_STATIC_EDGE_DENSITY = 0.05  # of all pixels in a window
MIN_EXPLAINED_CONFIDENCE = 0.85  # the mean flow confidence from which a region counts as part of the scene
CONFIDENCE_WINDOW = 0.1  # the size of such a region, per image diagonal
MAX_BACKGROUND_SPEED = 0.25  # relative to the camera, in pixels of the field
FLOW_MARGIN = 0.01  # the distance from an overlay at which the flow is unreliable, per image diagonal


def detect_static_overlay(keyframes: Keyframes, field: MotionField, bar_size: tuple[int, int]) -> Tensor | None:
    """Return the mask of the black bars and of the edges that are static although the camera moves, or None.

    Args:
        keyframes: The start and the end.
        field: Their motion.
        bar_size: The height of the letterbox bars, and the width of the pillarbox bars.
    """
    image = keyframes[0].image
    bar_mask = _make_bar_mask(image, *bar_size) if any(bar_size) else None
    scale = min(1, math.sqrt(MAX_ANALYSIS_AREA / image.shape[2:].numel()))
    shape = round(scale * image.shape[2]), round(scale * image.shape[3])
    camera_flow = resize_flows(field.camera_flow[:1], shape)
    camera_moves = compute_magnitude_tensor(camera_flow) > MIN_CAMERA_MOTION
    if not camera_moves.any():
        return bar_mask

    start, end = (_to_uint8_planes(keyframe.image) for keyframe in keyframes)
    difference = (torch.maximum(start, end) - torch.minimum(start, end)).amax(1, keepdim=True)
    if bar_mask is not None:
        difference = difference.masked_fill(bar_mask, 255)  # Excludes the edges of the bars, which are static too.
    static_mask = difference <= MAX_STATIC_DIFFERENCE
    start_gray, end_gray = _to_gray(start), _to_gray(end)
    start_edges, end_edges = (compute_morphological_gradient(g) > MIN_EDGE_CONTRAST for g in (start_gray, end_gray))
    static_edges = static_mask & start_edges & end_edges

    def compute_window_mean(values: Tensor) -> Tensor:
        return blur_tensor(values, DETECTION_WINDOW)

    static_edge_coverage = compute_mask_coverage(static_edges, shape)
    static_edge_density = compute_window_mean(static_edge_coverage)
    edge_density = compute_window_mean(compute_mask_coverage(start_edges | end_edges, shape))
    min_density = (MIN_STATIC_EDGE_FRACTION * edge_density).clamp(min=MIN_STATIC_EDGE_DENSITY)
    detected = camera_moves & (static_edge_density > min_density)
    if not detected.any():
        return bar_mask

    camera_error = _compute_camera_error(start_gray, end_gray, camera_flow)
    detected &= compute_window_mean(camera_error * static_edge_coverage) > MIN_CAMERA_ERROR * static_edge_density
    # An object that the camera tracks has edges that are static by chance, but with a larger difference.
    edge_difference = compute_window_mean(resize_image_area(difference * static_edges, shape).float())
    detected &= edge_difference < MAX_MEAN_EDGE_DIFFERENCE * static_edge_density
    if not detected.any():
        return bar_mask

    mask = _grow_overlay_mask(detected, static_edges, static_mask, difference)
    return mask if bar_mask is None else mask | bar_mask


def select_unexplained_overlay(mask: Tensor, confidence: Tensor) -> Tensor:
    """Keep the parts of a neighboring interval's overlay `mask` on which this interval has low `confidence`.

    The other parts were static in that interval by chance, and freezing them in this one would cause judder.
    """
    overlap = compute_mask_coverage(mask, confidence.shape[2:]).ceil()
    window = 2 * round(CONFIDENCE_WINDOW * math.hypot(*confidence.shape[2:]) / 2) + 1
    is_unexplained = blur_tensor(overlap * (confidence - MIN_EXPLAINED_CONFIDENCE), window) < 0
    return mask & resize_nearest(is_unexplained.view(torch.uint8), mask.shape[2:]).bool()


def inpaint_keyframe(keyframe: Keyframe, mask: Tensor) -> Keyframe:
    """Fill the overlay `mask` from its surroundings."""
    image, resized = keyframe.image, keyframe.resized
    overlap = compute_mask_coverage(mask, resized.shape[2:]).ceil()
    filled = fill_push_pull_tensor(normalize_image(resized), 1 - overlap) * torch.iinfo(image.dtype).max
    upsampled = quantize_image(resize_tensor(filled, image.shape[2:]), image.dtype)
    return Keyframe(copy_masked(upsampled, mask, image), quantize_image(filled, image.dtype))


def inpaint_motion(field: MotionField, masks: Tensor) -> MotionField:
    """Fill the flow under the stacked overlay `masks`, and mark the pixels that move under one as occluded."""
    overlap = compute_mask_coverage(masks, field.shape).ceil()
    # The flow is unreliable near an overlay in either keyframe.
    affected = torch.maximum(overlap, warp_other_keyframe(overlap, field.camera_flow))
    affected = dilate_tensor(affected, round(FLOW_MARGIN * math.hypot(*field.shape)))
    relative_flow = field.flow - field.camera_flow
    filled = fill_push_pull_tensor(torch.cat([relative_flow, field.exact_mask], dim=1), 1 - affected)
    flow = field.camera_flow + filled[:, :2]
    is_background = compute_magnitude_tensor(filled[:, :2]) < MAX_BACKGROUND_SPEED
    is_visible = (warp_other_keyframe(overlap, flow) == 0).float()
    return field._replace(
        flow=flow,
        confidence=torch.maximum(field.confidence, affected) * is_visible,
        depth_logit=torch.lerp(field.depth_logit, to_depth_logit(is_visible), affected),
        exact_mask=filled[:, 2:],
        # A backbone cannot match inpainted pixels, so those in the background keep the camera flow.
        constraint_mask=torch.lerp(field.constraint_mask, is_background.float(), affected),
    )


def compute_mask_coverage(masks: Tensor, shape: Shape) -> Tensor:
    """Return the fraction [B, 1, *shape] of each pixel's area that `masks` cover."""
    return torch.cat(
        [normalize_image(resize_image_area(255 * mask.view(torch.uint8), shape)) for mask in masks.split(1)]
    )


def _make_bar_mask(image: Tensor, bar_height: int, bar_width: int) -> Tensor:
    height, width = image.shape[2:]
    picture = torch.zeros(1, 1, height - 2 * bar_height, width - 2 * bar_width, dtype=torch.bool, device=image.device)
    return functional.pad(picture, (bar_width, bar_width, bar_height, bar_height), value=True)


def _to_uint8_planes(image: Tensor) -> Tensor:
    if image.dtype != torch.uint8:
        image = (255 * normalize_image(image)).round().byte()
    return image.contiguous()


def _to_gray(planes: Tensor) -> Tensor:
    """Approximate the luma of uint8 `planes` as (R + 2 G + B) / 4."""
    red, green, blue = planes[:, :3].split(1, dim=1)
    return (red >> 2) + (green >> 1) + (blue >> 2)


def _compute_camera_error(start_gray: Tensor, end_gray: Tensor, camera_flow: Tensor) -> Tensor:
    """Return the photometric error of `camera_flow` in levels, tolerating a subpixel misalignment."""
    start, end = (resize_image_area(gray, camera_flow.shape[2:]).float() for gray in (start_gray, end_gray))
    errors = [(start - warp_tensor(end, camera_flow + offset)).abs() for offset in SUBPIXEL_OFFSETS]
    return torch.stack(errors).amin(0)


def _grow_overlay_mask(detected: Tensor, static_edges: Tensor, static_mask: Tensor, difference: Tensor) -> Tensor:
    """Grow a mask from the static edges near `detected`, which is at the analysis resolution."""
    search_region = dilate_tensor(detected, DETECTION_WINDOW // 2).view(torch.uint8)
    seeds = static_edges & resize_nearest(search_region, static_edges.shape[2:]).bool()
    scale = max(1, static_edges.shape[2] // detected.shape[2])
    strokes = dilate_tensor(seeds, scale * STROKE_RADIUS) & static_mask
    flat_mask = dilate_tensor(erode_tensor(difference <= MAX_FLAT_DIFFERENCE))
    interiors = dilate_tensor(seeds, scale * DETECTION_WINDOW) & flat_mask
    # The last dilation includes the antialiased boundary, where the overlay is mixed with the scene.
    return dilate_tensor(strokes | interiors)
