"""Checkpoints: the trained parameters and their optimizer state, in one safetensors file per step.

The tensors are not sharded, so a run can resume on any number of devices. A tensor's key is "weight/NAME" for the
parameter NAME, "ema/NAME" for its moving average, and "STATE/NAME" for its optimizer state, such as "exp_avg/NAME".
"""

import hashlib
import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from framer.migrations.flow_weights import migrate_state_dict, migrate_tensor_name
from framer.training.config import TrainConfig
from framer.training.ema import ExponentialMovingAverage
from framer.training.run_signature import get_run_signature
from framer.utils.errors import FramerError, format_error
from framer.utils.files import remove_temp_files, write_atomically
from framer.utils.safetensors_io import read_metadata

FORMAT_VERSION = 1
CHECKPOINT_NAME_PATTERN = re.compile(r"step-(\d+)\.safetensors")
RESTART_HINT = "change output_dir, or pass --overwrite to restart"


@dataclass
class TrainState:
    """The progress of a run. The field names are stored in checkpoints."""

    step: int = 0  # the number of completed steps
    samples: int = 0  # the number of consumed samples, over all processes


class CheckpointManager:
    """Saves and restores a run, and keeps the weights with the lowest validation loss in `best.safetensors`.

    Every process must call the methods that save and load, because gathering sharded tensors is a collective
    operation. Only the main process writes files.

    Attributes:
        run_metadata: What every checkpoint stores about its run, in addition to the progress.
        run_id: Identifies the run to a tracker. It is kept on resume, and a restart gets a new one.
    """

    def __init__(
        self,
        config: TrainConfig,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        ema: ExponentialMovingAverage | None,
        accelerator: Accelerator,
        export_metadata: Mapping[str, Any],
    ) -> None:
        self.config = config
        self.optimizer = optimizer
        self.ema = ema
        self.scaler = accelerator.scaler
        self.is_main_process = accelerator.is_main_process
        self.directory = Path(config.output_dir, "checkpoints")
        self.best_path = self.directory / "best.safetensors"
        self.run_signature = get_run_signature(config)
        self.run_metadata = {"version": FORMAT_VERSION, "work": self.run_signature, **export_metadata}
        self.run_id = secrets.token_hex(8)
        self.parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}

    def is_milestone(self, step: int) -> bool:
        """Return whether the checkpoint of `step` is never deleted."""
        return self.config.keep_every > 0 and step % self.config.keep_every == 0

    def save(self, state: TrainState) -> None:
        """Write the checkpoint of `state.step`. Keep the latest `config.keep_checkpoints`, and the milestones."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            tensors[f"weight/{name}"] = parameter
            if self.ema is not None:
                tensors[f"ema/{name}"] = self.ema.weights[name]
            for state_name, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"{state_name}/{name}"] = tensor
        tensors = self._gather_to_main_process(tensors)
        if not self.is_main_process:
            return

        metadata = self.run_metadata | {
            "progress": asdict(state),
            "run_id": self.run_id,
            "milestone": self.is_milestone(state.step),  # stored, so that a resume without `keep_every` deletes none
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
        }
        _write_checkpoint(self.directory / f"step-{state.step:08d}.safetensors", tensors, metadata)
        if not self.config.validation.every:
            self.best_path.unlink(missing_ok=True)  # stale: the new steps were not compared with it
        for old_path in list_checkpoints(self.directory)[: -self.config.keep_checkpoints]:
            if not _is_stored_milestone(old_path):
                old_path.unlink()
        remove_temp_files(self.directory)  # left by a killed run

    def save_if_best(self, step: int, validation_loss: float) -> None:
        """Save the weights as `best.safetensors` if `validation_loss` is the lowest so far."""
        weights = self._gather_to_main_process(self.parameters)
        if self.is_main_process and validation_loss < self._read_best_loss():
            metadata = {"step": step, "score": validation_loss, "clips": self.config.validation.clips}
            _write_checkpoint(self.best_path, weights, self.run_metadata | metadata)

    def load_latest(self) -> TrainState:
        """Restore the latest checkpoint, if there is one. Call `check_can_resume` first."""
        checkpoint_paths = list_checkpoints(self.directory)
        if not checkpoint_paths:
            if self.is_main_process:
                self.best_path.unlink(missing_ok=True)
            return TrainState()

        path = checkpoint_paths[-1]
        with handle_resume_errors(path), safe_open(path, framework="pt") as file:
            for key in sorted(file.keys()):
                self._restore_tensor(migrate_tensor_name(key), file.get_tensor(key))
            metadata = read_checkpoint_metadata(path)
            if self.scaler is not None and metadata.get("scaler"):
                self.scaler.load_state_dict(metadata["scaler"])
            # Earlier releases derived the ID from the output directory.
            directory_digest = hashlib.sha256(bytes(self.directory.parent.resolve())).hexdigest()[:16]
            self.run_id = metadata.get("run_id", directory_digest)
            return TrainState(**metadata["progress"])

    def find_final_checkpoint(self) -> Path:
        """Return `best.safetensors` if validation has selected a step, or else the latest checkpoint."""
        return self.best_path if self._read_best_loss() < math.inf else list_checkpoints(self.directory)[-1]

    def _read_best_loss(self) -> float:
        """Read the loss of `best.safetensors`. It is infinite if that is missing or not comparable with later steps."""
        try:
            metadata = read_checkpoint_metadata(self.best_path)
        except (OSError, SafetensorError):
            return math.inf
        validation = self.config.validation
        has_same_clips = metadata.get("clips", validation.clips) == validation.clips
        return metadata["score"] if validation.every and has_same_clips else math.inf

    @torch.no_grad()
    def _restore_tensor(self, key: str, tensor: Tensor) -> None:
        state_name, parameter_name = key.split("/", 1)
        parameter = self.parameters[parameter_name]
        tensor = tensor.to(parameter.device, copy=True)
        if state_name != "step":  # the step count is a scalar; all others have the parameter's shape
            if isinstance(parameter, DTensor):
                tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
            else:  # fused AdamW requires the parameter's memory format
                tensor = torch.empty_like(parameter).copy_(tensor)
        if state_name == "weight":
            parameter.copy_(tensor)
        elif state_name == "ema" and self.ema is not None:
            self.ema.weights[parameter_name].copy_(tensor)
        else:
            self.optimizer.state[parameter][state_name] = tensor

    def _gather_to_main_process(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return unsharded CPU tensors on the main process, and an empty dictionary on the others."""
        gathered = {}
        for key, tensor in tensors.items():
            full_tensor = gather_full_tensor(tensor)
            if self.is_main_process:
                gathered[key] = full_tensor.detach().cpu().contiguous()
        return gathered


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """All-gather `tensor` if FSDP has sharded it. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def list_checkpoints(checkpoint_directory: Path) -> list[Path]:
    """Return the paths of the checkpoints in ascending order of step, without `best.safetensors`."""
    steps = {}
    for path in checkpoint_directory.glob("*"):
        if match := CHECKPOINT_NAME_PATTERN.fullmatch(path.name):
            steps[path] = int(match[1])
    return sorted(steps, key=lambda path: (steps[path], path))


def delete_checkpoints(checkpoint_directory: Path) -> None:
    """Delete the files that `list_checkpoints` returns."""
    for path in list_checkpoints(checkpoint_directory):
        path.unlink()


def read_checkpoint_metadata(path: Path) -> dict[str, Any]:
    """Read the JSON metadata of a checkpoint, without loading its tensors."""
    return json.loads(read_metadata(path)["framer"])


def load_model_weights(path: Path) -> dict[str, Tensor]:
    """Return the parameters to export from a checkpoint, by name: their moving averages if it has them."""
    with safe_open(path, framework="pt") as file:
        keys = list(file.keys())
        prefixes = {key[: key.find("/") + 1] for key in keys}  # the keys of best.safetensors have none
        prefix = next((prefix for prefix in ("ema/", "weight/") if prefix in prefixes), "")
        weights = {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
    return migrate_state_dict(weights)


def _is_stored_milestone(path: Path) -> bool:
    with suppress(OSError, SafetensorError, ValueError, KeyError):
        return bool(read_checkpoint_metadata(path)["milestone"])
    return False


def _write_checkpoint(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    with write_atomically(path) as temp_path:
        save_file(tensors, temp_path, metadata={"framer": json.dumps(metadata)})


@contextmanager
def handle_resume_errors(path: Path) -> Iterator[None]:
    """Convert the errors of a corrupt or incompatible checkpoint at `path` to `FramerError`."""
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise FramerError(f"cannot resume from {path}: {format_error(error)}; {RESTART_HINT}") from error
