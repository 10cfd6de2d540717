"""Checking a command's --out before anything is written."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dist_gnn.api import TableLike
from dist_gnn.errors import UserError

if TYPE_CHECKING:
    from dist_gnn.files import Location


def check_replaceable(out: "Location", inputs: Sequence[TableLike | None]) -> None:
    """Refuses an output that is a device, one of the command's `inputs`, or a file of a graph or a run."""
    from dist_gnn.run.folder import is_run_file
    from dist_gnn.runtime import refuse_uploaded_folder
    from dist_gnn.store.writer import is_graph_file
    from dist_gnn.tables.formats.registry import data_files
    from dist_gnn.tables.source import Selected

    target = out.resolved()
    refuse_uploaded_folder(target)
    if not target.exists():
        return
    if not (target.info().is_file or target.is_folder()):
        raise UserError(f"{out} is a device. Give --out a file name, ending in .parquet or .csv.")
    inputs = [table.source if isinstance(table, Selected) else table for table in inputs]
    paths = [str(table) for table in inputs if isinstance(table, str | os.PathLike)]
    files = [file.resolved() for path in paths for file in data_files(path).values()]
    if any(target.uri in (file.uri, file.parent.uri) for file in files):
        raise UserError(f"--out {out} is also an input. Choose another name.")
    if is_graph_file(target) or is_run_file(target):
        raise UserError(f"--out {out} is a file of a stored graph or run. Choose another name.")
