"""Checks and synchronization that the loaders of all neural networks share."""

import threading
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from framer.utils.errors import FramerError

# Hold this while creating a network or assigning its parameters. accelerate's `init_empty_weights` patches
# `nn.Module` for the whole process, so a network that another thread creates meanwhile would have no weights.
NETWORK_CREATION_LOCK = threading.RLock()


def check_finite_weights(state_dict: Mapping[str, Tensor]) -> None:
    """Raise a `ValueError` if a tensor contains NaN or infinity, as those of a diverged training run do."""
    names = [name for name, tensor in state_dict.items() if not _is_finite(tensor)]
    if names:
        raise ValueError(f"{len(names)} of its tensors have non-finite values (NaN or infinity), such as {names[0]}")


def check_finite_outputs(outputs: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Raise a `FramerError` if a flow network that ran in `dtype` overflowed, which would give a blank frame."""
    if not all(map(_is_finite, outputs)):
        hint = "use --dtype float32" if dtype == torch.float16 else "its checkpoint is probably corrupt"
        raise FramerError(f"the flow network produced non-finite values in {dtype}: {hint}")


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.is_meta:
        return True
    if tensor.itemsize == 1:  # float8 has no reductions
        tensor = tensor.float()
    # The extrema propagate NaN. Unlike `isfinite` of the whole tensor, they take one pass and allocate nothing.
    return bool(torch.stack(tensor.aminmax()).isfinite().all())
