"""Finding and loading checkpoints, in a directory or on the Hugging Face Hub. Only safetensors weights are read."""

import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLTemporalDecoder, EulerDiscreteScheduler
from safetensors import SafetensorError, safe_open
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from framer.diffusion.lora import LORA_WEIGHTS_FILE, LoraWeights
from framer.diffusion.repository import METADATA_FILE, METADATA_VERSION, ModelRepository
from framer.diffusion.settings import (
    BASE_MODEL_ID,
    RELEASED_MODEL_ID,
    TRAINED_FRAME_COUNT,
    TRAINED_SIZE,
)
from framer.diffusion.svd.controlnet import TrajectoryControlNet
from framer.diffusion.svd.unet import FramerUNet
from framer.utils.errors import FramerError, format_error
from framer.utils.files import write_json
from framer.utils.networks import NETWORK_CREATION_LOCK, check_finite_weights

SCHEDULER_FILE = "scheduler/scheduler_config.json"
TURBO_DIRECTORY = "turbo"  # holds the checkpoint's distilled adapter, if it has one

# For each network, its class and the stem of its weights file.
NETWORKS: dict[str, tuple[Any, str]] = {
    "unet": (FramerUNet, "diffusion_pytorch_model"),
    "controlnet": (TrajectoryControlNet, "diffusion_pytorch_model"),
    "vae": (AutoencoderKLTemporalDecoder, "diffusion_pytorch_model"),
    "image_encoder": (CLIPVisionModelWithProjection, "model"),
}
# The single-file layout: the released weights in half precision, without config files.
SINGLE_FILES = {"unet": "Framer_unet_fp16.safetensors", "controlnet": "Framer_controlnet_fp16.safetensors"}


class NetworkFiles(NamedTuple):
    """The local files of one network."""

    weights: Path
    config: Path | None  # None in the single-file layout, which uses the class's defaults

    def read_config(self) -> dict[str, Any]:
        if self.config is None:
            return {}
        with _wrap_load_errors(self.config):
            return dict(json.loads(self.config.read_bytes()))


def resolve_base(
    checkpoint: ModelRepository, base: str | os.PathLike[str] | None, option: str = "--base"
) -> ModelRepository:
    """Return the source of the VAE, image encoder and scheduler: `base`, else `checkpoint` if it has them, else SVD."""
    if base is None and checkpoint.name != RELEASED_MODEL_ID and checkpoint.find_file(SCHEDULER_FILE):
        return checkpoint
    return ModelRepository(base or BASE_MODEL_ID, option)


def load_components(
    checkpoint: str | os.PathLike[str],
    base: str | os.PathLike[str] | None,
    dtype: torch.dtype,
    device: torch.device | str,
    defer_image_encoder: bool = False,
) -> dict[str, Any]:
    """Return the keyword arguments of `FramerPipeline`.

    With `defer_image_encoder`, the value of "image_encoder" is its `NetworkFiles` instead of the network.
    """
    repository = ModelRepository(checkpoint, "--model")
    base_repository = resolve_base(repository, base)
    # Loaded first, so that a gated base repository fails before 9 GB of weights are downloaded.
    scheduler = load_scheduler(base_repository)
    sources = {"unet": repository, "controlnet": repository, "vae": base_repository, "image_encoder": base_repository}
    network_files = {name: find_network_files(source, name, dtype) for name, source in sources.items()}
    components: dict[str, Any] = {"scheduler": scheduler}
    for name, files in network_files.items():
        is_deferred = defer_image_encoder and name == "image_encoder"
        components[name] = files if is_deferred else load_network(name, files, dtype, device)
    return components | _read_model_metadata(repository)


def load_turbo_lora(checkpoint: str | os.PathLike[str]) -> LoraWeights | None:
    """Return the distilled adapter of a local `checkpoint`, or None if it has none."""
    repository = ModelRepository(checkpoint, "--model")
    file = repository.find_file(f"{TURBO_DIRECTORY}/{LORA_WEIGHTS_FILE}") if repository.is_local else None
    return None if file is None else LoraWeights.read(file)


def load_scheduler(source: ModelRepository) -> EulerDiscreteScheduler:
    """Load the scheduler, which defines the noise levels of the paper's sampler."""
    file = source.require_file(SCHEDULER_FILE)
    with _wrap_load_errors(file):
        return EulerDiscreteScheduler.from_config(json.loads(file.read_bytes()))


