"""Recognizes a training run's checkpoints, which are accepted wherever a model is. It does not import torch."""

import json
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from safetensors import SafetensorError

from framer.diffusion.settings import BUILT_IN_MODELS
from framer.interpolators.registry import MODELS
from framer.migrations.training_runs import CONFIG_NAME, is_run_directory
from framer.utils.outputs import MARKER_FILE
from framer.utils.safetensors_io import read_metadata

# Only a stage's objective can complete its checkpoints. Like a model type's loader, this is imported on demand.
EXPORT_FUNCTION = "framer.training.export:export_checkpoint"
CHECKPOINT_PATTERN = "checkpoints/step-*.safetensors"


class ExportedModel(NamedTuple):
    """The arguments of `framer.load` for a checkpoint. That of an adapter is its run's `init` with `lora`."""

    model: str
    base: str | None = None
    lora: str | None = None


def is_training_output(name: str) -> bool:
    """Return whether the model `name` is the path of a run's directory, its checkpoint directory or a checkpoint."""
    if name in MODELS or name in BUILT_IN_MODELS:
        return False
    path = Path(name).expanduser()
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
        if path.is_dir():
            is_marked_run = (path / CONFIG_NAME).is_file() and (path / MARKER_FILE).is_file()
            return is_marked_run or is_run_directory(path.parent if path.name == "checkpoints" else path)
        if path.is_file():  # a corrupt checkpoint is recognized by its name, and a renamed one by its metadata
            return path.match(CHECKPOINT_PATTERN) or any(
                key in json.loads(read_metadata(path)["framer"]) for key in ("progress", "score")
            )
    return False


def resolve_training_output(name: str) -> ExportedModel | None:
    """Return the model that `name` holds if `is_training_output(name)`, after exporting it if necessary."""
    return resolve_name(EXPORT_FUNCTION)(Path(name).expanduser()) if is_training_output(name) else None
