"""A node column as float64 numbers, as of any time, for queries and windows. NaN stands for a null."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays, joined_arrays
from dist_gnn.files.scratch import digest
from dist_gnn.store.as_of import index_revisions, look_up
from dist_gnn.store.history import first_known_at_times, has_revisions, revision_rows
from dist_gnn.store.indexes.node_arrays import by_node, mapped_arrays
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.cells.parsing import read_values
from dist_gnn.tables.cells.values import as_integers, is_date, is_text, places_among
from dist_gnn.tables.schema.definition import NO_TIME

Convert = Callable[[pa.Array], np.ndarray]
"""From a stored column to numbers.

It must be a named function or a `partial` of one, because its name identifies the cached file.
"""


def as_numbers(column: pa.Array) -> np.ndarray:
    if is_text(column):
        column = read_values(column, "number", ".")
    if is_date(column):
        column = column.cast(pa.int64())
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(values == NO_TIME, np.nan, values)


def is_among(words: Sequence[float | str], column: pa.Array) -> np.ndarray:
    """1 for each value that is one of the words, and 0 for any other."""
    text = pa.array(words, pa.string())
    choices = pa.concat_arrays([text, as_integers(text).cast(pa.string()).drop_null()])
    return np.where(column.is_valid(), places_among(column.cast(pa.string()), choices).is_valid(), np.nan)


def _as_of(
    values: np.ndarray,
    nodes: np.ndarray,
    times: np.ndarray | float,
    first_known_at: Sequence[np.ndarray],
    indexes: Sequence[Arrays],
) -> np.ndarray:
    """Change the `values` of these nodes' first rows, in place, to what was known at the nodes' times."""
    as_of = look_up(nodes, times, first_known_at, indexes)
    for places, revised in as_of.revised:
        values[places] = revised
    for is_known in as_of.are_known:
        values[~is_known] = np.nan
    return values


@dataclass(frozen=True)
class NodeNumbers:
    """One column of one node type, and how it becomes numbers."""

    node_type: int
    name: str  # as stored
    known_at: str | None  # the stored name of its `known_at` column
    convert: Convert

    @property
    def _known_at_columns(self) -> list[str]:
        return [self.known_at] if self.known_at else []

    @property
    def _digest(self) -> str:
        convert = self.convert
        if isinstance(convert, partial):
            return digest(self.node_type, self.name, (convert.func.__name__, *map(repr, convert.args)))
        return digest(self.node_type, self.name, convert.__name__)

    def _index(self, chunks: Iterable[pa.RecordBatch]) -> Iterator[Arrays]:
        return index_revisions(
            chunks, lambda rows: self.convert(rows[self.name]), np.empty(0), self._known_at_columns
        )

    def stored_at(self, stored: StoredGraph, nodes: np.ndarray, times: np.ndarray | float) -> np.ndarray:
        """The numbers of these stored nodes, as they were known at their times. The node -1 gets NaN."""
        key = f"values-{self._digest}"
        values = by_node(stored, self.name, [self.node_type], self.convert, np.float64(np.nan), key)[nodes]
        values[nodes < 0] = np.nan
        known_at = [
            first_known_at_times(stored, self.node_type, name)[nodes] for name in self._known_at_columns
        ]

        def index(stored: StoredGraph) -> Iterator[Arrays]:
            return self._index(revision_rows(stored, self.node_type, [self.name, *self._known_at_columns]))

        indexes = []
        if self.name.startswith("x_") and has_revisions(stored, self.node_type):
            indexes.append(mapped_arrays(stored, f"revised-{key}", index))
        return _as_of(values, nodes, times, known_at, indexes)

    def new_at(self, rows: pa.RecordBatch, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The numbers of nodes that are not stored. `rows` has all their rows, in the form of revisions."""
        known_at = [np.full(len(nodes), np.inf) for _ in self._known_at_columns]
        return _as_of(
            np.full(len(nodes), np.nan), nodes, times, known_at, [joined_arrays(self._index([rows]))]
        )
