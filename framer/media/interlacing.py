"""Detection of interlacing and 3:2 pulldown (telecine) from combing artifacts."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain, islice, pairwise
from typing import NamedTuple

import av
import numpy as np

from framer.media.color_metadata import get_yuv_matrix

# The number of frames analyzed, by the stream's interlaced flag.
PROGRESSIVE_SAMPLE_COUNT = 30
INTERLACED_SAMPLE_COUNT = 240
MIN_VOTES = 5  # frame pairs with enough motion to classify
SUFFICIENT_VOTES = 20  # with fewer, later parts of the stream are analyzed too
ANALYSIS_WIDTH = 360
COMBING_RATIO = 1.25  # the ratio of two combing scores that is significant
MIN_COMBING_DIFFERENCE = 0.25  # in 8-bit levels; below it, the frames are static


class ScanType(NamedTuple):
    """The filters that convert a stream to progressive frames."""

    filters: tuple[tuple[str, str], ...] = ()
    rate_multiplier: Fraction = Fraction(1)  # output frames per input frame
    description: str = ""  # logged after the file name


PROGRESSIVE = ScanType()
# Field matching, followed by deinterlacing of the frames that are still combed.
FIELD_MATCH_FILTERS = (("fieldmatch", "combmatch=full"), ("bwdif", "mode=send_frame:deint=interlaced"))


def detect_scan_type(frames: Iterable[av.VideoFrame], later_excerpts: Iterable[Iterable[av.VideoFrame]]) -> ScanType:
    """Classify a stream by its pixels. The interlaced flag is often wrong, so it decides only inconclusive cases.

    Args:
        frames: The stream from its start.
        later_excerpts: Short runs of consecutive frames. They are read only if the start has too little motion, as
            in a black leader, color bars or a slate.
    """
    frames = iter(frames)
    first = next(frames)
    is_flagged = first.interlaced_frame
    if first.format.is_rgb or first.format.has_palette or not 16 <= first.height <= 1088:
        return PROGRESSIVE
    sample_count = INTERLACED_SAMPLE_COUNT if is_flagged else PROGRESSIVE_SAMPLE_COUNT
    votes: Counter[str] = Counter()
    for excerpt in chain([islice(frames, sample_count)], later_excerpts):
        samples = ((_extract_luma(frame, first), frame.interlaced_frame) for frame in excerpt)
        for (earlier, _), (later, is_later_flagged) in pairwise(samples):
            is_flagged |= is_later_flagged
            if label := _classify_frame_pair(earlier, later, is_flagged):
                votes[label] += 1
        if votes.total() >= SUFFICIENT_VOTES:
            break
    total = votes.total()
    if total >= MIN_VOTES:
        if 0.25 <= votes["shifted"] / total <= 0.7 and votes["progressive"] / total >= 0.1:
            filters = (*FIELD_MATCH_FILTERS, ("decimate", ""))
            return ScanType(filters, Fraction(4, 5), "has 3:2 pulldown: applying inverse telecine")
        if is_flagged and (votes["progressive"] + votes["shifted"]) / total >= 0.8:
            return ScanType(FIELD_MATCH_FILTERS)
    field_order = max(("tff", "bff"), key=votes.__getitem__)
    is_conclusive = total >= MIN_VOTES and votes[field_order] >= 0.9 * total
    if not (is_flagged or is_conclusive):
        return PROGRESSIVE
    deinterlacer = ("bwdif", f"mode=send_field:parity={field_order if is_conclusive else 'auto'}:deint=all")
    return ScanType((deinterlacer,), Fraction(2), "is interlaced: deinterlacing to one frame per field")


def _extract_luma(frame: av.VideoFrame, reference: av.VideoFrame) -> np.ndarray:
    """Return float32 luma with the height of `reference`. Only the width is reduced, which keeps the fields apart."""
    width = min(reference.width, ANALYSIS_WIDTH)
    gray = frame.reformat(width, reference.height, "gray", src_colorspace=get_yuv_matrix(frame))
    return gray.to_ndarray().astype(np.float32)


def _classify_frame_pair(earlier: np.ndarray, later: np.ndarray, is_flagged: bool) -> str | None:
    """Compare the combing of the four pairings of two frames' fields. Fields further apart in time comb more.

    Returns:
        "progressive", "shifted" (a field matches the other frame better than its own), "tff" (top field first), "bff"
        (bottom field first), or None if the result is inconclusive.
    """
    intra_frame = (_measure_combing(earlier, earlier), _measure_combing(later, later))
    later_top_combing = _measure_combing(later, earlier)
    earlier_top_combing = _measure_combing(earlier, later)
    min_cross_frame, max_cross_frame = sorted((later_top_combing, earlier_top_combing))
    if max(max_cross_frame, *intra_frame) - min(min_cross_frame, *intra_frame) < MIN_COMBING_DIFFERENCE:
        return None
    # A slow vertical pan also favors one pairing, but it does not make a frame more combed than a single field.
    if not is_flagged and max(intra_frame) <= _measure_combing(earlier[::2], earlier[::2]):
        return "progressive"
    if max(intra_frame) > COMBING_RATIO * min_cross_frame:
        return "shifted"
    if min_cross_frame > COMBING_RATIO * max(intra_frame):
        return "progressive"
    if max_cross_frame > 1.1 * max(min_cross_frame, *intra_frame):
        return "tff" if later_top_combing < earlier_top_combing else "bff"
    return None


def _measure_combing(top: np.ndarray, bottom: np.ndarray) -> float:
    """Return the combing score, in levels, of the even rows of `top` woven with the odd rows of `bottom`."""
    even_rows = top[::2]
    odd_rows = bottom[1::2][: len(even_rows) - 1]
    difference_above = odd_rows - even_rows[:-1]
    difference_below = odd_rows - even_rows[1:]
    # The product is positive only where a row differs from both neighbors in the same direction.
    return float(np.sqrt((difference_above * difference_below).clip(0)).mean())
