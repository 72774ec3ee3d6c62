"""Loading the diffusers checkpoint of a video pipeline without its text encoder, and loading its LoRA adapters."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from framer.diffusion.repository import METADATA_FILE, METADATA_VERSION, PIPELINE_INDEX_FILE, ModelRepository
from framer.utils.errors import FramerError, check_number, format_error
from framer.utils.networks import NETWORK_CREATION_LOCK, check_finite_weights

NETWORK_NAMES = ("transformer", "transformer_2", "image_encoder", "vae")
CONFIG_FILES = {"scheduler": "scheduler_config.json", "image_processor": "preprocessor_config.json"}
LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
TRAJECTORY_LORA_METADATA = {"framer_control": "trajectories"}  # marks an adapter that was trained on heatmaps
LORA_NAME = "framer"


@contextmanager
def handle_load_errors(source: object) -> Iterator[None]:
    """Convert the errors that diffusers and transformers raise for malformed files to a FramerError."""
    try:
        yield
    except (FramerError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError, SafetensorError) as error:
        raise FramerError(f"cannot load {source}: {format_error(error)}") from error


def get_component_classes(repository: ModelRepository) -> dict[str, Any]:
    """Return the class of each network and config that the checkpoint has. No other library's code is imported."""
    index = repository.read_config(PIPELINE_INDEX_FILE)
    classes = {}
    for name in (*NETWORK_NAMES, *CONFIG_FILES):
        with handle_load_errors(f"the {name} of {repository.name}"):
            library, class_name = index.get(name) or (None, None)
            if library is not None:
                classes[name] = getattr(LIBRARIES[library], str(class_name))
    return classes


def estimate_network_bytes(repository: ModelRepository, dtype: torch.dtype) -> list[int]:
    """Return the size in memory of each network's weights. Only the configs are downloaded."""
    sizes = []
    for name, network_class in get_component_classes(repository).items():
        if name in NETWORK_NAMES:
            config = repository.read_config(f"{name}/config.json")
            with handle_load_errors(f"the {name} of {repository.name}"), NETWORK_CREATION_LOCK, init_empty_weights():
                if name == "image_encoder":
                    network = network_class(network_class.config_class(**config))
                else:
                    network = network_class.from_config(config)
            sizes.append(network.num_parameters() * _get_network_dtype(name, dtype).itemsize)
    return sizes


def load_components(repository: ModelRepository, dtype: torch.dtype) -> dict[str, Any]:
    """Return the pipeline's arguments, on the CPU. The tokenizer and the text encoder are None."""
    index = repository.read_config(PIPELINE_INDEX_FILE)
    components = {key: value for key, value in index.items() if key in ("boundary_ratio", "expand_timesteps")}
    for name, component_class in get_component_classes(repository).items():
        directory = repository.require_file(f"{name}/{CONFIG_FILES.get(name, 'config.json')}").parent
        with handle_load_errors(directory):
            if name in CONFIG_FILES:
                components[name] = component_class.from_pretrained(directory)
                continue
            repository.fetch_weights(name)
            with NETWORK_CREATION_LOCK:
                network, report = component_class.from_pretrained(
                    directory,
                    torch_dtype=_get_network_dtype(name, dtype),
                    use_safetensors=True,
                    output_loading_info=True,
                )
            if report["missing_keys"]:
                raise ValueError(f"its weights lack the tensor {min(report['missing_keys'])}")
            check_finite_weights(network.state_dict())
            components[name] = network.requires_grad_(False)
    return components | {"tokenizer": None, "text_encoder": None}


def _get_network_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """The encoders stay in float32, as the model cards recommend."""
    return dtype if name.startswith("transformer") else torch.float32


def read_model_metadata(repository: ModelRepository) -> dict[str, Any]:
    """Return the attributes of the base model that `framer train` recorded. A released checkpoint has none."""
    if repository.find_file(METADATA_FILE) is None:
        return {}
    metadata = repository.read_config(METADATA_FILE)
    with handle_load_errors(f"{METADATA_FILE} of {repository.name}"):
        if metadata.get("version") != METADATA_VERSION:
            raise ValueError(f"version must be {METADATA_VERSION}, not {metadata.get('version')!r}")
        width, height = metadata["trained_size"]
        numbers = {name: metadata[name] for name in ("trained_frames", "prompt_tokens") if name in metadata}
        for name, value in (numbers | {"width": width, "height": height}).items():
            check_number(f"{name} in {METADATA_FILE}", value, 2, 8192, integer=True)
    return numbers | {"trained_size": (width, height), "follows_heatmaps": bool(metadata.get("follows_heatmaps"))}


def find_lora_file(path: str | os.PathLike[str]) -> Path:
    """Return the safetensors file `path`, or the only one in the directory `path`."""
    path = Path(path).expanduser()
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(files) != 1 or files[0].suffix != ".safetensors":
        raise FramerError(f"lora must be a .safetensors file, or a directory with exactly one, not {path}")
    return files[0]


def is_trajectory_lora(path: str | os.PathLike[str]) -> bool:
    """Return whether `framer train wan-lora` wrote the adapter at `path`."""
    file_path = find_lora_file(path)
    with handle_load_errors(file_path), safe_open(file_path, framework="pt") as file:
        return TRAJECTORY_LORA_METADATA.items() <= (file.metadata() or {}).items()


@contextmanager
def apply_lora(pipeline: Any, path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Load the adapter at `path`, in any format that diffusers reads, and unload it on exit."""
    if path is None:
        yield
        return
    file = find_lora_file(path)
    try:
        with handle_load_errors(file), NETWORK_CREATION_LOCK:
            check_finite_weights(load_file(file))
            pipeline.load_lora_weights(str(file.parent), LORA_NAME, weight_name=file.name, use_safetensors=True)
            if not any(LORA_NAME in names for names in pipeline.get_list_adapters().values()):
                raise ValueError(f"it has no weights for the transformer of {type(pipeline).__name__}")
        yield
    finally:
        pipeline.unload_lora_weights()
