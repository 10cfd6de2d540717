"""The times of a query's examples, and the default time of its predictions.

A *counted table* is one whose events the query aggregates. It *lags* if it ends well before the graph does.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from dist_gnn.errors import UserError
from dist_gnn.files.scratch import digest
from dist_gnn.loader.examples.queries.events import scan_events
from dist_gnn.loader.examples.queries.query import Events, Query, duration_text, shifted
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.store.history import revision_times
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.store.times import latest_time, past_time_spread
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import NO_TIME

_MOST_TIMES = 100_000
_EMPTY_SHARE = 0.25  # the share of a window that may lie after its table's last row

NewTimes = Mapping[Events | None, Sequence[np.ndarray]]
"""A request's times for each of `Query.events`.

The key None has the times of the entities and of all changed values.
"""


def _times(events: Events | None, entity: int, stored: TargetedGraph) -> Iterator[np.ndarray]:
    """The times of these events. Without events, the times of the entities and of all changed values."""
    if events:
        yield from (
            rows["at"].to_numpy() for rows in scan_events(stored, events, range(stored.manifest.size))
        )
        return
    if stored.manifest.timed_types[entity]:
        yield from (rows["time"].to_numpy() for rows in stored.scan("nodes", ["time"], type_index=entity))
    yield from (times for _, times in revision_times(stored))


def _spread(
    stored: TargetedGraph,
    query: Query,
    events: Events | None,
    now: float | None = None,
    new: Sequence[np.ndarray] = (),
) -> TimeSpread:
    name = digest(events, query.entity)
    return past_time_spread(stored, name, partial(_times, events, query.entity), now, new)


def example_times(stored: TargetedGraph, query: Query, every: float | None) -> np.ndarray:
    """The times of a query's examples, `every` apart, up to the last whose window is complete.

    The counted table that ends first sets that last time.
    """
    ranges = [_spread(stored, query, aggregate.events).usual for aggregate in query.aggregates]
    first, last = (min(ends) for ends in zip(*ranges, strict=True))
    every = every or query.horizon - min(aggregate.start for aggregate in query.aggregates)
    kind = stored.manifest.time
    start = query.last_start(last, kind)
    if start < first:
        raise UserError("The rows that the query counts span less than its window. Shorten the window.")
    steps = (start - first) / every
    if steps >= _MOST_TIMES:
        raise UserError(
            f"From {time_text(first, kind)} to {time_text(last, kind)}, examples that are "
            f"{duration_text(every, kind)} apart would be at over {_MOST_TIMES:,} times, which is the limit. "
            "Space the times out with train.every."
        )
    times = np.array([shifted(start, -every * step, kind) for step in range(int(steps) + 1, -1, -1)])
    return times[times >= first]


def _lagging(query: Query, spreads: Mapping[Events | None, TimeSpread], time: float) -> dict[Events, float]:
    """The last time of each counted table that, by `time`, has had no new row for too long."""
    return {
        events: last
        for events, window in query.events.items()
        if (last := spreads[events].usual[1]) > NO_TIME
        and time - last >= spreads[events].pause
        and time - last > _EMPTY_SHARE * window
    }


def _spreads(
    stored: TargetedGraph, query: Query, now: float | None, new: NewTimes
) -> dict[Events | None, TimeSpread]:
    return {
        events: _spread(stored, query, events, now, new.get(events, ())) for events in (None, *query.events)
    }


def query_time(
    stored: TargetedGraph, latest: float, now: float | None = None, new: NewTimes | None = None
) -> float:
    """The graph's `latest` time, or an earlier one at which the tables that the target's query reads end.

    After a table's last row, its windows would run empty, as if everybody had stopped.
    """
    query = stored.target.query
    if query is None or not query.horizon:
        return latest
    spreads = _spreads(stored, query, now, new or {})
    # Judge the times of changes and new entities together with the counted rows. A time that lies among those
    # rows is then not a stray, however long ago the other entities came.
    together = sum((spreads[events].without_strays() for events in query.events), spreads[None])
    last = max(spread.usual[1] for spread in (*spreads.values(), together))
    last = min(last, latest) if last > NO_TIME else latest
    return min([last, *_lagging(query, spreads, last).values()])


def default_time(stored: TargetedGraph, now: float | None = None) -> float:
    """The time at which the stored graph is predicted, if the user gives no time."""
    return query_time(stored, latest_time(stored, now), now)


def labelled_until(stored: TargetedGraph, query: Query) -> float:
    """The time by which a label's window must close: the graph's latest, unless a counted table lags."""
    latest = latest_time(stored)
    lagging = _lagging(query, _spreads(stored, query, None, {}), latest)
    return min(lagging.get(aggregate.events, latest) for aggregate in query.aggregates)


def lag_warnings(stored: TargetedGraph, latest: float, new: NewTimes | None = None) -> list[str]:
    """Names the counted tables that end well before the graph's `latest` time."""
    query, manifest = stored.target.query, stored.manifest
    if query is None or not query.horizon:
        return []
    warnings = []
    for events, last in _lagging(query, _spreads(stored, query, None, new or {}), latest).items():
        relation = manifest.relations[events.relation]
        name = relation.src if relation.is_link else relation.name
        warnings.append(
            f"The table {name} lags: it ends at {time_text(last, manifest.time)}, "
            f"and the graph at {time_text(latest, manifest.time)}. Predictions are made at "
            f"{time_text(query_time(stored, latest, None, new), manifest.time)}. "
            f"Add newer rows to {name} with `update`, or give --at."
        )
    return warnings
