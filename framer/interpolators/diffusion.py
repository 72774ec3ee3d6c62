"""The loader of `--model diffusion` and `tiny`, and of every other checkpoint of Framer on SVD."""

import logging

from framer.diffusion.lora import LoraWeights
from framer.diffusion.settings import (
    MISSING_CONDITION_MESSAGE,
    MISSING_TURBO_LORA_MESSAGE,
    RELEASED_MODEL_ID,
    DiffusionOptions,
    get_preset,
)
from framer.diffusion.svd.base_model import SvdModel
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.interpolators.clip_diffusion import DiffusionModel
from framer.interpolators.model_spec import ModelSpec
from framer.utils.devices import can_fit_diffusion, get_device_lock, handle_out_of_memory, resolve_device, resolve_dtype
from framer.utils.errors import FramerError

logger = logging.getLogger(__name__)


def load_model(weights: str, spec: ModelSpec) -> DiffusionModel:
    device = resolve_device(spec.device)
    options = DiffusionOptions.from_dict(spec.options)
    dtype = resolve_dtype(spec.dtype, device)
    # These checks come first, because loading downloads or reads gigabytes.
    lora = None if options.lora is None else LoraWeights.read(options.lora)
    if weights == RELEASED_MODEL_ID and get_preset(options.preset).distilled and not (lora and lora.distilled):
        raise FramerError(MISSING_TURBO_LORA_MESSAGE)
    if weights == RELEASED_MODEL_ID and options.control is not None:
        raise FramerError(MISSING_CONDITION_MESSAGE)
    if weights == RELEASED_MODEL_ID and device.type != "cpu" and not can_fit_diffusion(device, dtype):
        logger.warning("%s has less memory than the diffusion model needs at its training size", device)
    if weights == "tiny":
        logger.info("tiny is a demonstration model, trained only on synthetic 64x64 scenes of 9 frames")
    offload = True if device.type == "cpu" else None  # on a CPU, this only frees the image encoder, which is cheap
    memory_hint = f"the diffusion model does not fit on {device}; use --model flow"
    with get_device_lock(device), handle_out_of_memory(memory_hint):
        pipeline = FramerPipeline.from_checkpoint(weights, spec.base, dtype, device, spec.compile, offload)
    return DiffusionModel(SvdModel(pipeline), ModelSpec("flow", device=device).load(), options)
