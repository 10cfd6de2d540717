"""The labels and splits of the target's nodes and edges."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.loader.examples.queries.splits import given_labels
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.store.changes import changed_since, changed_values, removed_nodes
from dist_gnn.store.edge_splits import split_columns_of_edges, stored_edge_splits
from dist_gnn.store.indexes.node_arrays import node_hashes, node_times, node_types
from dist_gnn.store.manifest import HELD_OUT_INDEX
from dist_gnn.store.old_formats import lacks_reverse_splits
from dist_gnn.store.reader import split_codes
from dist_gnn.store.sorted_arrays import NONE
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.cells.values import decoded
from dist_gnn.tables.schema.definition import NO_SPLIT, VAL


def labelled_nodes(
    stored: TargetedGraph, columns: Sequence[str], nodes: range | None = None
) -> Iterator[tuple[pa.RecordBatch, pa.Array, np.ndarray]]:
    """The rows of the target type among these nodes, with their labels and splits."""
    given = given_labels(stored)
    for rows in stored.scan("nodes", ["label", "split", *columns], nodes, stored.target.node_type):
        numbers = rows["node"].to_numpy()
        labels, splits = given.lookup(numbers) if given else (rows["label"], split_codes(rows["split"]))
        if (bound := stored.target.held_out_up_to) is not None:
            is_left_out = (splits >= VAL) & (node_hashes(stored)[numbers] > bound)
            labels = labels.take(pa.array(np.arange(len(numbers)), mask=is_left_out))
            splits = np.where(is_left_out, np.int8(NO_SPLIT), splits)
        yield rows, labels, splits


def _in_time_order(stored: TargetedGraph, splits: np.ndarray, times: np.ndarray) -> np.ndarray:
    if stored.target.split_times is None:
        return splits
    return np.searchsorted(stored.target.split_times, times, side="right").astype(np.int8)


def node_examples(
    stored: TargetedGraph, columns: Sequence[str], nodes: range | None = None
) -> Iterator[tuple[pa.RecordBatch, pa.Array, np.ndarray, np.ndarray | None]]:
    """Chunks of the target's rows, labels, splits and times.

    If the config's `labels` lists a node at several times, the node comes once for each time.
    """
    given = given_labels(stored)
    for rows, labels, splits in labelled_nodes(stored, columns, nodes):
        if not stored.manifest.time:
            yield rows, labels, splits, None
            continue
        numbers = rows["node"].to_numpy()
        times = node_times(stored)[numbers]
        if given and given.times is not None and len(numbers):
            listed = slice(*np.searchsorted(given.nodes, [numbers[0], numbers[-1] + 1]))
            rows = rows.take(np.searchsorted(numbers, given.nodes[listed]))
            labels = decoded(given.labels[listed])
            splits = given.splits[listed]
            times = given.times[listed]
        if stored.target.split_times:
            splits = np.where(labels.is_valid(), _in_time_order(stored, splits, times), np.int8(NO_SPLIT))
        yield rows, labels, splits, times


def hidden_nodes(stored: TargetedGraph, view: View) -> np.ndarray:
    """A mask of the nodes that the view hides. A removed node does not count as hidden."""
    hidden = np.zeros(stored.manifest.size, bool)
    if view.hides_held_out_nodes and (given := given_labels(stored)):
        is_stored = given.nodes < len(hidden)  # a base lacks the nodes that updates added
        hidden[given.nodes[is_stored]] = given.splits[is_stored] >= VAL
    elif view.hides_held_out_nodes:
        _mark_held_out(stored, hidden)
    if view.hides_held_out_nodes and (bound := stored.target.held_out_up_to) is not None:
        hidden &= node_hashes(stored) <= bound
    if view.until is not None:
        hidden |= node_times(stored) > view.until
    if view.hides_held_out_graphs:
        graphs = stored.graphs()
        hidden |= np.repeat(split_codes(graphs["split"]) >= VAL, graphs["nodes"].to_numpy())
    hidden[removed_nodes(stored)] = False
    return hidden


def _mark_held_out(stored: TargetedGraph, mask: np.ndarray) -> None:
    """Set `mask` for the target type's nodes whose stored split is `val` or `test`."""
    node_type = stored.target.node_type
    if HELD_OUT_INDEX not in stored.manifest.base.files:
        for rows in stored.scan("nodes", ["split"], type_index=node_type):
            mask[rows["node"].to_numpy()] = split_codes(rows["split"]) >= VAL
        return
    start = 0
    with stored.parquet(HELD_OUT_INDEX) as file:
        for rows in file.iter_batches(1 << 20):
            mask[start : (start := start + len(rows))] = np.asarray(rows["held_out"])
    mask &= node_types(stored) == node_type
    nodes, splits = changed_values(stored, node_type, "split")
    mask[nodes] = split_codes(splits) >= VAL


