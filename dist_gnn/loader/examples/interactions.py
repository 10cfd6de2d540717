"""Interactions between the target's sources and destinations: edges, or rows that link to both."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays, joined_arrays
from dist_gnn.loader.examples.splits import (
    are_links,
    edge_splits,
    nodes_with_changed_visibility,
    split_columns_of_edges,
)
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_times
from dist_gnn.store.indexes.outgoing import Outgoing, RelationStep, outgoing, taken
from dist_gnn.store.sorted_arrays import NONE, ranges
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.schema.definition import FOREVER, NO_SPLIT, NO_TIME

_MOST_INTERACTIONS = 1 << 20  # in memory at once, unless one source has more

NewEdges = Mapping[int, Arrays]
"""A request's edges by relation, as the arrays `src`, `dst` and, in a graph with time, `times`."""


def steps_to_destination(stored: TargetedGraph) -> list[RelationStep]:
    """The path from a source to its destinations: one relation, or more through a table of events."""
    manifest, target = stored.manifest, stored.target
    start = manifest.ends(target.relation)[0]
    if target.query and target.query.ranking:
        events = target.query.ranking.events
        if events.through is not None:
            back = (RelationStep(link, is_reversed=True) for link in (events.through, events.relation))
            return [*back, RelationStep(target.relation)]
        to_sources = [] if events.node_type is None else [events.relation]
    else:
        links = manifest.links(start) if start != target.node_type else ()
        to_sources = [
            link for link in links if link != target.relation and manifest.ends(link)[1] == target.node_type
        ]
    if to_sources:
        return [RelationStep(to_sources[0], is_reversed=True), RelationStep(target.relation)]
    return [RelationStep(target.relation, is_reversed=start != target.node_type)]


def destination_type(stored: TargetedGraph) -> int:
    last = steps_to_destination(stored)[-1]
    return stored.manifest.ends(last.relation)[0 if last.is_reversed else 1]


def first_seen(stored: TargetedGraph) -> np.ndarray:
    """For each node: the time from which it can be recommended. The graph must have time.

    A destination with no time and no features is known only from its edges. So it gets the time of its first
    edge.
    """
    node_type = destination_type(stored)
    table = stored.manifest.node_types[node_type]
    if not table.adds_unknown:
        return node_times(stored)

    def compute(stored: TargetedGraph) -> Iterator[Arrays]:
        times = np.array(node_times(stored))
        is_bare = np.zeros(len(times), bool)
        names = [feature.stored_name for feature in table.roles.features]
        for rows in stored.scan("nodes", names, type_index=node_type):
            is_bare[rows["node"].to_numpy()] = np.all([rows[name].is_null() for name in names], axis=0)
        is_bare &= times == NO_TIME
        times[is_bare] = np.inf
        for number, edge_type in enumerate(stored.manifest.edge_types):
            if edge_type.is_reversed or node_type not in (edge_type.src, edge_type.dst) or not is_bare.any():
                continue
            for rows in scan_edges(stored, [], range(len(times)), number):
                for nodes in (rows["src"].to_numpy(), rows["dst"].to_numpy()):
                    np.minimum.at(times, nodes[is_bare[nodes]], rows["since"].to_numpy()[is_bare[nodes]])
        yield {"times": times}

    return mapped_arrays(stored, f"first-seen-{node_type}", compute)["times"]


def _outgoing_with_splits(stored: TargetedGraph) -> Outgoing:
    """The target relation's edges by source, with their stored `splits` and `are_links`."""
    stored = stored.with_target(split_times=None)
    edge_type = stored.target_edge_type
    columns = list(split_columns_of_edges(stored, edge_type))
    if "label" in stored.target_relation.roles.names:
        columns.append("label")

    def read(stored: TargetedGraph, rows: pa.RecordBatch) -> Arrays:
        return {"splits": edge_splits(stored, edge_type, rows), "are_links": are_links(rows)}

    view = View(hides_held_out_edges=True)
    return Outgoing(
        stored,
        RelationStep(stored.target.relation),
        columns,
        read,
        nodes_with_changed_visibility(stored, view) if stored.manifest.is_updated else NONE,
    )


