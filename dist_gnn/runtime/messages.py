"""What workers tell the driver, besides log records, events and whatever the job sends."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finished:
    """The last message: what the job returned, or else why it did not."""

    result: Any = None
    error: Exception | None = None
