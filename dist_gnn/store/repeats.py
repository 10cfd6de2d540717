"""The rule for merging repeated edges, in `partition`, in updates and in requests.

The order of the repeats makes no difference. Rows with different times are not repeats.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.tables.cells.features import null_column, sort_keys
from dist_gnn.tables.schema.definition import Roles


@dataclass(frozen=True)
class Repeats:
    """The entries that have the same ends as another entry, in one group for each repeated edge."""

    rows: np.ndarray
    starts: np.ndarray  # where each group starts in `rows`
    merged: np.ndarray  # each group's place after merging

    @classmethod
    def find(cls, is_first: np.ndarray) -> "Repeats":
        rows = np.flatnonzero(~(is_first & np.append(is_first[1:], True)))
        starts = np.flatnonzero(is_first[rows])
        return cls(rows, starts, rows[starts] - starts + np.arange(len(starts)))

    def descending(self, values: np.ndarray) -> np.ndarray:
        """`rows`, with each group in descending order. `values[i]` has the sort keys of `rows[i]`."""
        groups = np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self.rows)))
        return self.rows[np.lexsort([*-values.T[::-1], groups])]

    def greatest(self, values: np.ndarray) -> np.ndarray:
        return self.descending(values)[self.starts]

    def agreed(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's row with the greatest code, and whether its codes differ. -1 is a null."""
        rows = self.descending(codes[self.rows, None])
        lowest = np.minimum.reduceat(codes[rows].astype(np.uint32), self.starts)
        return rows[self.starts], lowest != codes[rows[self.starts]].astype(np.uint32)


def first_entries(ends: np.ndarray, entries: pa.RecordBatch | None = None) -> np.ndarray:
    """Marks the first entry of each group of repeats. With `entries`, they must be sorted by time too.

    A link that begins when the same link ends is a repeat: the two are one unbroken link.
    """
    is_first = np.ones(len(ends), bool)
    np.not_equal(ends[1:], ends[:-1], out=is_first[1:])
    if entries is not None and "time" in entries.schema.names:
        lasts = entries["until" if "until" in entries.schema.names else "time"].to_numpy()
        is_first[1:] |= entries["time"].to_numpy()[1:] > lasts[:-1]
    return is_first


def merged_columns(
    entries: pa.RecordBatch, is_first: np.ndarray, merge: str
) -> tuple[dict[str, pa.Array], dict[str, np.ndarray]]:
    """Merge each group of repeats into one row. Also returns, by column, the pairs whose repeats disagree."""
    firsts = np.flatnonzero(is_first)
    repeats = Repeats.find(is_first)
    columns = {}
    conflicts = {}
    if merge == "sum" and "weight" not in entries.schema.names:
        columns["weight"] = np.diff(firsts, append=len(entries)).astype(np.float32)
    features = [name for name in entries.schema.names if name.startswith("x_")]
    if features:  # a merged edge keeps the features of one row
        greatest = repeats.greatest(sort_keys([entries[name].take(repeats.rows) for name in features]))
    for name in entries.schema.names[1:]:
        column = entries[name]
        if name == "weight":
            weights = column.to_numpy()
            columns[name] = weights[firsts]
            values = weights[repeats.descending(weights[repeats.rows, None])].astype(np.float64)
            combine = np.add if merge == "sum" else np.maximum
            columns[name][repeats.merged] = combine.reduceat(values, repeats.starts)
            continue
        if name == "time":
            best = repeats.rows[repeats.starts]
        elif name == "until":
            best = repeats.greatest(column.to_numpy()[repeats.rows, None])
        elif name in features:
            best = greatest
        else:
            codes = column if name == "split" else column.dictionary_encode().indices.fill_null(-1)
            best, differ = repeats.agreed(codes.to_numpy())
            conflicts[name] = entries["ends"].to_numpy()[best[differ]]
        chosen = firsts.copy()
        chosen[repeats.merged] = best
        columns[name] = column.take(chosen)
    return columns, conflicts


def entry_schema(roles: Roles) -> pa.Schema:
    """The columns in which a relation's edges are merged. Labels are text there, and splits are codes."""
    types = {"weight": pa.float32(), "label": pa.string(), "split": pa.int8(), "time": pa.float64()}
    columns = {"ends": pa.int64()} | {name: kind for name, kind in types.items() if name in roles.names}
    if roles.has_history:
        columns |= {"time": pa.float64(), "until": pa.float64()}
    return pa.schema(
        columns | {feature.stored_name: null_column(feature, 0).type for feature in roles.features}
    )
