"""Progress of long work, as events. The command line draws a bar, and tests crash a job at a set step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Advanced:
    """An activity has done `done` of its `total` steps."""

    activity: str  # such as "epoch 3"
    done: int
    total: int


_listener: ContextVar[Callable[[Advanced], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Advanced], None]) -> Iterator[None]:
    """Calls `listener` with each event that is announced during the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(event: Advanced) -> None:
    """Tells the current listener of an event, if there is a listener."""
    if listener := _listener.get():
        listener(event)
