"""What a graph's updates change in a shard. The shard belongs to the base, and no update rebuilds it.

| array | holds |
| --- | --- |
| features, features_K | the encoded rows of the machine's changed and new nodes |
| rows | each node's row number. The shard's own features come first, and the changed features follow |
| removed | the places, among the shard's edges, of the edges that were removed or replaced |
| the fields of `AddedEdges` | the edges that were added or that replace others, for all machines' nodes |
"""

from collections.abc import Iterator

import numpy as np
import torch

from dist_gnn.files.arrays import Arrays
from dist_gnn.loader.examples.splits import hidden_nodes, nodes_with_changed_visibility, seen_in, view_columns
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
    return np.any([(nodes >= node_range.start) & (nodes < node_range.stop) for node_range in ranges], axis=0)


def changed_features(spec: ShardSpec, base: Mapped, owned: Ranges) -> Iterator[Arrays]:
    """Yields the encoded features of the `owned` nodes that updates changed or added, type by type.

    The last array, `rows`, has the row number at which each owned node's features now lie.
    `base` has the features of the owned nodes as they were before any update.
    """
    stored = spec.stored
    row_numbers = np.arange(len(owned), dtype=np.int32)
    row_numbers[: len(base.nodes)] = base.arrays.get("type_rows", row_numbers[: len(base.nodes)])
    for node_type, encoder in enumerate(spec.encoders):
        name = numbered("features", node_type)
        base_rows = base.arrays[name]
        changes_by_column = {
            column: changed_values(stored, node_type, column) for column in ["id", *encoder.stored_names]
        }
        nodes = union(*(changed for changed, _ in changes_by_column.values()))
        nodes = nodes[_are_in(nodes, owned)]
        places = rows_in(owned, shared(nodes)).numpy()
        is_in_base = nodes < stored.manifest.base.size
        values = encoder.blank(len(nodes))
        values[is_in_base] = base_rows[row_numbers[places[is_in_base]]]
        for column, inputs in encoder.places():
            changed, latest = changes_by_column[column.feature.stored_name]
            is_given, change_rows = among(nodes, changed)
            place, encoded = encoder.encode_column(column, inputs, latest.take(change_rows[is_given]))
            values.view(np.uint8)[is_given, place] = encoded
        first_changed_row = aligned_rows(len(base_rows), encoder.row_format.row_bytes)
        row_numbers[places] = first_changed_row + np.arange(len(nodes))
        yield {name: values}
    yield {"rows": row_numbers}


def _places_of(pairs: np.ndarray, edge_type: int, shard: Shard, hides_nodes: bool) -> np.ndarray:
    """The places of some edges in the shard. `pairs` is sorted, and holds destination << 32 | source."""
    from dist_gnn.kernels.compiled import find_entries

    edges = shard.edges_for(hides_nodes)
    pairs = pairs[_are_in(pairs >> 32, edges.nodes) & (pairs & LOW_HALF < shard.base_size)]
    firsts = np.flatnonzero(np.diff(pairs >> 32, prepend=-1))
    nodes = shared((pairs[firsts] >> 32).astype(np.int32))
    rows = LocalEdges(shard, hides_nodes).span_rows(nodes, torch.full_like(nodes, edge_type)).numpy()
    indptr = edges.arrays["indptr"]
    return find_entries(
        edges.arrays["sources"],
        indptr[rows],
        indptr[rows + 1],
        np.append(firsts, len(pairs)),
        pairs & LOW_HALF,
    )


def changed_edge_arrays(spec: ShardSpec, shard: Shard, hides_nodes: bool) -> Iterator[Arrays]:
    """The removed and the added edges, for the view that hides nodes or for the one that does not."""
    stored = spec.stored
    manifest = stored.manifest
    view = spec.view if hides_nodes else spec.view.with_all_nodes()
    shown_or_hidden = nodes_with_changed_visibility(stored, view)
    hidden = hidden_nodes(stored, view) if hides_nodes else None
    removed = [NONE]
    added = []
    for edge_type in range(len(manifest.edge_types)):
        pairs, rows = replaced_edges(
            stored,
            edge_type,
            [*spec.edge_columns(edge_type), *view_columns(stored, view, edge_type)],
            shown_or_hidden,
        )
        removed.append(_places_of(pairs, edge_type, shard, hides_nodes))
        rows = seen_in(stored, view, edge_type, rows)
        if hidden is not None:
            rows = rows.filter(~(hidden[rows["src"]] | hidden[rows["dst"]]))
        added.append((edge_type, rows))
    yield {"removed": np.concatenate(removed), "new_types": node_types(stored)[manifest.base.size :]}
    yield added_arrays(spec, added, node_hashes(stored) if manifest.time else None)
