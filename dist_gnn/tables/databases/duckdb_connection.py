"""Connections to DuckDB, with limited memory and no network access."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from dist_gnn.errors import UserError


@contextmanager
def connect(
    folder: Path | None = None, memory: int = 2**31, file: str | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB connection of one thread, which spills to `folder` and never downloads an extension.

    The database is in memory, or is `file`, opened read-only.
    """
    config = {
        "memory_limit": f"{memory}B",
        "temp_directory": str(folder or ""),
        "threads": "1",
        "autoinstall_known_extensions": "false",
        "autoload_known_extensions": "false",
    }
    try:
        with duckdb.connect(file or ":memory:", read_only=bool(file), config={**config}) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.OutOfMemoryException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{cause}. Raise --memory, or give --scratch a larger disk.") from error
    except duckdb.IOException as error:
        remedy = "Close other programs that write to it" if file else "Give --scratch a disk with more room"
        raise UserError(f"{str(error).splitlines()[0]}. {remedy}.") from error
