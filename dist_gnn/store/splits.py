"""The labels and splits of the target's nodes and edges."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.store.keys import KeyOrder, node_types
from dist_gnn.store.manifest import HELD_OUT_INDEX
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.target import View
from dist_gnn.store.times import node_times, scan_edges
from dist_gnn.tables.schema import EDGE_SPLITS, NO_SPLIT, VAL


def labelled_nodes(
    stored: StoredGraph, columns: Sequence[str], nodes: range | None = None
) -> Iterator[tuple[pa.RecordBatch, pa.Array, np.ndarray]]:
    """The rows of the target type among these nodes, with their labels and splits."""
    given = stored.target.labels
    for rows in stored.scan("nodes", ["label", "split", *columns], nodes, stored.target.node_type):
        own = rows["node"].to_numpy()
        labels, splits = given.of(own) if given else (rows["label"], split_codes(rows["split"]))
        if (bound := stored.target.held_out_up_to) is not None:
            is_left_out = (splits >= VAL) & (KeyOrder.of(stored).hashes[own] > bound)
            labels = labels.take(pa.array(np.arange(len(own)), mask=is_left_out))
            splits = np.where(is_left_out, np.int8(NO_SPLIT), splits)
        yield rows, labels, splits


def _in_time_order(stored: StoredGraph, splits: np.ndarray, times: np.ndarray) -> np.ndarray:
    if stored.target.split_times is None:
        return splits
    return np.searchsorted(stored.target.split_times, times, side="right").astype(np.int8)


def node_examples(
    stored: StoredGraph, columns: Sequence[str], nodes: range | None = None
) -> Iterator[tuple[pa.RecordBatch, pa.Array, np.ndarray, np.ndarray | None]]:
    """`labelled_nodes`, and their times. If `labels` has times, a node comes once for each of its rows."""
    given = stored.target.labels
    for rows, labels, splits in labelled_nodes(stored, columns, nodes):
        if not stored.manifest.time:
            yield rows, labels, splits, None
            continue
        own = rows["node"].to_numpy()
        times = node_times(stored)[own]
        if given and given.times is not None and len(own):
            listed = slice(*np.searchsorted(given.nodes, [own[0], own[-1] + 1]))
            rows = rows.take(np.searchsorted(own, given.nodes[listed]))
            labels = given.labels[listed]
            splits = given.splits[listed]
            times = given.times[listed]
        if stored.target.split_times:
            splits = np.where(labels.is_valid(), _in_time_order(stored, splits, times), np.int8(NO_SPLIT))
        yield rows, labels, splits, times


def hidden_nodes(stored: StoredGraph, view: View) -> np.ndarray:
    """A mask over all nodes."""
    hidden = np.zeros(stored.manifest.nodes, bool)
    if view.hides_held_out_nodes and (given := stored.target.labels):
        hidden[given.nodes] = given.splits >= VAL
    elif view.hides_held_out_nodes:
        start = 0
        for held_out in _held_out(stored):
            hidden[start : (start := start + len(held_out))] = held_out
        hidden &= node_types(stored) == stored.target.node_type
    if view.hides_held_out_nodes and (bound := stored.target.held_out_up_to) is not None:
        hidden &= KeyOrder.of(stored).hashes <= bound
    if view.until is not None:
        hidden |= node_times(stored) > view.until
    if view.hides_held_out_graphs:
        graphs = stored.graphs()
        hidden |= np.repeat(split_codes(graphs["split"]) >= VAL, graphs["nodes"].to_numpy())
    return hidden


def _held_out(stored: StoredGraph) -> Iterator[np.ndarray]:
    if stored.manifest.base.format == 1 or stored.manifest.is_updated:
        held_out = np.zeros(stored.manifest.nodes, bool)
        for rows in stored.scan("nodes", ["split"], of=stored.target.node_type):
            held_out[rows["node"].to_numpy()] = split_codes(rows["split"]) >= VAL
        yield held_out
        return
    with stored.parquet(HELD_OUT_INDEX) as file:
        yield from (np.asarray(rows["held_out"]) for rows in file.iter_batches(1 << 20))


def _ends(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    return batch["src"].to_numpy(), batch["dst"].to_numpy()


def visible_edges(
    stored: StoredGraph, view: View, columns: Sequence[str], nodes: range, of: int
) -> Iterator[pa.RecordBatch]:
    """These nodes' incoming edges of one type, except those that the view hides as edges."""
    if view.until is not None:
        batches = visible_edges(stored, replace(view, until=None), columns, nodes, of)
        return (batch.filter(batch["since"].to_numpy() <= view.until) for batch in batches)
    if stored.manifest.edge_types[of].relation != stored.target.relation:
        return scan_edges(stored, columns, nodes, of)
    has_false_links = view.hides_false_links and "label" in stored.target_relation.roles.names
    columns = [*columns, "label"] if has_false_links else columns
    batches = scan_edges(stored, columns, nodes, of)
    if view.hides_held_out_edges:
        batches = (batch.filter(splits < VAL) for batch, splits in split_edges(stored, columns, nodes, of))
    return (batch.filter(are_links(batch)) for batch in batches) if has_false_links else batches


