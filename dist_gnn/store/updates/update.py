"""An update: its tables are read into a `Delta`, which is written as the graph's next version.

All rows are checked before a file is written.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.files.scratch import Scratch
from dist_gnn.store.changes import flag_of
from dist_gnn.store.manifest import MAX_NODES, AppliedUpdate, Manifest, Version, change_file
from dist_gnn.store.reader import StoredGraph, split_codes, split_names
from dist_gnn.store.sorted_arrays import among, reversed_pairs, sorted_among, union
from dist_gnn.store.times import latest_time
from dist_gnn.store.updates.delta import Delta, Tables, row_reader
from dist_gnn.store.writer import DataFolder, GraphWriter
from dist_gnn.tables.cells.labels import class_warnings, labels_like, later_labels
from dist_gnn.tables.cells.outliers import Magnitudes
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import twin_warnings
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.named import Named, by_name, edges_by_name
from dist_gnn.tables.rows import LabelText, RowReader, Rows, used_columns
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME, TRAIN
from dist_gnn.tables.source import Source, Table

log = logging.getLogger("dist_gnn")

_MOST_MERGED_ROWS = 1 << 18  # beyond this, reading a file's rows costs far more than opening it


def _stored_classes(stored: StoredGraph, table: str, of: int) -> list[str]:
    return sorted(
        {
            label
            for rows in stored.scan(table, ["label"], type_index=of)
            for label in rows["label"].unique().drop_null().to_pylist()
        }
    )


def _warnings(rows: Rows, classes: Callable[[], list[str]]) -> list[str]:
    """What `partition` would say of these rows' values. It has spoken of the stored `classes` already."""
    found = []
    for each in (Magnitudes(feature) for feature in rows.roles.inputs if feature.kind == "number"):
        each.add(rows.columns[each.feature.stored_name])
        found += each.warnings()
    if "label" in rows.columns and (known := set(classes())):
        new = set(rows.columns["label"].unique().drop_null().to_pylist()) - known
        twins = twin_warnings(known | new, "The label column")
        found += class_warnings(new) + twins * (twins != twin_warnings(known, "The label column"))
    return found


def _new_rows(stored: StoredGraph, reader: RowReader, table: str, number: int, source: Source) -> Rows:
    manifest = stored.manifest
    is_nodes = table == "nodes"
    roles = (manifest.node_types if is_nodes else manifest.relations)[number].roles
    of = number if is_nodes else manifest.metagraph.edge_types_of(number)[0]

    def label_type() -> pa.DataType:
        return stored.schema(table, of).field("label").type

    @cache
    def classes() -> list[str]:
        return _stored_classes(stored, table, of) if label_type() == pa.string() else []

    def labels(own: Table, name: str) -> LabelText:
        return later_labels(own, name, roles, label_type(), classes)

    wanted = [role for role in ("label", "split") if role in roles.names or (is_nodes and role == "split")]
    rows = (reader.nodes if is_nodes else reader.edges)(number, source, wanted, labels)
    if unused := [name for name in rows.table.columns if name not in used_columns(rows.table, rows.roles)]:
        log.info("%s: %s is not used.", rows.name, listed(unused))
        if len(rows.columns) == 1:
            log.warning("%s has none of the columns that the graph stores, apart from its ids.", rows.name)
    for warning in _warnings(rows, classes):
        log.warning("%s: %s", rows.name, warning)
    return rows


@dataclass(frozen=True)
class Update:
    """An update's tables, in memory."""

    nodes: Tables
    edges: Tables
    removed_nodes: Tables
    removed_edges: Tables
    at: float | None = None  # when its changes to stored rows become known
    corrects: bool = False  # they were always so


