"""The numbers that each edge adds to a window's sums, from the edge's own columns and from its source's."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from dist_gnn.files.arrays import Arrays
from dist_gnn.store.history import revision_times, times_in
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.indexes.numbers import Convert, NodeNumbers, as_numbers, is_among
from dist_gnn.store.links import change_times
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, timed_keys
from dist_gnn.store.updates.delta import Delta
from dist_gnn.tables.schema.definition import NO_TIME, Feature


class Summed(BaseModel):
    """A number to sum over a window. It comes from each edge, or from the edge's source."""

    feature: Feature | None = None  # without one, the number is 1 for a node's first edge at each time
    node_type: int | None = None  # None for a feature of the edge
    category: str | None = None  # the number is then 1 for this value, and otherwise 0
    counts_gaps: bool = False  # if true, the number is 1 for a null. Stored runs use this name, so keep it

    @property
    def title(self) -> str:
        assert self.feature
        if self.counts_gaps:
            return f"{self.feature.name} is empty"
        return f"{self.feature.name} = {self.category}" if self.category else self.feature.name

    @property
    def convert(self) -> Convert:
        return partial(is_among, (self.category,)) if self.category else as_numbers


def _sorted_keys(nodes_and_times: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    keys = [timed_keys(nodes, times) for nodes, times in nodes_and_times]
    return np.sort(np.concatenate([timed_keys(NONE, 0), *keys]))


class Sources:
    """The values of edges' stored source nodes, at any time."""

    def __init__(self, stored: StoredGraph) -> None:
        self.stored = stored

    def values(self, column: NodeNumbers, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """A column of these nodes, as it was known at their times."""
        return column.stored_at(self.stored, nodes, times)

    def change_times(self) -> list[np.ndarray]:
        """Arrays of sorted `timed_keys`, of the times at which a node's values may change."""

        def chunks(stored: StoredGraph) -> Iterator[Arrays]:
            yield {"keys": _sorted_keys(revision_times(stored))}

        return [mapped_arrays(self.stored, "revisions", chunks)["keys"]]

    def have_changes(self) -> bool:
        """Whether any node has a revision, a late value or a changed link."""
        return any(map(len, self.change_times()))


class RequestSources(Sources):
    """The values of edges' source nodes at any time, including nodes that a request added."""

    def __init__(self, delta: Delta) -> None:
        super().__init__(delta.stored)
        self._delta = delta

    def _rows(self, node_type: int) -> pa.RecordBatch:
        """The first rows and the revisions of a type's new nodes, all in the form of revisions."""
        schema = self.stored.schema("history", node_type)
        nodes = np.sort(self._delta.ids.new[node_type])
        features = [self._delta.columns[node_type].get(name)[1] for name in schema.names[2:]]
        rows = pa.record_batch([nodes, np.full(len(nodes), NO_TIME), *features], schema.names).cast(schema)
        if node_type in self._delta.revisions:
            rows = pa.concat_batches([rows, self._delta.revisions[node_type].cast(schema)])
        return rows

    @cached_property
    def _new_rows(self) -> dict[int, pa.RecordBatch]:
        new = self._delta.ids.new
        return {node_type: self._rows(node_type) for node_type, nodes in enumerate(new) if len(nodes)}

    def values(self, column: NodeNumbers, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        is_new = nodes >= self._delta.ids.first_new
        values = super().values(column, np.where(is_new, -1, nodes), times)
        if is_new.any():
            values[is_new] = column.new_at(self._new_rows[column.node_type], nodes[is_new], times[is_new])
        return values

    def change_times(self) -> list[np.ndarray]:
        changes = list[tuple[np.ndarray, np.ndarray]]()
        for node_type, rows in self._new_rows.items():
            changes += times_in(rows, self._delta.ids.types[node_type].roles)
        for change in self._delta.changes.values():
            if "until" in change.after.schema.names:
                changes += change_times(change.after.append_column("src", pa.array(change.ends & LOW_HALF)))
        return [*super().change_times(), _sorted_keys(changes)]


def with_counted_times(edges: pa.RecordBatch) -> pa.RecordBatch:
    """Adds `counts_time`, which is 1 for one of a node's edges at each time: the one that ends last."""
    order = np.arange(len(edges))
    if "until" in edges.schema.names:
        order = (-edges["until"].to_numpy()).argsort(kind="stable")
    keys = timed_keys(edges["dst"].to_numpy(), edges["since"].to_numpy())
    counts_time = np.zeros(len(edges))
    counts_time[order[np.unique(keys[order], return_index=True)[1]]] = 1
    return edges.append_column("counts_time", pa.array(counts_time))


def _numbers(sources: Sources, summed: Summed, edges: pa.RecordBatch, times: np.ndarray) -> np.ndarray:
    """Each edge's value for one summed column, as it was known at the edge's entry in `times`."""
    feature = summed.feature
    if feature is None:
        return edges["counts_time"].to_numpy()
    if summed.node_type is None:
        return summed.convert(edges[feature.stored_name])
    column = NodeNumbers(summed.node_type, feature.stored_name, feature.known_at, summed.convert)
    return sources.values(column, edges["src"].to_numpy(), times)


def edge_terms(
    sources: Sources, columns: Sequence[Summed], edges: pa.RecordBatch, times: np.ndarray
) -> np.ndarray:
    """A row for each edge: a 1, each column's value at these times, and whether each column has a value.

    The row of a link that has ended by then is all zeros.
    """
    values = np.empty((len(edges), len(columns)))
    for place, summed in enumerate(columns):
        numbers = _numbers(sources, summed, edges, times)
        values[:, place] = np.isnan(numbers) if summed.counts_gaps else numbers
    terms = np.hstack([np.ones((len(edges), 1)), np.nan_to_num(values), ~np.isnan(values)])
    if "until" in edges.schema.names:
        terms[edges["until"].to_numpy() <= times] = 0
    return terms
