"""Low-rank adaptation (LoRA) of the UNet.

peft trains the adapters. For sampling they are merged into the weights for one call, which adds no cost per step.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from framer.utils.errors import FramerError, format_error
from framer.utils.networks import check_finite_weights
from framer.utils.safetensors_io import read_metadata

LORA_WEIGHTS_FILE = "pytorch_lora_weights.safetensors"  # diffusers' file name
FORMAT_VERSION = 1
TENSOR_NAME_TEMPLATE = "unet.{layer}.lora_{factor}.weight"
PEFT_ADAPTER_NAME = "default"  # part of the tensor names during training


@dataclass(frozen=True)
class LoraWeights:
    """A LoRA adapter, which adds B A to the weight of each of its layers.

    Attributes:
        factors: For each UNet layer name, the down projection A [rank, in, ...] and up projection B [out, rank, ...].
        distilled: Whether the adapter was distilled for the turbo preset.
    """

    factors: dict[str, tuple[Tensor, Tensor]]
    distilled: bool

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], distilled: bool) -> Self:
        """Collect the factors from `tensors`, whose names are those of the file or those of peft."""
        tensors = {name.replace(f".{PEFT_ADAPTER_NAME}.", "."): tensor for name, tensor in tensors.items()}
        layers = sorted({name.removeprefix("unet.").partition(".lora_")[0] for name in tensors})
        factors = {}
        for layer in layers:
            down = tensors[TENSOR_NAME_TEMPLATE.format(layer=layer, factor="A")]
            up = tensors[TENSOR_NAME_TEMPLATE.format(layer=layer, factor="B")]
            factors[layer] = (down, up)
        return cls(factors, distilled)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read an adapter from `path`, which is its file or the directory of that file."""
        file = Path(path).expanduser()
        if file.is_dir():
            file /= LORA_WEIGHTS_FILE
        try:
            metadata = dict(json.loads(read_metadata(file).get("framer", "{}")))
            if metadata.get("version") != FORMAT_VERSION or "distilled" not in metadata:
                raise ValueError(f"not a Framer adapter: expected metadata of version {FORMAT_VERSION}, got {metadata}")
            tensors = load_file(file, backend="pread")
            check_finite_weights(tensors)
            return cls.from_tensors(tensors, metadata["distilled"])
        except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
            raise FramerError(f"cannot load the adapter {file}: {format_error(error)}") from error

    def write(self, directory: Path) -> None:
        """Write the adapter to `LORA_WEIGHTS_FILE` in `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        tensors = {}
        for layer, (down, up) in self.factors.items():
            tensors[TENSOR_NAME_TEMPLATE.format(layer=layer, factor="A")] = down.contiguous()
            tensors[TENSOR_NAME_TEMPLATE.format(layer=layer, factor="B")] = up.contiguous()
        metadata = {"version": FORMAT_VERSION, "distilled": self.distilled}
        save_file(tensors, directory / LORA_WEIGHTS_FILE, metadata={"framer": json.dumps(metadata)})

    def check_shapes(self, unet: nn.Module) -> None:
        """Raise a `FramerError` unless each B A has the shape of its layer's weight in `unet`."""
        weight_shapes = {name: tuple(weight.shape) for name, weight in unet.named_parameters()}
        for layer, (down, up) in self.factors.items():
            weight_shape = weight_shapes.get(f"{layer}.weight")
            update_shape = (*up.shape[:1], *down.shape[1:])
            ranks_match = up.shape[1:2] == down.shape[:1]
            if update_shape != weight_shape or not ranks_match:
                raise FramerError(
                    f"the adapter was trained on another model: {layer} has factors of shapes {tuple(up.shape)} and "
                    f"{tuple(down.shape)}, but the UNet's weight has shape {weight_shape}"
                )


def add_trainable_lora(unet: nn.Module, rank: int, convolutions: bool) -> None:
    """Freeze `unet`, and inject a zero-initialized adapter into its linear layers and, optionally, `convolutions`."""
    from peft import LoraConfig, inject_adapter_in_model  # a slow import that sampling does not need

    layer_types = (nn.Linear, nn.Conv2d, nn.Conv3d) if convolutions else nn.Linear
    layers = [name for name, module in unet.named_modules() if isinstance(module, layer_types)]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), unet, PEFT_ADAPTER_NAME)


@contextmanager
def merge_loras(unet: nn.Module, loras: Sequence[LoraWeights]) -> Iterator[None]:
    """Merge `loras` into the weights of `unet` for the duration of the context.

    The original weights are kept on the CPU and restored on exit, since subtracting the update would not be exact.
    """
    original_weights: dict[nn.Parameter, Tensor] = {}
    try:
        for lora in loras:
            for layer, factors in lora.factors.items():
                weight = unet.get_parameter(f"{layer}.weight")
                down, up = (factor.to(weight.device, torch.float32).flatten(1) for factor in factors)
                if weight not in original_weights:
                    original_weights[weight] = weight.data.cpu()
                update = (up @ down).view(weight.shape)
                weight.data = torch.add(weight.data, update, out=torch.empty_like(weight.data))
        yield
    finally:
        for weight, original in original_weights.items():
            weight.data = original.to(weight.device)
