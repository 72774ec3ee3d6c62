"""Resuming the training runs of earlier releases.

- Release 0.1 wrote no marker file and no run signature, so its `config.yaml` is the only record of a run's settings.
  Its stage and its model named "flow" are now named "draft".
- The built-in models "tiny" and "flow" have been retrained since some runs started from them.

A run signature is the dictionary that `framer.training.run_signature.get_run_signature` returns.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framer.utils.outputs import MARKER_FILE

CONFIG_NAME = "config.yaml"
CONFIG_BACKUP_NAME = "config-0.1.yaml"
RENAMED_STAGES = {"flow": "draft"}

TINY_0_1_NAME = "tiny-0.1"
TINY_0_1_DIGEST = "3fc49e43f6f7a172"
FLOW_0_2_FILE_NAME = "flow-0.2.safetensors"
# The digests of earlier weights of the built-in model "flow". Those files are not needed to resume: the architecture
# is the same, and a checkpoint holds every parameter.
EARLIER_FLOW_DIGESTS = (
    "ff142d35d13e724e",  # release 0.2
    "3697557750718621",  # commit c88affd
)


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a config and a checkpoint, which identifies a run that has no marker file."""
    return (directory / CONFIG_NAME).is_file() and any(directory.glob("checkpoints/step-*.safetensors"))


def back_up_legacy_config(directory: Path) -> None:
    """Copy the config of a release 0.1 run, because resuming overwrites it before a new checkpoint is saved."""
    if is_run_directory(directory) and not (directory / MARKER_FILE).exists():
        shutil.copyfile(directory / CONFIG_NAME, directory / CONFIG_BACKUP_NAME)


def delete_legacy_config(directory: Path) -> None:
    """Delete the copy that `back_up_legacy_config` made, if there is one."""
    (directory / CONFIG_BACKUP_NAME).unlink(missing_ok=True)


def find_legacy_config(directory: Path) -> Path:
    """Return the path of the config that a release 0.1 run was started with."""
    backup_path = directory / CONFIG_BACKUP_NAME
    return backup_path if backup_path.exists() else directory / CONFIG_NAME


def migrate_model_name(name: str | None, stage: str, stored_signature: Mapping[str, Any]) -> str | None:
    """Return the current name of the model that a run was started from.

    Args:
        name: The value of `init` or `base` in the config.
        stage: The current name of the run's stage.
        stored_signature: The signature in the run's latest checkpoint. It is empty for release 0.1.
    """
    is_release_0_1 = not stored_signature
    digests = stored_signature.get("contents", {})
    if name == "tiny" and (is_release_0_1 or TINY_0_1_DIGEST in digests.values()):
        return TINY_0_1_NAME
    if name == "flow" and is_release_0_1 and stage == "draft":
        return "draft"
    # The config.yaml of a resumed run may hold the path of this file, which is no longer in the package.
    if name and Path(name).name == FLOW_0_2_FILE_NAME and not Path(name).exists():
        return "flow" if digests.get("init") in EARLIER_FLOW_DIGESTS else name
    return name


def migrate_signature(stored_signature: Mapping[str, Any], current_signature: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_signature`, changed so that `init=flow` matches a run that started from its earlier weights."""
    signature = dict(stored_signature)
    stored_digests = signature.get("contents", {})
    if current_signature["init"] == "flow" and stored_digests.get("init") in EARLIER_FLOW_DIGESTS:
        signature["contents"] = stored_digests | {"init": current_signature["contents"]["init"]}
    return signature
