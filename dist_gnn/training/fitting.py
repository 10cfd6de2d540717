"""Fitting the feature encoders to the rows that training may see."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import pyarrow as pa

from dist_gnn.columns import Feature
from dist_gnn.pool import Pool, Threads
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import hidden_nodes, visible_edges
from dist_gnn.store.view import View
from dist_gnn.tables.encoder import Encoder, Tally

TASK_VALUES = 1 << 26  # about a second's work


def _tallied(features: Sequence[Feature], batches: Iterable[pa.RecordBatch]) -> list[Tally]:
    tallies = [Tally(feature) for feature in features]
    for rows in batches:
        for tally in tallies:
            tally.add(rows[tally.feature.stored_name])
    return tallies


def _of_nodes(stored: StoredGraph, view: View, of: int, features: list[Feature], nodes: range) -> list[Tally]:
    visible = ~hidden_nodes(stored, view)
    batches = stored.scan("nodes", [feature.stored_name for feature in features], nodes, of)
    return _tallied(features, (rows.filter(visible[rows["node"].to_numpy()]) for rows in batches))


def _of_edges(stored: StoredGraph, view: View, of: int, features: list[Feature], nodes: range) -> list[Tally]:
    visible = ~hidden_nodes(stored, view)

    def between_visible(rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows.filter(visible[rows["src"].to_numpy()] & visible[rows["dst"].to_numpy()])

    columns = ["src", *(feature.stored_name for feature in features)]
    return _tallied(features, map(between_visible, visible_edges(stored, view, columns, nodes, of)))


class Fitter:
    """`workers` is called only if there is work for several. No result depends on them."""

    def __init__(self, stored: StoredGraph, view: View, workers: Callable[[], Pool]) -> None:
        self._stored = stored
        self._view = view
        self._workers = cache(workers)

    def of_type(self, node_type: int) -> Encoder:
        manifest = self._stored.manifest
        features = manifest.node_types[node_type].roles.features
        return self._fitted(_of_nodes, node_type, features, manifest.nodes_by_type[node_type])

    def of_relation(self, relation: int) -> Encoder:
        manifest = self._stored.manifest
        of = manifest.metagraph.of_relation(relation)[0]
        return self._fitted(
            _of_edges, of, manifest.relations[relation].roles.features, manifest.edges_by_type[of]
        )

    def _fitted(
        self, tally_of: Callable[..., list[Tally]], of: int, features: Sequence[Feature], rows: int
    ) -> Encoder:
        tallies = [Tally(feature) for feature in features]
        if needy := [tally for tally in tallies if tally.feature.is_fitted]:
            fitted = [tally.feature for tally in needy]
            nodes = range(self._stored.manifest.nodes)
            step = max(1, TASK_VALUES * len(nodes) // max(1, rows * sum(each.width for each in fitted)))
            runs = [nodes[start : start + step] for start in nodes[::step]]
            pool = self._workers() if len(runs) > 1 else Threads(1)
            for found in pool.map(partial(tally_of, self._stored, self._view, of, fitted), runs):
                for tally, its_share in zip(needy, found, strict=True):
                    tally.absorb(its_share)
        return Encoder.of(tallies)