def _new_edges(sources: np.ndarray, step: RelationStep, new: Arrays) -> Arrays:
    """The edges of a request that leave these sources, with the columns of stored interactions."""
    starts, ends = (new["dst"], new["src"]) if step.is_reversed else (new["src"], new["dst"])
    order = starts.argsort(kind="stable")
    firsts = starts[order].searchsorted(sources, "left")
    counts = starts[order].searchsorted(sources, "right") - firsts
    edges = taken(new | {"destinations": ends.astype(np.int32)}, order[ranges(firsts, counts)])
    rows = np.arange(len(sources)).repeat(counts)
    splits = np.full(len(rows), NO_SPLIT, np.int8)
    return edges | {"rows": rows, "splits": splits, "are_links": np.ones(len(rows), bool)}


class Interactions:
    """Finds any source's interactions, by following `steps_to_destination`."""

    def __init__(self, stored: TargetedGraph) -> None:
        self.sources = nodes_by_key(stored, stored.target.node_type)
        self._steps = steps_to_destination(stored)
        if self._steps == [RelationStep(stored.target.relation)]:
            key = ("splits by source", *self._steps)
            self._indexes = [stored.remembered(key, lambda: _outgoing_with_splits(stored))]
        else:
            self._indexes = [outgoing(stored, step) for step in self._steps]
        is_timed = stored.manifest.is_timed(stored.target.relation)
        self._split_times = stored.target.split_times if is_timed else None

    def slices(self, sources: np.ndarray) -> list[slice]:
        """Divides the sources into at least one slice, so that each slice's interactions fit in memory."""
        numbers = self._indexes[0].counts(sources).cumsum() // _MOST_INTERACTIONS
        return [slice(*ends) for ends in pairwise([0, *np.flatnonzero(np.diff(numbers)) + 1, len(sources)])]

    def read(
        self, sources: np.ndarray, new: NewEdges | None = None, until: np.ndarray | None = None
    ) -> Arrays:
        """These sources' interactions, as the columns `rows` (in `sources`), `destinations` and any `times`.

        Interactions that are edges of the target relation also have `splits` and `are_links`.
        `until` has a time for each source, and leaves out later interactions and links that had ended.
        """
        paths: Arrays = {}
        for step, index in zip(self._steps, self._indexes, strict=True):
            nodes = paths.get("destinations", sources)
            edges = index.edges(nodes)
            if new and step.relation in new:
                added = _new_edges(nodes, step, new[step.relation])
                if "until" in edges:
                    added |= {"begins": added["times"], "until": np.full(len(added["rows"]), FOREVER)}
                edges = joined_arrays([edges, {name: added[name] for name in edges}])
            if paths:  # a path of two edges has the time of its later edge
                edges["times"] = np.maximum(edges["times"], paths["times"][edges["rows"]])
                if "until" in paths:
                    edges["until"] = np.minimum(edges.get("until", FOREVER), paths["until"][edges["rows"]])
                edges["rows"] = paths["rows"][edges["rows"]]
            paths = edges
            if until is not None and (are_later := edges["times"] > until[edges["rows"]]).any():
                paths = taken(edges, np.flatnonzero(~are_later))
            if "until" in paths:
                at = paths["times"] if until is None else until[paths["rows"]]
                paths = taken(paths, np.flatnonzero(at < paths["until"]))
        if self._split_times:
            paths["splits"] = np.searchsorted(self._split_times, paths["times"], side="right").astype(np.int8)
        return paths


def target_interactions(stored: TargetedGraph) -> Interactions:
    """The target's `Interactions`, which are made once for each graph."""
    key = ("interactions", *steps_to_destination(stored), stored.target.split_times)
    return stored.remembered(key, lambda: Interactions(stored))
