"""The times of one call: those of its new rows, and those at which it asks."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.columns import NO_TIME, Roles, TimeKind
from dist_gnn.errors import UserError
from dist_gnn.graph.clock import ByNode
from dist_gnn.store.keys import KeyOrder
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.times import latest_time, node_times
from dist_gnn.tables.named import time_reader
from dist_gnn.tables.source import Table
from dist_gnn.tables.times import as_written, time_text
from dist_gnn.tasks.examples import Examples


@dataclass(frozen=True)
class StoredTimes:
    nodes: np.ndarray
    hashes: np.ndarray
    latest: float

    @classmethod
    def of(cls, stored: StoredGraph) -> "StoredTimes | None":
        if not stored.manifest.time:
            return None
        return cls(node_times(stored), KeyOrder.of(stored).hashes, latest_time(stored))


@dataclass(frozen=True)
class GivenTimes:
    """The `time` column of --ids or --pairs."""

    times: np.ndarray
    written: pa.Array

    @classmethod
    def of(cls, table: Table, roles: Roles, kind: TimeKind | None) -> "GivenTimes | None":
        names, read = time_reader(table, roles, kind)
        if not names:
            return None
        chunks = list(table.chunks(names))
        written = as_written([chunk.columns[names[0]] for chunk in chunks], kind)
        return cls(np.concatenate([np.empty(0), *map(read, chunks)]), written)

    def after(self, gaps: int) -> "GivenTimes":
        written = pa.concat_arrays([pa.nulls(gaps, self.written.type), self.written])
        return GivenTimes(np.append(np.full(gaps, NO_TIME), self.times), written)


def asked_times(
    examples: Examples, of_nodes: ByNode, wishes: list[np.ndarray | float | None], kind: TimeKind | None
) -> np.ndarray:
    """For each example, the first of the `wishes` that is a time. Its nodes must exist by then."""
    times = np.full(len(examples), NO_TIME)
    for wish in wishes:
        times = times if wish is None else np.where(times > NO_TIME, times, wish)
    rows = np.repeat(np.arange(len(times)), examples.sizes.numpy())
    came = of_nodes[examples.nodes.numpy()]
    if len(early := np.flatnonzero(came > times[rows])):
        asked, own = (time_text(time, kind) for time in (times[rows[early[0]]], came[early[0]]))
        raise UserError(
            f"Prediction {rows[early[0]] + 1} is asked for at {asked}, but its node exists only from {own}. "
            "Leave it out, or ask at a later time."
        )
    return times
