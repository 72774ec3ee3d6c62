"""The arguments that select and configure a model, generated from the registry."""

import argparse
from typing import TYPE_CHECKING, Any

from framer.cli.arguments import make_argument_type
from framer.interpolators.registry import MODEL_TYPES, MODELS
from framer.utils.options import Flag

if TYPE_CHECKING:
    from framer.interpolators.model_spec import ModelSpec


def add_device_options(parser: Any) -> None:
    parser.add_argument("--device", help="cpu, mps, cuda, xpu or another torch device, such as cuda:1 (default: a GPU)")
    parser.add_argument("--dtype", help="float32, float16 or bfloat16 (default: half precision where it is faster)")


def add_loading_options(parser: argparse.ArgumentParser, extra_help: str = "") -> None:
    """Add the arguments of `framer.load`. `extra_help` is appended to the list of models in the help of --model."""
    group = parser.add_argument_group("model")
    summaries = "; ".join(f"{name}: {entry.summary}" for name, entry in MODELS.items())
    model_help = f"{summaries}; a checkpoint's path or Hub ID{extra_help} (default: auto)"
    base_help = "directory or Hub ID of SVD's VAE and image encoder (default: the model's or SVD-XT's)"
    group.add_argument("--model", default="auto", metavar="M", help=model_help)
    group.add_argument("--base", metavar="B", help=base_help)
    add_device_options(group)
    group.add_argument("--compile", action="store_true", help="compile the diffusion model's blocks (takes minutes)")


def add_model_options(parser: argparse.ArgumentParser, extra_help: str = "") -> None:
    """Add the loading options, and a group with the options of each model type."""
    add_loading_options(parser, extra_help)
    added_names = set()
    for model_type in MODEL_TYPES:
        group = parser.add_argument_group(model_type.options_class.title)
        for name, (default, flag) in model_type.options_class.get_flags().items():
            if name not in added_names:  # model types inherit options from each other
                added_names.add(name)
                _add_flag(group, name, default, flag)


def _add_flag(group: Any, name: str, default: Any, flag: Flag) -> None:
    """Add one model option. It is absent from the parsed namespace unless the user sets it."""
    flag_name = name.replace("_", "-")
    if default is True:
        group.add_argument(
            f"--no-{flag_name}", dest=name, default=argparse.SUPPRESS, action="store_false", help=flag.help
        )
        return
    is_builtin_type = flag.parse in (str, int, float)
    group.add_argument(
        f"--{flag_name}",
        dest=name,
        default=argparse.SUPPRESS,
        type=flag.parse if is_builtin_type else make_argument_type(flag.parse, str(flag.metavar)),
        metavar=flag.metavar,
        choices=flag.choices,
        help=flag.help if default is None else f"{flag.help} (default: {default})",
    )


def build_model_spec(args: argparse.Namespace, **overrides: Any) -> "ModelSpec":
    """Build a spec from the parsed arguments. `overrides` are fields of `ModelSpec`."""
    from framer.interpolators.model_spec import ModelSpec

    option_names = (name for model_type in MODEL_TYPES for name in model_type.options_class.get_flags())
    options = {name: getattr(args, name) for name in option_names if name in args}
    loading_options = {name: getattr(args, name) for name in ("model", "base", "device", "dtype", "compile")}
    return ModelSpec(**loading_options | overrides, options=options)
