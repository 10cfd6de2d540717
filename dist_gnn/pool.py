"""Running a function on many items at once: on this process's threads, or on Ray (`runtime/tasks.py`)."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()


class Pool(Protocol):
    """Runs tasks, several at a time."""

    @property
    def size(self) -> int:
        """How many tasks run at once."""

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
        """Yield the results in order. Closing the generator early stops the tasks.

        A task may be run twice, so it must write whole files, under fixed names.
        """


def stop_if_abandoned() -> None:
    """Raises if nobody waits for this task any more, as after Ctrl-C. A long task calls it now and then."""
    if hasattr(_thread, "abandoned") and _thread.abandoned.is_set():
        raise CancelledError


@dataclass(frozen=True)
class Threads:
    """A `Pool` of this process's threads."""

    size: int

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
        abandoned = threading.Event()
        with ThreadPoolExecutor(self.size, "task", setattr, (_thread, "abandoned", abandoned)) as threads:
            try:
                yield from threads.map(function, items)
            finally:
                abandoned.set()
