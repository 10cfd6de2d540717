"""Taking turns at a folder of an object store, which has no locks.

A command writes a ticket, and then lists the folder. Listings are consistent, so of two commands at least one
sees the other's, and steps back. Tickets are renewed every few seconds, so a killed command's goes stale.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from dist_gnn.errors import Outage, UserError
from dist_gnn.files.location import Location

log = logging.getLogger("dist_gnn")

STALE_SECONDS = 30
_TICKET = ".turn-"


def _has_rivals(folder: Location, own: str) -> bool:
    """By the store's clock."""
    tickets = {name: info for name, info in folder.files(recursive=False).items() if name.startswith(_TICKET)}
    if own not in tickets:
        return True
    now = tickets.pop(own).mtime_ns
    stale = [name for name, info in tickets.items() if now - info.mtime_ns > STALE_SECONDS * 1e9]
    folder.remove_files(stale)
    return len(tickets) > len(stale)


@contextmanager
def taking_turns(folder: Location) -> Iterator[Callable[[], None]]:
    """Waits for its turn. It gives a function that raises if the turn was lost since."""
    if folder.is_local:  # `sole_writer` guards those
        yield lambda: None
        return
    ticket = folder / f"{_TICKET}{uuid.uuid4().hex}"
    has_ended = threading.Event()
    is_lost = threading.Event()

    def check() -> None:
        if is_lost.is_set() or not ticket.exists():
            is_lost.set()
            raise UserError(f"Another command has taken over {folder}. Nothing was changed. Run this again.")

    def renew() -> None:
        while not has_ended.wait(STALE_SECONDS / 6):
            with suppress(UserError, Outage):
                check()
                ticket.write(b"")

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        for attempt in count():
            ticket.write(b"")
            if not _has_rivals(folder, ticket.name):
                break
            ticket.remove()
            if attempt == 0:
                log.info("Another command is writing to %s. Waiting for it.", folder)
            time.sleep(random.uniform(0.2, 2))
        renewer.start()
        yield check
    finally:
        has_ended.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(UserError, Outage):
            ticket.remove()