def view_columns(stored: TargetedGraph, view: View, edge_type: int) -> list[str]:
    """The columns of an edge type that `seen_in` needs."""
    if stored.manifest.edge_types[edge_type].relation != stored.target.relation:
        return []
    columns = []
    if view.hides_false_links and "label" in stored.target_relation.roles.names:
        columns.append("label")
    if view.hides_held_out_edges:
        columns += split_columns_of_edges(stored, edge_type)
    return columns


def seen_in(stored: TargetedGraph, view: View, edge_type: int, rows: pa.RecordBatch) -> pa.RecordBatch:
    """These edges, without the ones that the view hides. Edges at hidden nodes are not removed here."""
    if view.until is not None:
        rows = rows.filter(rows["since"].to_numpy() <= view.until)
    if stored.manifest.edge_types[edge_type].relation != stored.target.relation:
        return rows
    if view.hides_held_out_edges:
        rows = rows.filter(edge_splits(stored, edge_type, rows) < VAL)
    return rows.filter(are_links(rows)) if view.hides_false_links else rows


def visible_edges(
    stored: TargetedGraph, view: View, columns: Sequence[str], nodes: range, edge_type: int
) -> Iterator[pa.RecordBatch]:
    """These nodes' incoming edges of one type, as `seen_in` the view."""
    batches = scan_edges(stored, [*columns, *view_columns(stored, view, edge_type)], nodes, edge_type)
    return (seen_in(stored, view, edge_type, rows) for rows in batches)


def are_links(edges: pa.RecordBatch) -> np.ndarray:
    """A mask that is false for the edges whose label is 0 or false, which mark pairs that are not linked."""
    if "label" not in edges.schema.names or pa.types.is_list(edges["label"].type):
        return np.ones(len(edges), bool)
    words = pc.utf8_lower(edges["label"].cast(pa.string()))
    return ~np.asarray(pc.is_in(words, pa.array(["0", "false"])))


def edge_splits(
    stored: TargetedGraph, edge_type: int, rows: pa.RecordBatch, both_ways: bool = True
) -> np.ndarray:
    """Each edge's split: by the target's split times if the edge has a time, and otherwise as stored."""
    splits = stored_edge_splits(stored, edge_type, rows, both_ways)
    if stored.manifest.is_timed(stored.manifest.edge_types[edge_type].relation):
        return _in_time_order(stored, splits, rows["since"].to_numpy())
    return splits


def split_edges(
    stored: TargetedGraph, columns: Sequence[str], nodes: range, edge_type: int, both_ways: bool = True
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """These nodes' incoming edges of one type, and their `edge_splits`."""
    for rows in scan_edges(stored, [*split_columns_of_edges(stored, edge_type), *columns], nodes, edge_type):
        yield rows, edge_splits(stored, edge_type, rows, both_ways)


def nodes_with_changed_visibility(stored: TargetedGraph, view: View) -> np.ndarray:
    """The base's nodes that the updates have moved into this view, or out of it."""
    if view.hides_held_out_edges and lacks_reverse_splits(stored.manifest):
        return changed_since(stored, stored.manifest.base.number)
    if not view.hides_nodes:
        return NONE
    before = hidden_nodes(stored.base, view)
    return np.flatnonzero(hidden_nodes(stored, view)[: len(before)] != before)
