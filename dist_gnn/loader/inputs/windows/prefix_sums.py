"""Running sums beside each node's edges, in time order. Two searches then give the sums over any window.

A ledger has the arrays `nodes`, `indptr`, `times` and `sums`. An entry's terms are a 1, each column's value,
and for each column whether it has a value.

The main ledger has each edge at its own time, with the values known then. A value that comes or changes later
is in a ledger of each window's own, twice. Under the number 2 * node, the change is at the time when it came.
Under 2 * node + 1, it is taken back at the edge's time, so that it leaves the window together with its edge.

Far values are not in `sums`. Their digits have running sums of their own, in `far_sums`: a run for each node,
term and place that has any. `far_runs` numbers the runs, and `far_keys` has each entry's run and time.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from dist_gnn.files.scratch import Arrays, digest, joined_arrays
from dist_gnn.loader.examples.queries.query import QueryColumn
from dist_gnn.loader.examples.queries.values import Convert, as_numbers, is_among, node_values
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.store.history import revision_times, times_in
from dist_gnn.store.indexes.far_sums import PLACES, FarSums, far_digits, near
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.reader import whole_rows
from dist_gnn.store.sorted_arrays import NONE, latest_by, ranges, running_sums, timed_keys
from dist_gnn.store.updates.delta import Delta
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.schema.definition import NO_TIME, Feature

_EDGES = 1 << 16  # at a time


class Summed(BaseModel):
    """A number that each edge has, or its source."""

    feature: Feature | None = None  # without one, the number is 1 for a node's first edge of each time
    node_type: int | None = None  # None for a feature of the edge
    category: str | None = None  # the number is then 1 for this value, and otherwise 0
    counts_gaps: bool = False  # the number is then 1 for a gap

    @property
    def title(self) -> str:
        assert self.feature
        return self.feature.name + (
            " is empty" if self.counts_gaps else f" = {self.category}" if self.category else ""
        )

    @property
    def column(self) -> QueryColumn:
        assert self.feature
        return QueryColumn(
            self.feature.stored_name, self.feature.kind, self.node_type, None, self.feature.known_at
        )

    @property
    def convert(self) -> Convert:
        return partial(is_among, (self.category,)) if self.category else as_numbers


class Sources:
    """The values of stored nodes at any time."""

    def __init__(self, stored: TargetedGraph) -> None:
        self.stored = stored

    def values(self, summed: Summed, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        return node_values(self.stored, summed.column, summed.convert, nodes, times)

    def revisions(self) -> list[np.ndarray]:
        """Sorted `timed_keys` of the times at which a node's values may change."""

        def pieces(stored: TargetedGraph) -> Iterator[Arrays]:
            keys = [timed_keys(*each) for each in revision_times(stored)]
            yield {"keys": np.sort(np.concatenate([timed_keys(NONE, 0), *keys]))}

        return [mapped_arrays(self.stored, "revisions", pieces)["keys"]]