def are_links(edges: pa.RecordBatch) -> np.ndarray:
    """False for each edge whose label is 0 or false."""
    if "label" not in edges.schema.names or pa.types.is_list(edges["label"].type):
        return np.ones(len(edges), bool)
    words = pc.utf8_lower(edges["label"].cast(pa.string()))
    return ~np.asarray(pc.is_in(words, pa.array(["0", "false"])))


def _reversed_held_out(stored: StoredGraph, nodes: range) -> pa.Table:
    """The held-out edges of a directed graph that start at these nodes."""
    pieces = [pa.table({"pair": np.empty(0, np.int64), "split": np.empty(0, np.int8)})]
    for batch in stored.scan("edges", ["src", "split"]):
        (sources, destinations) = _ends(batch)
        splits = split_codes(batch["split"])
        chosen = (splits >= VAL) & (sources >= nodes.start) & (sources < nodes.stop)
        pieces.append(pa.table({"pair": (sources << 32 | destinations)[chosen], "split": splits[chosen]}))
    return pa.concat_tables(pieces).sort_by("pair")


def split_edges(
    stored: StoredGraph, columns: Sequence[str], nodes: range, of: int, both_ways: bool = True
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """These nodes' incoming edges of one type, and their splits.

    With `both_ways`, a directed edge without a time is held out if its reverse is.
    """
    if stored.manifest.base.format == 1:
        yield from _split_edges_of_format_1(stored, columns, nodes, both_ways)
        return
    is_timed = stored.manifest.is_timed(stored.manifest.edge_types[of].relation)
    has_reverse = both_ways and not is_timed and "reverse_split" in stored.schema("edges", of).names
    for batch in scan_edges(stored, ["src", "split", *["reverse_split"] * has_reverse, *columns], nodes, of):
        splits = split_codes(batch["split"])
        if has_reverse:
            reverse = split_codes(batch["reverse_split"])
            splits = np.where(reverse >= VAL, np.maximum(splits, reverse), splits)
        yield batch, _in_time_order(stored, splits, batch["since"].to_numpy()) if is_timed else splits


def _split_edges_of_format_1(
    stored: StoredGraph, columns: Sequence[str], nodes: range, both_ways: bool
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """It stores only the splits that were given. Others are 80/10/10, by the sum of the ends' hashes."""
    if "split" not in stored.manifest.relations[0].roles.names:
        hashes = KeyOrder.of(stored).hashes
        for batch in stored.scan("edges", ["src", *columns], nodes):
            yield batch, np.array(EDGE_SPLITS, np.int8)[np.add(*(hashes[end] for end in _ends(batch))) % 10]
        return
    others = _reversed_held_out(stored, nodes) if both_ways and stored.manifest.directed else None
    for batch in stored.scan("edges", ["src", "split", *columns], nodes):
        (sources, destinations) = _ends(batch)
        splits = split_codes(batch["split"])
        if others:
            pairs = others["pair"].to_numpy()
            wanted = destinations << 32 | sources
            rows = np.minimum(np.searchsorted(pairs, wanted), len(pairs) - 1)
            splits = np.where(
                pairs[rows] == wanted, np.maximum(splits, others["split"].to_numpy()[rows]), splits
            )
        yield batch, splits
