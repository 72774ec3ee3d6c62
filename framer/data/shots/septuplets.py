"""The training split of Vimeo90K septuplets, in its original layout. Frames are read on demand, since it is large."""

from pathlib import Path

import numpy as np

from framer.data.shots.video_pool import Shot
from framer.media.alpha import composite_on_white
from framer.media.images import read_image
from framer.utils.errors import FramerError, format_error

TRAINING_LIST_NAME = "sep_trainlist.txt"
KEYFRAME_STRIDE = 6  # from im1.png to im7.png
VALIDATION_STRIDE = 100  # every 100th video is held out for validation; the test split is reserved for benchmarks


def find_training_list(directory: str) -> Path | None:
    """Return the path of the training list in `directory` or in a direct subdirectory, or None."""
    root = Path(directory).expanduser()
    patterns = (TRAINING_LIST_NAME, f"*/{TRAINING_LIST_NAME}")
    return next((path for pattern in patterns for path in root.glob(pattern)), None)


class SeptupletPool:
    """The septuplets that the file `list_path` names, split into training and validation by source video."""

    def __init__(self, list_path: Path) -> None:
        try:
            names = list_path.read_text(encoding="utf-8-sig").split()
        except (OSError, ValueError) as error:
            raise FramerError(f"cannot read {list_path}: {format_error(error)}") from error
        directories = [list_path.parent / "sequences" / name for name in names]
        videos = list(dict.fromkeys(directory.parent for directory in directories))
        if len(videos) < 2:
            raise FramerError(
                f"{list_path} must list septuplets of at least two videos (one for validation), found {len(videos)}"
            )
        validation_videos = set(videos[::-VALIDATION_STRIDE])
        self.training_directories = [path for path in directories if path.parent not in validation_videos]
        self.validation_directories = [path for path in directories if path.parent in validation_videos]

    def sample_shot(self, rng: np.random.Generator, size: int, held_out: bool, real_upsampling: int = 1) -> Shot:
        """Sample a square of `real_upsampling * size` pixels from a training septuplet, or a `held_out` one."""
        size *= real_upsampling
        directories = self.validation_directories if held_out else self.training_directories
        directory = directories[rng.integers(len(directories))]
        relative_position = rng.random(2)

        def get_frame(time: float) -> np.ndarray:
            image = composite_on_white(read_image(directory / f"im{1 + round(time * KEYFRAME_STRIDE)}.png"))
            height, width = image.shape[:2]
            if min(height, width) < size:
                raise FramerError(
                    f"flow.crop={size // real_upsampling} is larger than the frames in {directory} ({width}x{height})"
                )
            top, left = (relative_position * (height - size + 1, width - size + 1)).astype(int)
            return np.ascontiguousarray(image[top : top + size, left : left + size])

        return Shot(get_frame, np.arange(1, KEYFRAME_STRIDE) / KEYFRAME_STRIDE)
