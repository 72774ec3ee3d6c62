"""The models that the page may request, with the options that the registry declares for them."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from framer.flow.checkpoint_paths import has_framer_metadata
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import BACKBONE_MODEL_TYPE
from framer.utils.errors import FramerError
from framer.utils.options import Flag, ModelOptions, parse_size, parse_step_range

QUICK_PREVIEW_MODEL = "draft"
FINE_PREVIEW_MODEL = "flow"
PREVIEW_MODELS = (QUICK_PREVIEW_MODEL, FINE_PREVIEW_MODEL)
NUMERIC_PARSERS = (int, float, parse_size, parse_step_range)
TEXT_METAVAR = "TEXT"  # marks a flag whose value is prose, and never a path


@dataclass(frozen=True)
class ModelInfo:
    """One entry of the catalog.

    Attributes:
        summary: A one-line description for the page.
        options_class: The dataclass that declares the model's options.
        load: Loads the model, which may include a download.
        ignored_options: The declared options that have no effect with these weights.
    """

    summary: str
    options_class: type[ModelOptions]
    load: Callable[[], InterpolationModel]
    ignored_options: tuple[str, ...] = ()

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "ModelInfo":
        return cls(spec.entry.summary, spec.entry.model_type.options_class, spec.load, _list_ignored_options(spec))

    def get_exposed_flags(self) -> dict[str, tuple[Any, Flag]]:
        """Return the (default, flag) of each switch, choice, number and prompt. Other strings could name a file."""
        return {
            name: (default, flag)
            for name, (default, flag) in self.options_class.get_flags().items()
            if name not in self.ignored_options
            if isinstance(default, bool) or flag.choices or flag.parse in NUMERIC_PARSERS or _is_text(flag)
        }

    def parse_options(self, raw_options: Mapping[str, str | bool]) -> dict[str, Any]:
        """Parse and validate the entries of `raw_options` that this model exposes, and ignore the others."""
        options = {}
        for name, (default, flag) in self.get_exposed_flags().items():
            if name not in raw_options:
                continue
            raw_value = raw_options[name]
            options[name] = raw_value is True if isinstance(default, bool) else flag.parse_value(name, str(raw_value))
        self.options_class.from_dict(options)  # Raises if a value is out of range.
        return options


class ModelCatalog:
    """Loads models by name. Both preview models stay cached, as does the most recently used other model.

    Args:
        models: The available models by name. The first is the page's default.
        device: The device for matching and segmentation, or None to select one automatically.
    """

    def __init__(self, models: dict[str, ModelInfo], device: str | None = None) -> None:
        self.models = models
        self.device = device
        self._load_locks = {name: threading.Lock() for name in models}
        self._load_preview_model = lru_cache(maxsize=len(PREVIEW_MODELS))(self._load_uncached)
        self._load_render_model = lru_cache(maxsize=1)(self._load_uncached)

    def get_model_info(self, name: str) -> ModelInfo:
        if name not in self.models:
            raise FramerError(f"model must be one of {', '.join(self.models)}, not {name!r}")
        return self.models[name]

    def load_model(self, name: str, raw_options: Mapping[str, str | bool]) -> InterpolationModel:
        """Return the model `name` configured with `raw_options`, as the page sends them. Thread-safe."""
        options = self.get_model_info(name).parse_options(raw_options)
        with self._load_locks[name]:
            model = self._load_preview_model(name) if name in PREVIEW_MODELS else self._load_render_model(name)
        return model.with_options(**options, progress=False)

    def describe_models(self) -> list[dict[str, Any]]:
        """Return the JSON from which the page builds its settings form."""
        descriptions = []
        for model_name, info in self.models.items():
            options = [
                {
                    "name": name,
                    "default": default,
                    "help": flag.help,
                    "choices": flag.choices,
                    "is_text": _is_text(flag),
                }
                for name, (default, flag) in info.get_exposed_flags().items()
            ]
            is_diffusion = hasattr(info.options_class, "on_step")
            descriptions.append(
                {"name": model_name, "summary": info.summary, "options": options, "is_diffusion": is_diffusion}
            )
        return descriptions

    def _load_uncached(self, name: str) -> InterpolationModel:
        return self.models[name].load()


def _is_text(flag: Flag) -> bool:
    return flag.metavar == TEXT_METAVAR


def _list_ignored_options(spec: ModelSpec) -> tuple[str, ...]:
    """`iterations` applies only to a backbone that takes a reference frame, which no downloaded one does."""
    if spec.entry.model_type is not BACKBONE_MODEL_TYPE:
        return ()
    if spec.entry.repository is not None:
        return ("iterations",)
    weights_path = Path(spec.entry.weights)
    if not has_framer_metadata(weights_path):
        return ()
    from framer.flow.storage import read_network_metadata

    return ("iterations",) if read_network_metadata(weights_path).get("iterations", 1) == 1 else ()
