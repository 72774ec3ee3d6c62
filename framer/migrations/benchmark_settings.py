"""Reads the `settings.json` of a benchmark directory that release 0.1 wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The autopilot mode of each value of (update, bidirectional).
_AUTOPILOT_MODES = {(True, True): "full", (True, False): "no-check", (False, True): "no-update"}


def is_release_0_1(stored_settings: Mapping[str, Any]) -> bool:
    """Only release 0.1 stored its version number, under the key `framer`."""
    return "framer" in stored_settings


def upgrade_settings(stored_settings: Mapping[str, Any], diffusion_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the settings of release 0.1 to the current schema.

    Release 0.1 stored every diffusion option for every model, with autopilot's options in a nested mapping. The current
    schema stores only the options that the model has, and only those that differ from their defaults.

    Args:
        stored_settings: The content of `settings.json`.
        diffusion_defaults: The default value of each field of `DiffusionOptions`.
    """
    upgraded = {key: value for key, value in stored_settings.items() if key not in diffusion_defaults}
    model = stored_settings["model"]
    if model == "flow" or (Path(model) / "flow.safetensors").exists():
        return upgraded | {"base": None}

    options = {key: value for key, value in stored_settings.items() if key in diffusion_defaults and key != "progress"}
    options |= _flatten_autopilot(options["autopilot"])
    return upgraded | {key: value for key, value in options.items() if value != diffusion_defaults[key]}


def _flatten_autopilot(autopilot: Mapping[str, Any] | None) -> dict[str, Any]:
    if not autopilot:
        return {"autopilot": "off"}
    return {
        "autopilot": _AUTOPILOT_MODES[autopilot["update"], autopilot["bidirectional"]],
        "autopilot_points": autopilot["points"],
        "search_radius": autopilot["search_radius"],
        "consistency_radius": autopilot["consistency_radius"],
        "feature_block": autopilot["feature_block"],
    }
