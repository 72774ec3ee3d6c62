"""Loads the authors' released checkpoints. The architecture is detected from the tensors' names and shapes."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.baselines.base import BaselineNetwork
from framer.utils.networks import check_finite_weights
from framer.utils.pickles import load_pickle

STATE_DICT_KEYS = ("state_dict", "model")  # where training scripts store the weights, next to the optimizer state
# An optimizer's learning rate can be a NumPy scalar, pickled by NumPy 1 or 2.
NUMPY_SCALAR_GLOBALS = [
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    np.dtypes.Float64DType,
]
WRAPPER_PREFIX_PATTERN = re.compile(r"^((module|flownet)\.)+")  # of DistributedDataParallel, and of RIFE's `Model`
MIN_REPORTED_SIMILARITY = 0.5  # the Jaccard index of the tensors above which an error names the closest architecture


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """Read the tensors of a safetensors file or a torch pickle, without executing code from it."""
    if file.suffix.lower() == ".safetensors":
        return load_file(file)
    try:
        with torch.serialization.safe_globals(NUMPY_SCALAR_GLOBALS):  # type: ignore[arg-type]
            content = load_pickle(file)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "the pickle is corrupt or has objects that could execute code; expected only tensors and numbers"
        ) from error
    except Exception as error:  # a corrupt pickle can raise any exception
        raise ValueError("the file is corrupt or has another format; expected a PyTorch checkpoint") from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in STATE_DICT_KEYS if key in content), content)
    if not isinstance(content, Mapping) or not all(isinstance(tensor, Tensor) for tensor in content.values()):
        raise ValueError("the checkpoint has no state dict; expected a mapping from names to tensors")
    return {str(name): tensor for name, tensor in content.items()}


def load_baseline_network(state_dict: Mapping[str, Tensor]) -> BaselineNetwork:
    """Detect the architecture that has exactly the tensors of a released `state_dict`, and load them into it."""
    mismatches = []
    for name, network_class in BASELINE_NETWORKS.items():
        converted = convert_state_dict(state_dict, network_class)
        actual = _get_tensor_shapes(converted)
        for uses_reference in (False, True) if network_class.supports_reference else (False,):
            with torch.device("meta"):
                network = network_class(uses_reference, **network_class.detect_channels(converted))
            expected = _get_tensor_shapes(network.state_dict())
            if actual == expected:
                weights = {key: tensor.float() for key, tensor in converted.items()}
                check_finite_weights(weights)
                network.load_state_dict(weights, assign=True)
                return network
            similarity = len(expected & actual) / len(expected | actual)
            mismatch_count = len({key for key, _ in expected ^ actual})
            mismatches.append((similarity, name, mismatch_count))
    similarity, name, mismatch_count = max(mismatches)
    if similarity > MIN_REPORTED_SIMILARITY:
        raise ValueError(
            f"the closest architecture is {name}, but {mismatch_count} tensors are missing, unexpected or of the "
            "wrong shape"
        )
    raise ValueError(f"unknown architecture; expected the tensors of one of {', '.join(BASELINE_NETWORKS)}")


def convert_state_dict(state_dict: Mapping[str, Tensor], network_class: type[BaselineNetwork]) -> dict[str, Tensor]:
    """Rename released tensors by the `key_mapping` of `network_class`, and drop its `ignored_keys`."""
    key_mapping = network_class.key_mapping
    alternatives = "|".join(rf"\b{re.escape(key)}\b" for key in key_mapping)
    pattern = re.compile(alternatives or "(?!)")  # an empty mapping matches nothing
    return {
        pattern.sub(lambda match: key_mapping[match[0]], WRAPPER_PREFIX_PATTERN.sub("", name)): tensor
        for name, tensor in state_dict.items()
        if set(name.split(".")).isdisjoint(network_class.ignored_keys)
    }


def _get_tensor_shapes(state_dict: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in state_dict.items()}
