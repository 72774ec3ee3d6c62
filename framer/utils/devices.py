"""Device and dtype selection. torch is imported inside functions, so that invalid input is rejected without it."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from framer.utils.errors import FramerError, format_error

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}  # torch's names, and their abbreviations

# The memory, in bytes, that the released diffusion model needs in half precision at its training size.
MIN_OFFLOADED_VRAM = 5.5e9  # with sequential CPU offload; a "6 GB" GPU has slightly more
MIN_RESIDENT_VRAM = 9e9  # with all networks on the GPU
MIN_OFFLOAD_HOST_MEMORY = 11e9  # for the offloaded networks
MIN_MPS_MEMORY = 10e9  # of the recommended working set, which a Mac with 16 GB reaches

# Most backends report out-of-memory as a generic exception, whose message contains one of these.
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",  # CUDA, XPU and MPS
    "Invalid buffer size",  # MPS
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
    "OUT_OF_DEVICE_MEMORY",  # Intel's driver
    "can't allocate memory",  # the CPU
    "not enough memory",  # the CPU, on Windows
    "Insufficient memory",  # OpenCV
)

# The Turing GPUs without tensor cores, whose float16 convolutions give non-finite values.
BROKEN_FLOAT16_PATTERN = re.compile(r"\b(GTX 16\d\d|T\d{3,4}|MX[45]50|CMP 30HX)")
MIN_FLOAT16_CAPABILITY = (6, 0)
MIN_BFLOAT16_CAPABILITY = (8, 0)  # Ampere; older GPUs emulate bfloat16

_mps_lock = threading.RLock()
_backbone_locks: dict[tuple[str, int], AbstractContextManager[Any]] = {}  # by device type and index
_memory_release_hooks: list[Callable[[], object]] = []


def resolve_device(device: "str | torch.device | None") -> "torch.device":
    """Validate `device`. For None, return the first usable accelerator, or else the CPU."""
    import torch

    if not device:
        return _find_default_device()
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise FramerError(f"device must be cpu, mps, cuda, xpu or another torch device, not {device!r}") from error
    if problem := _diagnose_device(resolved):
        raise FramerError(f"device {resolved} is not available: {problem}")
    return resolved


def _find_default_device() -> "torch.device":
    import torch

    accelerator = torch.accelerator.current_accelerator()
    for index in range(torch.accelerator.device_count()):
        assert accelerator is not None
        candidate = torch.device(accelerator.type, index) if index else torch.device(accelerator.type)
        problem = _diagnose_device(candidate)
        if problem is None:
            return candidate
        _warn_once(f"not using {candidate}: {problem}")
    return torch.device("cpu")


def _diagnose_device(device: "torch.device") -> str | None:
    """Return why `device` is unusable, or None.

    No kernel is launched, because that would create a CUDA context on a GPU that may belong to another rank.
    """
    import torch

    if device.type == "cpu":
        return "torch detects no such device" if device.index else None
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return f"this build of torch does not support {device.type}"
    if (device.index or 0) >= torch.accelerator.device_count():
        return "torch detects no such device"
    if device.type != "cuda":
        return None
    if not torch.cuda.is_available():  # `device_count` does not initialize the driver
        return "the CUDA driver is too old for this build of torch, or failed to initialize"
    try:
        major, minor = torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        return format_error(error)
    if not _has_compatible_kernels(major, minor):
        return f"this build of torch has no kernels for its compute capability, {major}.{minor}"
    return None


def _has_compatible_kernels(major: int, minor: int) -> bool:
    import torch

    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # a ROCm build
        return True
    # A cubin ("sm") runs on later GPUs of the same major version, and PTX ("compute") on any later GPU.
    return any(
        (int(build_major), int(build_minor)) <= (major, minor) and (code_type == "compute" or int(build_major) == major)
        for code_type, build_major, build_minor in architectures
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def get_memory_info(device: "torch.device") -> tuple[int, int] | None:
    """Return the free and the total memory of a GPU in bytes, or None if `device` does not report them.

    The CPU and MPS report none, because they use the host's memory. The free memory includes torch's unused cache.
    """
    import torch

    backend = torch.get_device_module(device)
    try:
        free_bytes, total_bytes = backend.mem_get_info(device)
        return free_bytes + backend.memory_reserved(device) - backend.memory_allocated(device), total_bytes
    except (AttributeError, RuntimeError):  # the latter from some Intel GPUs
        return None


def can_fit_diffusion(device: "torch.device", dtype: "str | torch.dtype | None" = None) -> bool:
    """Return whether `device` is a GPU with enough memory for the released diffusion model, in `resolve_dtype`."""
    import psutil
    import torch

    size_factor = resolve_dtype(dtype, device).itemsize / 2  # relative to half precision
    if device.type == "mps":
        return torch.mps.recommended_max_memory() >= size_factor * MIN_MPS_MEMORY
    _, total_vram = get_memory_info(device) or (0, 0)
    if total_vram >= size_factor * MIN_RESIDENT_VRAM:
        return True
    can_offload = psutil.virtual_memory().total >= size_factor * MIN_OFFLOAD_HOST_MEMORY
    return can_offload and total_vram >= size_factor * MIN_OFFLOADED_VRAM


def autocast(dtype: "torch.dtype", device: "torch.device") -> AbstractContextManager[Any]:
    """Return a mixed-precision context for a network with float32 weights. It is disabled for float32."""
    import torch

    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def get_device_lock(device: "torch.device") -> AbstractContextManager[Any]:
    """Return the lock to hold while computing on `device`. Only MPS needs one: it crashes under concurrent threads.

    To avoid a deadlock, acquire it before any other lock that is held during the computation.
    """
    return _mps_lock if device.type == "mps" else nullcontext()


@contextmanager
def guard_backbone_inference(device: "torch.device") -> Iterator[None]:
    """The context for all of a flow network's work on `device`, including transfers. It is reentrant.

    It holds the device lock and reports out-of-memory. It also admits only one thread per GPU, because each thread
    would allocate its own activations. That lock is separate, so that a preview does not wait for diffusion sampling.
    """
    backbone_lock: AbstractContextManager[Any] = nullcontext()
    if device.type != "cpu":
        backbone_lock = _backbone_locks.setdefault((device.type, device.index or 0), threading.RLock())
    hint = f"the flow network does not fit on {device}; try smaller frames, --model draft, or removing --no-align"
    with get_device_lock(device), backbone_lock, handle_out_of_memory(hint):
        yield


@contextmanager
def handle_out_of_memory(hint: str) -> Iterator[None]:
    """Convert an out-of-memory error on any device to a FramerError whose message includes `hint`."""
    import torch

    try:
        yield
    except FramerError:  # from a nested context, whose hint is more specific
        raise
    except Exception as error:
        has_memory_message = any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)
        if not has_memory_message and not isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        raise FramerError(f"out of memory: {hint}") from error


def register_memory_release_hook(hook: Callable[[], object]) -> None:
    """Register a function to call after a model has freed much host memory. For the program that owns the process."""
    _memory_release_hooks.append(hook)


def run_memory_release_hooks() -> None:
    """Call the registered hooks. There are none when Framer is used as a library."""
    for hook in _memory_release_hooks:
        hook()


def resolve_dtype(dtype: "str | torch.dtype | None", device: "torch.device") -> "torch.dtype":
    """Validate `dtype`. For None, return half precision if `device` supports it natively, and otherwise float32."""
    import torch

    if dtype is None and device.type == "cpu":
        return _select_bfloat16_if_fast(device)
    if dtype is None:
        return torch.float16 if _supports_float16(device) else torch.float32
    for name, abbreviation in DTYPES.items():
        if dtype in (name, abbreviation, getattr(torch, name)):
            return getattr(torch, name)
    raise FramerError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def _supports_float16(device: "torch.device") -> bool:
    import torch

    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp16
    if device.type != "cuda":
        return True
    is_broken = BROKEN_FLOAT16_PATTERN.search(torch.cuda.get_device_name(device))
    return not is_broken and torch.cuda.get_device_capability(device) >= MIN_FLOAT16_CAPABILITY


def resolve_training_dtype(device: "torch.device", precision: str = "auto") -> "torch.dtype":
    """Validate `precision`. For "auto", prefer bfloat16, which needs no gradient scaling."""
    import torch

    if precision != "auto":
        return resolve_dtype(precision, device)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < MIN_BFLOAT16_CAPABILITY:
        return resolve_dtype(None, device)
    return _select_bfloat16_if_fast(device)


def _select_bfloat16_if_fast(device: "torch.device") -> "torch.dtype":
    """Return bfloat16, or float32 on a CPU without bfloat16 instructions, where emulation is many times slower."""
    import torch

    capabilities = torch.cpu.get_capabilities()
    is_fast = device.type != "cpu" or capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if is_fast else torch.float32
