"""The loader of `--model wan`, and of every diffusers checkpoint whose pipeline class is in `BASE_MODELS`."""

from pathlib import Path
from pkgutil import resolve_name

import torch

from framer.diffusion.repository import PIPELINE_INDEX_FILE, ModelRepository
from framer.diffusion.video_checkpoint import find_lora_file
from framer.diffusion.video_settings import VideoOptions
from framer.interpolators.clip_diffusion import DiffusionModel
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import BASE_MODELS
from framer.media.source import VideoSource
from framer.utils.devices import get_device_lock, handle_out_of_memory, resolve_device, resolve_dtype
from framer.utils.errors import FramerError, format_error


def load_model(weights: str, spec: ModelSpec) -> DiffusionModel:
    device = resolve_device(spec.device)
    # These checks come first, because loading downloads or reads gigabytes.
    options = VideoOptions.from_dict(spec.options)
    options.get_video_preset()
    if spec.base is not None:
        raise FramerError(f"base applies only to SVD checkpoints, but {weights} has its own encoders: remove it")
    if options.lora is not None:
        find_lora_file(options.lora)
    if options.control is not None:
        VideoSource(Path(options.control).expanduser())
    repository = ModelRepository(weights, "--model")
    class_name = repository.read_config(PIPELINE_INDEX_FILE).get("_class_name")
    if not isinstance(class_name, str) or class_name not in BASE_MODELS:
        raise FramerError(
            f"--model {weights} is a {class_name}, which would ignore the end frame or is not supported: "
            f"expected one of {', '.join(BASE_MODELS)}"
        )
    try:
        base_model_class = resolve_name(BASE_MODELS[class_name])
    except (ImportError, AttributeError) as error:
        raise FramerError(f"cannot import {BASE_MODELS[class_name]}: {format_error(error)}") from error
    if options.control is not None and not base_model_class.supports_control_video:
        raise FramerError(f"control requires a VACE checkpoint, but {weights} is a {class_name}")

    with get_device_lock(device), handle_out_of_memory(f"{weights} does not fit on {device}; use --model flow"):
        base_model = base_model_class.load(repository, resolve_video_dtype(spec.dtype, device), device, spec.compile)
    return DiffusionModel(base_model, ModelSpec("flow", device=device).load(), options)


def resolve_video_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """These models were trained in bfloat16, so it is the default on the GPUs that have it natively."""
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return resolve_dtype(dtype or (torch.bfloat16 if has_bfloat16 else None), device)
