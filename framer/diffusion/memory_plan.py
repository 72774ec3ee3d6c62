"""The choice of CPU offload and VAE tiling for a diffusers video pipeline, from its configs alone."""

from typing import Literal, NamedTuple

import psutil
import torch

from framer.utils.devices import get_memory_info
from framer.utils.errors import FramerError

# Estimates from the tensor shapes of Wan 2.1, with a safety margin. They have not been calibrated on a GPU.
ACTIVATION_BYTES = 3e9  # of the transformer at 832x480x81, or of the VAE on one tile
VAE_BYTES_PER_PIXEL = 24e3  # the causal VAE holds a few frames at a time, so the frame count hardly matters


class MemoryPlan(NamedTuple):
    """How a pipeline uses memory.

    Attributes:
        offload: "model" keeps one network on the GPU at a time, and "sequential" one layer.
        max_untiled_area: The VAE processes larger frames, in pixels, in overlapping tiles.
    """

    offload: Literal["none", "model", "sequential"]
    max_untiled_area: float


def plan_memory(network_bytes: list[int], device_bytes: float | None, host_bytes: float) -> MemoryPlan:
    """Return the fastest plan that fits.

    Args:
        network_bytes: The size of each network's weights. The text encoder is streamed, so it does not count.
        device_bytes: The GPU's free memory, or None if the device shares the host's memory.
        host_bytes: The host's memory.

    Raises:
        FramerError: No plan fits.
    """
    total_bytes = sum(network_bytes)
    available_bytes = host_bytes if device_bytes is None else device_bytes
    if total_bytes + ACTIVATION_BYTES <= available_bytes:
        return MemoryPlan("none", (available_bytes - total_bytes) / VAE_BYTES_PER_PIXEL)
    if total_bytes > host_bytes:
        raise FramerError(
            f"the model's weights need {total_bytes / 1e9:.1f} GB, but the host has {host_bytes / 1e9:.1f} GB: "
            "use --dtype bfloat16, a smaller checkpoint, or --model flow"
        )
    if device_bytes is None:
        return MemoryPlan("none", (host_bytes - total_bytes) / VAE_BYTES_PER_PIXEL)
    offload: Literal["model", "sequential"] = (
        "model" if max(network_bytes) + ACTIVATION_BYTES <= device_bytes else "sequential"
    )
    return MemoryPlan(offload, (device_bytes - min(network_bytes)) / VAE_BYTES_PER_PIXEL)


def plan_device_memory(network_bytes: list[int], device: torch.device) -> MemoryPlan:
    """Return `plan_memory` for the memory that `device` and the host have now."""
    if device.type == "mps":
        return plan_memory(network_bytes, None, torch.mps.recommended_max_memory())
    memory_info = get_memory_info(device)
    return plan_memory(network_bytes, memory_info[0] if memory_info else None, psutil.virtual_memory().total)
