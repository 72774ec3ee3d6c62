"""The format of `flow.safetensors`: a network's weights, with its architecture as JSON metadata.

Version 1 is a `RefinementUNet`. Versions 2 and 3 are a backbone; version 2 has the tensor names that
`framer.migrations.flow_weights` maps.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from framer.utils.errors import FramerError, format_error
from framer.utils.networks import NETWORK_CREATION_LOCK, check_finite_weights
from framer.utils.safetensors_io import read_metadata

REFINER_FORMAT_VERSION = 1
FORMAT_VERSION = 3


@contextmanager
def handle_load_errors(file: Path) -> Iterator[None]:
    """Report errors in loading `file` as a `FramerError`, and preserve torch's random state."""
    try:
        with NETWORK_CREATION_LOCK, torch.random.fork_rng([]):  # constructing a network draws its initial weights
            yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise FramerError(f"cannot load {file}: {format_error(error)}") from error


def load_weights(network: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Copy `state_dict` into `network`. Raise `ValueError` if a weight is not finite."""
    check_finite_weights(state_dict)
    network.load_state_dict(state_dict)


def read_network_metadata(file: Path) -> dict[str, Any]:
    """Return the `metadata` that `save_network` wrote. Raise `ValueError` if its format version is too new."""
    metadata = json.loads(read_metadata(file)["framer"])
    if metadata["version"] > FORMAT_VERSION:
        raise ValueError(f"its format version is {metadata['version']}; expected at most {FORMAT_VERSION}")
    return metadata


def save_network(network: nn.Module, file: Path, metadata: dict[str, Any], dtype: torch.dtype = torch.float32) -> None:
    """Write the state dict of `network` in `dtype`. `metadata` must have the key "version"."""
    file.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in network.state_dict().items()}
    save_file(tensors, file, metadata={"framer": json.dumps(metadata)})
