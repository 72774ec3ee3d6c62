"""The setup of a run's processes, devices and mixed precision."""

import logging

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.utils import gather_object

from framer.training.config import TrainConfig
from framer.training.metrics_logger import resolve_tracker
from framer.utils.devices import DTYPES, resolve_device, resolve_training_dtype
from framer.utils.errors import FramerError


def make_accelerator(config: TrainConfig) -> Accelerator:
    """Set up the process group, mixed precision and the tracker."""
    device = resolve_device(None)
    dtype = resolve_training_dtype(device, config.precision)
    precision = DTYPES[str(dtype).removeprefix("torch.")]
    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without it, CPU processes would not form a process group
        mixed_precision="no" if precision == "fp32" else precision,
        log_with=resolve_tracker(config),
        project_dir=config.output_dir,
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],  # saves a copy of the gradients
    )
    if precision == "fp16" and device.type == "cpu":  # accelerate would silently train in float32
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu")
    if not accelerator.is_main_process:
        logging.getLogger("framer").setLevel(logging.WARNING)
    return accelerator


def get_precision(accelerator: Accelerator) -> str:
    """Return the value of the `precision` key that "auto" resolved to."""
    return "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision


def split_batch(config: TrainConfig, process_count: int) -> tuple[int, int]:
    """Return the micro-batch size and the number of gradient accumulation steps of each process.

    The micro-batch size is the largest one up to `config.micro_batch_size` that divides a process's part of the batch.
    """
    local_batch_size, remainder = divmod(config.batch_size, process_count)
    if remainder:
        raise FramerError(f"batch_size={config.batch_size} must be a multiple of the process count {process_count}")
    candidates = range(min(config.micro_batch_size, local_batch_size), 0, -1)
    micro_batch_size = next(size for size in candidates if local_batch_size % size == 0)
    return micro_batch_size, local_batch_size // micro_batch_size


def describe_setup(config: TrainConfig, accelerator: Accelerator) -> str:
    """Return the first log line of a run. Every process must call this."""
    process_count = accelerator.num_processes
    if accelerator.distributed_type == DistributedType.FSDP:
        strategy = "FSDP"
    else:
        strategy = "DDP" if process_count > 1 else "single device"
    device = accelerator.device
    device_name = device.type
    if device.type in ("cuda", "xpu"):
        device_name += f" ({torch.get_device_module(device).get_device_name(device)})"
    device_names = gather_object([device_name])
    devices = " + ".join(f"{device_names.count(name)} x {name}" for name in dict.fromkeys(device_names))
    scaling = "" if accelerator.scaler is None else " with gradient scaling"
    micro_batch_size, accumulation_steps = split_batch(config, process_count)
    return (
        f"processes: {process_count}, strategy: {strategy}, devices: {devices}, "
        f"precision: {get_precision(accelerator)}{scaling}, effective batch size: {config.batch_size} "
        f"(micro-batch size: {micro_batch_size}, accumulation steps: {accumulation_steps})"
    )
