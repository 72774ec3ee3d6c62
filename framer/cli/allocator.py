"""Tuning of glibc's allocator. It affects the whole process, so only the command line does it, never the library."""

import ctypes
import platform
from functools import cache

from framer.utils.devices import register_memory_release_hook

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # `mallopt` parameters, from malloc.h
THREAD_HEAP_BYTES = 64 * 2**20  # the size of each heap in a thread's arena


@cache
def configure_allocator() -> None:
    """Keep freed memory in the process, except after a diffusion stage. Does nothing without glibc.

    Rendering a frame allocates and frees hundreds of arrays. With glibc's defaults, their page faults take a fifth of
    the rendering time.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, THREAD_HEAP_BYTES // 4)
    libc.mallopt(M_TOP_PAD, THREAD_HEAP_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, 2 * THREAD_HEAP_BYTES)
    # A diffusion stage frees about 1 GB at full size, in fragments that are too small for the next stage to reuse.
    register_memory_release_hook(lambda: libc.malloc_trim(0))
