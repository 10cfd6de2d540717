"""The times of one call: those of its new rows, and those at which it asks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.graph.clock import ByNode
from dist_gnn.store.keys import KeyOrder
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.target import View
from dist_gnn.store.times import earliest_time, end_of_today, latest_among, latest_time, node_times
from dist_gnn.tables.named import time_reader
from dist_gnn.tables.schema import DAY, NO_TIME, Roles, TimeKind
from dist_gnn.tables.source import Table
from dist_gnn.tables.times import as_written, time_text
from dist_gnn.tasks.examples import Examples

_SLACK = 0.01  # of the data's span: a prediction may lie so far outside it without a warning


@dataclass(frozen=True)
class StoredTimes:
    """The graph's times, as the reader of new rows needs them."""

    nodes: np.ndarray
    hashes: np.ndarray
    stored: StoredGraph
    view: View

    @classmethod
    def of(cls, stored: StoredGraph, view: View) -> "StoredTimes | None":
        if not stored.manifest.time:
            return None
        latest_time(stored)  # reads the files now, while they are sure to be there
        return cls(node_times(stored), KeyOrder.of(stored).hashes, stored, view)

    def latest(self, new: Sequence[np.ndarray] = ()) -> float:
        """In the graph and among these new rows' times, and not after today."""
        own = np.array([latest_time(self.stored)])
        return latest_among([own, *new], end_of_today(self.stored.manifest.time))

    def default(self, new: Sequence[np.ndarray] = ()) -> float:
        return self.view.default_time(self.latest(new))

    def outside_warnings(self, asked: np.ndarray, new: Sequence[np.ndarray] = ()) -> list[str]:
        """A model has seen nothing like a graph that has been silent for long, or that is still empty."""
        kind = self.stored.manifest.time
        first = min(
            [earliest_time(self.stored), *(each.min(initial=np.inf, where=each > NO_TIME) for each in new)]
        )
        last = self.latest(new)
        if not len(asked) or last == NO_TIME:
            return []
        slack = _SLACK * (last - first)
        slack = np.clip(slack, 2 * DAY, 31 * DAY) if kind == "date" else max(slack, 1)
        if asked.max() > last + slack:
            time, gap, side, end = asked.max(), asked.max() - last, "after the latest", last
        elif asked.min() < first - slack:
            time, gap, side, end = asked.min(), first - asked.min(), "before the first", first
        else:
            return []
        distance = f"{gap / DAY:,.0f} days" if kind == "date" else f"{gap:,g}"
        return [
            f"{time_text(time, kind)} is {distance} {side} row, at {time_text(end, kind)}. "
            "So far outside the data, a prediction is a guess."
        ]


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
