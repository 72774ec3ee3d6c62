"""The checks that decide whether a run may resume from the checkpoints in its output directory."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from framer.migrations import training_runs as migrations
from framer.migrations.prepared_data import has_legacy_tiny_cache
from framer.training.checkpoints import (
    FORMAT_VERSION,
    RESTART_HINT,
    handle_resume_errors,
    list_checkpoints,
    read_checkpoint_metadata,
)
from framer.training.config import SYNTHETIC_SCENES, TrainConfig, load_config
from framer.training.run_signature import (
    FLOW_STAGES,
    describe_signature_mismatch,
    get_run_signature,
    get_signature_settings,
)
from framer.utils.errors import FramerError

logger = logging.getLogger(__name__)


def check_can_resume(config: TrainConfig) -> None:
    """Raise `FramerError` unless `config.output_dir` has no results, or has a checkpoint of the same run."""
    output_directory = Path(config.output_dir)
    checkpoint_paths = list_checkpoints(output_directory / "checkpoints")
    if not checkpoint_paths:
        if any(output_directory.glob("model/[!.]*")):
            raise FramerError(f"output_dir={output_directory} has a finished model but no checkpoint: {RESTART_HINT}")
        return

    with handle_resume_errors(checkpoint_paths[-1]):
        metadata = read_checkpoint_metadata(checkpoint_paths[-1])
        if metadata["version"] != FORMAT_VERSION:
            raise ValueError(f"its format version is {metadata['version']}, expected {FORMAT_VERSION}")

        current_signature = get_run_signature(config)
        stored_signature = metadata.get("work") or _read_legacy_signature(output_directory)
        stored_signature = migrations.migrate_signature(stored_signature, current_signature)
        if mismatch := describe_signature_mismatch(stored_signature, current_signature):
            raise ValueError(mismatch)

        step = metadata["progress"]["step"]
        if step > config.steps:
            raise ValueError(f"its step {step} exceeds steps={config.steps}")


def pin_initial_models(config: TrainConfig, overwrite: bool) -> TrainConfig:
    """Return `config` with `init` and `base` naming the built-in models that its run or its latent cache was made with.

    Args:
        config: The requested config.
        overwrite: Whether to ignore the checkpoints in `config.output_dir`.
    """
    metadata = None if overwrite else _read_latest_metadata(Path(config.output_dir))
    if metadata is not None:
        config = migrate_model_names(config, metadata.get("work") or {})  # release 0.1 stored no signature

    uses_tiny = "tiny" in (config.init, config.base)
    if uses_tiny and config.data.cache and has_legacy_tiny_cache(Path(config.data.path).expanduser()):
        logger.info("using %s, whose encoders made the cache in %s", migrations.TINY_0_1_NAME, config.data.path)
        init, base = (migrations.TINY_0_1_NAME if name == "tiny" else name for name in (config.init, config.base))
        config = replace(config, init=init, base=base)
    return config


def limit_validation_split(config: TrainConfig) -> TrainConfig:
    """Return the `config` of a resumed run, without validation on prepared clips that the run has trained on."""
    stored = (_read_latest_metadata(Path(config.output_dir)) or {}).get("config", {}).get("validation")
    has_fixed_split = config.stage in FLOW_STAGES or config.data.path == SYNTHETIC_SCENES
    if stored is None or has_fixed_split or not config.validation.every:
        return config
    if not stored["every"]:
        logger.warning("not validating: the run has trained on all clips, with validation.every=0")
        return replace(config, validation=replace(config.validation, every=0))
    if config.validation.clips > stored["clips"]:
        logger.warning("keeping validation.clips=%d: the run has trained on the other clips", stored["clips"])
        return replace(config, validation=replace(config.validation, clips=stored["clips"]))
    return config


def migrate_model_names(config: TrainConfig, stored_signature: dict[str, Any]) -> TrainConfig:
    """Return `config` with the current names of the built-in models that a run started from."""
    init = migrations.migrate_model_name(config.init, config.stage, stored_signature)
    base = migrations.migrate_model_name(config.base, config.stage, stored_signature)
    return replace(config, init=init, base=base)


def _read_latest_metadata(output_directory: Path) -> dict[str, Any] | None:
    """Read the latest checkpoint's metadata, or return None if no checkpoint is readable."""
    with suppress(IndexError, OSError, SafetensorError, ValueError, KeyError, TypeError):
        return dict(read_checkpoint_metadata(list_checkpoints(output_directory / "checkpoints")[-1]))
    return None


def _read_legacy_signature(output_directory: Path) -> dict[str, Any]:
    """Derive the signature of a release 0.1 run from its config."""
    config = load_config(migrations.find_legacy_config(output_directory))
    return get_signature_settings(migrate_model_names(config, stored_signature={}))
