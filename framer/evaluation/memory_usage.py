"""Peak memory measurement."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

POLL_INTERVAL_SECONDS = 0.02


@contextmanager
def track_peak_memory(device: torch.device) -> Iterator[Callable[[], float]]:
    """Yield a function that returns the peak memory in GB since the block was entered.

    It reports CUDA's allocated memory if the block allocated any on `device`, the driver's allocation on MPS, and
    otherwise the resident set size of the process. The last two have no peak counter, so a thread polls them.
    """
    process = psutil.Process()
    stop_event = threading.Event()

    def get_used_bytes() -> int:
        return torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss

    peak_bytes = get_used_bytes()
    initial_cuda_bytes = 0
    if device.type == "cuda":
        torch.cuda.init()
        initial_cuda_bytes = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)

    def poll_memory() -> None:
        nonlocal peak_bytes
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            peak_bytes = max(peak_bytes, get_used_bytes())

    def get_peak_gigabytes() -> float:
        if device.type == "cuda" and torch.cuda.max_memory_allocated(device) > initial_cuda_bytes:
            return torch.cuda.max_memory_allocated(device) / 1e9
        return max(peak_bytes, get_used_bytes()) / 1e9

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield get_peak_gigabytes
    finally:
        stop_event.set()
