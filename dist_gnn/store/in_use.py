"""Keeping --compact from erasing a version that a run on this file system is trained on."""

import fcntl
from contextlib import AbstractContextManager, ExitStack

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.locks import locked
from dist_gnn.store.graph_files import GraphFiles


def _marker(files: GraphFiles) -> Location:
    return files.location / files.manifest.base.path("index")


def in_training(files: GraphFiles) -> AbstractContextManager[None]:
    """Waits while the graph is being compacted."""
    return locked(_marker(files), fcntl.LOCK_SH)


def without_training(files: GraphFiles) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(locked(_marker(files), fcntl.LOCK_EX | fcntl.LOCK_NB))
    except UserError:
        raise UserError(
            f"A run is being trained on {files.location}, and --compact would erase its version. Wait for it."
        ) from None
    return stack
