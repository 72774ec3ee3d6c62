"""Using a checkpoint of a run as a model.

A checkpoint holds only the trained parameters. It is therefore exported once, as the final weights of a run are.
"""

import logging
import os
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import DistributedType
from filelock import FileLock
from omegaconf import OmegaConf
from platformdirs import user_cache_path

from framer.data.clip_dataset import ClipDataset, Sample
from framer.flow.storage import handle_load_errors
from framer.interpolators.training_runs import ExportedModel, is_training_output
from framer.migrations.training_runs import CONFIG_NAME
from framer.training.architecture import get_flow_architecture
from framer.training.checkpoints import list_checkpoints, load_model_weights, read_checkpoint_metadata
from framer.training.config import TrainConfig, load_config
from framer.training.resume import migrate_model_names
from framer.training.run_signature import FLOW_STAGES, compute_model_digest
from framer.training.stages import make_dataset, make_objective
from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_atomically, write_json
from framer.utils.fingerprints import compute_file_digest

logger = logging.getLogger(__name__)

MODEL_SOURCE_FILE = ".framer.model-source"  # in a run's directory: the digest of the checkpoint that model/ equals
DATA_DEPENDENT_STAGES = ("autoencoder", "wan-autoencoder", "wan-lora")  # their export uses the real dataset
# The attributes of `Accelerator` that an objective's constructor reads. A real one would set process-wide state.
CPU_ACCELERATOR: Any = SimpleNamespace(device=torch.device("cpu"), distributed_type=DistributedType.NO)


class ClipFormat(ClipDataset):
    """The size and the frame count of a run's clips, so that an export does not need its data."""

    def __init__(self, config: TrainConfig, width: int, height: int, frame_count: int) -> None:
        self.config = config
        self.size = (width, height)
        self.frame_count = frame_count

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        raise IndexError("ClipFormat has no samples")


def make_export_metadata(config: TrainConfig, dataset: ClipDataset, network: Any) -> dict[str, Any]:
    """Return the JSON values that a checkpoint must store for `export_checkpoint`."""
    return {
        "config": asdict(config),
        "working_directory": str(Path.cwd()),
        "clip_format": [*dataset.size, dataset.frame_count],
        "architecture": get_flow_architecture(config, network) or {},
    }


def export_checkpoint(path: Path) -> ExportedModel:
    """Return the model of a checkpoint file, or of the latest checkpoint of a run's directory."""
    if path.is_dir():
        checkpoint_paths = list_checkpoints(path) or list_checkpoints(path / "checkpoints")
        if not checkpoint_paths and not (path / "model").is_dir():
            raise FramerError(f"the run in {path} has no checkpoint yet")
        if not checkpoint_paths:
            return _describe_export(load_config(path / CONFIG_NAME), path / "model")
        path = checkpoint_paths[-1]
    path = path.resolve()
    run_directory = path.parents[1] if path.parent.name == "checkpoints" else None
    with handle_load_errors(path):
        metadata = read_checkpoint_metadata(path)
        config = _read_run_config(metadata, run_directory)
    digest = compute_file_digest(path)

    parent_directory = user_cache_path("framer") / "exports"
    if run_directory is not None:
        with suppress(FramerError):
            if read_json(run_directory / MODEL_SOURCE_FILE) == digest and (run_directory / "model").is_dir():
                return _describe_export(config, run_directory / "model")
        if os.access(run_directory, os.W_OK):
            parent_directory = run_directory / "exports"
    directory = parent_directory / f"{path.stem}-{digest}"
    with handle_load_errors(path):
        parent_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(parent_directory / ".lock"):  # the processes of a distributed job all get here
        if not directory.is_dir():
            logger.info("exporting %s to %s", path, directory)
            _write_model(config, metadata, path, directory)
    return _describe_export(config, directory)


def record_model_source(output_directory: Path, checkpoint_path: Path | None) -> None:
    """Record which checkpoint a run's finished model equals, so that it is not exported a second time."""
    write_json(output_directory / MODEL_SOURCE_FILE, checkpoint_path and compute_file_digest(checkpoint_path))


