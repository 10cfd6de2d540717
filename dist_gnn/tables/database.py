"""Connections to DuckDB, with limited memory and no network access."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from dist_gnn.errors import UserError


@contextmanager
def connect(folder: Path | None = None, memory: int = 2**31) -> Iterator[duckdb.DuckDBPyConnection]:
    """An in-memory database of one thread, which spills to `folder` and never downloads an extension."""
    config = {
        "memory_limit": f"{memory}B",
        "temp_directory": str(folder or ""),
        "threads": "1",
        "autoinstall_known_extensions": "false",
        "autoload_known_extensions": "false",
    }
    try:
        with duckdb.connect(config={**config}) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.OutOfMemoryException as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{cause}. Raise --memory, or give --scratch a larger disk.") from error
    except duckdb.IOException as error:
        raise UserError(f"{str(error).splitlines()[0]}. Give --scratch a disk with more room.") from error
