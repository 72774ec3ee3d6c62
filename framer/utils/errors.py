"""Framer's exception type, and the validation helpers that raise it."""

import math
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any


class FramerError(ValueError):
    """An error that the user can fix. The message is one line and names the cause."""


def format_error(error: BaseException) -> str:
    """Return the first sentence of a third-party exception's message, for quoting in a FramerError."""
    message = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    first_line = message.splitlines()[0]
    return first_line.split(". ")[0].rstrip(".")


def require_module(module: str, extra: str) -> None:
    """Raise a FramerError that names the pip `extra` if the optional dependency `module` is missing."""
    if find_spec(module) is None:
        raise FramerError(f'{module} is not installed: run pip install ".[{extra}]" in a clone of Framer')


def is_number(value: Any, integer: bool = False) -> bool:
    """Return whether `value` is a real number, or with `integer` an integer. A bool is neither."""
    return isinstance(value, Integral if integer else Real) and not isinstance(value, bool)


def check_number(name: str, value: Any, minimum: float, maximum: float = math.inf, integer: bool = False) -> None:
    """Raise a FramerError about the parameter `name` unless `value` is a finite number in [minimum, maximum]."""
    if is_number(value, integer) and minimum <= value <= maximum and value != math.inf:
        return
    expected_type = "an integer" if integer else "a number"
    expected_range = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    raise FramerError(f"{name} must be {expected_type} {expected_range}, not {value!r}")
