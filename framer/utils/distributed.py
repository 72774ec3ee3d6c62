"""The process group of `accelerate launch`, for jobs that shard their work."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from framer.utils.devices import resolve_device

if TYPE_CHECKING:
    from accelerate import PartialState

BARRIER_TIMEOUT = timedelta(days=7)  # the shards of a resumed job can be very uneven


@dataclass(frozen=True)
class ProcessGroup:
    """The part of accelerate's state that sharding needs. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1
    barrier: Callable[[], None] = lambda: None

    @classmethod
    def from_state(cls, state: "PartialState") -> Self:
        return cls(state.process_index, state.num_processes, state.wait_for_everyone)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0


SINGLE_PROCESS = ProcessGroup()


def init_process_group(device: str | None = None) -> "PartialState":
    """Initialize accelerate, which forms a group of CPU processes only with an explicit `cpu=True`."""
    from accelerate import PartialState

    return PartialState(cpu=resolve_device(device).type == "cpu", timeout=BARRIER_TIMEOUT)
