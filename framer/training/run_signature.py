"""The run signature: the settings and input digests that must be equal for a run to resume from a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from framer.data.prepared_format import PreparedDirectory
from framer.diffusion.settings import BUILT_IN_MODELS
from framer.interpolators.registry import MODELS
from framer.media.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_files
from framer.migrations.training_runs import CONFIG_NAME, is_run_directory
from framer.training.config import SYNTHETIC_SCENES, TrainConfig
from framer.utils.files import read_json
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint, find_first_difference
from framer.utils.outputs import OutputType

FLOW_STAGES = ("backbone", "draft", "motion")
# Prefixes of the keys that affect only a run's length, its distribution over devices and its logging.
RESUME_IGNORED_KEYS = (
    "steps",
    "output_dir",
    "micro_batch_size",
    "precision",
    "gradient_checkpointing",
    "log_with",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "keep_every",
    "validation.",
    "data.videos",
    "data.workers",
    "data.timeout",
    "flow.weights",
)
INPUT_PATH_KEYS = ("init", "base", "data.path", "flow.photos")  # compared by content digest, so the files may move

# The type's name is stored in marker files.
TRAINING_RUN = OutputType(
    "a training run", ("model", "checkpoints", "validation", "cache", CONFIG_NAME, "skipped.csv"), is_run_directory
)


def get_signature_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that affect the trained weights, by their dotted keys."""
    settings: dict[str, Any] = {}
    for key, value in asdict(config).items():
        if isinstance(value, dict) and key != "architecture":
            settings |= {f"{key}.{subkey}": subvalue for subkey, subvalue in value.items()}
        else:
            settings[key] = value
    unused_sections = ("noise.", "adapter.") if config.stage in FLOW_STAGES else ("flow.",)
    ignored_prefixes = RESUME_IGNORED_KEYS + unused_sections
    return {key: value for key, value in settings.items() if not key.startswith(ignored_prefixes)}


def get_run_signature(config: TrainConfig) -> dict[str, Any]:
    """Return `get_signature_settings(config)`, with a digest of each local input under the key "contents"."""
    settings = get_signature_settings(config)
    digests = {}
    for key in INPUT_PATH_KEYS:
        if settings.get(key) and (digest := _compute_input_digest(key, settings[key], config.stage)):
            digests[key] = digest
    return settings | {"contents": digests}


def describe_signature_mismatch(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Describe the first difference between a checkpoint's signature and the current one, or return None."""
    stored_digests = stored.get("contents", {})
    current_digests = current.get("contents", {})
    digest_keys = [key for key in current_digests if key in stored_digests]

    # A path is compared as a string only if one of the signatures has no digest for it.
    current_settings = {key: value for key, value in current.items() if key not in ("contents", *digest_keys)}
    stored_settings = {key: value for key, value in stored.items() if key in current_settings}
    defaults = get_signature_settings(TrainConfig(stage=current["stage"]))
    if difference := find_first_difference(stored_settings, current_settings, defaults):
        return f"it is from a run with {difference}"

    for key in digest_keys:
        if stored_digests[key] != current_digests[key]:
            return f"the content of {key}={current[key]} differs from the content that the run started with"
    return None


def _compute_input_digest(key: str, value: str, stage: str) -> str | None:
    """Return a digest of the model or data that the setting `key`=`value` names, or None if that is not on disk."""
    path = Path(value).expanduser()
    if key in ("init", "base"):
        return compute_model_digest(value)
    if value == SYNTHETIC_SCENES or not path.is_dir():
        return None
    if stage in FLOW_STAGES:
        files = find_files(path, VIDEO_SUFFIXES if key == "data.path" else IMAGE_SUFFIXES)
        return compute_fingerprint([(file.relative_to(path).as_posix(), file.stat().st_size) for file in files])

    prepared_directory = PreparedDirectory(path)
    if not prepared_directory.index_file.exists():
        return None
    preprocess_config, _ = prepared_directory.read_settings()
    return compute_fingerprint([asdict(preprocess_config), read_json(prepared_directory.index_file)])


def compute_model_digest(name: str) -> str | None:
    """Return a digest of the model that `init` or `base` names, or None if it is on the Hugging Face Hub."""
    path = Path(name).expanduser()
    if not path.exists():
        path = BUILT_IN_MODELS.get(name) or Path(MODELS[name].weights if name in MODELS else name)
    return compute_file_digest(path)
