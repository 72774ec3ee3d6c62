"""A cache of per-pair results. Each interval also needs the results of its two adjacent intervals."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from framer.interpolators.interface import KeyframeLoader
from framer.utils.concurrency import MAX_WORKERS

MAX_RETAINED_ENTRIES = 3 * MAX_WORKERS  # each worker uses three consecutive pairs


@dataclass
class _CacheEntry[Value]:
    end: ref[KeyframeLoader]
    values: list[Value] = field(default_factory=list)  # empty until the value is computed
    lock: threading.Lock = field(default_factory=threading.Lock)


class PairCache[Value]:
    """A thread-safe FIFO cache that is keyed weakly by the start keyframe, and computes each value only once."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[KeyframeLoader, _CacheEntry[Value]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(
        self, start: KeyframeLoader, end: KeyframeLoader, compute: Callable[[KeyframeLoader, KeyframeLoader], Value]
    ) -> Value:
        """Return the cached value of the pair, or `compute(start, end)`."""
        with self._lock:
            if start not in self._entries or self._entries[start].end() != end:
                for evicted_key in list(self._entries)[:-MAX_RETAINED_ENTRIES]:
                    del self._entries[evicted_key]
                self._entries[start] = _CacheEntry(ref(end))
            entry = self._entries[start]
        with entry.lock:
            if not entry.values:
                entry.values.append(compute(start, end))
        return entry.values[0]
