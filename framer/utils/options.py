"""Model options, declared once for the Python API, the command line, the studio and ComfyUI."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from framer.utils.errors import FramerError

# These describe the content of the result, so a model that lacks one refuses it instead of ignoring it.
CONTENT_OPTIONS = ("prompt", "negative_prompt", "control")


@dataclass(frozen=True)
class Flag:
    """How frontends present and parse an option.

    On the command line, the field `control_scale` becomes `--control-scale`. A boolean field such as `detail`, which
    defaults to True, becomes `--no-detail`, so its `help` describes the effect of disabling it.
    """

    help: str
    parse: Callable[[str], Any] = str
    metavar: str | None = None
    choices: Sequence[str] | None = None

    def parse_value(self, name: str, text: str) -> Any:
        """Parse the content of a text field as the value of the option `name`."""
        try:
            return self.parse(text)
        except ValueError as error:
            expected = "a number" if self.parse in (int, float) else f"of the form {self.metavar}"
            raise FramerError(f"{name.replace('_', ' ')} must be {expected}, not {text!r}") from error


def declare_option(default: Any, flag: Flag) -> Any:
    """Return a dataclass field that frontends expose through `flag`."""
    return field(default=default, metadata={"flag": flag})


@dataclass(frozen=True)
class ModelOptions:
    """The base class of a model's options. A field with `compare=False` does not affect the rendered frames."""

    title: ClassVar[str] = "models"  # the heading of these options in `--help`
    progress: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        for name, (_, flag) in self.get_flags().items():
            value = getattr(self, name)
            if flag.choices and isinstance(value, str) and value not in flag.choices:
                raise FramerError(f"{name} must be one of {', '.join(flag.choices)}, not {value!r}")

    @classmethod
    def get_flags(cls) -> dict[str, tuple[Any, Flag]]:
        """Return the default and the flag of each option that has a flag."""
        return {option.name: (option.default, option.metadata["flag"]) for option in fields(cls) if option.metadata}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Build validated options from `values`. Keys that are not fields are ignored, except `CONTENT_OPTIONS`."""
        own_values = cls.select_fields(values)
        for name in CONTENT_OPTIONS:
            if values.get(name) and name not in own_values:
                raise FramerError(f"this model takes no {name}: remove --{name.replace('_', '-')}, or use --model wan")
        return cls(**own_values)

    @classmethod
    def select_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the entries of `values` that are fields of this class."""
        return {option.name: values[option.name] for option in fields(cls) if option.name in values}

    def get_non_default_values(self) -> dict[str, Any]:
        """Return the non-default options that affect the frames. Adding an option does not change the result."""
        return {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if option.compare and getattr(self, option.name) != option.default
        }


def parse_size(text: str) -> tuple[int, int]:
    """Parse "WxH". Raises ValueError."""
    width, height = text.lower().split("x")
    return int(width), int(height)


def parse_step_range(text: str) -> tuple[int, int]:
    """Parse "A:B". Raises ValueError."""
    start, stop = text.split(":")
    return int(start), int(stop)


def parse_quotient(text: str) -> float:
    """Parse a number such as "29.97" or a quotient such as "30000/1001". Raises ValueError or ZeroDivisionError."""
    numerator, _, denominator = text.partition("/")
    return float(numerator) / float(denominator or 1)
