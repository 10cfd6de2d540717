"""DuckDB, bounded and offline."""

from pathlib import Path

import duckdb


def connect(folder: Path, memory: int) -> duckdb.DuckDBPyConnection:
    """An in-memory database that spills to `folder` and never downloads an extension."""
    database = duckdb.connect(
        config={
            "memory_limit": f"{memory}B",
            "temp_directory": str(folder),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
    )
    database.execute("SET enable_progress_bar = false")
    # Each thread needs buffers of its own, and cannot spill them.
    threads = database.sql("SELECT current_setting('threads')").fetchall()[0][0]
    database.execute(f"SET threads = {max(1, min(threads, memory // (100 << 20)))}")
    return database
