"""When the target's sources met their destinations: by an edge, or by a row that links to both."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import Arrays, joined_arrays
from dist_gnn.loader.examples.splits import (
    are_links,
    edge_splits,
    nodes_seen_otherwise,
    split_columns_of_edges,
)
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_times
from dist_gnn.store.indexes.outgoing import Outgoing, RelationStep, outgoing, taken
from dist_gnn.store.sorted_arrays import NONE, ranges
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME

_MOST_MEETINGS = 1 << 20  # in memory at once, unless one source has more

NewEdges = Mapping[int, Arrays]
"""A request's edges by relation, as `src`, `dst` and any `times`."""


def steps_to_destination(stored: TargetedGraph) -> list[RelationStep]:
    """The way from a source to its destinations."""
    manifest, target = stored.manifest, stored.target
    start = manifest.ends(target.relation)[0]
    if target.query and target.query.ranking:
        events = target.query.ranking.events
        first = [] if events.node_type is None else [events.relation]
    else:
        links = manifest.links(start) if start != target.node_type else ()
        first = [n for n in links if n != target.relation and manifest.ends(n)[1] == target.node_type]
    if first:
        return [RelationStep(first[0], is_reversed=True), RelationStep(target.relation)]
    return [RelationStep(target.relation, is_reversed=start != target.node_type)]


def destination_type(stored: TargetedGraph) -> int:
    last = steps_to_destination(stored)[-1]
    return stored.manifest.ends(last.relation)[0 if last.is_reversed else 1]


def first_seen(stored: TargetedGraph) -> np.ndarray:
    """By node: from when it can be recommended. The graph must have time.

    A destination that only edges name, and that has no value of its own, comes with its first edge.
    """
    of = destination_type(stored)
    own = stored.manifest.node_types[of]

    def pieces(stored: TargetedGraph) -> Iterator[Arrays]:
        times = np.array(node_times(stored))
        is_bare = np.zeros(len(times), bool)
        names = [each.stored_name for each in own.roles.features]
        for rows in stored.scan("nodes", names, type_index=of):
            is_bare[rows["node"].to_numpy()] = np.all([rows[name].is_null() for name in names], axis=0)
        is_bare &= times == NO_TIME
        times[is_bare] = np.inf
        for number, each in enumerate(stored.manifest.edge_types):
            is_read = of in (each.src, each.dst) and not each.is_reversed and is_bare.any()
            for rows in scan_edges(stored, [], range(len(times)), number) if is_read else ():
                for nodes in (rows["src"].to_numpy(), rows["dst"].to_numpy()):
                    np.minimum.at(times, nodes[is_bare[nodes]], rows["since"].to_numpy()[is_bare[nodes]])
        yield {"times": times}

    return (
        mapped_arrays(stored, f"first-seen-{of}", pieces)["times"] if own.adds_unknown else node_times(stored)
    )


def _with_splits(stored: TargetedGraph) -> Outgoing:
    stored = stored.with_target(split_times=None)
    of = stored.target_edge_type
    has_labels = "label" in stored.target_relation.roles.names

    def read(stored: TargetedGraph, rows: pa.RecordBatch) -> Arrays:
        return {"splits": edge_splits(stored, of, rows), "are_links": are_links(rows)}

    view = View(hides_held_out_edges=True)
    return Outgoing(
        stored,
        RelationStep(stored.target.relation),
        [*split_columns_of_edges(stored, of), *["label"] * has_labels],
        read,
        nodes_seen_otherwise(stored, view) if stored.manifest.is_updated else NONE,
    )


def _new_edges(sources: np.ndarray, leg: RelationStep, new: Arrays) -> Arrays:
    starts, ends = (new["dst"], new["src"]) if leg.is_reversed else (new["src"], new["dst"])
    order = starts.argsort(kind="stable")
    firsts, stops = (starts[order].searchsorted(sources, side) for side in ("left", "right"))
    found = taken(new | {"destinations": ends.astype(np.int32)}, order[ranges(firsts, stops - firsts)])
    rows = np.arange(len(sources)).repeat(stops - firsts)
    return found | {"rows": rows, "splits": np.full(len(rows), NO_SPLIT, np.int8), "are_links": rows >= 0}


class Interactions:
    def __init__(self, stored: TargetedGraph) -> None:
        self.sources = nodes_by_key(stored, stored.target.node_type)
        self._legs = steps_to_destination(stored)
        if self._legs == [RelationStep(stored.target.relation)]:
            self._edges = [stored.remembered(("splits by source", *self._legs), lambda: _with_splits(stored))]
        else:
            self._edges = [outgoing(stored, leg) for leg in self._legs]
        is_timed = stored.manifest.is_timed(stored.target.relation)
        self._split_times = stored.target.split_times if is_timed else None

    def slices(self, sources: np.ndarray) -> list[slice]:
        """Divides the sources so that each slice's meetings fit in memory. There is at least one."""
        shares = self._edges[0].counts(sources).cumsum() // _MOST_MEETINGS
        return [slice(*ends) for ends in pairwise([0, *np.flatnonzero(np.diff(shares)) + 1, len(sources)])]

    def of(self, sources: np.ndarray, new: NewEdges | None = None, until: np.ndarray | None = None) -> Arrays:
        """The meetings' `rows` among these sources, their `destinations`, and any `times`.

        The target relation's own edges also have `splits` and `are_links`.
        `until` has a time for each source, after which its meetings are left out.
        """
        found: Arrays = {}
        for leg, stored in zip(self._legs, self._edges, strict=True):
            nodes = found.get("destinations", sources)
            edges = stored.edges(nodes)
            if new and leg.relation in new:
                added = _new_edges(nodes, leg, new[leg.relation])
                edges = joined_arrays([edges, {name: added[name] for name in edges}])
            if found:
                edges["times"] = np.maximum(edges["times"], found["times"][edges["rows"]])
                edges["rows"] = found["rows"][edges["rows"]]
            found = edges
            if until is not None and (are_later := edges["times"] > until[edges["rows"]]).any():
                found = taken(edges, np.flatnonzero(~are_later))
        if self._split_times:
            found["splits"] = np.searchsorted(self._split_times, found["times"], side="right").astype(np.int8)
        return found

    def everything(self) -> Iterator[Arrays]:
        return (self.of(self.sources[rows]) for rows in self.slices(self.sources))


def meetings(stored: TargetedGraph) -> Interactions:
    target = stored.target
    return stored.remembered(
        ("meetings", *steps_to_destination(stored), target.split_times), lambda: Interactions(stored)
    )
