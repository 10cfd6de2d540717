"""Columns of times: dates, timestamps or numbers. A timestamp without a zone is taken as UTC."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, shown
from dist_gnn.tables.cells.dates import DATE_TYPE, has_zone
from dist_gnn.tables.cells.parsing import (
    BadValue,
    proven_format,
    refuse,
    unreadable,
    with_null_words_removed,
)
from dist_gnn.tables.cells.values import as_kind, as_text, decoded, is_date, is_number, is_text
from dist_gnn.tables.schema.definition import NO_TIME, Schema, TimeKind
from dist_gnn.tables.source import Table

_LARGEST = 2**53  # float64 tells whole numbers apart up to here
# The last second of 9999. float64 would round a later time into the year 10000.
_LAST_DATE = 253_402_300_799e6
_UNIT_RATIO = 50  # 20240131 is 85 times less than the same day in seconds
_LEAST_CLOCK = 1000  # smaller times may be a count from the start
_GLANCED_ROWS = 1000


def first_values(table: Table, name: str) -> pa.Array:
    """The column's first few values that are not missing."""
    for chunk in table.chunks([name]):
        column = decoded(chunk.columns[name])
        if is_text(column):
            column = with_null_words_removed(column)
        if len(values := column.drop_null()):
            return values[:_GLANCED_ROWS]
    return pa.array([], pa.string())


def kind_of(values: pa.Array) -> TimeKind | None:
    """What most of the values are: "date" or "number". None if most are neither."""
    if is_date(values):
        return "date"
    if not is_text(values):
        return "number" if is_number(values) else None
    kinds: tuple[TimeKind, ...] = "number", "date"
    return next((kind for kind in kinds if 2 * len(unreadable(values, kind)) < len(values)), None)


def are_days(values: pa.Array, date_order: str | None) -> bool:
    """Whether numbers are days such as 20240131. 240131 counts only if dates have the year first."""
    text = as_text(values)
    pattern = r"^(\d\d)?\d{6}(\.0+)?$" if date_order == "ymd" else r"^\d{8}(\.0+)?$"
    return pc.all(pc.match_substring_regex(text, pattern)).as_py() and not len(unreadable(text, "date"))


def is_zoned(values: pa.Array) -> bool | None:
    """Whether these times name their zone. None unless they have a time of day."""
    if pa.types.is_timestamp(values.type):
        return values.type.tz is not None
    return has_zone(values) if is_text(values) else None


def refuse_other_units(time_ranges: Mapping[str, tuple[float, float]]) -> None:
    """Refuse numbers that cannot be times of one clock, such as seconds beside milliseconds.

    `time_ranges` has the first and the last time of each table, by a name for the message.
    """
    for (early, (_, end)), (late, (start, _)) in permutations(time_ranges.items(), 2):
        if end >= _LEAST_CLOCK and max(_UNIT_RATIO * end, 10**6) <= start < np.inf:
            raise UserError(
                f"The times in {early} end at {end:.0f}, and those in {late} begin at {start:.0f}. "
                "They do not overlap, so they must be in different units. Convert both to the same unit."
            )


def time_range_of(times: np.ndarray) -> tuple[float, float]:
    """The first and the last time. Zero often stands for an unknown time, so it is left out."""
    known = times[times > 0]
    return float(known.min(initial=np.inf)), float(known.max(initial=NO_TIME))


def _refuse_mixed_units(times: np.ndarray) -> None:
    """Refuses a column with both Unix seconds and milliseconds, with nothing between them."""
    are_seconds, are_finer = (times >= 1e9) & (times < 4e9), (times >= 1e12) & (times < 4e12)
    if are_seconds.any() and are_finer.any() and not ((times >= 4e9) & (times < 1e12)).any():
        refuse(
            are_finer,
            lambda row: (
                f"holds {times[row]:.0f} beside {times[are_seconds][0]:.0f}, so its times are in "
                "different units. Convert them to one unit, or list the column under `dates` in a schema."
            ),
        )


def as_times(column: pa.Array, kind: TimeKind, text_format: str | None) -> np.ndarray:
    """The column as stored times: float64, with `NO_TIME` for an empty cell."""
    try:
        values = as_kind(column, kind, text_format)
    except BadValue as bad:
        value = as_text(column)[bad.row : bad.row + 1]
        if kind_of(with_null_words_removed(value)) == kind:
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
    if kind == "number":
        _refuse_mixed_units(times)
    return np.where(np.isnan(times), NO_TIME, np.minimum(times, _LAST_DATE))


def one_time(value: Any, schema: Schema, what: str) -> float:
    """The time in a flag or a setting. A date may be in the format of the graph's dates."""
    kind = schema.time
    if kind is None:
        raise UserError(f"{what} needs a graph with times. Partition it with --time-column, or `time`.")
    text = pa.array([str(value)])
    text_format = "." if kind == "number" else proven_format(text, kind) or schema.time_roles.time_spelling
    try:
        (time,) = as_times(text, kind, text_format)
    except BadValue as bad:
        raise UserError(f"{what} {bad.problem}") from None
    if time == NO_TIME:
        raise UserError(f"{what} is {shown(value)}, which is no time. Give a {kind}.")
    return float(time)


def time_column(times: np.ndarray, kind: TimeKind | None) -> pa.Array:
    """Stored times as a column for users: timestamps or numbers, with null for no time."""
    column = pa.array(times, pa.float64(), mask=times == NO_TIME)
    return column.cast(pa.int64(), safe=False).cast(DATE_TYPE) if kind == "date" else column


def time_text(time: float, kind: TimeKind | None) -> str:
    """A stored time as a user would write it, for a message."""
    value = time_column(np.array([time]), kind)[0].as_py()
    return "no time" if value is None else str(value).removesuffix(" 00:00:00").removesuffix(".0")


def known_at_times(column: pa.Array) -> np.ndarray:
    """A stored `known_at` column as times. An empty cell is infinite: its row's values are not yet known."""
    column = column.cast(pa.int64()) if is_date(column) else column
    return column.cast(pa.float64(), safe=False).fill_null(np.inf).to_numpy()


def next_time(time: float, kind: TimeKind | None) -> float:
    """The earliest time after this one that can be stored."""
    return time + 1 if kind == "date" else float(np.nextafter(time, np.inf))
