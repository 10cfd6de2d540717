"""The links of a `Delta` that keeps the past. `store/links.py` says how their history is stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.store.links import next_change
from dist_gnn.store.sorted_arrays import LOW_HALF, last_of_each, timed_keys
from dist_gnn.store.updates.delta_revisions import Dating
from dist_gnn.tables.schema.definition import FOREVER, NO_TIME


@dataclass(frozen=True)
class GivenLinks:
    """One table's rows. Each says what its node links to from some time on, which may be nothing."""

    nodes: np.ndarray  # for each row
    times: np.ndarray  # each row's own time, or NO_TIME
    edges: pa.RecordBatch  # as entries
    rows: np.ndarray  # each edge's row


def _with(edges: pa.RecordBatch, **columns: np.ndarray) -> pa.RecordBatch:
    for name, values in columns.items():
        edges = edges.set_column(edges.schema.get_field_index(name), name, pa.array(values))
    return edges


def _last_changes(stored: pa.RecordBatch, nodes: np.ndarray) -> np.ndarray:
    """When each node's link last began or ended, in its `stored` edges."""
    distinct, places = np.unique(nodes, return_inverse=True)
    until = stored["until"].to_numpy()
    last = np.full(len(distinct), NO_TIME)
    times = np.where(until < FOREVER, until, stored["time"].to_numpy())
    np.maximum.at(last, distinct.searchsorted(stored["ends"].to_numpy() & LOW_HALF), times)
    return last[places]


def with_history(
    stored: pa.RecordBatch,
    given: Sequence[GivenLinks],
    first_new: int,
    dating: Callable[[], Dating],
    dates_new: bool,
) -> pa.RecordBatch:
    """The given nodes' edges after the change, unmerged. `stored` has all of their edges before it.

    Each row's links last until its node's next row. A new node's first links have always existed,
    unless `dates_new` is set.
    """
    nodes = np.concatenate([links.nodes for links in given])
    times = np.concatenate([links.times for links in given])
    order = np.lexsort([times, nodes])
    nodes, begins = nodes[order], times[order]
    is_first = np.diff(nodes, prepend=-1) != 0
    is_stored = nodes < first_new
    begins[is_first & ~is_stored] = dating().undated if dates_new else NO_TIME
    if is_stored.any():
        last = _last_changes(stored, nodes[is_stored])
        begins[is_stored] = dating().known_from(nodes[is_stored], begins[is_stored], last)

    # Of a node's rows that begin at one time, only the last is ever seen.
    changes = timed_keys(nodes, begins)
    is_seen = np.zeros(len(nodes), bool)
    is_seen[last_of_each(changes)] = True
    first_rows = np.cumsum([0, *(len(links.nodes) for links in given[:-1])])
    rows = order.argsort()[
        np.concatenate([links.rows + at for links, at in zip(given, first_rows, strict=True)])
    ]
    new = pa.concat_batches([links.edges for links in given])
    changes = np.sort(changes)
    new = _with(new, time=begins[rows], until=next_change(changes, nodes[rows], begins[rows]))

    first_changes = changes[changes.real.searchsorted(stored["ends"].to_numpy() & LOW_HALF)].imag
    stored = _with(stored, until=np.minimum(stored["until"].to_numpy(), first_changes))
    edges = pa.concat_batches([stored, new.filter(is_seen[rows])])
    return edges.filter(edges["time"].to_numpy() < edges["until"].to_numpy())
