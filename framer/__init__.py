"""Controllable frame interpolation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from framer.utils.errors import FramerError

if TYPE_CHECKING:
    from framer.api import load, slowmo
    from framer.diffusion.svd.pipeline import FramerPipeline

__version__ = "0.5.0"
__all__ = ["FramerError", "FramerPipeline", "load", "slowmo"]

# Imported on first use, because torch and diffusers take seconds to import and `framer --help` needs neither.
_LAZY_IMPORTS = {
    "FramerPipeline": "framer.diffusion.svd.pipeline",
    "load": "framer.api",
    "slowmo": "framer.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'framer' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
