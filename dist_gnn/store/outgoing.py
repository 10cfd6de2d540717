"""The target relation's edges by source, which the stored order by destination cannot give quickly."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dist_gnn.store.keys import KeyOrder, mapped_arrays
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Arrays, digest
from dist_gnn.store.splits import are_links, split_edges

_SORTED_EDGES = 1 << 24  # in memory at once; each such share takes a pass over the edges


def _pieces(stored: StoredGraph) -> Iterator[Arrays]:
    of = stored.target_edge_type
    everything = range(stored.manifest.nodes)
    destinations = KeyOrder.of(stored, stored.manifest.edge_types[of].dst).nodes
    places = np.full(len(everything), -1, np.int32)
    places[destinations] = np.arange(len(destinations))
    indptr = np.zeros(len(everything) + 1, np.int64)
    for rows in stored.scan("edges", ["src"], of=of):
        np.add.at(indptr[1:], rows["src"].to_numpy(), 1)
    np.cumsum(indptr, out=indptr)
    yield {"places": places, "indptr": indptr}
    yield {"destinations": places[:0], "splits": np.empty(0, np.int8), "are_links": np.empty(0, bool)}
    yield {"times": np.empty(0)}
    starts = np.searchsorted(indptr, np.arange(0, indptr[-1], _SORTED_EDGES))
    labels = ["label"] * ("label" in stored.target_relation.roles.names)
    for start, stop in pairwise([*starts, len(everything)]):
        found = []
        for rows, splits in split_edges(stored, labels, everything, of):
            columns = rows["src"].to_numpy(), places[rows["dst"].to_numpy()], splits, are_links(rows)
            times = [rows["since"].to_numpy()] if stored.manifest.time else []
            found.append(
                [values[(columns[0] >= start) & (columns[0] < stop)] for values in (*columns, *times)]
            )
        sources, *others = map(np.concatenate, zip(*found, strict=True))
        order = sources.argsort(kind="stable")
        names = "destinations", "splits", "are_links", "times"
        yield {name: values[order] for name, values in zip(names, others, strict=False)}


@dataclass(frozen=True)
class Outgoing:
    """A destination is known by its place in the order of its type's keys. All of it is mapped."""

    places: np.ndarray  # by node; -1 for another type
    indptr: np.ndarray  # by node
    destinations: np.ndarray
    splits: np.ndarray
    are_links: np.ndarray
    times: np.ndarray  # empty in a graph without them

    @classmethod
    def of(cls, stored: StoredGraph) -> "Outgoing":
        target = digest(stored.target.relation, stored.target.split_times)
        return cls(**mapped_arrays(stored, f"outgoing-{target}", _pieces))
