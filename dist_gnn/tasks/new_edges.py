"""New edges, merged as `partition` merges stored ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.graph.extended import Additions, span_numbers
from dist_gnn.store.shard_spec import ShardSpec
from dist_gnn.tables.features import sort_keys
from dist_gnn.tasks.arrivals import Arrivals


def edge_rows(
    sources: np.ndarray,
    destinations: np.ndarray,
    weights: np.ndarray | None,
    features: Mapping[str, pa.Array],
) -> pa.RecordBatch:
    """Edges between nodes, with their features in stored form."""
    weights = np.ones(len(sources), np.float32) if weights is None else weights
    return pa.record_batch({"src": sources, "dst": destinations, "weight": weights, **features})


@dataclass(frozen=True)
class _Merged:
    spans: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    features: np.ndarray


def _merged(spec: ShardSpec, relation: int, edges: pa.RecordBatch) -> _Merged:
    manifest = spec.stored.manifest
    sources = edges["src"].to_numpy()
    destinations = edges["dst"].to_numpy()
    rows = np.flatnonzero(sources != destinations)
    ways = [(sources[rows], destinations[rows]), (destinations[rows], sources[rows])]
    ways = ways[: 1 if manifest.relations[relation].direction == "forward" else 2]
    edge_types = manifest.metagraph.of_relation(relation) * 2  # an undirected relation has one for both ways
    spans = torch.cat(
        [span_numbers(torch.from_numpy(dst), of) for (_, dst), of in zip(ways, edge_types, strict=False)]
    ).numpy()
    sources = np.concatenate([src for src, _ in ways])
    rows = np.tile(rows, len(ways))
    greatest_first = list(-sort_keys(edges.columns[3:])[rows].T[::-1]) if edges.num_columns > 3 else []
    order = np.lexsort([*greatest_first, sources, spans])
    starts = np.flatnonzero(np.diff(spans[order], prepend=-1) | np.diff(sources[order], prepend=-1))
    combine = np.add if manifest.relations[relation].merge == "sum" else np.maximum
    weights = combine.reduceat(edges["weight"].to_numpy()[rows[order]], starts)
    kept = order[starts]
    return _Merged(spans[kept], sources[kept], weights, spec.edge_features(relation, edges.take(rows[kept])))


def additions(spec: ShardSpec, nodes: Arrivals, edges: Mapping[int, Sequence[pa.RecordBatch]]) -> Additions:
    """`edges` has each relation's `edge_rows`."""
    none = np.empty(0, np.int64)
    found = [_Merged(none, none, np.empty(0, np.float32), np.empty((0, spec.edge_width), np.float32))]
    found += [_merged(spec, relation, pa.concat_batches(batches)) for relation, batches in edges.items()]
    order = np.concatenate([each.spans for each in found]).argsort(kind="stable")
    spans, sources, weights, features = (
        torch.from_numpy(np.concatenate(columns)[order])
        for columns in zip(*(vars(each).values() for each in found), strict=True)
    )
    return Additions(
        nodes.rows(),
        [nodes.of_type(node_type) for node_type in range(len(spec.encoders))],
        spans,
        sources.int(),
        None if (weights == 1).all() else weights,
        features if spec.edge_width else None,
    )
