"""CPU offload. diffusers' hooks move the networks; this module decides which may be on the GPU at the same time."""

from collections.abc import Sequence

import torch
from accelerate.hooks import UserCpuOffloadHook
from torch import nn

from framer.utils.devices import get_memory_info

TOTAL_PARAMETER_COUNT = 3.0e9  # of the full-size UNet, ControlNet, VAE and image encoder
DENOISER_PARAMETER_COUNT = 2.2e9  # of the UNet and the ControlNet
ACTIVATION_ELEMENT_COUNT = 1.5e9  # at the trained size, with a safety margin


def fits_in_vram(device: torch.device, dtype: torch.dtype, parameter_count: float) -> bool:
    """Return whether `parameter_count` weights and the activations fit in the free memory of `device`.

    This is always true for the CPU and MPS, where offloading would move the weights within the same memory.
    """
    memory_info = get_memory_info(device)
    return memory_info is None or memory_info[0] >= (parameter_count + ACTIVATION_ELEMENT_COUNT) * dtype.itemsize


def offload_other_models(hooks: Sequence[UserCpuOffloadHook], keep: Sequence[nn.Module] = ()) -> None:
    """Move every model of `hooks` to the CPU, except those in `keep`."""
    for hook in hooks:
        if hook.model not in keep and not _is_offloaded(hook.model):
            hook.offload()


def onload_model(hooks: Sequence[UserCpuOffloadHook], model: nn.Module, keep: Sequence[nn.Module] = ()) -> None:
    """Move `model` to the execution device, after offloading all other models except those in `keep`.

    On their own, the hooks would load the ControlNet while the UNet of the previous step is still on the GPU, and would
    miss computations that bypass a model's `forward`.
    """
    offload_other_models(hooks, [model, *keep])
    for hook in hooks:
        if hook.model is model:
            hook.hook.pre_forward(model)


def _is_offloaded(model: nn.Module) -> bool:
    return next(model.parameters()).is_cpu
