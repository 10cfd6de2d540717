"""Finding drafted columns that hold the future: those that sum up *all* of a row's later events.

A database overwrites a column such as `total_spent`, so an example in the past would read its final value.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.tables.cells.parsing import read_values, with_null_words_removed
from dist_gnn.tables.cells.values import as_integers, as_text
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.schema.event_times import as_dates
from dist_gnn.tables.schema.table_draft import Drafts, TableDraft

_SUMMARY_NAME = re.compile(
    r"(?i)churn|laps|activ|dormant|status|total|lifetime|l?tv$|clv|spen[dt]|balance|recen|since"
    r"|(?<!dis)(?<!ac)count$|^n(um)?_"
)
_SAMPLED_ROWS = 5000
_MOST_EVENTS = 200_000  # that are kept, to follow a second link from them
_FEWEST_ROWS = 20
_MOST_NUMBERS = 12
_MULTIPLIED = 4  # this many numbers of a table are also multiplied in pairs, as a quantity is by a price
_FEW_VALUES = 8
_NEARLY_EQUAL = 0.97
_ALIKE = 0.6  # enough for a column whose name suggests a summary
_MOST_EARLY = 0.2  # the share of rows that may be dated after their first event


def _numbers(column: pa.Array) -> np.ndarray:
    words = with_null_words_removed(as_text(column))
    return read_values(words, "number", None).to_numpy(zero_copy_only=False)


def _keys(column: pa.Array) -> np.ndarray:
    text = as_text(column)
    return pc.coalesce(as_integers(text).cast(pa.string()), text).to_numpy(zero_copy_only=False)


def _frames(
    draft: TableDraft, keys: Sequence[str], columns: Sequence[str], wanted: pd.Index | None = None
) -> Iterator[pd.DataFrame]:
    """The `keys` as text and the `columns` as numbers, for the rows whose first key is `wanted`."""
    for chunk in draft.profile.table.chunks([*keys, *columns]):
        if wanted is not None:
            chunk = chunk.take(np.flatnonzero(pd.Index(_keys(chunk.columns[keys[0]])).isin(wanted)))
        frame = {("key", name): _keys(chunk.columns[name]) for name in keys}
        for name in columns:
            kind, values = draft.profile.columns[name].kind, chunk.columns[name]
            if kind in ("date", "number"):
                frame["value", name] = as_dates(values) if kind == "date" else _numbers(values)
            else:
                frame["value", name] = as_text(values).to_numpy(zero_copy_only=False)
        yield pd.DataFrame(frame)


def _children(drafts: Drafts, parent: str) -> Iterator[tuple[str, TableDraft, str]]:
    """Each table with times that links to `parent`, and its link."""
    for name, draft in drafts.items():
        for link, linked in draft.links.items():
            if (
                linked == parent
                and draft.time
                and not any(column.has_lists for column in draft.key_columns(link))
            ):
                yield name, draft, link


def _summaries(drafts: Drafts, name: str, link: str, owners: pd.Series, goes_on: bool) -> pd.DataFrame:
    """For each owner: the count, sums and extreme times of a table's rows, and of rows that link to them.

    `owners` has the owner of each id that the link may name.
    """
    draft = drafts[name]
    free = draft.free_columns()
    numbers = [column for column in free if free[column].kind == "number"][:_MOST_NUMBERS]
    time = [draft.time] if draft.time and draft.time not in draft.links else []
    goes_on &= draft.id not in (ROW_NUMBER, link)
    by_chunk, onward = [], list[pd.Series]()
    for rows in _frames(draft, [link, draft.id] if goes_on else [link], [*numbers, *time], owners.index):
        owner = rows["key", link].map(owners)
        terms = {f"the count of {name}": np.ones(len(rows))}
        terms |= {f"the sum of {name}.{column}": rows["value", column] for column in numbers}
        for one, other in combinations(numbers[:_MULTIPLIED], 2):
            terms[f"the sum of {name}.{one} * {other}"] = rows["value", one] * rows["value", other]
        sums = pd.DataFrame(terms).groupby(owner).sum()
        for column in time:
            times = rows["value", column].groupby(owner)
            sums[f"the first time of {name}"], sums[f"the last time of {name}"] = times.min(), times.max()
        by_chunk.append(sums)
        if goes_on and sum(map(len, onward)) <= _MOST_EVENTS:
            onward.append(pd.Series(owner.to_numpy(), rows["key", draft.id].to_numpy()))
    if not by_chunk:
        return pd.DataFrame()
    chunks = pd.concat(by_chunk)
    how = {title: {"the first": "min", "the last ": "max"}.get(title[:9], "sum") for title in chunks}
    found = [chunks.groupby(level=0).agg(how)]
    if onward and sum(map(len, onward)) <= _MOST_EVENTS:
        middles = pd.concat(onward)
        middles = middles[~middles.index.duplicated()]
        found += [_summaries(drafts, child, key, middles, False) for child, _, key in _children(drafts, name)]
    return pd.concat(found, axis=1)


def _cut_agreement(is_value: pd.Series, summary: pd.Series) -> float:
    """How well a cut in `summary` tells one value from the others: 1 if perfectly, and 0 if not at all."""
    counts = is_value.groupby(summary).agg(["sum", "size"])
    below, positives = counts.cumsum(), counts["sum"].sum()
    errors = (below["size"] - below["sum"]) + (positives - below["sum"])
    fewest = min(errors.min(), len(summary) - errors.max())
    rarer = min(positives, len(summary) - positives)
    return 1 - fewest / rarer if 2 * rarer >= _FEWEST_ROWS else 0


def _agreement(values: pd.Series, summary: pd.Series, is_time: bool) -> float:
    """How nearly a column follows from a summary, from 0 to 1."""
    is_known = values.notna() & summary.notna()
    values, summary = values[is_known], summary[is_known]
    distinct = values.unique()
    if len(values) < _FEWEST_ROWS or len(distinct) < 2 or summary.nunique() < 2:
        return 0
    if len(distinct) > 2 and pd.api.types.is_numeric_dtype(values):
        return abs(values.rank().corr(summary.rank()))
    # A plan may well decide how much somebody buys. But only a status says when they last did.
    if len(distinct) <= _FEW_VALUES and (is_time or _SUMMARY_NAME.search(str(values.name))):
        return max(_cut_agreement(values == value, summary) for value in distinct)
    return 0


def _follows_the_start(values: pd.Series, title: str, summaries: pd.DataFrame) -> bool:
    """Whether a column follows a last time only as it follows the first, as a year of birth does."""
    if not title.startswith("the last") or _SUMMARY_NAME.search(str(values.name)):
        return False
    first, last = (
        _agreement(values, summaries[title.replace("last", end, 1)], is_time=True)
        for end in ("first", "last")
    )
    return 1 - first < 2 * (1 - last)


def _mark_leaks(draft: TableDraft, rows: pd.DataFrame, summaries: pd.DataFrame) -> None:
    for name in rows.columns.drop(draft.time, errors="ignore"):
        agreements = {
            title: _agreement(rows[name], summary, is_time=title.startswith("the last"))
            for title, summary in summaries.items()
            if not (title.startswith("the first") or _follows_the_start(rows[name], title, summaries))
        }
        title = max(agreements, key=agreements.__getitem__)
        if agreements[title] >= (_ALIKE if _SUMMARY_NAME.search(name) else _NEARLY_EQUAL):
            draft.exclude[name] = f"it follows {title} over all time, so it holds the future"


def _check_table(drafts: Drafts, name: str) -> None:
    draft = drafts[name]
    events = [
        (child, link)
        for child, other, link in _children(drafts, name)
        if other.time != link and child != name
    ]
    if not events or draft.id == ROW_NUMBER:
        return
    free = draft.free_columns()
    columns = [column for column in free if free[column].kind in ("number", "boolean", "category")]
    columns += [draft.time] if draft.time and draft.time not in draft.links else []
    share = min(1, _SAMPLED_ROWS / max(1, draft.profile.rows))
    sample = [frame.sample(frac=share, random_state=0) for frame in _frames(draft, [draft.id], columns)]
    if not (sample and columns):
        return
    rows = pd.concat(sample).drop_duplicates(("key", draft.id), keep="last")
    rows = rows["value"].set_axis(rows["key", draft.id].to_numpy())
    owners = pd.Series(rows.index, rows.index)
    for child, link in events:
        summaries = _summaries(drafts, child, link, owners, goes_on=True).reindex(rows.index)
        if not summaries.notna().any(axis=None):
            continue
        first, last = (summaries.get(f"the {end} time of {child}") for end in ("first", "last"))
        if draft.time in rows and first is not None:
            if (rows[draft.time] == last)[last.notna()].mean() >= _NEARLY_EQUAL:
                continue  # they came with the row, as an invoice's lines do
            if (rows[draft.time] > first)[first.notna()].mean() > _MOST_EARLY:
                draft.notes.append(
                    f"{draft.time!r} is not the `time`, since rows of {child!r} come before it"
                )
                rows, draft.time = rows.drop(columns=draft.time), None
        sums = [title for title in summaries if " time of " not in title[:18]]
        _mark_leaks(draft, rows, summaries.fillna(dict.fromkeys(sums, 0)))


def find_leaks(drafts: Drafts) -> None:
    """Excludes the columns that hold the future, and takes back a `time` that follows the row's events."""
    for name in drafts:
        _check_table(drafts, name)
