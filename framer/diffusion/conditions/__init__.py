"""The per-frame conditions of the ControlNet. docs/conditions.md describes how to add one.

Every module of this package except `base` defines `CONDITION`, and the module's name is that condition's name.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from framer.utils.errors import FramerError

if TYPE_CHECKING:
    from framer.diffusion.conditions.base import Condition

TRAJECTORIES = "trajectories"


def list_condition_names() -> list[str]:
    """Return the names of all conditions, without importing them."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def get_condition(name: str) -> "Condition":
    return importlib.import_module(f"{__name__}.{name}").CONDITION


def check_condition_names(setting: str, names: Any) -> None:
    """Raise a `FramerError` that names `setting`, unless `names` is a non-empty list of distinct conditions."""
    known_names = list_condition_names()
    is_list = isinstance(names, list | tuple) and all(name in known_names for name in names)
    if not (is_list and 0 < len(names) == len(set(names))):
        raise FramerError(f"{setting} must be a list of distinct names from {', '.join(known_names)}, not {names!r}")