def read_update(
    stored: StoredGraph, nodes: Any, edges: Any, remove_nodes: Any, remove_edges: Any, drop_unknown: bool
) -> Update:
    """A bare table is of the only type, or the only one with labels; or of the only relation."""
    manifest = stored.manifest
    reader = row_reader(stored, drop_unknown)
    types = [
        of
        for of, each in enumerate(manifest.node_types)
        if "label" in each.roles.names or len(manifest.node_types) == 1
    ]
    of_types = partial(by_name, names=manifest.type_names, default=types[0] if len(types) == 1 else None)
    of_relations = partial(edges_by_name, schema=manifest, default=manifest.only_relation)

    def all_of(read: Callable[[int, Source], Rows], tables: Named) -> Tables:
        return [(of, rows) for of, source in tables if len(rows := read(of, source))]

    return Update(
        all_of(partial(_new_rows, stored, reader, "nodes"), of_types(nodes, "--nodes")),
        all_of(partial(_new_rows, stored, reader, "edges"), of_relations(edges, "--edges")),
        all_of(
            lambda of, source: reader.keys(manifest.node_types[of], source),
            of_types(remove_nodes, "--remove-nodes"),
        ),
        all_of(
            lambda of, source: reader.keys(manifest.relations[of], source, with_times=True),
            of_relations(remove_edges, "--remove-edges"),
        ),
    )


def _as_stored(field: pa.Field, values: pa.Array, places: np.ndarray, is_given: np.ndarray) -> pa.Array:
    """The values at these places. Other rows get a gap."""
    if not len(values):
        values = pa.nulls(0, field.type)
    elif field.name == "label":
        values = labels_like(values, field.type)
    elif field.name in ("split", "reverse_split"):
        values = split_names(values.to_numpy())
    gap = pa.array([NO_TIME]) if field.name == "time" else pa.nulls(1, field.type)
    if pa.types.is_fixed_size_list(field.type):  # Parquet cannot hold a null of a fixed size
        gap = pa.array([[0.0] * field.type.list_size], pa.list_(pa.float32())).cast(field.type)
    return pa.concat_arrays([values.cast(field.type), gap]).take(np.where(is_given, places, len(values)))


def _node_rows(delta: Delta, of: int) -> pa.RecordBatch:
    ids = delta.ids
    delta.columns[of].set(ids.new[of], {"id": ids.typed(of, ids.new_keys(of))})
    fields = [pa.field("id", ids.types[of].arrow_key_type), *list(delta.stored.schema("nodes", of))[2:]]
    given = {field.name: delta.columns[of].get(field.name) for field in fields}
    nodes = union(ids.removed[of], *(own for own, _ in given.values()))
    columns = {"node": nodes, "removed": np.isin(nodes, ids.removed[of])}
    for field in fields:
        is_given, places = among(nodes, given[field.name][0])
        columns[field.name] = _as_stored(field, given[field.name][1], places, is_given)
        columns[flag_of(field.name)] = is_given | (nodes >= ids.first_new)
    return pa.record_batch(columns)


def _edge_rows(delta: Delta, of: int) -> pa.RecordBatch:
    edge_type = delta.stored.manifest.edge_types[of]
    change = delta.changes[edge_type.relation]
    values = dict(zip(change.after.schema.names, change.after.columns, strict=True))
    if "split" in values:
        has_reverse, places = among(reversed_pairs(change.ends), change.ends)
        splits = np.append(values["split"].to_numpy(), np.int8(NO_SPLIT))
        values["reverse_split"] = pa.array(splits[np.where(has_reverse, places, -1)])
    ends = np.append(change.ends, change.emptied)
    ends = reversed_pairs(ends) if edge_type.is_reversed else ends
    order = ends.argsort(kind="stable")
    is_kept = order < len(change.ends)
    columns = {"dst": ends[order] >> 32, "src": ends[order] & 0xFFFFFFFF, "removed": ~is_kept}
    for field in list(delta.stored.schema("edges", of))[2:]:
        columns[field.name] = _as_stored(field, values[field.name], order, is_kept)
    return pa.record_batch(columns)


def _training_gain(delta: Delta, of: int) -> int:
    nodes, splits = delta.columns[of].get("split")
    gain = np.count_nonzero(splits.cast(pa.int8()).to_numpy() == TRAIN)
    old = union(nodes[nodes < delta.ids.first_new], delta.ids.removed[of])
    for rows in delta.stored.scan("nodes", ["split"], type_index=of) if len(old) else ():
        gain -= np.count_nonzero(
            split_codes(rows["split"].filter(sorted_among(rows["node"].to_numpy(), old))) == TRAIN
        )
    return int(gain)


