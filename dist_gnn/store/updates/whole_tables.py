"""Refusing an update whose table has no key and repeats the stored rows, which would then count twice.

This concerns nodes with `id: "@row"`, and edges under --merge sum. Only their content shows that they are
already stored.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import LOW_HALF, among
from dist_gnn.store.updates.delta_nodes import NodeIds
from dist_gnn.store.updates.update import Update
from dist_gnn.tables.cells.features import sort_keys
from dist_gnn.tables.rows import Rows, link_role


def _hashes(columns: np.ndarray | pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()


def _whole(chunks: Iterable[pa.RecordBatch], schema: pa.Schema, names: Sequence[str]) -> pa.Table:
    """These columns of all the chunks, as one table."""
    selected = pa.schema(map(schema.field, names))
    return pa.Table.from_batches([rows.select(names).cast(selected) for rows in chunks], selected)


def _node_contents(stored: StoredGraph, ids: NodeIds, node_type: int, rows: Rows) -> list[np.ndarray]:
    """A hash of each stored row, and of each given one."""
    schema = stored.schema("nodes", node_type)
    names = [name for name in rows.columns if name in schema.names and name.startswith(("x_", "time"))]
    old = _whole(stored.scan("nodes", names, type_index=node_type), schema, ["node", *names])
    hashes = np.zeros(len(old) + len(rows), np.uint64)
    for name in names:
        both = pa.chunked_array([*old[name].chunks, rows.columns[name].cast(old[name].type)])
        hashes = hashes * np.uint64(31) + _hashes(sort_keys([both.combine_chunks()]))
    for relation in stored.manifest.links(node_type):
        if (role := link_role(relation)) not in rows.columns:
            continue
        edge_type = stored.manifest.metagraph.edge_types_of(relation)[0]
        edges = _whole(
            stored.scan("edges", ["src"], type_index=edge_type),
            stored.schema("edges", edge_type),
            ["src", "dst"],
        )
        places, links = rows.exploded(role)
        owners = np.append(among(edges["src"].to_numpy(), old["node"].to_numpy())[1], len(old) + places)
        given = ids.find_named(stored.manifest.ends(relation)[1], links.columns[role])
        targets = np.append(edges["dst"].to_numpy(), given)
        pairs = np.unique((owners << 32 | targets)[targets >= 0])  # a list may repeat an id
        np.add.at(hashes, pairs >> 32, _hashes(relation << 32 | pairs & LOW_HALF))
    return np.split(hashes, [len(old)])


def _edge_contents(stored: StoredGraph, ids: NodeIds, relation: int, rows: Rows) -> list[np.ndarray]:
    """A hash of each stored edge, and of each given one after its repeats are summed."""
    manifest = stored.manifest
    edge_type = manifest.metagraph.edge_types_of(relation)[0]
    keys = ["src", "dst", "time"] if "time" in rows.columns else ["src", "dst"]
    columns = [*keys, "weight"]
    old = _whole(
        stored.scan("edges", columns, type_index=edge_type), stored.schema("edges", edge_type), columns
    )
    ends = zip(("src", "dst"), manifest.ends(relation), strict=True)
    new = pd.DataFrame({end: ids.find_named(node_type, rows.columns[end]) for end, node_type in ends})
    new["weight"] = 1.0
    for name in ("time", "weight"):
        if name in rows.columns:
            new[name] = rows.columns[name].to_numpy()
    if manifest.relations[relation].direction == "undirected":
        new = pd.concat([new, new.assign(src=new.dst, dst=new.src)])
    sums = new.astype({"weight": float}).groupby(keys, as_index=False).sum().astype({"weight": np.float32})
    return [_hashes(edges[columns].astype(float)) for edges in (old.to_pandas(), sums)]


def _refuse_if_stored(rows: Rows, name: str, old: np.ndarray, new: np.ndarray) -> None:
    """Refuse the rows if their hashes, `new`, repeat most of the stored rows' hashes, `old`."""
    counts, given = (pd.Series(hashes).value_counts() for hashes in (old, new))
    again = int(np.minimum(counts, given.reindex(counts.index, fill_value=0)).sum())
    # Where many rows are alike, new rows equal stored ones by chance.
    if again > len(old) * (0.5 if len(counts) > 0.9 * len(old) else 0.9):
        raise UserError(
            f"{rows.name} has no key, and repeats {again / len(old):.0%} of the stored rows of {name}. "
            "They would be added again. Add --sync, or select only the new rows with `sql`. "
            "If all these rows are new, give them in --nodes or --edges."
        )


def refuse_whole_tables(stored: StoredGraph, update: Update) -> None:
    """Refuse an update's table that has no key and repeats the stored rows.

    Stored rows are read only if the table is long enough to hold most of them.
    """
    manifest = stored.manifest
    ids = NodeIds(stored, drops_unknown=True, is_request=False)
    for node_type, rows in update.nodes:
        is_long = 2 * len(rows) > manifest.nodes_by_type[node_type] > 0
        if rows.is_numbered and is_long and node_type not in dict(update.removed_nodes):
            _refuse_if_stored(
                rows, manifest.type_names[node_type], *_node_contents(stored, ids, node_type, rows)
            )
    for number, rows in update.edges:
        relation = manifest.relations[number]
        is_long = 4 * len(rows) > manifest.edges_by_type[manifest.metagraph.edge_types_of(number)[0]] > 0
        if relation.merge == "sum" and is_long and number not in dict(update.removed_edges):
            _refuse_if_stored(rows, relation.name, *_edge_contents(stored, ids, number, rows))
