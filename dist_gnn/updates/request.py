"""An update's tables, read as the graph's own were. They are held in memory."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed, shown
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.features import converted
from dist_gnn.tables.labels import LabelReader, label_text, labels_like, without_nulls
from dist_gnn.tables.masks import mask_columns, read_splits, split_columns
from dist_gnn.tables.named import (
    by_name,
    feature_columns,
    open_table,
    spelling_in,
    time_reader,
    weight_column,
)
from dist_gnn.tables.schema import Roles
from dist_gnn.tables.source import Chunk, Source, Table
from dist_gnn.tables.spelling import refuse
from dist_gnn.tables.values import are_gaps, as_keys, as_weights, composed, decoded, is_list, link_keys

log = logging.getLogger("dist_gnn")

Readers = dict[str, tuple[list[str], Callable[[Chunk], Any]]]
"""For each column to make: the table's columns that it needs, and the function that makes it."""


@dataclass(frozen=True)
class Given:
    """A table's rows. Ids and labels are text, and other columns have their stored names and types."""

    of: int  # its type or relation
    name: str
    rows: pa.RecordBatch


def link_column(relation: int) -> str:
    return f"link_{relation}"


def _converted(name: str, convert: Callable[[pa.Array], Any]) -> tuple[list[str], Callable[[Chunk], Any]]:
    def read(chunk: Chunk) -> Any:
        with chunk.column(name) as column:
            return convert(column)

    return [name], read


def _keys(table: Table, names: Sequence[str]) -> Readers:
    pairs = zip(names, table.identity, strict=True)
    return {name: _converted(own, lambda column: as_keys(column).cast(pa.string())) for name, own in pairs}


def _role(table: Table, roles: Roles, role: str) -> str | None:
    """A feature may have a role's name."""
    name = table.find(roles.names.get(role, role)) or table.find(role)
    return None if name in [table.find(each.name) for each in roles.features] else name


def _labels(table: Table, name: str, roles: Roles, label_type: pa.DataType) -> Callable[[pa.Array], pa.Array]:
    if pa.types.is_string(label_type):
        return lambda column: composed(without_nulls(label_text(decoded(column))))
    reader = LabelReader(table, name, spelling_in(table, name, "number", roles.decimal, roles))

    def read(column: pa.Array) -> pa.Array:
        text = reader.read(column)
        labels = labels_like(text, label_type)
        is_wrong = np.asarray(labels.is_null()) & ~are_gaps(text)
        if is_list(labels):
            is_wrong[np.asarray(labels.value_parent_indices().filter(labels.flatten().is_null()))] = True
        problem = f"but the graph's labels are {label_type}. Mend it, or partition again."
        refuse(is_wrong, lambda row: f"holds {shown(text[row].as_py())}, {problem}")
        return label_text(labels)

    return read


def _shared_columns(table: Table, roles: Roles, schema: pa.Schema) -> Readers:
    """Those that nodes and edges may both have."""
    readers: Readers = {}
    if "label" in roles.names and (label := _role(table, roles, "label")):
        readers["label"] = _converted(label, _labels(table, label, roles, schema.field("label").type))
    if split := _role(table, roles, "split") or next(iter(mask_columns(table)), None):
        readers["split"] = split_columns(table, split), partial(read_splits, name=split)
    return readers | _time(table, roles)


def _time(table: Table, roles: Roles) -> Readers:
    names, read = time_reader(table, roles, roles.time_kind)
    return {"time": (names, read)} if names else {}


def _features(table: Table, roles: Roles, are_required: bool) -> Readers:
    wanted = [each for each in roles.features if are_required or table.find(each.name)]
    return {
        feature.stored_name: ([name], partial(converted, name=name, feature=feature))
        for name, feature in feature_columns(table, wanted, roles).items()
    }


def _read(of: int, table: Table, readers: Readers) -> list[Given]:
    used = [name for names, _ in readers.values() for name in names]
    batches = [
        pa.record_batch({name: read(chunk) for name, (_, read) in readers.items()})
        for chunk in table.chunks(used)
    ]
    if unused := [name for name in table.columns if name not in used]:
        log.info("%s: %s is not used.", table.name, listed(unused))
    return [Given(of, table.name, pa.concat_batches(batches))] if batches else []


