"""Thread-based parallelism. Threads are sufficient because OpenCV, NumPy, torch and FFmpeg release the GIL."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

from threadpoolctl import ThreadpoolController

MAX_WORKERS = 8  # more threads than this only contend for the GIL
MAX_PIXELS_IN_FLIGHT = 20_000_000  # over all frames that are rendered concurrently, to bound memory


def get_worker_count(pixel_count: int) -> int:
    """Return how many frames of `pixel_count` pixels to render concurrently: one per core, within the limits above."""
    core_count = os.cpu_count() or 1
    return max(1, min(core_count, MAX_WORKERS, MAX_PIXELS_IN_FLIGHT // pixel_count))


def map_prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Generator[Result, None, None]:
    """Map `function` over `items` in a thread pool, in order, prefetching up to `2 * worker_count` results."""
    pool = ThreadPoolExecutor(worker_count, initializer=_limit_openmp_threads, initargs=(worker_count,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def cache_thread_safe[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Memoize `function`. Unlike with `functools.cache`, concurrent first calls run it only once."""
    cached_function = cache(function)
    lock = threading.Lock()

    def get_result() -> Result:
        with lock:
            return cached_function()

    return get_result


def map_both_keyframes[Result](function: Callable[[int], Result]) -> tuple[Result, Result]:
    """Return `function(0)` and `function(1)`, computed in parallel if the background thread is idle."""
    get_second_result = submit_background(partial(function, 1))
    with _limit_openmp_threads(2):
        return function(0), get_second_result()


def submit_background[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Submit `function` to the shared background thread.

    Returns:
        A function that waits for the result. If the task has not started by then, it runs in the calling thread.
    """
    future = _get_background_executor(os.getpid()).submit(function)
    return lambda: function() if future.cancel() else future.result()


@cache
def _get_background_executor(process_id: int) -> ThreadPoolExecutor:
    """Return a long-lived thread, whose malloc arena is reused. `process_id` gives each forked process its own."""
    return ThreadPoolExecutor(1, initializer=_limit_openmp_threads, initargs=(2,))


def _limit_openmp_threads(worker_count: int) -> AbstractContextManager[object]:
    """Divide this thread's torch threads by `worker_count`, at once. Exiting the returned context restores them.

    Oversubscription makes small kernels slow. `torch.set_num_threads` cannot be used, because it is process-wide.
    """
    if torch := sys.modules.get("torch"):
        return _get_openmp_controller().limit(limits=max(1, torch.get_num_threads() // worker_count))
    return nullcontext()


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
