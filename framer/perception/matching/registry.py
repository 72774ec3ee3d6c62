"""Selection and lazy loading of the learned matcher."""

import logging
import threading
from functools import cache

import numpy as np
import torch

from framer.perception.matching import Matcher, Matches
from framer.perception.matching.dino import DINO_REPOSITORY, DinoMatcher
from framer.utils.devices import get_device_lock, resolve_dtype
from framer.utils.download import DownloadError
from framer.utils.errors import FramerError

logger = logging.getLogger(__name__)

_load_lock = threading.Lock()


def make_learned_matcher(name: str | None, device: torch.device, in_video: bool = False) -> Matcher | None:
    """Return the matcher that supplements SIFT, or None. Its weights are loaded at its first call.

    Args:
        name: "sift" or None for no learned matcher; "dino" to require DINOv2; "auto" to use DINOv2 for still images,
            with a fallback to SIFT if the download fails.
        device: The device on which the matcher runs.
        in_video: Whether the images are frames of a video.
    """
    if name in (None, "sift") or (name == "auto" and in_video):
        return None

    def match_images(start: np.ndarray, end: np.ndarray) -> Matches:
        with get_device_lock(device), _load_lock:
            matcher = _load_dino_matcher(device, required=name == "dino")
        return matcher(start, end) if matcher else Matches.make_empty()

    return match_images


@cache
def _load_dino_matcher(device: torch.device, required: bool) -> DinoMatcher | None:
    try:
        return DinoMatcher(device, resolve_dtype(None, device))
    except DownloadError as error:
        if required:
            raise FramerError(
                f"cannot download {DINO_REPOSITORY} ({error}): check the network, or use --matcher sift"
            ) from error
        logger.warning("cannot download %s (%s): falling back to SIFT", DINO_REPOSITORY, error)
        return None