def resolve_initial_checkpoints(config: TrainConfig) -> TrainConfig:
    """Return `config` with a checkpoint or a run's directory in `init` or `base` replaced by its exported model."""
    for key in ("init", "base"):
        value = getattr(config, key)
        if value is None or not is_training_output(value):
            continue
        path = Path(value).expanduser().resolve()
        if Path(config.output_dir).resolve() in (path, path.parent, path.parent.parent):
            raise FramerError(f"output_dir={config.output_dir} would overwrite {key}={value}: change output_dir")
        exported = export_checkpoint(path)
        if exported.lora is not None:
            raise FramerError(
                f"{key}={value} is a LoRA adapter for {exported.model}, not a model: to train it further, resume its "
                "run with more steps"
            )
        changes: dict[str, Any] = {key: exported.model}
        config = replace(config, **changes)
    return config


def _describe_export(config: TrainConfig, directory: Path) -> ExportedModel:
    if config.stage in ("lora", "distill", "wan-lora") and config.init is not None:
        _check_model_exists(config.init)
        return ExportedModel(config.init, config.base, lora=str(directory))
    return ExportedModel(str(directory))


def _check_model_exists(name: str) -> None:
    if Path(name).is_absolute() and not Path(name).exists():
        raise FramerError(f"the adapter's run started from init={name}, which no longer exists")


def _read_run_config(metadata: dict[str, Any], run_directory: Path | None) -> TrainConfig:
    """Return the config of a checkpoint's run, with paths that are valid in the current working directory."""
    if "config" not in metadata:  # earlier releases stored it only in the run's directory
        if run_directory is None:
            raise ValueError(f"a checkpoint of an earlier release must stay in its run, which has the {CONFIG_NAME}")
        return migrate_model_names(load_config(run_directory / CONFIG_NAME), metadata.get("work") or {})

    config: Any = OmegaConf.to_object(OmegaConf.merge(TrainConfig, metadata["config"]))
    for section, key in ((config, "init"), (config, "base"), (config.data, "path"), (config.data, "videos")):
        value = getattr(section, key)
        if value and (original_path := Path(metadata["working_directory"], value)).exists():
            setattr(section, key, str(original_path))
    return config


def _write_model(config: TrainConfig, metadata: dict[str, Any], checkpoint_path: Path, directory: Path) -> None:
    config = replace(config, output_dir=str(directory.parent), flow=replace(config.flow, sharpness=0))  # without VGG
    if config.stage in FLOW_STAGES:  # every parameter is trained, so `init` supplied only the architecture
        if "architecture" in metadata:
            config = replace(config, init=None, architecture=metadata["architecture"])
    else:
        for key, stored_digest in metadata.get("work", {}).get("contents", {}).items():
            if key in ("init", "base") and compute_model_digest(getattr(config, key)) != stored_digest:
                raise FramerError(
                    f"{checkpoint_path} needs the frozen weights of {key}={getattr(config, key)}, which has changed "
                    "or moved since the run started"
                )

    if config.stage in FLOW_STAGES:
        dataset: ClipDataset = ClipFormat(config, config.flow.crop, config.flow.crop, 3)
    elif "clip_format" in metadata and config.stage not in DATA_DEPENDENT_STAGES:
        dataset = ClipFormat(config, *metadata["clip_format"])
    else:
        dataset = make_dataset(replace(config, validation=replace(config.validation, every=0)), CPU_ACCELERATOR.device)
    with closing(dataset), write_atomically(directory) as temp_directory, handle_load_errors(checkpoint_path):
        torch.default_generator.manual_seed(config.seed)  # for the networks that the export initializes randomly
        objective = make_objective(config, dataset, CPU_ACCELERATOR)
        weights = load_model_weights(checkpoint_path)
        expected_names = {name for name, weight in objective.network.named_parameters() if weight.requires_grad}
        if weights.keys() != expected_names:
            raise ValueError(f"its parameters are not those of stage={config.stage} with init={config.init}")
        objective.export_model(weights, temp_directory)
