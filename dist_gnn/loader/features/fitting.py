"""Fitting the feature encoders to the rows that training may see."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError, suggestion
from dist_gnn.kernels.row_format import steps_for
from dist_gnn.loader.examples.interactions import destination_type, steps_to_destination
from dist_gnn.loader.examples.queries.query import model_inputs
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.statistics import DayCounts, Tally, encoder_from
from dist_gnn.pool import Pool, Threads
from dist_gnn.store.history import as_known, later_rows
from dist_gnn.store.indexes.keys import key_reader, nodes_by_key
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.times import table_timeline
from dist_gnn.tables.schema.definition import Feature

log = logging.getLogger("dist_gnn")

T = TypeVar("T")

TASK_VALUES = 1 << 26  # about a second's work


def _tallied(features: Sequence[Feature], batches: Iterable[pa.RecordBatch]) -> list[Tally]:
    tallies = [Tally(feature) for feature in features]
    for rows in batches:
        for tally in tallies:
            tally.add(rows[tally.feature.stored_name])
    return tallies


def _visible_rows(
    stored: TargetedGraph, view: View, of: int, features: list[Feature], nodes: range
) -> Iterator[pa.RecordBatch]:
    """All versions of these nodes that the view shows, with gaps for the values that are known later."""
    visible = ~hidden_nodes(stored, view)
    until = np.inf if view.until is None else view.until
    names = list(
        dict.fromkeys(name for each in features for name in (each.stored_name, each.known_at) if name)
    )
    later = (
        rows.filter((rows["known_from"].to_numpy() <= until) & (own >= nodes.start) & (own < nodes.stop))
        for rows in later_rows(stored, of, names)
        for own in [rows["node"].to_numpy()]
    )
    for rows in chain(stored.scan("nodes", names, nodes, of), later):
        yield as_known(rows.filter(visible[rows["node"].to_numpy()]), features, until)


def _tally_nodes(
    stored: TargetedGraph, view: View, of: int, features: list[Feature], nodes: range
) -> list[Tally]:
    return _tallied(features, _visible_rows(stored, view, of, features, nodes))


def _magnitudes(stored: TargetedGraph, view: View, of: int, encoder: Encoder, nodes: range) -> np.ndarray:
    """The arguments of `steps_for`, over these nodes."""
    sums = np.zeros((2, len(encoder.row_format.numbers)))
    for rows in _visible_rows(stored, view, of, encoder.features, nodes):
        numbers = encoder.encode(rows)[:, : sums.shape[1]]
        sums += np.einsum("ij,ij->j", numbers, numbers, dtype=np.float64), np.count_nonzero(numbers, axis=0)
    return sums


def _tally_edges(
    stored: TargetedGraph, view: View, of: int, features: list[Feature], nodes: range
) -> list[Tally]:
    visible = ~hidden_nodes(stored, view)

    def between_visible(rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows.filter(visible[rows["src"].to_numpy()] & visible[rows["dst"].to_numpy()])

    columns = ["src", *(feature.stored_name for feature in features)]
    return _tallied(features, map(between_visible, visible_edges(stored, view, columns, nodes, of)))


class Fitter:
    """Fits encoders. It calls `workers` for a pool only on large tables; the result is the same."""

    def __init__(self, stored: TargetedGraph, view: View, workers: Callable[[], Pool]) -> None:
        self._stored = stored
        self._view = view
        self._workers = cache(workers)

    def type_encoder(self, node_type: int, bits: int | None) -> Encoder:
        manifest = self._stored.manifest
        rows = manifest.nodes_by_type[node_type]
        features = model_inputs(manifest, node_type, self._stored.target.query)
        encoder = self._fitted(_tally_nodes, node_type, features, rows)
        encoder = encoder.for_shards(halved=bits == 16 if bits else encoder.halved)
        if bits != 8:
            return encoder
        measure = partial(_magnitudes, self._stored, self._view, node_type, encoder)
        sums = np.sum(list(self._by_runs(measure, rows * encoder.row_format.stored_width)), axis=0)
        return encoder.for_shards(halved=False, steps=steps_for(*sums))

    def _by_runs(self, work: Callable[[range], T], values: int) -> Iterable[T]:
        """Divide work on so many values over runs of nodes."""
        nodes = range(self._stored.manifest.size)
        step = max(1, TASK_VALUES * len(nodes) // max(1, values))
        runs = [nodes[start : start + step] for start in nodes[::step]]
        return (self._workers() if len(runs) > 1 else Threads(1)).map(work, runs)

    def relation_encoder(self, relation: int) -> Encoder:
        manifest = self._stored.manifest
        of = manifest.metagraph.edge_types_of(relation)[0]
        return self._fitted(
            _tally_edges, of, manifest.relations[relation].roles.features, manifest.edges_by_type[of]
        )

    def _fitted(
        self, tally_of: Callable[..., list[Tally]], of: int, features: Sequence[Feature], rows: int
    ) -> Encoder:
        tallies = [Tally(feature) for feature in features]
        if to_fit := [tally for tally in tallies if tally.feature.is_fitted]:
            fitted = [tally.feature for tally in to_fit]
            work = partial(tally_of, self._stored, self._view, of, fitted)
            for found in self._by_runs(work, rows * sum(each.width for each in fitted)):
                for tally, partial_tally in zip(to_fit, found, strict=True):
                    tally.absorb(partial_tally)
        return encoder_from(tallies)


def time_cycles(stored: TargetedGraph, view: View) -> dict[int, list[float]]:
    """For each type with dates: which of the season, the weekday and the hour tell its rows apart."""
    if stored.manifest.time != "date":
        return {}
    times, hidden = node_times(stored), hidden_nodes(stored, view)
    days = {of: DayCounts() for of, is_timed in enumerate(stored.manifest.timed_types) if is_timed}
    for of, counts in days.items():
        for rows in stored.scan("nodes", [], type_index=of):
            nodes = rows["node"].to_numpy()
            own = times[nodes[~hidden[nodes]]]
            counts.add(own[table_timeline(stored, "nodes", of).are_usual(own)])
    return {of: counts.cycles() for of, counts in days.items()}


def _visible_degrees(stored: TargetedGraph, view: View) -> np.ndarray:
    """Each node's in-degree plus out-degree, over the edges that `view` shows."""
    hidden = hidden_nodes(stored, view)
    degrees = np.zeros(len(hidden), np.int64)
    for of in range(len(stored.manifest.edge_types)):
        for rows in visible_edges(stored, view, ["src"], range(len(hidden)), of):
            ends = np.stack([rows["src"].to_numpy(), rows["dst"].to_numpy()])
            np.add.at(degrees, ends[:, ~hidden[ends].any(axis=0)].reshape(-1), 1)
    return degrees


