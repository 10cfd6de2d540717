"""Fitting the feature encoders to the rows that training may see."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from dist_gnn.kernels.row_format import steps_for
from dist_gnn.loader.examples.queries.query import model_inputs
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.statistics import Tally, encoder_from
from dist_gnn.pool import Pool, Threads
from dist_gnn.store.history import as_known, revision_rows
from dist_gnn.tables.schema.definition import Feature

T = TypeVar("T")

TASK_VALUES = 1 << 26  # about a second's work


def _tallied(features: Sequence[Feature], batches: Iterable[pa.RecordBatch]) -> list[Tally]:
    tallies = [Tally(feature) for feature in features]
    for rows in batches:
        for tally in tallies:
            tally.add(rows[tally.feature.stored_name])
    return tallies


def _visible_rows(
    stored: TargetedGraph, view: View, node_type: int, features: list[Feature], nodes: range
) -> Iterator[pa.RecordBatch]:
    """The revisions of these nodes that the view shows, with nulls for the values that are known later."""
    is_visible = ~hidden_nodes(stored, view)
    until = np.inf if view.until is None else view.until
    names = [name for feature in features for name in (feature.stored_name, feature.known_at) if name]
    names = list(dict.fromkeys(names))

    def wanted_revisions(rows: pa.RecordBatch) -> pa.RecordBatch:
        numbers = rows["node"].to_numpy()
        is_in_range = (numbers >= nodes.start) & (numbers < nodes.stop)
        return rows.filter(is_in_range & (rows["known_from"].to_numpy() <= until))

    revisions = map(wanted_revisions, revision_rows(stored, node_type, names))
    for rows in chain(stored.scan("nodes", names, nodes, node_type), revisions):
        yield as_known(rows.filter(is_visible[rows["node"].to_numpy()]), features, until)


def _tally_nodes(
    stored: TargetedGraph, view: View, node_type: int, features: list[Feature], nodes: range
) -> list[Tally]:
    return _tallied(features, _visible_rows(stored, view, node_type, features, nodes))


def _magnitudes(
    stored: TargetedGraph, view: View, node_type: int, encoder: Encoder, nodes: range
) -> np.ndarray:
    """Each numeric input's sum of squares and its number of nonzero values, over these nodes."""
    sums = np.zeros((2, len(encoder.row_format.numbers)))
    for rows in _visible_rows(stored, view, node_type, encoder.features, nodes):
        numbers = encoder.encode(rows)[:, : sums.shape[1]]
        sums += np.einsum("ij,ij->j", numbers, numbers, dtype=np.float64), np.count_nonzero(numbers, axis=0)
    return sums


def _tally_edges(
    stored: TargetedGraph, view: View, edge_type: int, features: list[Feature], nodes: range
) -> list[Tally]:
    visible = ~hidden_nodes(stored, view)

    def between_visible(rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows.filter(visible[rows["src"].to_numpy()] & visible[rows["dst"].to_numpy()])

    columns = ["src", *(feature.stored_name for feature in features)]
    return _tallied(features, map(between_visible, visible_edges(stored, view, columns, nodes, edge_type)))


class Fitter:
    """Fits encoders.

    A large table is divided over the pool that `workers` returns. That does not change the result.
    """

    def __init__(self, stored: TargetedGraph, view: View, workers: Callable[[], Pool]) -> None:
        self._stored = stored
        self._view = view
        self._workers = cache(workers)

    def type_encoder(self, node_type: int, bits: int | None) -> Encoder:
        """The encoder of a node type's features. `bits` is `model.feature_bits`."""
        manifest = self._stored.manifest
        rows = manifest.nodes_by_type[node_type]
        features = model_inputs(manifest, node_type, self._stored.target.query)
        encoder = self._fitted(_tally_nodes, node_type, features, rows)
        encoder = encoder.for_shards(halved=bits == 16 if bits else encoder.halved)
        if bits != 8:
            return encoder
        measure = partial(_magnitudes, self._stored, self._view, node_type, encoder)
        sums = np.sum(list(self._by_ranges(measure, rows * encoder.row_format.stored_width)), axis=0)
        return encoder.for_shards(halved=False, steps=steps_for(*sums))

    def _by_ranges(self, work: Callable[[range], T], values: int) -> Iterable[T]:
        """Call `work` on ranges of nodes that have about `TASK_VALUES` feature values each.

        `values` is the number of feature values over all nodes.
        """
        nodes = range(self._stored.manifest.size)
        step = max(1, TASK_VALUES * len(nodes) // max(1, values))
        ranges = [nodes[start : start + step] for start in nodes[::step]]
        return (self._workers() if len(ranges) > 1 else Threads(1)).map(work, ranges)

    def relation_encoder(self, relation: int) -> Encoder:
        """The encoder of a relation's edge features."""
        manifest = self._stored.manifest
        edge_type = manifest.metagraph.edge_types_of(relation)[0]
        return self._fitted(
            _tally_edges,
            edge_type,
            manifest.relations[relation].roles.features,
            manifest.edges_by_type[edge_type],
        )

    def _fitted(
        self, tally_range: Callable[..., list[Tally]], type_index: int, features: Sequence[Feature], rows: int
    ) -> Encoder:
        tallies = [Tally(feature) for feature in features]
        if to_fit := [tally for tally in tallies if tally.feature.is_fitted]:
            fitted = [tally.feature for tally in to_fit]
            work = partial(tally_range, self._stored, self._view, type_index, fitted)
            for range_tallies in self._by_ranges(work, rows * sum(feature.width for feature in fitted)):
                for tally, partial_tally in zip(to_fit, range_tallies, strict=True):
                    tally.absorb(partial_tally)
        return encoder_from(tallies)
