"""Columns of times: dates, timestamps or numbers. A timestamp without a zone is taken as UTC."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, shown
from dist_gnn.tables.schema import NO_TIME, TimeKind
from dist_gnn.tables.source import Chunk, Table
from dist_gnn.tables.spelling import DATE_TYPE, BadValue, readable, refuse, without_gaps
from dist_gnn.tables.values import as_integers, as_kind, as_text, decoded, is_date, is_number, is_text

_LARGEST = 2**53  # float64 tells whole numbers apart up to here
_GLANCED_ROWS = 1000


def first_values(table: Table, name: str) -> pa.Array:
    """Some that are not gaps."""
    for chunk in table.chunks([name]):
        column = decoded(chunk.columns[name])
        if len(values := (without_gaps(column) if is_text(column) else column).drop_null()):
            return values[:_GLANCED_ROWS]
    return pa.array([], pa.string())


def kind_of(values: pa.Array) -> TimeKind | None:
    """What most of them are."""
    if not is_text(values):
        return "date" if is_date(values) else "number" if is_number(values) else None
    kinds: tuple[TimeKind, ...] = "number", "date"
    return next((kind for kind in kinds if 2 * readable(values, kind) > len(values)), None)


def has_zone(values: pa.Array) -> bool | None:
    """None unless they have a time of day."""
    if pa.types.is_timestamp(values.type):
        return values.type.tz is not None
    if not is_text(values) or not pc.match_substring(values, ":").true_count:
        return None
    return pc.match_substring_regex(values, r":[\d.]+ ?(Z|UTC|[+-]\d\d(:?\d\d)?)$").true_count > 0


def as_times(column: pa.Array, kind: TimeKind, spelling: str | None) -> np.ndarray:
    try:
        values = as_kind(column, kind, spelling)
    except BadValue as bad:
        value = as_text(column)[bad.row : bad.row + 1]
        if kind_of(without_gaps(value)) == kind:
            raise
        example = "2024-01-31 or 2024-01-31T09:30Z" if kind == "date" else "1234.5"
        problem = f"holds {shown(value[0].as_py())}, which cannot be compared with the other times."
        raise BadValue(bad.row, f"{problem} They are {kind}s, such as {example}.") from None
    if kind == "date":
        values = values.cast(DATE_TYPE, safe=False).cast(pa.int64())
    times = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    refuse(
        (np.abs(times) > _LARGEST) & (kind == "number"),
        lambda row: f"holds {values[row]}, which is too large to compare exactly. Use a coarser unit.",
    )
    return np.where(np.isnan(times), NO_TIME, times)


def read_times(chunk: Chunk, name: str | None, kind: TimeKind | None, spelling: str | None) -> np.ndarray:
    """Without a column or a kind, no row has a time."""
    if name is None or kind is None:
        return np.full(len(chunk), NO_TIME)
    with chunk.column(name) as column:
        return as_times(column, kind, spelling)


def one_time(value: Any, kind: TimeKind | None, what: str) -> float:
    """From a flag or a setting."""
    if kind is None:
        raise UserError(f"{what} needs a graph with times. Partition it with --time-column, or `time`.")
    try:
        (time,) = as_times(pa.array([str(value)]), kind, "." if kind == "number" else None)
    except BadValue as bad:
        raise UserError(f"{what} {bad.problem}") from None
    if time == NO_TIME:
        raise UserError(f"{what} is {shown(value)}, which is no time. Give a {kind}.")
    return float(time)


def time_column(times: np.ndarray, kind: TimeKind | None) -> pa.Array:
    """As users get them."""
    column = pa.array(times, pa.float64(), mask=times == NO_TIME)
    return column.cast(pa.int64(), safe=False).cast(DATE_TYPE) if kind == "date" else column


def time_text(time: float, kind: TimeKind | None) -> str:
    value = time_column(np.array([time]), kind)[0].as_py()
    return "no time" if value is None else str(value).removesuffix(" 00:00:00").removesuffix(".0")


def as_written(pieces: list[pa.Array], kind: TimeKind | None) -> pa.Array:
    """A user's column of times, to give back. A text file's whole numbers become numbers."""
    pieces = [decoded(piece) for piece in pieces]
    if len({piece.type for piece in pieces}) != 1:
        pieces = [pa.array([], pa.string()), *map(as_text, pieces)]
    column = pa.concat_arrays(pieces)
    if kind == "number" and is_text(column) and as_integers(column).null_count == column.null_count:
        return as_integers(column)
    return column
