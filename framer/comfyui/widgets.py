"""Conversion from the registry's model options to ComfyUI widgets, and from widget values back to options."""

from typing import Any

from framer.comfyui.host import get_lora_path, list_lora_names
from framer.utils.options import Flag, ModelOptions

DEFAULT_CHOICE = "default"  # the menu entry for a default of None. A text field uses the empty string
MAX_SAFE_INTEGER = 2**53  # JavaScript represents integers exactly up to this

Widget = tuple[Any, dict[str, Any]]  # ComfyUI's input declaration: a type name or a list of choices, and properties


def build_widgets(options_class: type[ModelOptions]) -> dict[str, Widget]:
    return {name: _build_widget(default, flag) for name, (default, flag) in _get_exposed_flags(options_class).items()}


def parse_widget_values(options_class: type[ModelOptions], values: dict[str, Any]) -> dict[str, Any]:
    """Return the validated options whose widget `values` differ from their defaults."""
    options = {}
    for name, (default, flag) in _get_exposed_flags(options_class).items():
        value = values.get(name, default)
        if isinstance(value, str):
            value = value.strip()
        if value in (default, "") or (value == DEFAULT_CHOICE and flag.metavar != "TEXT"):
            continue
        if _is_file_option(flag):
            value = get_lora_path(value)
        options[name] = flag.parse_value(name, value) if isinstance(value, str) else value
    options_class.from_dict(options)  # validates them
    return options


def _get_exposed_flags(options_class: type[ModelOptions]) -> dict[str, tuple[Any, Flag]]:
    """Omit the paths of videos, which have no menu: a text field could name any file on the server."""
    flags = options_class.get_flags()
    return {name: (default, flag) for name, (default, flag) in flags.items() if flag.metavar != "VIDEO"}


def _build_widget(default: Any, flag: Flag) -> Widget:
    properties = {"default": default, "tooltip": flag.help}
    if isinstance(default, bool):
        return "BOOLEAN", properties | {"tooltip": f"off: {flag.help}"}
    if flag.choices or _is_file_option(flag):
        choices = list(flag.choices or list_lora_names())
        if default:
            return choices, properties
        return [DEFAULT_CHOICE, *choices], properties | {"default": DEFAULT_CHOICE}
    if flag.metavar == "TEXT":
        return "STRING", properties | {"default": default or "", "multiline": True}
    if default is None:
        return "STRING", properties | {"default": ""}
    properties |= {"min": -MAX_SAFE_INTEGER if default < 0 else 0, "max": MAX_SAFE_INTEGER}
    return ("INT", properties) if flag.parse is int else ("FLOAT", properties | {"step": 0.1})


def _is_file_option(flag: Flag) -> bool:
    """A file option gets a menu, because a text field could name any file on the server."""
    return flag.metavar == "PATH"
