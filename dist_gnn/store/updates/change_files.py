"""Writing a resolved `Delta` as the files of a graph's next version. `store/changes.py` reads them."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.store.changes import flag_of
from dist_gnn.store.manifest import MAX_NODES, Manifest, Version, change_file
from dist_gnn.store.reader import split_codes, split_names
from dist_gnn.store.sorted_arrays import LOW_HALF, among, reversed_pairs, sorted_among, union
from dist_gnn.store.updates.delta import Delta
from dist_gnn.store.writer import DataFolder
from dist_gnn.tables.cells.labels import labels_like
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME, TRAIN

_MOST_MERGED_ROWS = 1 << 18  # beyond this, reading a file's rows costs far more than opening it


def _filler(field: pa.Field) -> pa.Array:
    """The placeholder for rows that have no value in this column."""
    if field.name in ("time", "until"):
        return pa.array([NO_TIME])
    if pa.types.is_fixed_size_list(field.type):  # Parquet cannot hold a null of a fixed size
        return pa.array([[0.0] * field.type.list_size], pa.list_(pa.float32())).cast(field.type)
    return pa.nulls(1, field.type)


def _as_stored(field: pa.Field, values: pa.Array, places: np.ndarray, is_given: np.ndarray) -> pa.Array:
    """A column to store: `values[places]` in the rows where `is_given`, and a filler in the other rows."""
    if not len(values):
        values = pa.nulls(0, field.type)
    elif field.name == "label":
        values = labels_like(values, field.type)
    elif field.name in ("split", "reverse_split"):
        values = split_names(values.to_numpy())
    with_filler = pa.concat_arrays([values.cast(field.type), _filler(field)])
    return with_filler.take(np.where(is_given, places, len(values)))


def _node_rows(delta: Delta, node_type: int) -> pa.RecordBatch:
    """A row for each added, changed or removed node, with a flag for each column that the row replaces."""
    ids = delta.ids
    removed = ids.removed[node_type]
    delta.columns[node_type].set(ids.new[node_type], {"id": ids.typed(node_type, ids.new_keys(node_type))})
    id_field = pa.field("id", ids.types[node_type].arrow_key_type)
    fields = [id_field, *list(delta.stored.schema("nodes", node_type))[2:]]
    given = [delta.columns[node_type].get(field.name) for field in fields]
    nodes = union(removed, *(given_nodes for given_nodes, _ in given))
    columns = {"node": nodes, "removed": np.isin(nodes, removed)}
    for field, (given_nodes, values) in zip(fields, given, strict=True):
        is_given, places = among(nodes, given_nodes)
        columns[field.name] = _as_stored(field, values, places, is_given)
        columns[flag_of(field.name)] = is_given | (nodes >= ids.first_new)
    return pa.record_batch(columns)


def _edge_rows(delta: Delta, type_index: int) -> pa.RecordBatch:
    """All edges of each touched pair of one edge type, and a `removed` row for each pair that has none."""
    edge_type = delta.stored.manifest.edge_types[type_index]
    change = delta.changes[edge_type.relation]
    values = dict(zip(change.after.schema.names, change.after.columns, strict=True))
    if "split" in values:
        has_reverse, places = among(reversed_pairs(change.ends), change.ends)
        splits = np.append(values["split"].to_numpy(), np.int8(NO_SPLIT))
        values["reverse_split"] = pa.array(splits[np.where(has_reverse, places, -1)])
    ends = np.append(change.ends, change.emptied)
    if edge_type.is_reversed:
        ends = reversed_pairs(ends)
    order = ends.argsort(kind="stable")
    is_kept = order < len(change.ends)
    columns = {"dst": ends[order] >> 32, "src": ends[order] & LOW_HALF, "removed": ~is_kept}
    for field in list(delta.stored.schema("edges", type_index))[2:]:
        columns[field.name] = _as_stored(field, values[field.name], order, is_kept)
    return pa.record_batch(columns)


def _history_rows(delta: Delta, node_type: int) -> pa.RecordBatch:
    schema = delta.stored.schema("history", node_type)
    return delta.revisions.get(node_type, pa.RecordBatch.from_pylist([], schema)).cast(schema)


def _training_gain(delta: Delta, node_type: int) -> int:
    """How many more training nodes a type has after the delta."""
    nodes, splits = delta.columns[node_type].get("split")
    gain = np.count_nonzero(splits.cast(pa.int8()).to_numpy() == TRAIN)
    replaced = union(nodes[nodes < delta.ids.first_new], delta.ids.removed[node_type])
    if len(replaced):
        for rows in delta.stored.scan("nodes", ["split"], type_index=node_type):
            old_splits = rows["split"].filter(sorted_among(rows["node"].to_numpy(), replaced))
            gain -= np.count_nonzero(split_codes(old_splits) == TRAIN)
    return int(gain)


def _counts(delta: Delta) -> dict[str, Any]:
    """The fields of a `Version` that count the whole graph after the delta."""
    manifest = delta.stored.manifest
    ids = delta.ids
    nodes = [
        count + len(new) - len(removed)
        for count, new, removed in zip(manifest.nodes_by_type, ids.new, ids.removed, strict=True)
    ]
    if not 0 < sum(nodes) <= ids.size <= MAX_NODES:
        raise UserError(f"This update would leave {sum(nodes):,} nodes. A graph has from 1 to {MAX_NODES:,}.")
    edges = []
    for count, edge_type in zip(manifest.edges_by_type, manifest.edge_types, strict=True):
        change = delta.changes[edge_type.relation]
        edges.append(count + len(change.after) - len(change.before))
    gain = sum(_training_gain(delta, node_type) for node_type in range(len(nodes)))
    return {
        "size": ids.size,
        "nodes_by_type": nodes,
        "edges_by_type": edges,
        "training_nodes": manifest.latest.training_nodes + gain,
    }


def _last_unmerged(manifest: Manifest, rows: int) -> int:
    """The last version whose changes stay in its files. Later versions' changes join the new `rows`.

    A small version is merged once the later changes have at least half as many rows as it has. So readers
    open few files, and a row is written only a few times.
    """
    layers = manifest.layers
    while layers and layers[-1].changed_rows <= min(2 * rows, _MOST_MERGED_ROWS - rows):
        rows += layers.pop().changed_rows
    return (layers[-1] if layers else manifest.base).number


def write_changes(delta: Delta, folder: DataFolder, staging: Path) -> Version:
    """Write the delta's files into the folder. Returns the version to commit."""
    stored = delta.stored
    manifest = stored.manifest
    number = manifest.latest.number + 1
    counts = _counts(delta)
    files = {}
    for table, rows_of, types in (
        ("nodes", _node_rows, manifest.node_types),
        ("edges", _edge_rows, manifest.edge_types),
        ("history", _history_rows, manifest.node_types),
    ):
        for type_index in range(len(types)):
            files[table, type_index] = rows_of(delta, type_index)
    unmerged = _last_unmerged(manifest, sum(map(len, files.values())))
    total = 0
    for (table, type_index), rows in files.items():
        if unmerged < manifest.latest.number:
            rows = rows.append_column("version", pa.array(np.full(len(rows), number, np.int32)))
            earlier = stored.changed_rows(table, rows.schema, type_index, after=unmerged)
            rows = pa.concat_batches([earlier, rows])
        if len(rows):
            with folder.parquet(change_file(table, type_index), rows.schema, staging) as file:
                file.write_batch(rows)
        total += len(rows)
    return Version(
        number=number,
        folder=folder.location.name,
        files=folder.written,
        dropped=delta.dropped,
        merged=manifest.latest.number - unmerged,
        changed_rows=total,
        **counts,
    )