def _nodes(stored: StoredGraph, of: int, source: Source) -> list[Given]:
    own = stored.manifest.node_types[of]
    if not own.has_table:
        raise UserError(
            f"{own.name} has no table: its nodes come and go with their edges. Give those instead."
        )
    table = open_table(source, own.name, ["id"], own.roles)
    readers = _keys(table, ["id"]) | _shared_columns(table, own.roles, stored.schema("nodes", of))
    readers |= _features(table, own.roles, are_required=False)
    for relation, name in stored.manifest.links(of).items():
        if found := table.find(name):
            readers[link_column(relation)] = _converted(
                found, lambda column: link_keys(column).cast(pa.string())
            )
    if len(readers) == 1 and len(table.columns) > 1:
        log.warning("%s has none of the columns that %s stores, apart from its ids.", table.name, own.name)
    return _read(of, table, readers)


def _weights(has_weights: bool, decimal: str | None, column: pa.Array) -> np.ndarray:
    weights = as_weights(column, decimal)
    refuse(
        (weights != 1) & (not has_weights),
        lambda _: "is a weight, but the graph has none. Partition it again.",
    )
    return weights


def _edges(stored: StoredGraph, relation: int, source: Source) -> list[Given]:
    own = stored.manifest.relations[relation]
    if own.is_link:
        raise UserError(f"{own.name} is a link. To change it, give the row of {own.src} in --nodes.")
    table = open_table(source, own.name, ["src", "dst"], own.roles)
    schema = stored.schema("edges", stored.manifest.metagraph.of_relation(relation)[0])
    readers = _keys(table, ["src", "dst"]) | _shared_columns(table, own.roles, schema)
    readers |= _features(table, own.roles, are_required=True)
    if "split" not in own.roles.names:
        readers.pop("split", None)
    if own.roles.time_kind and "time" not in readers:  # the edges would be seen by all earlier examples
        table.require(own.roles.names["time"])
    if weight := weight_column(table, own.roles, own.is_link):
        decimal = spelling_in(table, weight, "number", own.roles.decimal, own.roles)
        readers["weight"] = _converted(weight, partial(_weights, "weight" in own.roles.names, decimal))
    return _read(relation, table, readers)


def _removed_nodes(stored: StoredGraph, of: int, source: Source) -> list[Given]:
    own = stored.manifest.node_types[of]
    table = open_table(source, own.name, ["id"], own.roles)
    return _read(of, table, _keys(table, ["id"]))


def _removed_edges(stored: StoredGraph, relation: int, source: Source) -> list[Given]:
    own = stored.manifest.relations[relation]
    table = open_table(source, own.name, ["src", "dst"], own.roles)
    return _read(relation, table, _keys(table, ["src", "dst"]) | _time(table, own.roles))


def _content(column: pa.Array) -> bytes:
    return column.flatten().to_numpy().tobytes() if is_list(column) else repr(column.to_pylist()).encode()


@dataclass(frozen=True)
class Request:
    nodes: list[Given]
    edges: list[Given]
    removed_nodes: list[Given]
    removed_edges: list[Given]

    @classmethod
    def read(
        cls, stored: StoredGraph, nodes: Any, edges: Any, remove_nodes: Any, remove_edges: Any
    ) -> "Request":
        """A bare table is of the only type, or the only one with labels; or of the only relation."""
        manifest = stored.manifest
        types = [
            of
            for of, each in enumerate(manifest.node_types)
            if "label" in each.roles.names or len(manifest.node_types) == 1
        ]
        of_types = manifest.type_names, types[0] if len(types) == 1 else None
        of_relations = manifest.relation_names, manifest.only_relation

        def all_of(read: Callable[..., list[Given]], given: Any, flag: str, names: Any) -> list[Given]:
            return [each for of, source in by_name(given, flag, *names) for each in read(stored, of, source)]

        return cls(
            all_of(_nodes, nodes, "--nodes", of_types),
            all_of(_edges, edges, "--edges", of_relations),
            all_of(_removed_nodes, remove_nodes, "--remove-nodes", of_types),
            all_of(_removed_edges, remove_edges, "--remove-edges", of_relations),
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for kind in (each.name for each in fields(self)):
            for given in getattr(self, kind):
                digest.update(repr((kind, given.of, given.rows.schema.names, len(given.rows))).encode())
                digest.update(b"".join(map(_content, given.rows.columns)))
        return digest.hexdigest()[:20]
