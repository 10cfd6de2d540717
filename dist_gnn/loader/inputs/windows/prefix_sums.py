"""Prefix sums beside each node's edges, in time order. Two searches then give the sums over any window.

A table of prefix sums is a dictionary of arrays. Its entries are sorted by node and time:
- `nodes` and `indptr` say where each node's entries lie;
- `times` has each entry's time, and `sums` the sum of the node's `edge_terms` up to that entry.

The main table has each edge at its own time, with the values known then. A value that comes or changes later
is in a table of late values, one for each length of window. Such a change has two entries. Under the number
2 * node, it is added at the time when it came. Under 2 * node + 1, it is taken back at the edge's time, so
that it leaves the window together with its edge. The length `UNTIL_NEXT` is for latest values: its table has
the changes that come while an edge is its node's latest.

Far values, which are 2²⁴ or more in size, are not in `sums`, because they would round away the smaller ones.
`far_sums.py` splits them into digits. The digits form a series for each node, term and digit position.
`far_series` has the series' numbers, `far_keys` each digit's series and time, and `far_sums` the prefix sums.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.files.arrays import Arrays, joined_arrays
from dist_gnn.files.scratch import digest
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.inputs.windows.terms import Sources, Summed, edge_terms, with_counted_times
from dist_gnn.store.indexes.far_sums import PLACES, FarSums, far_digits, near
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.indexes.paths import path_edges
from dist_gnn.store.reader import whole_rows
from dist_gnn.store.sorted_arrays import NONE, latest_by, ranges, running_sums, timed_keys
from dist_gnn.tables.schema.definition import LinkPath

UNTIL_NEXT = np.inf
_CHUNK_EDGES = 1 << 16


def _series(nodes: np.ndarray, terms: np.ndarray | int, places: np.ndarray | int, width: int) -> np.ndarray:
    """The number of each node's series of far digits for a term and a place. A node has `width` terms."""
    return (nodes.astype(np.int64) * width + terms) * PLACES + places


def _far_prefix_sums(nodes: np.ndarray, times: np.ndarray, addends: Sequence[np.ndarray]) -> Arrays:
    """The `far_` arrays for the entries of `_prefix_sums`."""
    width = addends[0].shape[1]
    by_addend = [far_digits(addend) for addend in addends]
    cells, places, digits = map(np.concatenate, zip(*by_addend, strict=True))
    entries, terms = np.divmod(cells, width)
    series = _series(nodes[entries], terms, places, width)
    order = np.lexsort([times[entries], series])
    return {
        "far_series": np.unique(series),
        "far_keys": timed_keys(series, times[entries])[order],
        "far_sums": running_sums(series[order], digits[order]),
    }


def _prefix_sums(nodes: np.ndarray, times: np.ndarray, *addends: np.ndarray) -> Arrays:
    """A table of prefix sums whose `indptr` lacks its first 0. An entry adds its row of each addend.

    The addends are passed separately, because adding a far value to a small one would lose digits.
    """
    order = np.lexsort([times, nodes])
    distinct_nodes, counts = np.unique(nodes, return_counts=True)
    near_terms = np.sum([near(addend) for addend in addends], axis=0)
    return {
        "nodes": distinct_nodes,
        "indptr": counts.cumsum(),
        "times": times[order],
        "sums": running_sums(nodes[order], near_terms[order]),
        **_far_prefix_sums(nodes, times, addends),
    }


def add_far(sums: FarSums, table: Arrays, nodes: np.ndarray, times: np.ndarray, signs: np.ndarray) -> None:
    """Add each node's far values up to each of its `times`, to sums of shape (nodes, windows, terms).

    `times` has shape (nodes, bounds). `signs` has shape (bounds, windows), and says whether the values up
    to a bound are added to a window (1), taken from it (-1), or neither (0).
    """
    all_series = table["far_series"]
    if not len(all_series):
        return
    width, windows = table["sums"].shape[1], signs.shape[1]
    starts = all_series.searchsorted(_series(nodes, 0, 0, width))
    counts = all_series.searchsorted(_series(nodes, width, 0, width)) - starts

    # From here on, each array has an element for each series of one of the nodes.
    series = all_series[ranges(starts, counts)]
    rows = np.arange(len(nodes)).repeat(counts)
    terms, places = series // PLACES % width, series % PLACES
    for bounds, signs_by_window in zip(times.T, signs, strict=True):
        has_digits, last = latest_by(table["far_keys"], series, bounds[rows])
        digits = np.where(has_digits, table["far_sums"][last], 0)
        for window in np.flatnonzero(signs_by_window):
            cells = (rows * windows + window) * width + terms
            sums.add(cells, places, signs_by_window[window] * digits)