def embedded_ids(
    config: ModelConfig, stored: TargetedGraph, view: View, scores_pairs: bool
) -> list[list[str] | None]:
    """For each node type, the ids that get an embedding, in key order. Each needs a visible edge."""
    if not config.embeddings:
        return []
    names = stored.manifest.type_names
    chosen = config.embeddings if isinstance(config.embeddings, list) else names
    if config.embeddings == "auto" and scores_pairs:  # a pair's past says more, and ids go stale
        chosen = [each.name for each in stored.manifest.node_types if not each.roles.features]
    if (
        not isinstance(config.embeddings, list) and len(steps_to_destination(stored)) > 1
    ):  # the next events will be new ones
        ends = names[stored.target.node_type], names[destination_type(stored)]
        chosen = [name for name in chosen if name in ends or name != stored.target_relation.src]
    if unknown := [name for name in chosen if name not in names]:
        raise UserError(
            f"model.embeddings has the unknown type {unknown[0]!r}. {suggestion(unknown[0], names)}"
        )
    degrees = _visible_degrees(stored, view)

    def of_type(node_type: int) -> list[str]:
        nodes = nodes_by_key(stored, node_type)
        nodes = nodes[degrees[nodes] > 0]
        if len(nodes) > config.max_embeddings:
            log.info(
                "The %s best-connected of %s ids of %s get a vector. model.max_embeddings sets that.",
                f"{config.max_embeddings:,}",
                f"{len(nodes):,}",
                names[node_type],
            )
            nodes = nodes[np.sort(np.argsort(-degrees[nodes], kind="stable")[: config.max_embeddings])]
        return key_reader(stored, node_type)(pa.array(nodes)).cast(pa.string()).to_pylist()

    return [of_type(node_type) if name in chosen else None for node_type, name in enumerate(names)]
