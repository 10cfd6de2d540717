"""An update: its tables are read into a `Delta`, which is written as the graph's next version.

All rows are checked before a file is written.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import pyarrow as pa

from dist_gnn.errors import listed
from dist_gnn.files.scratch import Scratch
from dist_gnn.store.manifest import AppliedUpdate
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.row_checks import magnitude_checks
from dist_gnn.store.times import latest_time
from dist_gnn.store.updates.change_files import write_changes
from dist_gnn.store.updates.delta import Delta, Tables, row_reader
from dist_gnn.store.writer import DataFolder, GraphWriter
from dist_gnn.tables.cells.labels import class_warnings, later_labels
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import twin_warnings
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.named import Named, by_name, edges_by_name
from dist_gnn.tables.rows import LabelText, RowReader, Rows, used_columns
from dist_gnn.tables.schema.definition import Relation, plain
from dist_gnn.tables.source import Source, Table

log = logging.getLogger("dist_gnn")


def _stored_classes(stored: StoredGraph, table: str, type_index: int) -> list[str]:
    classes = set[str]()
    for rows in stored.scan(table, ["label"], type_index=type_index):
        classes.update(rows["label"].unique().drop_null().to_pylist())
    return sorted(classes)


def _warnings(rows: Rows, classes: Callable[[], list[str]]) -> list[str]:
    """The warnings that `partition` would give for these rows, except those about the stored `classes`."""
    warnings = []
    for magnitudes in magnitude_checks(rows.roles):
        magnitudes.add(rows.columns[magnitudes.feature.stored_name])
        warnings += magnitudes.warnings()
    if "label" in rows.columns and (known := set(classes())):
        new = set(rows.columns["label"].unique().drop_null().to_pylist()) - known
        warnings += class_warnings(new)
        twins = twin_warnings(known | new, "The label column")
        if twins != twin_warnings(known, "The label column"):
            warnings += twins
    return warnings


def new_rows(stored: StoredGraph, reader: RowReader, table: str, number: int, source: Source) -> Rows:
    """Read a table of `nodes` or `edges` for the type or relation `number`, and log what is doubtful."""
    manifest = stored.manifest
    is_nodes = table == "nodes"
    roles = (manifest.node_types if is_nodes else manifest.relations)[number].roles
    type_index = number if is_nodes else manifest.metagraph.edge_types_of(number)[0]

    def label_type() -> pa.DataType:
        return stored.schema(table, type_index).field("label").type

    @cache
    def classes() -> list[str]:
        return _stored_classes(stored, table, type_index) if label_type() == pa.string() else []

    def labels(given: Table, name: str) -> LabelText:
        return later_labels(given, name, roles, label_type(), classes)

    wanted = [role for role in ("label", "split") if role in roles.names or (is_nodes and role == "split")]
    rows = (reader.nodes if is_nodes else reader.edges)(number, source, wanted, labels)
    if not len(rows):
        return rows
    known = set(map(plain, [*used_columns(rows.table, rows.roles), *roles.unused]))
    if unused := [name for name in rows.table.columns if plain(name) not in known]:
        log.info("%s: %s is not used.", rows.name, listed(unused))
    if len(rows.columns) == 1 and len(rows.table.columns) > 1 and (unused or roles.features):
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
    corrects: bool = False  # whether its changes also apply to the past (--correct)


def read_update(
    stored: StoredGraph, nodes: Any, edges: Any, remove_nodes: Any, remove_edges: Any, drop_unknown: bool
) -> Update:
    """Read an update's tables.

    A table without a name belongs to the only type, the only type with labels, or the only relation.
    """
    manifest = stored.manifest
    reader = row_reader(stored, drop_unknown)
    types = [
        node_type
        for node_type, definition in enumerate(manifest.node_types)
        if "label" in definition.roles.names or len(manifest.node_types) == 1
    ]
    by_type = partial(by_name, names=manifest.type_names, default=types[0] if len(types) == 1 else None)
    by_relation = partial(edges_by_name, schema=manifest, default=manifest.only_relation)

    def read_all(read: Callable[[int, Source], Rows], tables: Named) -> Tables:
        return [(number, rows) for number, source in tables if len(rows := read(number, source))]

    return Update(
        read_all(partial(new_rows, stored, reader, "nodes"), by_type(nodes, "--nodes")),
        read_all(partial(new_rows, stored, reader, "edges"), by_relation(edges, "--edges")),
        read_all(
            lambda node_type, source: reader.keys(manifest.node_types[node_type], source),
            by_type(remove_nodes, "--remove-nodes"),
        ),
        read_all(
            lambda relation, source: reader.keys(manifest.relations[relation], source, with_times=True),
            by_relation(remove_edges, "--remove-edges"),
        ),
    )


def empty_delta(stored: StoredGraph, drop_unknown: bool, at: float | None, corrects: bool) -> Delta:
    """An update's delta, before it has any rows."""
    manifest = stored.manifest
    if at is not None and at <= (latest := latest_time(stored)):
        log.warning(
            "--at is not after the graph's latest time, %s. Changed rows are known from just after that. "
            "--correct would rewrite the past.",
            time_text(latest, manifest.time),
        )
    return Delta(stored, drop_unknown, at=at, corrects=corrects)


def resolved(stored: StoredGraph, update: Update, drop_unknown: bool) -> Delta:
    """An update's rows, checked against the graph."""
    delta = empty_delta(stored, drop_unknown, update.at, update.corrects)
    delta.remove(update.removed_nodes, update.removed_edges)
    delta.add(update.nodes, update.edges)
    delta.resolve()
    return delta


def _relations_after(delta: Delta) -> list[Relation]:
    """The graph's relations, with `has_history` on each link that now has one."""
    relations = list(delta.stored.manifest.relations)
    for number, change in delta.changes.items():
        if change.has_history:
            roles = replace(relations[number].roles, has_history=True)
            relations[number] = relations[number].model_copy(update={"roles": roles})
    return relations


def commit(delta: Delta, applied: AppliedUpdate) -> None:
    """Commit a resolved delta as the graph's next version."""
    stored, manifest = delta.stored, delta.stored.manifest
    for warning in delta.ids.warnings:
        log.warning("%s", warning)
    types = list(delta.ids.types)
    for node_type, definition in enumerate(types):
        if definition.roles.names["id"] == ROW_NUMBER:
            types[node_type] = definition.model_copy(update={"next_row": delta.ids.next_row(node_type)})
    writer = GraphWriter(stored.snapshot)
    with writer.writing() as folder, (stored.scratch or Scratch()).temporary() as staging:
        version = write_changes(delta, DataFolder(folder), staging)
        after = manifest.with_versions([*manifest.versions, version], applied)
        writer.commit(after.model_copy(update={"node_types": types, "relations": _relations_after(delta)}))
