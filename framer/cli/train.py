"""The arguments of `framer train`, which scripts/train.py also runs. The implementation is in `framer.training`."""

import argparse
from pathlib import Path
from typing import Any

from framer.cli.arguments import add_command, add_overwrite_option
from framer.utils.errors import FramerError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a clone has them next to it.
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "configs" if (PACKAGE_DIRECTORY / "configs").is_dir() else PACKAGE_DIRECTORY.parent / "configs"
)
EXCLUDED_CONFIG_PREFIXES = ("accelerate", "benchmarks", "backbones")


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "train", "train a model, or fine-tune one", resumable=True)
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or one of {', '.join(find_builtin_configs())}")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as steps=500 or optimizer.lr=3e-5")
    add_overwrite_option(parser)
    parser.set_defaults(run=run_train)


def find_builtin_configs() -> dict[str, Path]:
    """Return the training configs that can be selected by name, such as "stage1" or "tiny/lora"."""
    configs = {}
    for file in sorted(CONFIG_DIRECTORY.rglob("*.yaml")):
        name = file.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix()
        if not name.startswith(EXCLUDED_CONFIG_PREFIXES):
            configs[name] = file
    return configs


def run_train(args: argparse.Namespace) -> None:
    from framer.training.config import load_config

    builtin_configs = find_builtin_configs()
    config_file = Path(args.config) if Path(args.config).is_file() else builtin_configs.get(args.config)
    if config_file is None:
        raise FramerError(f"the config {args.config} is neither a file nor one of {', '.join(builtin_configs)}")
    config = load_config(config_file, args.overrides)  # before the slow import of torch, so a typo fails quickly
    from framer.training.trainer import train

    train(config, args.overwrite)
