"""Guessing which column says when each row of a drafted table came."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from dist_gnn.tables.cells.parsing import read_values, with_null_words_removed
from dist_gnn.tables.cells.values import as_text
from dist_gnn.tables.rows import TIME_LIKE_NAME
from dist_gnn.tables.schema.profile import stem
from dist_gnn.tables.schema.table_draft import Drafts, TableDraft

BIRTH = re.compile(r"(?i)birth|born|^dob$")
LATEST = re.compile(r"(?i)(^|_)(updat|modif|last(?!_?name)|latest|final|delet|death)")
LOADER = re.compile(r"(?i)^_(?!id$)|(^|_)(etl|elt|dwh?|loaded|ingest\w*|extract\w*|synced)(_|$)")
_OVERWRITTEN = re.compile(LATEST.pattern + r"|clos|cancel|expir|churn|(^|_)(end|due|until)")
_CREATED = re.compile(r"(?i)creat")
_FIRST = re.compile(r"(?i)^(date|time|timestamp|datetime|day|ts)$|timestamp|sched|order|start")
_DATE_NAME = re.compile(r"(?i)date|(^|_)(day|dt|on)$")
_CAMEL_TIME = re.compile(r"[a-z](At|Time|Timestamp)$")
# Names of columns that give a time as a number, the finest first.
_CLOCKS = ("timestamp", "time", "ts", "day", "week", "month", "year", "season")
_GLANCED_ROWS = 10_000
_NEARLY_ALL = 0.95


def as_dates(column: pa.Array) -> np.ndarray:
    """The cells as microseconds, or NaN. A cell that may be read in two ways gets NaN."""
    dates = read_values(with_null_words_removed(as_text(column)), "date", None)
    return dates.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _glance(draft: TableDraft, names: list[str]) -> dict[str, pa.Array]:
    chunk = next(draft.profile.table.chunks(names), None) if names else None
    return {name: chunk.columns[name][:_GLANCED_ROWS] for name in names} if chunk else {}


def mark_dates(draft: TableDraft) -> None:
    """Takes numbers for dates where the name and all values say so, such as 20240131 or Unix seconds."""
    columns = draft.profile.columns
    named = [
        name
        for name, column in columns.items()
        if column.kind == "number"
        and any(form.search(name) for form in (TIME_LIKE_NAME, _DATE_NAME, _CAMEL_TIME))
    ]
    for name, values in _glance(draft, named).items():
        words = with_null_words_removed(as_text(values)).drop_null()
        is_short = all(len(word) <= 6 for word in words[:100].to_pylist())  # 930101 might be any number
        if len(words) and not np.isnan(as_dates(words)).any() and (not is_short or _DATE_NAME.search(name)):
            columns[name].kind, columns[name].is_mixed = "date", False
            draft.dates.append(name)
            draft.guesses["dates"] = "numbers that stand for dates"


def _likeliest_first(draft: TableDraft, names: list[str]) -> list[str]:
    """A row came at the earliest of its dates. A date that many rows lack is a later step."""
    columns = draft.profile.columns
    most = max((columns[name].filled for name in names), default=0)
    ranks = dict.fromkeys(names, 0.0)
    if len(names) > 1:
        times = pd.DataFrame({name: as_dates(values) for name, values in _glance(draft, names).items()})
        ranks |= times.rank(axis=1).median().dropna().to_dict()
    return sorted(
        names,
        key=lambda name: (
            columns[name].filled < _NEARLY_ALL * most,
            not _CREATED.search(name),
            ranks[name],
            not _FIRST.search(name),
        ),
    )


def _time_columns(draft: TableDraft, kind: str) -> list[str]:
    """The columns of this kind that may say when a row came, the likeliest first."""
    names = []
    for name, column in draft.profile.columns.items():
        has_role = name == draft.id or name in draft.links
        is_mostly_filled = 2 * column.filled > draft.profile.rows
        is_other_time = any(form.search(name) for form in (BIRTH, _OVERWRITTEN, LOADER))
        if column.kind == kind and is_mostly_filled and not (column.is_mixed or has_role or is_other_time):
            names.append(name)
    if kind == "number":
        return [name for clock in _CLOCKS for name in names if stem(name) == stem(clock)]
    return _likeliest_first(draft, names)


def guess_times(drafts: Drafts) -> None:
    """Gives each table a column of times. All are dates, unless the events have only numbers."""
    events = [draft for draft in drafts.values() if draft.links] or list(drafts.values())
    has_numbers = any(_time_columns(event, "number") for event in events)
    has_dates = any(_time_columns(event, "date") for event in events)
    kind = "number" if has_numbers and not has_dates else "date"
    for draft in drafts.values():
        names = _time_columns(draft, kind)
        if names and (kind == "date" or any(names[0] in event.profile.columns for event in events)):
            draft.time = names[0]
            draft.guesses["time"] = "this column says when the row came"


def inherit_times(drafts: Drafts) -> None:
    """Gives a table without times, such as an order's lines, the time of the event that it links to.

    A table that events link to, such as the customers, has always been there.
    """
    with_events = {parent for draft in drafts.values() if draft.time for parent in draft.links.values()}
    for _ in drafts:  # each round reaches one link further
        for name, draft in drafts.items():
            for link, parent in draft.links.items():
                is_event = drafts[parent].time and set(drafts[parent].links.values()) - {parent}
                if draft.time is None and is_event and name not in with_events:
                    draft.time = link
                    draft.guesses["time"] = f"a row came with the row of {parent!r} that it links to"