def _next_times(edges: pa.RecordBatch) -> np.ndarray:
    """For each edge: the next later time of an edge into the same node, or infinity."""
    keys = timed_keys(edges["dst"].to_numpy(), edges["since"].to_numpy())
    distinct, places = np.unique(keys, return_inverse=True)
    has_next = np.diff(distinct.real, append=-1) == 0
    return np.where(has_next, np.roll(distinct.imag, -1), np.inf)[places]


def _changes_within(sources: Sources, edges: pa.RecordBatch, length: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the edges that end, or whose source changes, within `length` after the edge came.

    Each change's time comes too. They are sorted by row and time.
    """
    src, since = edges["src"].to_numpy(), edges["since"].to_numpy()
    ends = np.nextafter(_next_times(edges), np.inf) if length == UNTIL_NEXT else since + length
    changes = []
    for keys in sources.change_times():
        starts = keys.searchsorted(timed_keys(src, since), side="right")
        counts = (keys.searchsorted(timed_keys(src, ends)) - starts).clip(min=0)
        changes.append(timed_keys(np.arange(len(edges)).repeat(counts), keys[ranges(starts, counts)].imag))
    if "until" in edges.schema.names:
        until = edges["until"].to_numpy()
        rows = np.flatnonzero((since < until) & (until < ends))
        changes.append(timed_keys(rows, until[rows]))
    distinct = np.unique(np.concatenate(changes))
    return distinct.real.astype(np.int64), distinct.imag


def _late_prefix_sums(
    sources: Sources, columns: Sequence[Summed], edges: pa.RecordBatch, length: float
) -> Arrays:
    """The table of late values, for these edges and a window of this length."""
    rows, changed_at = _changes_within(sources, edges, length)
    edges = edges.take(rows)  # an edge for each change
    since = edges["since"].to_numpy()
    is_first_change = np.diff(rows, prepend=-1) > 0
    previous_at = np.where(is_first_change, since, np.roll(changed_at, 1))
    new = edge_terms(sources, columns, edges, changed_at)
    old = edge_terms(sources, columns, edges, previous_at)

    # Each change adds new - old when it comes, and old - new at its edge's time.
    adding = 2 * edges["dst"].to_numpy().astype(np.int64)
    taking_back = adding + 1
    nodes, times = np.append(adding, taking_back), np.append(changed_at, since)
    return _prefix_sums(nodes, times, np.vstack([new, -new]), np.vstack([-old, old]))


def prefix_sum_chunks(
    sources: Sources, columns: Sequence[Summed], chunks: Iterable[pa.RecordBatch], length: float | None
) -> Iterator[Arrays]:
    """A table of prefix sums in chunks: the main table, or that of late values for a window of this `length`.

    All edges into a node must be in one of the `chunks`.
    """
    empty = _prefix_sums(NONE, np.empty(0), np.empty((0, 1 + 2 * len(columns))))
    yield empty | {"indptr": np.zeros(1, np.int64)}
    if length is not None and not sources.have_changes():
        return
    entries = 0
    for edges in map(with_counted_times, chunks):
        if length is None:
            since = edges["since"].to_numpy()
            table = _prefix_sums(edges["dst"].to_numpy(), since, edge_terms(sources, columns, edges, since))
        else:
            table = _late_prefix_sums(sources, columns, edges, length)
        yield table | {"indptr": entries + table["indptr"]}
        entries += len(table["times"])


def mapped_prefix_sums(
    stored: TargetedGraph,
    view: View,
    edge_type: int,
    columns: Sequence[Summed],
    length: float | None,
    through: int | None = None,
) -> Arrays:
    """A table of prefix sums for the edges of one type that the view shows. Each machine maps all of it.

    With `through`, the edges are links, and are followed on through the link of that number.
    """
    sources = Sources(stored)

    def visible(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        nodes = range(stored.manifest.size)
        if through is None:
            return visible_edges(stored, view, names, nodes, edge_type)
        edges = path_edges(stored, LinkPath(stored.manifest.edge_types[edge_type].relation, through), nodes)
        return (
            rows if view.until is None else rows.filter(pc.field("since") <= view.until) for rows in edges
        )

    def chunks() -> Iterator[pa.RecordBatch]:
        hidden = hidden_nodes(stored, view)
        names = [
            summed.feature.stored_name for summed in columns if summed.feature and summed.node_type is None
        ]
        for rows in visible(names):
            rows = rows.filter(~(hidden[rows["src"].to_numpy()] | hidden[rows["dst"].to_numpy()]))
            yield from (rows[start : start + _CHUNK_EDGES] for start in range(0, len(rows), _CHUNK_EDGES))

    if length is not None and not sources.have_changes():  # the table is empty, and needs no file
        return joined_arrays(prefix_sum_chunks(sources, columns, (), length))
    name = f"prefix-sums-{digest(view, stored.target.key_for(view), edge_type, columns, length, through)}"
    return mapped_arrays(
        stored, name, lambda _: prefix_sum_chunks(sources, columns, whole_rows(chunks()), length)
    )
