"""New edges, merged as `partition` merges stored ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.graph.clock import ByNode
from dist_gnn.graph.extended import Additions, NewTimes, span_numbers
from dist_gnn.graph.shard_spec import ShardSpec
from dist_gnn.tables.features import sort_keys
from dist_gnn.tables.schema import NO_TIME
from dist_gnn.tasks.arrivals import Arrivals
from dist_gnn.tasks.new_times import StoredTimes


def edge_rows(
    sources: np.ndarray,
    destinations: np.ndarray,
    weights: np.ndarray | None,
    features: Mapping[str, pa.Array],
    times: np.ndarray | None = None,
) -> pa.RecordBatch:
    """Edges between nodes, with their features in stored form."""
    weights = np.ones(len(sources), np.float32) if weights is None else weights
    times = np.full(len(sources), NO_TIME) if times is None else times
    return pa.record_batch(
        {"src": sources, "dst": destinations, "weight": weights, "time": times, **features}
    )


@dataclass(frozen=True)
class _Merged:
    spans: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    times: np.ndarray
    features: np.ndarray


def _merged(spec: ShardSpec, relation: int, edges: pa.RecordBatch) -> _Merged:
    manifest = spec.stored.manifest
    sources = edges["src"].to_numpy()
    destinations = edges["dst"].to_numpy()
    rows = np.flatnonzero(sources != destinations)
    ways = [(sources[rows], destinations[rows]), (destinations[rows], sources[rows])]
    ways = ways[: 1 if manifest.relations[relation].direction == "forward" else 2]
    edge_types = manifest.metagraph.of_relation(relation) * 2  # an undirected relation has one for both ways
    spans = np.concatenate([span_numbers(dst, of) for (_, dst), of in zip(ways, edge_types, strict=False)])
    sources = np.concatenate([src for src, _ in ways])
    rows = np.tile(rows, len(ways))
    greatest_first = list(-sort_keys(edges.columns[4:])[rows].T[::-1]) if edges.num_columns > 4 else []
    times = edges["time"].to_numpy()[rows]
    order = np.lexsort([*greatest_first, times, sources, spans])
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.any([each[order][1:] != each[order][:-1] for each in (spans, sources, times)], axis=0)
    starts = np.flatnonzero(is_first)
    combine = np.add if manifest.relations[relation].merge == "sum" else np.maximum
    weights = combine.reduceat(edges["weight"].to_numpy()[rows[order]], starts)
    kept = order[starts]
    return _Merged(
        spans[kept], sources[kept], weights, times[kept], spec.edge_features(relation, edges.take(rows[kept]))
    )


def additions(
    spec: ShardSpec,
    nodes: Arrivals,
    edges: Mapping[int, Sequence[pa.RecordBatch]],
    stored: StoredTimes | None,
) -> Additions:
    """`edges` has each relation's `edge_rows`."""
    none = np.empty(0, np.int64)
    found = [
        _Merged(none, none, np.empty(0, np.float32), np.empty(0), np.empty((0, spec.edge_width), np.float32))
    ]
    found += [_merged(spec, relation, pa.concat_batches(batches)) for relation, batches in edges.items()]
    columns = zip(*(vars(each).values() for each in found), strict=True)
    spans, sources, weights, times, features = map(np.concatenate, columns)
    order = spans.argsort(kind="stable")
    new_times = None
    if stored:
        of_nodes = ByNode(stored.nodes, nodes.times)
        since = np.maximum.reduce([times, of_nodes[sources], of_nodes[spans >> 16]])
        new_times = NewTimes(of_nodes, since[order], ByNode(stored.hashes, nodes.hashes()))
    return Additions(
        nodes.rows(),
        [nodes.of_type(node_type) for node_type in range(len(spec.encoders))],
        spans[order],
        sources[order].astype(np.int32),
        None if (weights == 1).all() else weights[order],
        features[order] if spec.edge_width else None,
        new_times,
    )
