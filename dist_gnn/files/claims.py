"""A file that marks a folder as one command's, for its workers to look for."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dist_gnn.errors import Outage, UserError
from dist_gnn.files.location import Location


@contextmanager
def claiming(folder: Location, claim: str) -> Iterator[None]:
    """A folder that was made for the claim, and holds nothing else, goes with it."""
    is_new = not folder.exists()
    (folder / claim).write(b"")
    try:
        yield
    finally:
        with suppress(UserError, Outage):
            (folder / claim).remove()
            if is_new:
                folder.remove_if_empty()
