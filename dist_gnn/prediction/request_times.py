"""In a graph with time: as of when each of a request's examples is predicted."""

from collections.abc import Sequence

import numpy as np

from dist_gnn.errors import UserError
from dist_gnn.loader.clock import ByNode
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.queries.query import Events
from dist_gnn.loader.examples.queries.times import NewTimes, lag_warnings, query_time
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.prediction.new_rows import NewRows
from dist_gnn.store.history import times_in
from dist_gnn.store.times import latest_time, past_time_range
from dist_gnn.tables.cells.times import known_at_times, time_text
from dist_gnn.tables.schema.definition import DAY, NO_TIME

_SLACK = 0.01  # a prediction may lie outside the data's time range by this share of it, without a warning


def far_time_warnings(
    stored: TargetedGraph, times: np.ndarray, new_times: Sequence[np.ndarray] = ()
) -> list[str]:
    """A warning if any of `times` lies far outside the data. `new_times` are those of a request's rows."""
    kind = stored.manifest.time
    first, last = past_time_range(stored, new=new_times)
    if not len(times) or last == NO_TIME:
        return []
    slack = _SLACK * (last - first)
    slack = np.clip(slack, 2 * DAY, 31 * DAY) if kind == "date" else max(slack, 1)
    if times.max() > last + slack:
        time, side, end = times.max(), "after the latest", last
    elif times.min() < first - slack:
        time, side, end = times.min(), "before the first", first
    else:
        return []
    distance = f"{abs(time - end) / DAY:,.0f} days" if kind == "date" else f"{abs(time - end):,g}"
    return [
        f"{time_text(time, kind)} is {distance} {side} row, at {time_text(end, kind)}. "
        "So far outside the data, a prediction is a guess."
    ]


def _new_query_times(new: NewRows, node_times: ByNode) -> NewTimes:
    """The times of the request's rows in each table that the run's query reads."""
    query, delta = new.stored.target.query, new.delta
    if query is None:
        return {}
    entity_times = [node_times[delta.ids.new[query.entity]]]
    for node_type, table in enumerate(delta.ids.types):
        for column in table.roles.known_at_columns:
            known_at = known_at_times(delta.columns[node_type].get(column.stored_name)[1])
            entity_times.append(known_at[known_at < np.inf])
        if node_type in delta.revisions:
            entity_times += [times for _, times in times_in(delta.revisions[node_type], table.roles)]
    by_table: dict[Events | None, list[np.ndarray]] = {None: entity_times}
    edges = dict(new.edges(node_times))
    for events in query.events:
        rows = edges.get(new.stored.manifest.metagraph.edge_types_of(events.relation)[0])
        if rows is None:
            continue
        if events.node_type is not None:
            by_table[events] = [node_times[rows["src"].to_numpy()]]
        else:
            by_table[events] = [rows["time" if "time" in rows.schema.names else "since"].to_numpy()]
    return by_table


def timed_examples(
    new: NewRows,
    node_times: ByNode,
    view: View,
    examples: Examples,
    at: float | None,
    given: np.ndarray | None,
    at_own_times: bool,
) -> tuple[Examples, list[str]]:
    """The examples with their times, and warnings about those times.

    An example takes the first of these that it has: `at`; its entry in `given`; its node's own time, if
    `at_own_times`; and the latest time of the graph with the new rows.
    """
    stored = new.stored
    new_times = list(new.delta.new_times())
    latest = latest_time(stored, new=new_times)
    query_times = _new_query_times(new, node_times)
    exists_from = node_times[examples.nodes.numpy()]
    example_of_node = np.repeat(np.arange(len(examples)), examples.sizes.numpy())

    times = np.full(len(examples), view.default_time(query_time(stored, latest, None, query_times)))
    np.maximum.at(times, example_of_node, exists_from)  # a node with a stray time is predicted once it exists
    for preferred in (exists_from if at_own_times else None, given, at):
        if preferred is not None:
            times = np.where(preferred > NO_TIME, preferred, times)

    if len(too_early := np.flatnonzero(exists_from > times[example_of_node])):
        example, kind = example_of_node[too_early[0]], stored.manifest.time
        raise UserError(
            f"Prediction {example + 1} is asked for at {time_text(times[example], kind)}, "
            f"but its node exists only from {time_text(exists_from[too_early[0]], kind)}. "
            "Leave this prediction out, or ask at a later time."
        )
    warnings = far_time_warnings(stored, times, new_times)
    if at is None and (given is None or (given == NO_TIME).any()):
        warnings += lag_warnings(stored, latest, query_times)
    return examples.at(times), warnings
