"""Telling a user's mistake from an outage."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dist_gnn.errors import Outage, UserError, without_secrets

T = TypeVar("T")

RETRY_VARIABLE = "DIST_GNN_RETRY_SECONDS"
# Arrow gives every failure of S3 and GCS as an OSError. Only its text says which kind it is.
_TRANSIENT = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL_|REQUEST_TIMEOUT)"
    r"|HTTP status (5\d\d|408|429)"
    r"|Status\((UNAVAILABLE|INTERNAL|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED)"
)


@contextmanager
def reporting(action: str, where: object) -> Iterator[None]:
    """Turn a failure of the file system into an error that says what could not be done."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space there, or choose another place." if full else "Check the path and access."
        raise UserError(f"Cannot {action} {where}: {error.strerror or error}. {advice}") from error


def retry_seconds() -> float:
    return float(os.environ.get(RETRY_VARIABLE) or 60)


def retried(action: str, where: object, call: Callable[[], T]) -> T:
    """The result of `call()`. Retries a failing store for `retry_seconds()`, then raises `Outage`."""
    started = time.monotonic()
    pause = 0.1
    with reporting(action, where):
        while True:
            try:
                return call()
            except OSError as error:
                # NFS reports a stale handle when another machine has just replaced the file, so retry.
                if error.errno != errno.ESTALE and not _TRANSIENT.search(str(error)):
                    raise
                waited = time.monotonic() - started
                if waited >= retry_seconds():
                    message = f"Could not {action} {where} for {waited:.0f} s: {error}"
                    raise Outage(without_secrets(f"{message}. Is the store up at that address?")) from error
            time.sleep(pause)
            pause = min(2 * pause, 5)
