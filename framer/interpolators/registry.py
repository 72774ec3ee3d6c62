"""The registry of model types and named models. All frontends list it, so it must not import torch or NumPy."""

import logging
from dataclasses import dataclass, fields
from difflib import get_close_matches
from importlib.metadata import entry_points
from typing import Any

from framer.diffusion.settings import RELEASED_MODEL_ID, DiffusionOptions
from framer.diffusion.video_settings import WAN_MODEL_ID, VideoOptions
from framer.flow.settings import WEIGHTS_DIRECTORY, WEIGHTS_NAME, BackboneOptions, MotionOptions
from framer.utils.errors import FramerError, format_error
from framer.utils.options import ModelOptions

logger = logging.getLogger(__name__)

# A misspelled keyword of the Python API arrives as an unknown option, so these are suggested too.
API_KEYWORDS = ("frames", "tracks", "ease", "regions", "factor", "fps")


@dataclass(frozen=True)
class ModelType:
    module: str  # imported lazily; it defines `load_model(weights: str, spec: ModelSpec) -> InterpolationModel`
    options_class: type[ModelOptions]


@dataclass(frozen=True)
class RegistryEntry:
    summary: str
    model_type: ModelType
    weights: str  # a local path, a Hugging Face Hub ID, or a file in `repository`
    repository: str | None = None  # a Hub ID


DRAFT_MODEL_TYPE = ModelType("framer.interpolators.draft", MotionOptions)
BACKBONE_MODEL_TYPE = ModelType("framer.interpolators.flow", BackboneOptions)
DIFFUSION_MODEL_TYPE = ModelType("framer.interpolators.diffusion", DiffusionOptions)
VIDEO_MODEL_TYPE = ModelType("framer.interpolators.video_diffusion", VideoOptions)

# The `BaseModel` subclass, as "module:class", for each pipeline class that a checkpoint's model_index.json may name.
BASE_MODELS = {
    "WanVACEPipeline": "framer.diffusion.wan.vace:WanVace",
    "WanImageToVideoPipeline": "framer.diffusion.wan.first_last_frame:WanFirstLastFrame",
    "LTXConditionPipeline": "framer.diffusion.ltx:LtxVideo",
}

MODELS = {
    "flow": RegistryEntry("the built-in network", BACKBONE_MODEL_TYPE, str(WEIGHTS_DIRECTORY / WEIGHTS_NAME)),
    "draft": RegistryEntry("a quick preview", DRAFT_MODEL_TYPE, str(WEIGHTS_DIRECTORY / "draft.safetensors")),
    "rife": RegistryEntry(
        "RIFE 4.26's released weights: 23 MB",
        BACKBONE_MODEL_TYPE,
        "frame_interpolation/rife_v4.26.safetensors",
        "Comfy-Org/frame_interpolation",
    ),
    "film": RegistryEntry(
        "FILM's released weights: 69 MB",
        BACKBONE_MODEL_TYPE,
        "frame_interpolation/film_net_fp16.safetensors",
        "Comfy-Org/frame_interpolation",
    ),
    "diffusion": RegistryEntry("Framer's released weights: 10 GB, and a GPU", DIFFUSION_MODEL_TYPE, RELEASED_MODEL_ID),
    "tiny": RegistryEntry("a demonstration of diffusion on 64x64 scenes", DIFFUSION_MODEL_TYPE, "tiny"),
    "wan": RegistryEntry("Wan 2.1 VACE 1.3B, with prompts: 19 GB, and a GPU", VIDEO_MODEL_TYPE, WAN_MODEL_ID),
}


def register_entry_points() -> None:
    """Add the base models and the named models of other packages. A built-in name cannot be replaced."""
    installed = entry_points()
    for entry_point in installed.select(group="framer.base_models"):
        BASE_MODELS.setdefault(entry_point.name, entry_point.value)
    for entry_point in installed.select(group="framer.models"):
        try:
            entry = entry_point.load()
            if not isinstance(entry, RegistryEntry):
                raise TypeError(f"expected a RegistryEntry, not {type(entry).__name__}")
        except Exception as error:  # a broken package must not disable the other models
            logger.warning(
                "cannot register the model %s (%s): %s", entry_point.name, entry_point.value, format_error(error)
            )
        else:
            MODELS.setdefault(entry_point.name, entry)


register_entry_points()
MODEL_TYPES = tuple(dict.fromkeys([DRAFT_MODEL_TYPE, *(entry.model_type for entry in MODELS.values())]))


def check_options(options: dict[str, Any]) -> None:
    """Validate `options` against all model types, because "auto" may select any. A model ignores those of others."""
    known_names = {option.name for model_type in MODEL_TYPES for option in fields(model_type.options_class)}
    for name in options:
        if name not in known_names:
            suggestions = get_close_matches(name, [*known_names, *API_KEYWORDS], n=1)
            hint = f": did you mean {suggestions[0]!r}?" if suggestions else ""
            raise FramerError(f"unknown option {name!r}{hint}")
    for model_type in MODEL_TYPES:
        model_type.options_class(**model_type.options_class.select_fields(options))


def is_video_pipeline(location: str) -> bool:
    """Return whether the directory or Hub ID `location` is a diffusers pipeline for `VIDEO_MODEL_TYPE` to load."""
    if location == RELEASED_MODEL_ID:
        return False
    from framer.diffusion.repository import read_pipeline_index

    index = read_pipeline_index(location)
    return "transformer" in index or str(index.get("_class_name")) in BASE_MODELS
