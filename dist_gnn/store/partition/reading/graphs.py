"""The graphs that a node table's `graph` column names, with their labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.store.partition.reading.nodes import TypeNodes
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.reader import split_names
from dist_gnn.tables.cells.labels import LabelReader, labels_like
from dist_gnn.tables.cells.parsing import refuse
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.values import as_integers
from dist_gnn.tables.rows import convert
from dist_gnn.tables.schema.definition import NO_SPLIT, Roles
from dist_gnn.tables.source import Table


def _labels(table: Table, keys: pa.Array, decimal: str | None) -> tuple[pa.Array, np.ndarray]:
    """The label and the split of each of the graphs with these keys, from the --graphs table."""
    names = {"id": table.identity[0], "label": table.require("label")}
    if split := table.find("split"):
        names["split"] = split
    reader = LabelReader(table, names["label"], decimal)
    seen = np.zeros(len(keys), int)
    labels = np.full(len(keys), None)
    splits = np.full(len(keys), NO_SPLIT, np.int8)
    for chunk in table.chunks(list(names.values())):
        columns = convert(chunk, Roles(names), reader.read)
        with chunk.column(names["id"]):
            places = pc.index_in(columns["id"].cast(pa.string()), keys)
            refuse(places.is_null(), lambda _: "names a graph without nodes. Remove that row.")
            places = places.to_numpy()
            np.add.at(seen, places, 1)
            refuse(seen[places] > 1, lambda _: "is a duplicate. Keep one row per graph.")
        labels[places] = columns["label"].to_pylist()
        if split:
            splits[places] = columns["split"].to_numpy()
    typed = labels_like(pa.array(labels, pa.string()), reader.finish())
    return typed, splits if split else hashed_splits(keys, typed)


def _graph_keys(spill: Spill, nodes: TypeNodes) -> pa.Array:
    if "graph" not in nodes.roles.names:
        return pa.nulls(1)
    return pa.chunked_array(chunk.keys(spill)["graph"].unique() for chunk in nodes.chunks).unique().sort()


def read_graphs(table: Table | None, spill: Spill, nodes: TypeNodes, decimal: str | None) -> bool:
    """Saves `graphs`, and each position's graph as its community. Returns False if some node has no graph."""
    keys = _graph_keys(spill, nodes)
    if keys.null_count:
        if table is None:
            return False
        raise UserError(
            "--graphs needs every node's graph. Fill the node column 'graph', or name it with --graph-column."
        )
    if table:
        labels, splits = _labels(table, keys, decimal)
    else:
        labels, splits = pa.nulls(len(keys), pa.string()), np.full(len(keys), NO_SPLIT)
    numbers = as_integers(keys)
    ids = keys if numbers.null_count else numbers
    spill.save_rows("graphs", pa.table({"id": ids, "label": labels, "split": split_names(splits)}))
    communities = np.empty(len(nodes), np.int32)
    for chunk in nodes.chunks:
        communities[chunk.positions(spill)] = pc.index_in(chunk.keys(spill)["graph"], keys)
    spill.save("communities", communities)
    return True


def placed(graphs: pa.RecordBatch, by_node: np.ndarray) -> pa.RecordBatch:
    """The graphs in node order, with two more columns: the first `node`, and the number of `nodes`.

    `by_node` has each node's graph, as a row of `graphs`.
    """
    starts = np.flatnonzero(np.diff(by_node, prepend=-1))
    if len(divided := np.flatnonzero(np.bincount(by_node[starts]) > 1)):
        raise UserError(
            f"--assignment splits the graphs {listed(graphs['id'].take(divided).to_pylist())}. Mend it."
        )
    rows = graphs.take(by_node[starts])
    return rows.add_column(0, "node", starts).add_column(1, "nodes", np.diff(starts, append=len(by_node)))
