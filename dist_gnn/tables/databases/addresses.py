"""Telling the address of a database from a path, and keeping its password out of sight."""

import re

POSTGRESQL = re.compile(r"(?i)^postgres(ql)?(\+\w+)?://")
_SUFFIXES = (".sqlite", ".sqlite3", ".db", ".duckdb", ".ddb")


def is_database(out: str) -> bool:
    """Whether an --out looks like a database, and so must not be replaced by a file of predictions."""
    return is_server(out) or out.lower().endswith(_SUFFIXES)


def is_server(database: str) -> bool:
    return bool(POSTGRESQL.match(database))


def without_password(database: str) -> str:
    """A server's URL as it may be stored: with the user's name, but without the password."""
    url = re.sub(r"(://[^:/@]*):.*@", r"\1@", database)
    return re.sub(r"(?<=[?&])password=[^&]*&?", "", url).rstrip("?&")
