"""Local files that are being written.

A writer holds a lock on its draft. Locks die with their process, so a draft that can be locked was left
by a killed one.
"""

import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT = re.compile(r"\.[0-9a-f]{32}\.draft")


def _remove_abandoned(folder: Path) -> None:
    for name in filter(DRAFT.fullmatch, os.listdir(folder)):
        with suppress(OSError), open(folder / name, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / name).unlink()


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """An empty file, which goes at the end unless it has been renamed."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    while True:
        draft = folder / f".{uuid.uuid4().hex}.draft"
        with draft.open("xb") as file:
            with suppress(OSError):  # where there are no locks, nothing counts as abandoned
                fcntl.flock(file, fcntl.LOCK_EX)
            if draft.exists():  # or another writer removed it just before the lock
                try:
                    yield draft
                finally:
                    draft.unlink(missing_ok=True)
                return
