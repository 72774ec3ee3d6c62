"""Scene cut detection. A pair is a cut if motion compensation aligns neither its detail nor much of its area."""

import cv2
import numpy as np

from framer.ops.arrays import compute_valid_mask_array, homography_to_flow, warp_array
from framer.perception.optical_flow import estimate_dense_flow

THUMBNAIL_SIZE = (128, 96)
ANALYSIS_SIZE = (320, 240)  # large enough for keypoints, and for a narrow image between pillarbox bars

# Thresholds in 8-bit levels.
MIN_CONTRAST = 4  # a frame with a smaller standard deviation has too little texture for motion estimation
MAX_FADE_DIFFERENCE = 24  # the mean difference between the last two frames of a fade
MAX_STATIC_DIFFERENCE = 3
MAX_NORMALIZED_DIFFERENCE = 8  # a smaller mean difference after contrast normalization is never a cut
MAX_LOW_CONTRAST_DIFFERENCE = 20  # the same for low-contrast frames, in which compression has removed the detail
MAX_BAR_LEVEL = 32
NORMALIZED_MEAN = 128
NORMALIZED_STD = 40

MAX_DARK_GAIN = 4  # the factor by which differences in dark frames are amplified, at most
MAX_CUT_CORRELATION = 0.55  # real cuts score below 0.3, and unrelated smooth textures below this
NON_OVERLAP_PENALTY = 0.4  # a smaller overlap makes a high correlation by chance more likely
HIGH_PASS_WINDOW = (9, 9)
MAX_KEYPOINTS = 300
MIN_KEYPOINTS = 8

MAX_CUT_EXPLAINED_AREA = 0.22  # real cuts explain below 0.15 of the frame, and violent motion in one shot above 0.25
MAX_RELATIVE_COLOR_ERROR = 0.5  # of an explained pixel, relative to the local standard deviation
MIN_LOCAL_STD = 2  # in 8-bit levels; a flat area matches in any two frames with the same background color
COLOR_ERROR_WINDOW = (5, 5)
LOCAL_STD_WINDOW = (15, 15)

MIN_CHANGED_FRACTION = 0.15  # a smaller changed area is a moving object in a static scene, and is not cropped
CONTENT_LINE_RATIO = 0.3  # a row or column is content if it changes by this fraction of the one that changes most
BAR_MARGIN = 2  # the pixels ignored on either side of a bar's edge
MIN_BAR_BLACK_FRACTION = 0.9  # below 1, since bars may contain a logo or a subtitle
MIN_CONTENT_CHANGED_FRACTION = 0.5


def is_scene_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two uint8 RGB frames [H, W, 3] differ by more than motion and a change of brightness."""
    frames = (first, second)
    grays = [_downsample(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)) for frame in frames]
    content_box = _find_content_box(*grays)
    grays = [gray[content_box] for gray in grays]
    thumbnails = [cv2.resize(gray, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for gray in grays]
    mean_difference = cv2.absdiff(*thumbnails).mean()
    brightness = max(thumbnail.mean() for thumbnail in thumbnails)
    dark_gain = np.clip(NORMALIZED_MEAN / (brightness + 1), 1, MAX_DARK_GAIN)
    contrast = min(thumbnail.std() for thumbnail in thumbnails)
    if dark_gain * contrast < MIN_CONTRAST:
        return bool(mean_difference > MAX_FADE_DIFFERENCE)
    if dark_gain * mean_difference < MAX_STATIC_DIFFERENCE:
        return False

    first, second = map(_normalize_contrast, thumbnails)
    max_difference = MAX_NORMALIZED_DIFFERENCE if contrast > 2 * MIN_CONTRAST else MAX_LOW_CONTRAST_DIFFERENCE
    if cv2.absdiff(first, second).mean() < max_difference:
        return False
    # The camera motion hypotheses are evaluated lazily, cheapest first.
    hypotheses = (lambda: np.eye(3), lambda: _estimate_translation(first, second), lambda: _estimate_affine(*grays))
    if any(_compute_correlation(first, second, estimate()) > MAX_CUT_CORRELATION for estimate in hypotheses):
        return False
    # The correlation is dominated by the strongest detail, which may be one subject that changes its pose.
    return _compute_explained_area(*(_downsample(frame)[content_box] for frame in frames)) <= MAX_CUT_EXPLAINED_AREA


def _downsample(image: np.ndarray) -> np.ndarray:
    width, height = ANALYSIS_SIZE
    while image.shape[1] >= 2 * width and image.shape[0] >= 2 * height:  # Exact halving is OpenCV's fastest resize.
        even_crop = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2]
        image = cv2.resize(even_crop, None, fx=0.5, fy=0.5)
    return cv2.resize(image, ANALYSIS_SIZE)


def _find_content_box(first: np.ndarray, second: np.ndarray) -> tuple[slice, slice]:
    """Return the box inside two grayscale frames' static black bars, whose edges would correlate across any cut."""
    changed = cv2.absdiff(first, second) > MAX_STATIC_DIFFERENCE
    if changed.mean() < MIN_CHANGED_FRACTION:
        return np.s_[:, :]
    top, bottom = _find_content_range(changed.mean(1))
    left, right = _find_content_range(changed.mean(0))
    content = np.s_[top + BAR_MARGIN : bottom - BAR_MARGIN, left + BAR_MARGIN : right - BAR_MARGIN]
    bar_mask = np.ones(first.shape, bool)
    bar_mask[max(top - BAR_MARGIN, 0) : bottom + BAR_MARGIN, max(left - BAR_MARGIN, 0) : right + BAR_MARGIN] = False
    if (
        bar_mask.any()
        and np.mean(first[bar_mask] < MAX_BAR_LEVEL) > MIN_BAR_BLACK_FRACTION
        and changed[content].mean() > MIN_CONTENT_CHANGED_FRACTION
    ):
        return content
    return np.s_[:, :]


