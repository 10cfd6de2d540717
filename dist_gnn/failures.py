"""Why a job stopped or started again, as text that any process can read and a run can keep."""

import traceback
from dataclasses import dataclass, field
from datetime import UTC, datetime

from dist_gnn.errors import Outage, without_secrets


@dataclass(frozen=True)
class Failure:
    """An error's first line, its traceback and its time, without secrets."""

    cause: str
    traceback: str = ""
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat())

    @classmethod
    def from_error(cls, error: BaseException, where: str = "") -> "Failure":
        """The failure that an exception stands for. `where` names the worker or machine."""
        if isinstance(error, WorkersFailed):
            return error.failure
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        text = "".join(traceback.format_exception(error)).rstrip()
        return cls(without_secrets(f"{cause} ({where})" if where else cause), without_secrets(text))

    def __str__(self) -> str:
        return f"{self.cause}\n{self.traceback}".rstrip()


class WorkersFailed(RuntimeError):
    """Stands for a worker's exception, whose class another process may be unable to import or unpickle."""

    def __init__(self, failure: Failure, summary: str = "", outage: Outage | None = None) -> None:
        super().__init__(failure, summary, outage)
        self.failure = failure
        self.summary = summary
        self.outage = outage  # the worker's exception, if it was an `Outage`

    def __str__(self) -> str:
        return f"{self.summary} {self.failure}".lstrip()
