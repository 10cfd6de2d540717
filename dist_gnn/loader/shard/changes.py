"""What a graph's updates change in a shard. The shard belongs to the base, and is never built again for them.

| array | holds |
| --- | --- |
| features, features_K | the encoded rows of the machine's changed and new nodes |
| rows | each of its nodes' row in the shard's features, or else in those, which are mapped after them |
| removed | the places among the shard's edges of those that were removed or replaced |
| those of `AddedEdges` | the edges that were added, or that replace others; of all machines' nodes |
"""

from collections.abc import Iterator

import numpy as np
import torch

from dist_gnn.files.scratch import Arrays
from dist_gnn.loader.examples.splits import hidden_nodes, nodes_seen_otherwise, seen_in, view_columns
from dist_gnn.loader.overlay import added_arrays
from dist_gnn.loader.shard.local import LocalEdges, rows_in, shared
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.region import aligned_rows
from dist_gnn.loader.shard.shard import Mapped, Shard
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.store.changes import changed_values
from dist_gnn.store.indexes.node_arrays import node_hashes, node_types
from dist_gnn.store.manifest import numbered
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, among, union
from dist_gnn.store.times import replaced_edges


def _are_in(nodes: np.ndarray, ranges: Ranges) -> np.ndarray:
    return np.any([(nodes >= run.start) & (nodes < run.stop) for run in ranges], axis=0)


def changed_features(spec: ShardSpec, base: Mapped, own: Ranges) -> Iterator[Arrays]:
    """`base` has the features of those of the `own` nodes that the base has."""
    stored = spec.stored
    rows = np.arange(len(own), dtype=np.int32)
    rows[: len(base.nodes)] = base.arrays.get("type_rows", rows[: len(base.nodes)])
    for of, encoder in enumerate(spec.encoders):
        name = numbered("features", of)
        old = base.arrays[name]
        given = {column: changed_values(stored, of, column) for column in ["id", *encoder.stored_names]}
        nodes = union(*(changed for changed, _ in given.values()))
        nodes = nodes[_are_in(nodes, own)]
        places = rows_in(own, shared(nodes)).numpy()
        is_old = nodes < stored.manifest.base.size
        values = encoder.blank(len(nodes))
        values[is_old] = old[rows[places[is_old]]]
        for column, inputs in encoder.places():
            changed, latest = given[column.feature.stored_name]
            is_given, sources = among(nodes, changed)
            place, encoded = encoder.encode_column(column, inputs, latest.take(sources[is_given]))
            values.view(np.uint8)[is_given, place] = encoded
        rows[places] = aligned_rows(len(old), encoder.row_format.row_bytes) + np.arange(len(nodes))
        yield {name: values}
    yield {"rows": rows}


def _places_of(pairs: np.ndarray, of: int, shard: Shard, hides_nodes: bool) -> np.ndarray:
    """Where the shard has the edges of these pairs."""
    from dist_gnn.kernels.compiled import find_entries

    edges = shard.edges_for(hides_nodes)
    pairs = pairs[_are_in(pairs >> 32, edges.nodes) & (pairs & LOW_HALF < shard.base_size)]
    firsts = np.flatnonzero(np.diff(pairs >> 32, prepend=-1))
    nodes = shared((pairs[firsts] >> 32).astype(np.int32))
    rows = LocalEdges(shard, hides_nodes).span_rows(nodes, torch.full_like(nodes, of)).numpy()
    indptr = edges.arrays["indptr"]
    return find_entries(
        edges.arrays["sources"],
        indptr[rows],
        indptr[rows + 1],
        np.append(firsts, len(pairs)),
        pairs & LOW_HALF,
    )


def changed_edge_arrays(spec: ShardSpec, shard: Shard, hides_nodes: bool) -> Iterator[Arrays]:
    stored = spec.stored
    manifest = stored.manifest
    view = spec.view if hides_nodes else spec.view.with_all_nodes()
    moved = nodes_seen_otherwise(stored, view)
    hidden = hidden_nodes(stored, view) if hides_nodes else None
    removed = [NONE]
    added = []
    for of in range(len(manifest.edge_types)):
        pairs, rows = replaced_edges(
            stored, of, [*spec.edge_columns(of), *view_columns(stored, view, of)], moved
        )
        removed.append(_places_of(pairs, of, shard, hides_nodes))
        rows = seen_in(stored, view, of, rows)
        added.append(
            (of, rows if hidden is None else rows.filter(~(hidden[rows["src"]] | hidden[rows["dst"]])))
        )
    yield {"removed": np.concatenate(removed), "new_types": node_types(stored)[manifest.base.size :]}
    yield added_arrays(spec, added, node_hashes(stored) if manifest.time else None)
