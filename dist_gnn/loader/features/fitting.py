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
from dist_gnn.loader.features.encoder import Encoder, stored_numbers
from dist_gnn.loader.features.quantiles import Sample, sampled
from dist_gnn.loader.features.statistics import Tally, encoder_from
from dist_gnn.pool import Pool, Threads
from dist_gnn.store.history import as_known, revision_rows
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.tables.schema.definition import Feature

T = TypeVar("T")
_Read = Callable[[list[Feature], range], Iterable[pa.RecordBatch]]  # the visible rows of a range of nodes
_Hashed = Callable[[pa.RecordBatch], np.ndarray]

TASK_VALUES = 1 << 26  # about a second's work
_ODD = 0x2545F4914F6CDD1D  # spreads a time's bits over a hash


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


def _node_hashes(stored: TargetedGraph, rows: pa.RecordBatch) -> np.ndarray:
    return node_hashes(stored)[rows["node"].to_numpy()]


def _edge_hashes(stored: TargetedGraph, rows: pa.RecordBatch) -> np.ndarray:
    """A hash of each edge's two ends and time, which is the same in both directions."""
    hashes = node_hashes(stored)
    ends = hashes[rows["src"].to_numpy()] + hashes[rows["dst"].to_numpy()]
    return ends + rows["since"].to_numpy().view(np.int64) * _ODD if stored.manifest.time else ends


def _tallies(read: _Read, features: list[Feature], nodes: range) -> list[Tally]:
    tallies = [Tally(feature) for feature in features]
    for rows in read(features, nodes):
        for tally in tallies:
            tally.add(rows[tally.feature.stored_name])
    return tallies


def _sample(read: _Read, hashed: _Hashed, features: list[Feature], nodes: range) -> Sample:
    def chunk(rows: pa.RecordBatch) -> Sample:
        numbers = [stored_numbers(rows[feature.stored_name], feature) for feature in features]
        return Sample(hashed(rows), np.hstack(numbers))

    return sampled(map(chunk, read(features, nodes)), len(features))


def _magnitudes(
    stored: TargetedGraph, view: View, node_type: int, encoder: Encoder, nodes: range
) -> np.ndarray:
    """Each numeric input's sum of squares and its number of nonzero values, over these nodes."""
    sums = np.zeros((2, len(encoder.row_format.numbers)))
    for rows in _visible_rows(stored, view, node_type, encoder.features, nodes):
        numbers = encoder.encode(rows)[:, : sums.shape[1]]
        sums += np.einsum("ij,ij->j", numbers, numbers, dtype=np.float64), np.count_nonzero(numbers, axis=0)
    return sums


def _visible_edge_rows(
    stored: TargetedGraph, view: View, edge_type: int, features: list[Feature], nodes: range
) -> Iterator[pa.RecordBatch]:
    visible = ~hidden_nodes(stored, view)

    def between_visible(rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows.filter(visible[rows["src"].to_numpy()] & visible[rows["dst"].to_numpy()])

    columns = ["src", *(feature.stored_name for feature in features)]
    return map(between_visible, visible_edges(stored, view, columns, nodes, edge_type))


class Fitter:
    """Fits encoders.

    A large table is divided over the pool that `workers` returns. That does not change the result.
    """

    def __init__(self, stored: TargetedGraph, view: View, workers: Callable[[], Pool], bins: int = 0) -> None:
        """`bins` is `model.number_bins`."""
        self._bins = bins
        self._stored = stored
        self._view = view
        self._workers = cache(workers)

    def type_encoder(self, node_type: int, bits: int | None) -> Encoder:
        """The encoder of a node type's features. `bits` is `model.feature_bits`."""
        manifest = self._stored.manifest
        rows = manifest.nodes_by_type[node_type]
        features = model_inputs(manifest, node_type, self._stored.target.query)
        read = partial(_visible_rows, self._stored, self._view, node_type)
        encoder = self._fitted(read, partial(_node_hashes, self._stored), features, rows)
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
            partial(_visible_edge_rows, self._stored, self._view, edge_type),
            partial(_edge_hashes, self._stored),
            manifest.relations[relation].roles.features,
            manifest.edges_by_type[edge_type],
        )

    def _fitted(self, read: _Read, hashed: _Hashed, features: Sequence[Feature], rows: int) -> Encoder:
        tallies = [Tally(feature) for feature in features]
        if to_fit := [tally for tally in tallies if tally.feature.is_fitted]:
            fitted = [tally.feature for tally in to_fit]
            work = partial(_tallies, read, fitted)
            for range_tallies in self._by_ranges(work, rows * sum(feature.width for feature in fitted)):
                for tally, partial_tally in zip(to_fit, range_tallies, strict=True):
                    tally.absorb(partial_tally)
        encoder = encoder_from(tallies)
        numbers = [feature for feature in features if feature.kind == "number"]
        if self._bins and numbers:
            samples = self._by_ranges(partial(_sample, read, hashed, numbers), rows * len(numbers))
            columns = iter(sampled(samples, len(numbers)).numbers.T)
            encoder.columns = [
                column.with_bins(next(columns), self._bins) if column.feature.kind == "number" else column
                for column in encoder.columns
            ]
        return encoder
