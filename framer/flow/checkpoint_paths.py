"""Resolves a user's path to a backbone's checkpoint file. It does not import torch, so a wrong path fails fast."""

from pathlib import Path

from safetensors import SafetensorError

from framer.flow.settings import MOTION_WEIGHTS_NAME, WEIGHTS_DIRECTORY, WEIGHTS_NAME
from framer.utils.errors import FramerError
from framer.utils.safetensors_io import read_metadata

CHECKPOINT_SUFFIXES = {".pkl", ".pth", ".pt", ".safetensors"}
# The names of released checkpoints. Such a file takes precedence over the others in its directory.
PREFERRED_NAMES = ("flownet*.pkl", "ema-vfi.pkl", "latest.pth", "rife*.safetensors")
MAX_SEARCH_DEPTH = 3  # the subdirectory levels that a downloaded archive may have


def find_checkpoint(path: Path) -> Path | None:
    """Return `path` if it is a checkpoint file, or else the only checkpoint under it, or None.

    Raises:
        FramerError: If the directory contains several checkpoints.
    """
    if not path.is_dir():
        return path if _is_checkpoint_file(path) else None
    if (path / WEIGHTS_NAME).is_file():
        return path / WEIGHTS_NAME
    patterns = ["[!.]*/" * depth + "[!.]*" for depth in range(MAX_SEARCH_DEPTH + 1)]  # hidden entries are skipped
    files = sorted(file for pattern in patterns for file in path.glob(pattern) if _is_checkpoint_file(file))
    for name in PREFERRED_NAMES:
        directories = {file.parent for file in files if file.match(name)}
        files = [file for file in files if file.match(name) or file.parent not in directories]
    if len(files) > 1:
        first, second = (file.relative_to(path) for file in files[:2])
        raise FramerError(
            f"{path} contains {len(files)} checkpoints, including {first} and {second}; expected one: pass its path"
        )
    return files[0] if files else None


def find_motion_weights(backbone_file: Path) -> Path:
    """Return the motion estimator's file beside `backbone_file`, or the built-in one."""
    own_file = backbone_file.with_name(MOTION_WEIGHTS_NAME)
    return own_file if own_file.is_file() else WEIGHTS_DIRECTORY / MOTION_WEIGHTS_NAME


def has_framer_metadata(file: Path) -> bool:
    """Return whether Framer's trainer exported `file`, as opposed to a third party."""
    try:
        return "framer" in read_metadata(file)
    except (OSError, SafetensorError):  # a pickle, or a corrupt file, which loading reports
        return False


def _is_checkpoint_file(path: Path) -> bool:
    return path.suffix.lower() in CHECKPOINT_SUFFIXES and path.is_file()