def _counts(delta: Delta) -> dict[str, Any]:
    manifest = delta.stored.manifest
    ids = delta.ids
    nodes = [
        count + len(ids.new[of]) - len(ids.removed[of]) for of, count in enumerate(manifest.nodes_by_type)
    ]
    if not 0 < sum(nodes) <= ids.size <= MAX_NODES:
        raise UserError(f"This update would leave {sum(nodes):,} nodes. A graph has from 1 to {MAX_NODES:,}.")
    changes = [delta.changes[edge_type.relation] for edge_type in manifest.edge_types]
    return {
        "size": ids.size,
        "nodes_by_type": nodes,
        "edges_by_type": [
            count + len(own.after) - len(own.before)
            for count, own in zip(manifest.edges_by_type, changes, strict=True)
        ],
        "training_nodes": manifest.latest.training_nodes
        + sum(_training_gain(delta, of) for of in range(len(nodes))),
    }


def _last_unmerged(manifest: Manifest, rows: int) -> int:
    """The last version whose changes stay in their own files. The later ones' join the new version's.

    A file is merged once as much has come after it as half its size. So readers open few files, and a row
    is written only a few times.
    """
    layers = manifest.layers
    while layers and layers[-1].changed_rows <= min(2 * rows, _MOST_MERGED_ROWS - rows):
        rows += layers.pop().changed_rows
    return (layers[-1] if layers else manifest.base).number


def _write(delta: Delta, folder: DataFolder, staging: Path) -> Version:
    stored = delta.stored
    manifest = stored.manifest
    number = manifest.latest.number + 1
    counts = _counts(delta)
    files = {("nodes", of): _node_rows(delta, of) for of in range(len(manifest.node_types))}
    files |= {("edges", of): _edge_rows(delta, of) for of in range(len(manifest.edge_types))}
    for of in range(len(manifest.node_types)):
        schema = stored.schema("history", of)
        files["history", of] = delta.versions.get(of, pa.RecordBatch.from_pylist([], schema)).cast(schema)
    kept = _last_unmerged(manifest, sum(map(len, files.values())))
    total = 0
    for (table, of), rows in files.items():
        if kept < manifest.latest.number:
            rows = rows.append_column("version", pa.array(np.full(len(rows), number, np.int32)))
            rows = pa.concat_batches([stored.changed_rows(table, rows.schema, of, after=kept), rows])
        if len(rows):
            with folder.parquet(change_file(table, of), rows.schema, staging) as file:
                file.write_batch(rows)
        total += len(rows)
    return Version(
        number=number,
        folder=folder.location.name,
        files=folder.written,
        dropped=delta.dropped,
        merged=manifest.latest.number - kept,
        changed_rows=total,
        **counts,
    )


def apply_update(stored: StoredGraph, update: Update, applied: AppliedUpdate, drop_unknown: bool) -> None:
    manifest = stored.manifest
    if update.at is not None and update.at <= (latest := latest_time(stored)):
        log.warning(
            "--at is not after the graph's latest time, %s. Changed rows are known from just after that. "
            "--correct would rewrite the past.",
            time_text(latest, manifest.time),
        )
    delta = Delta(stored, drop_unknown, at=update.at, corrects=update.corrects)
    delta.remove(update.removed_nodes, update.removed_edges)
    delta.add(update.nodes, update.edges)
    delta.resolve()
    for warning in delta.ids.warnings:
        log.warning("%s", warning)
    types = [
        own.model_copy(update={"next_row": delta.ids.next_row(of)})
        if own.roles.names["id"] == ROW_NUMBER
        else own
        for of, own in enumerate(delta.ids.types)
    ]
    writer = GraphWriter(stored.snapshot)
    with writer.writing() as folder, (stored.scratch or Scratch()).temporary() as staging:
        version = _write(delta, DataFolder(folder), staging)
        after = manifest.with_versions([*manifest.versions, version], applied)
        writer.commit(after.model_copy(update={"node_types": types}))
    counts = version.size - manifest.size, sum(map(len, delta.ids.removed)), manifest.edges, after.edges
    log.info(
        "Version %d has %s new nodes, and %s are gone. Stored edges went from %s to %s.",
        version.number,
        *(f"{count:,}" for count in counts),
    )
