"""Trying an output without changing it, for `check` and `--dry-run`."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dist_gnn.errors import Outage, UserError
from dist_gnn.files.location import Location
from dist_gnn.files.snapshot import Snapshot


@contextmanager
def probing(folder: Location) -> Iterator[Location]:
    """An empty file for other machines to look for. A folder that was made for it goes with it."""
    is_new = not folder.exists()
    probe = folder / f".probe-{uuid.uuid4().hex[:16]}"
    Snapshot(probe, None).check_store()
    probe.write(b"")
    try:
        yield probe
    finally:
        with suppress(UserError, Outage):
            probe.remove()
            if is_new:
                folder.remove_if_empty()


def check_probe(probe: Location) -> None:
    """On another machine: is this the folder that the driver sees, and can it be written?"""
    if not probe.exists():
        raise UserError(
            f"Not every machine can reach the output {probe.parent}: "
            "it is not the folder that the driver sees. "
            "Give a path that all machines share, or a URI such as s3://bucket/folder."
        )
    probe.write(b"")