def write_model_metadata(directory: Path, size: Sequence[int], frame_count: int) -> None:
    """Record the (width, height) and the frame count that the checkpoint in `directory` was trained on."""
    metadata = {"version": METADATA_VERSION, "trained_size": size, "trained_frames": frame_count}
    write_json(directory / METADATA_FILE, metadata)


def _read_model_metadata(source: ModelRepository) -> dict[str, Any]:
    file = source.find_file(METADATA_FILE) if source.name != RELEASED_MODEL_ID else None
    if file is None:
        return {}
    with _wrap_load_errors(file):
        metadata = dict(json.loads(file.read_bytes()))
        if metadata.get("version") != METADATA_VERSION:
            raise ValueError(f"version must be {METADATA_VERSION}, not {metadata.get('version')!r}")
        width, height = map(int, metadata.get("trained_size", TRAINED_SIZE))
        frame_count = int(metadata.get("trained_frames", TRAINED_FRAME_COUNT))
        return {"trained_size": (width, height), "trained_frames": frame_count}


def list_weight_files(name: str, dtype: torch.dtype) -> list[str]:
    """Return the candidate weights files of the network `name`, in order of preference.

    In half precision the fp16 variant comes first, which halves the download.
    """
    stem = f"{name}/{NETWORKS[name][1]}"
    variants = [f"{stem}.safetensors", f"{stem}.fp16.safetensors"]
    if dtype != torch.float32:
        variants.reverse()
    return [*variants, SINGLE_FILES[name]] if name in SINGLE_FILES else variants


def find_network_files(source: ModelRepository, name: str, dtype: torch.dtype) -> NetworkFiles:
    """Locate the files of the network `name`, and download them if necessary."""
    weights = source.require_file(*list_weight_files(name, dtype))
    config = None if weights.name in SINGLE_FILES.values() else source.require_file(f"{name}/config.json")
    return NetworkFiles(weights, config)


def load_network(
    name: str, files: NetworkFiles, dtype: torch.dtype, device: torch.device | str, network_class: Any = None
) -> Any:
    """Load the network `name`, frozen and in evaluation mode. `network_class` overrides its class in `NETWORKS`.

    Loading is strict: the file must hold exactly the network's tensors, so none keeps a random initial value.
    """
    config = files.read_config()
    with _wrap_load_errors(files.config or files.weights), NETWORK_CREATION_LOCK, init_empty_weights():
        network = build_network(network_class or NETWORKS[name][0], config)
    # "pread" avoids a memory map, which would double the resident memory while the tensors are converted.
    with _wrap_load_errors(files.weights), safe_open(files.weights, framework="pt", backend="pread") as file:
        expected_shapes = {key: list(tensor.shape) for key, tensor in network.state_dict().items()}
        stored_shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (not a dict)
        # Older CLIP files also store buffers that are now non-persistent.
        non_persistent_keys = dict(network.named_buffers()).keys() - expected_shapes.keys()
        compared_keys = (expected_shapes | stored_shapes).keys() - non_persistent_keys
        mismatched_keys = sorted(key for key in compared_keys if expected_shapes.get(key) != stored_shapes.get(key))
        if mismatched_keys:
            raise ValueError(
                f"the weights are not Framer's {name}: {len(mismatched_keys)} tensors differ in name or shape, "
                f"such as {mismatched_keys[0]}"
            )
        state_dict = {key: file.get_tensor(key).to(device, dtype) for key in expected_shapes}
        check_finite_weights(state_dict)
        with NETWORK_CREATION_LOCK:
            network.load_state_dict(state_dict, assign=True)
    return network.to(device).eval().requires_grad_(False)


def build_network(network_class: Any, config: Mapping[str, Any]) -> Any:
    """Instantiate `network_class`. Keys of `config` that it does not take are ignored: the released files have some."""
    if network_class is CLIPVisionModelWithProjection:
        return network_class(CLIPVisionConfig(**config))
    parameters = inspect.signature(network_class.__init__).parameters
    return network_class(**{key: value for key, value in config.items() if key in parameters})


@contextmanager
def _wrap_load_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise FramerError(f"cannot load {file}: {format_error(error)}") from error