class RequestSources(Sources):
    """Those of a request's new nodes too."""

    def __init__(self, delta: Delta) -> None:
        super().__init__(cast(TargetedGraph, delta.stored))
        self._delta = delta

    def _rows(self, of: int) -> pa.RecordBatch:
        """All versions of a type's new nodes."""
        schema = self.stored.schema("history", of)
        nodes = np.sort(self._delta.ids.new[of])
        columns = [self._delta.columns[of].get(name)[1] for name in schema.names[2:]]
        first = pa.record_batch([nodes, np.full(len(nodes), NO_TIME), *columns], schema.names).cast(schema)
        later = [self._delta.versions[of].cast(schema)] if of in self._delta.versions else []
        return pa.concat_batches([first, *later]).sort_by(
            [("node", "ascending"), ("known_from", "ascending")]
        )

    @cached_property
    def _new(self) -> dict[int, pa.RecordBatch]:
        return {of: self._rows(of) for of, nodes in enumerate(self._delta.ids.new) if len(nodes)}

    def values(self, summed: Summed, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        is_new = nodes >= self._delta.ids.first_new
        values = super().values(summed, np.where(is_new, -1, nodes), times)
        if is_new.any():
            rows = self._new[summed.node_type or 0]
            keys = timed_keys(rows["node"].to_numpy(), rows["known_from"].to_numpy())
            _, places = latest_by(keys, nodes[is_new], times[is_new])
            assert summed.feature
            guard = summed.feature.known_at
            is_known = known_at_times(rows[guard])[places] <= times[is_new] if guard else True
            values[is_new] = np.where(
                is_known, summed.convert(rows[summed.feature.stored_name])[places], np.nan
            )
        return values

    def revisions(self) -> list[np.ndarray]:
        types = self._delta.ids.types
        keys = [
            timed_keys(*each) for of, rows in self._new.items() for each in times_in(rows, types[of].roles)
        ]
        return [*super().revisions(), np.sort(np.concatenate([timed_keys(NONE, 0), *keys]))]


def _terms(
    sources: Sources, columns: Sequence[Summed], edges: pa.RecordBatch, times: np.ndarray
) -> np.ndarray:
    values = np.empty((len(edges), len(columns)))
    for place, each in enumerate(columns):
        if each.feature is None:
            own = np.zeros(len(edges))
            own[
                np.unique(timed_keys(edges["dst"].to_numpy(), edges["since"].to_numpy()), return_index=True)[
                    1
                ]
            ] = 1
        elif each.node_type is None:
            own = each.convert(edges[each.feature.stored_name])
        else:
            own = sources.values(each, edges["src"].to_numpy(), times)
        values[:, place] = np.isnan(own) if each.counts_gaps else own
    return np.hstack([np.ones((len(edges), 1)), np.nan_to_num(values), ~np.isnan(values)])


def _entries(nodes: np.ndarray, times: np.ndarray, *terms: np.ndarray) -> Arrays:
    """An entry adds its row of each of the `terms`."""
    order = np.lexsort([times, nodes])
    owners, counts = np.unique(nodes, return_counts=True)
    sums = running_sums(nodes[order], np.sum([near(each) for each in terms], 0)[order])
    cells, places, digits = map(np.concatenate, zip(*map(far_digits, terms), strict=True))
    rows, columns = np.divmod(cells, sums.shape[1])
    runs = (nodes[rows].astype(np.int64) * sums.shape[1] + columns) * PLACES + places
    far = np.lexsort([times[rows], runs])
    return {"nodes": owners, "indptr": counts.cumsum(), "times": times[order], "sums": sums} | {
        "far_runs": np.unique(runs),
        "far_keys": timed_keys(runs, times[rows])[far],
        "far_sums": running_sums(runs[far], digits[far]),
    }


def add_far(sums: FarSums, ledger: Arrays, nodes: np.ndarray, times: np.ndarray, signs: np.ndarray) -> None:
    """Adds each node's far values up to each of its `times`, to sums of shape (nodes, windows, terms).

    `signs` has shape (times, windows).
    """
    if not len(ledger["far_runs"]):
        return
    width = ledger["sums"].shape[1]
    starts, stops = (
        ledger["far_runs"].searchsorted((nodes.astype(np.int64) + end) * width * PLACES) for end in (0, 1)
    )
    rows = np.arange(len(nodes)).repeat(stops - starts)
    runs = ledger["far_runs"][ranges(starts, stops - starts)]
    for own, signed in zip(times.T, signs, strict=True):
        is_there, last = latest_by(ledger["far_keys"], runs, own[rows])
        digits = np.where(is_there, ledger["far_sums"][last], 0)
        for window in np.flatnonzero(signed):
            cells = (rows * len(signed) + window) * width + runs // PLACES % width
            sums.add(cells, runs % PLACES, signed[window] * digits)


def _late_entries(
    sources: Sources, columns: Sequence[Summed], edges: pa.RecordBatch, length: float
) -> Arrays:
    src, since = edges["src"].to_numpy(), edges["since"].to_numpy()
    found = []
    for keys in sources.revisions():
        starts = keys.searchsorted(timed_keys(src, since), side="right")
        counts = (keys.searchsorted(timed_keys(src, since + length)) - starts).clip(min=0)
        found.append(timed_keys(np.arange(len(src)).repeat(counts), keys[ranges(starts, counts)].imag))
    changes = np.unique(np.concatenate(found))
    rows, times = changes.real.astype(np.int64), changes.imag
    before = np.where(np.diff(rows, prepend=-1) > 0, since[rows], np.roll(times, 1))
    own = edges.take(rows)
    new, old = (_terms(sources, columns, own, each) for each in (times, before))
    nodes = 2 * own["dst"].to_numpy().astype(np.int64)
    return _entries(
        np.append(nodes, nodes + 1),
        np.append(times, since[rows]),
        np.vstack([new, -new]),
        np.vstack([-old, old]),
    )


def ledger_pieces(
    sources: Sources, columns: Sequence[Summed], batches: Iterable[pa.RecordBatch], length: float | None
) -> Iterator[Arrays]:
    """The main ledger, or that of the late values in a window of this `length`.

    No node's edges span two batches.
    """
    yield _entries(NONE, np.empty(0), np.empty((0, 1 + 2 * len(columns)))) | {"indptr": np.zeros(1, np.int64)}
    done = 0
    for edges in batches if length is None or any(map(len, sources.revisions())) else ():
        if length is None:
            since = edges["since"].to_numpy()
            piece = _entries(edges["dst"].to_numpy(), since, _terms(sources, columns, edges, since))
        else:
            piece = _late_entries(sources, columns, edges, length)
        yield piece | {"indptr": done + piece["indptr"]}
        done += len(piece["times"])


def stored_ledger(
    stored: TargetedGraph, view: View, of: int, columns: Sequence[Summed], length: float | None
) -> Arrays:
    """A ledger of the edges of one type that the view shows. Each machine maps the whole graph's."""

    def batches() -> Iterator[pa.RecordBatch]:
        hidden = hidden_nodes(stored, view)
        names = [each.feature.stored_name for each in columns if each.feature and each.node_type is None]
        for rows in visible_edges(stored, view, names, range(len(hidden)), of):
            rows = rows.filter(~(hidden[rows["src"].to_numpy()] | hidden[rows["dst"].to_numpy()]))
            yield from (rows[start : start + _EDGES] for start in range(0, len(rows), _EDGES))

    if length is not None and not any(map(len, Sources(stored).revisions())):
        return joined_arrays(ledger_pieces(Sources(stored), columns, (), length))
    name = f"running-sums-{digest(view, stored.target.key_for(view), of, columns, length)}"
    return mapped_arrays(
        stored, name, lambda _: ledger_pieces(Sources(stored), columns, whole_rows(batches()), length)
    )