def _find_content_range(changed_fractions: np.ndarray) -> tuple[int, int]:
    """Return the start and exclusive stop index of the rows or columns that change."""
    indices = np.flatnonzero(changed_fractions > CONTENT_LINE_RATIO * changed_fractions.max())
    return int(indices[0]), int(indices[-1]) + 1


def _normalize_contrast(gray: np.ndarray) -> np.ndarray:
    normalized = NORMALIZED_MEAN + NORMALIZED_STD * (gray - gray.mean()) / (gray.std() + 1e-3)
    return cv2.convertScaleAbs(normalized.clip(0))


def _compute_correlation(first: np.ndarray, second: np.ndarray, homography: np.ndarray) -> float:
    """Align `second` by `homography` and dense flow, and return the normalized correlation of the high frequencies.

    Dense flow can align the low frequencies of any two images, but not their detail.
    """
    camera_flow = homography_to_flow(homography, first.shape)
    second = warp_array(second, camera_flow)
    residual_flow = estimate_dense_flow(first, second, np.zeros_like(camera_flow))
    valid_mask = compute_valid_mask_array(camera_flow) & compute_valid_mask_array(residual_flow)
    first_detail = _apply_high_pass(first) * valid_mask
    second_detail = _apply_high_pass(warp_array(second, residual_flow)) * valid_mask
    norm_product = np.sqrt((first_detail**2).sum() * (second_detail**2).sum() + 1e-6)
    correlation = (first_detail * second_detail).sum() / norm_product
    return float(correlation - NON_OVERLAP_PENALTY * (1 - valid_mask.mean()))


def _compute_explained_area(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of RGB frame `first` that is textured and whose color dense flow finds in `second`."""
    first, second = (cv2.resize(frame, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for frame in (first, second))
    grays = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in (first, second)]
    flow = estimate_dense_flow(grays[0], grays[1], np.zeros((*first.shape[:2], 2), np.float32))
    color_error = cv2.absdiff(first, warp_array(second, flow)).max(2).astype(np.float32)
    color_error = cv2.blur(color_error, COLOR_ERROR_WINDOW)
    colors = first.astype(np.float32)
    local_variance = cv2.blur(colors**2, LOCAL_STD_WINDOW) - cv2.blur(colors, LOCAL_STD_WINDOW) ** 2
    local_std = np.sqrt(local_variance.max(2).clip(0))
    return float(np.mean((local_std > MIN_LOCAL_STD) & (color_error < MAX_RELATIVE_COLOR_ERROR * local_std)))


def _estimate_translation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the 3x3 translation, of up to half a thumbnail, that maximizes the cross-correlation of the detail."""
    max_x, max_y = THUMBNAIL_SIZE[0] // 2, THUMBNAIL_SIZE[1] // 2
    padded = np.pad(_apply_high_pass(second), ((max_y, max_y), (max_x, max_x)))
    _, _, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(padded, _apply_high_pass(first), cv2.TM_CCORR))
    return np.array([[1, 0, x - max_x], [0, 1, y - max_y], [0, 0, 1.0]])


def _estimate_affine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Fit a 3x3 affine transform, in thumbnail pixels, to SIFT matches by RANSAC. Returns the identity on failure."""
    sift = cv2.SIFT.create(MAX_KEYPOINTS)
    first_keypoints, first_descriptors = sift.detectAndCompute(_normalize_contrast(first), None)
    second_keypoints, second_descriptors = sift.detectAndCompute(_normalize_contrast(second), None)
    if min(len(first_keypoints), len(second_keypoints)) < MIN_KEYPOINTS:
        return np.eye(3)
    matches = cv2.BFMatcher(crossCheck=True).match(first_descriptors, second_descriptors)
    if len(matches) < MIN_KEYPOINTS:
        return np.eye(3)

    points = np.array([(first_keypoints[match.queryIdx].pt, second_keypoints[match.trainIdx].pt) for match in matches])
    thumbnail_points = points * THUMBNAIL_SIZE / first.shape[::-1]
    sources, targets = thumbnail_points.swapaxes(0, 1).astype(np.float32, order="C")
    affine, inliers = cv2.estimateAffine2D(sources, targets, ransacReprojThreshold=1)
    if affine is None or inliers is None or inliers.sum() < MIN_KEYPOINTS:
        return np.eye(3)
    return np.vstack([affine, (0, 0, 1)])


def _apply_high_pass(gray: np.ndarray) -> np.ndarray:
    return gray - cv2.blur(gray.astype(np.float32), HIGH_PASS_WINDOW)
