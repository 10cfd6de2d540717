"""Locks on local folders. They die with their process. An object store has none."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dist_gnn.errors import UserError
from dist_gnn.files.failures import reporting
from dist_gnn.files.location import Location


@contextmanager
def locked(folder: Location, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    handle = os.open(folder.uri, os.O_RDONLY) if folder.is_local else None
    try:
        if handle is not None:
            with suppress(OSError):  # some network file systems cannot lock a folder
                try:
                    fcntl.flock(handle, mode)
                except BlockingIOError:
                    raise UserError(f"Another command is writing to {folder}. Wait for it.") from None
        yield
    finally:
        if handle is not None:
            os.close(handle)


@contextmanager
def sole_writer(folder: Location) -> Iterator[None]:
    """Makes the folder, and refuses it if another process is in here."""
    if folder.is_local:
        with reporting("write", folder):
            os.makedirs(folder.uri, exist_ok=True)
    with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        yield
