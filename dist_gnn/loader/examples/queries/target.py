"""Making a query the target of a stored graph, from its text and the user's settings."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.queries.examples import examples_have_times
from dist_gnn.loader.examples.queries.parser import parse_query
from dist_gnn.loader.examples.queries.query import Query, duration
from dist_gnn.loader.examples.queries.times import labelled_until
from dist_gnn.loader.examples.target import QueryLabels, Target, TargetedGraph
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.cells.times import one_time, time_text
from dist_gnn.tables.cells.values import is_list, is_number, is_text


def read_query(text: str, stored: StoredGraph) -> Query:
    """The query that a text states about this graph. It is parsed once for each opened graph."""

    def label_kind(node_type: int) -> str:
        labels = pa.nulls(0, stored.schema("nodes", node_type).field("label").type)
        kinds = {"list": is_list(labels), "number": is_number(labels), "category": is_text(labels)}
        return next((kind for kind, fits in kinds.items() if fits), "boolean")

    return stored.remembered(("query", text), lambda: parse_query(text, stored.manifest, label_kind))


def _split_times(stored: StoredGraph, query: Query, given: Sequence[Any]) -> tuple[float, float]:
    """The first times of val and test, from the setting `train.split_times`."""
    times = [one_time(time, stored.manifest, "train.split_times") for time in given]
    if len(times) != 2 or times[0] > times[1] or not examples_have_times(stored, query):
        raise UserError(
            "train.split_times needs examples with times, and two times: the first val and the first test."
        )
    return times[0], times[1]


def with_query(
    stored: StoredGraph,
    text: str,
    every: str | None = None,
    split_times: Sequence[Any] | None = None,
    at: Sequence[Any] | None = None,
) -> TargetedGraph:
    """The graph with this query's examples as its labels. The other arguments are as the user gave them."""
    manifest = stored.manifest
    query = read_query(text, stored)
    if not query.horizon and (every is not None or at is not None):
        raise UserError(
            "A column is predicted at each row's own time, so it takes neither --at nor train.every."
        )
    bounds = _split_times(stored, query, split_times) if split_times else None
    times = None if at is None else tuple(sorted({one_time(time, manifest, "--at") for time in at}))
    if times and query.closes(times[-1], manifest.time) > (
        latest := labelled_until(TargetedGraph(stored), query)
    ):
        raise UserError(
            f"The window at {time_text(times[-1], manifest.time)} has not closed: the rows end at "
            f"{time_text(latest, manifest.time)}. "
            f"Ask for {time_text(query.last_start(latest, manifest.time), manifest.time)} or earlier."
        )
    spacing = None if every is None else duration(every, manifest.time, "train.every")
    labels = QueryLabels(query.text, spacing, times, bounds)
    return TargetedGraph(stored, Target(query.entity, query.relation, labels=labels, query=query))
