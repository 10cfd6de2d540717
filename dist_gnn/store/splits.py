"""The splits of nodes and edges."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.columns import TEST, TRAIN, VAL
from dist_gnn.store.keys import KeyOrder
from dist_gnn.store.manifest import HELD_OUT_INDEX
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.view import View

_HASHED_SPLITS = np.array([TRAIN] * 8 + [VAL, TEST], np.int8)


def hidden_nodes(stored: StoredGraph, view: View) -> np.ndarray:
    """A mask over all nodes."""
    hidden = np.zeros(stored.manifest.nodes, bool)
    start = 0
    for held_out in _held_out(stored) if view.hides_held_out_nodes else ():
        hidden[start : (start := start + len(held_out))] = held_out
    if view.hides_held_out_graphs:
        graphs = stored.graphs()
        hidden |= np.repeat(split_codes(graphs["split"]) >= VAL, graphs["nodes"].to_numpy())
    return hidden


def _held_out(stored: StoredGraph) -> Iterator[np.ndarray]:
    if stored.manifest.base.format == 1:
        yield from (split_codes(rows["split"]) >= VAL for rows in stored.scan("nodes", ["split"]))
        return
    with stored.parquet(HELD_OUT_INDEX) as file:
        yield from (np.asarray(rows["held_out"]) for rows in file.iter_batches(1 << 20))


def _ends(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    return batch["src"].to_numpy(), batch["dst"].to_numpy()


def visible_edges(
    stored: StoredGraph, view: View, columns: Sequence[str], nodes: range
) -> Iterator[pa.RecordBatch]:
    """These nodes' incoming edges, except those that the view hides as edges."""
    has_false_links = view.hides_false_links and "label" in stored.manifest.edge_roles.names
    columns = [*columns, "label"] if has_false_links else columns
    batches = stored.scan("edges", columns, nodes)
    if view.hides_held_out_edges:
        batches = (batch.filter(splits < VAL) for batch, splits in split_edges(stored, columns, nodes))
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
    stored: StoredGraph, columns: Sequence[str], nodes: range, both_ways: bool = True
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """These nodes' incoming edges and their splits.

    With `both_ways`, a directed edge is held out if its reverse is.
    """
    if stored.manifest.base.format == 1:
        yield from _split_edges_of_format_1(stored, columns, nodes, both_ways)
        return
    has_reverse = both_ways and "reverse_split" in stored.schema("edges").names
    for batch in stored.scan("edges", ["src", "split", *["reverse_split"] * has_reverse, *columns], nodes):
        splits = split_codes(batch["split"])
        if has_reverse:
            reverse = split_codes(batch["reverse_split"])
            splits = np.where(reverse >= VAL, np.maximum(splits, reverse), splits)
        yield batch, splits


def _split_edges_of_format_1(
    stored: StoredGraph, columns: Sequence[str], nodes: range, both_ways: bool
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """It stores only the splits that were given. Others are 80/10/10, by the sum of the ends' hashes."""
    if "split" not in stored.manifest.edge_roles.names:
        hashes = KeyOrder.of(stored).hashes
        for batch in stored.scan("edges", ["src", *columns], nodes):
            yield batch, _HASHED_SPLITS[np.add(*(hashes[end] for end in _ends(batch))) % len(_HASHED_SPLITS)]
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
