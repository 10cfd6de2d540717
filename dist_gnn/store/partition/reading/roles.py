"""Giving each column its role. Kinds and formats are decided from all values."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dist_gnn.errors import UserError, listed
from dist_gnn.store.partition.options import Options
from dist_gnn.store.partition.reading.nodes import TypeNodes
from dist_gnn.store.partition.reading.notices import describe_roles, role_flag
from dist_gnn.store.partition.reading.sources import EdgeSource
from dist_gnn.tables.cells.labels import LabelReader
from dist_gnn.tables.cells.splits import MASKS, mask_columns
from dist_gnn.tables.cells.text_model import pinned
from dist_gnn.tables.cells.times import are_days, first_values, kind_of
from dist_gnn.tables.rows import used_columns
from dist_gnn.tables.schema.definition import Feature, Kind, Roles, plain
from dist_gnn.tables.schema.evidence import Evidence, gather_evidence, usual_format, written_format
from dist_gnn.tables.schema.file import NodeSchema, TableSchema
from dist_gnn.tables.schema.kinds import HASHED_WIDTH, describe_features
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

RESERVED = ("time", "type")


def _with_times(table: Table, roles: Roles, schema: TableSchema, options: Options) -> Roles:
    """The roles, plus the kind and format of the time column, if there is one."""
    if (name := roles.names.get("time")) is None:
        return roles
    values = first_values(table, name)
    if not len(values):
        log.warning("The column %r of %s is empty, so its rows have always existed.", name, table.name)
        return roles
    if (kind := kind_of(values)) is None:
        raise UserError(
            f"{table.name}: column {name!r} holds {listed(values[:3].to_pylist())}, but times are dates or "
            "numbers. Mend it, or name another."
        )
    if name in schema.dates or (name not in schema.numbers and are_days(values, options.formats.get("date"))):
        kind = "date"
    time_format = options.formats.get(kind) or written_format(table, name, kind)
    return replace(roles, time_kind=kind, time_spelling=time_format)


def _role_columns(table: Table, names: dict[str, str | None], claimed: Sequence[str]) -> dict[str, str]:
    """The table's column for each role that it has."""
    chosen = {
        role: table.require(name, role_flag(role, "src" in names)) for role, name in names.items() if name
    }
    taken = {*chosen.values(), *(table.find(name) for name in claimed)}
    columns = {
        role: chosen.get(role) or table.find(role) for role in names if role != "time" or role in chosen
    }
    if not columns["split"]:
        columns["split"] = next((name for name in mask_columns(table) if name not in taken), None)
    return {role: name for role, name in columns.items() if name and (role in chosen or name not in taken)}


def _with_table_names(table: Table, schema: TableSchema) -> TableSchema:
    """The schema, with each listed column named as the table names it. A missing column is an error."""
    lists = {
        key: getattr(schema, key)
        for key in ("features", "exclude", "categorical", "text", "numbers", "dates")
    }
    renamed = {
        key: [table.require(name, f"--{key}") for name in names] for key, names in lists.items() if names
    }
    if both := set(renamed.get("text", ())) & set(renamed.get("categorical", ())):
        raise UserError(f"{listed(sorted(both))} is in both --text and --categorical. Keep it in one.")
    return schema.model_copy(update=renamed)


def _features(
    table: Table, schema: TableSchema, picked: Sequence[str], label: str | None, options: Options
) -> tuple[tuple[Feature, ...], dict[str, Evidence]]:
    """The table's features, and the evidence about their columns and the label's column."""
    if label in (*picked, *schema.text):
        flag = "--text" if label in schema.text else "--features"
        raise UserError(f"The label {label!r} cannot be a feature too. Take it out of {flag}.")
    columns = sorted(set(picked) - {*schema.exclude, *schema.text}, key=plain)
    written_label = [label] if label and table.is_untyped(label) else []
    evidence = gather_evidence(table, [*columns, *written_label], closely=written_label)
    kinds: dict[Kind, list[str]] = {"number": schema.numbers, "date": schema.dates}
    features = describe_features(
        table,
        {name: evidence[name] for name in columns},
        named=schema.features or (),
        categorical=schema.categorical,
        declared={name: kind for kind, names in kinds.items() for name in names},
        halved=options.halved,
    )
    described = [
        replace(feature, spelling=_column_format(feature.name, feature.kind, features, evidence, options))
        for feature in features
    ]
    for name in set(schema.text) - set(schema.exclude):
        hashed = Feature(name, "text", HASHED_WIDTH, halved=options.halved)
        described.append(pinned(name, options.text_model, options.halved) if options.text_model else hashed)
    return tuple(sorted(described, key=lambda feature: plain(feature.name))), evidence


def _column_format(
    name: str | None,
    kind: str,
    features: Sequence[Feature],
    evidence: Mapping[str, Evidence],
    options: Options,
) -> str | None:
    """A column's format: as the user gave it, or else as its values show, or else that of similar columns."""
    written = evidence[name].formats.get(kind) if name and name in evidence else None
    alike = [evidence[feature.name] for feature in features if feature.kind == kind]
    return options.formats.get(kind) or written or usual_format(alike, kind)


def _with_known_at(table: Table, given: NodeSchema, roles: Roles, options: Options) -> Roles:
    """Adds each `known_at` column as a feature, and marks the features that it hides until its time."""
    features = {feature.name: feature for feature in roles.features}
    for name, late_columns in given.known_at.items():
        name = table.require(name, "--known_at")
        timed = (
            _with_times(table, Roles({"time": name}), _with_table_names(table, given), options)
            if len(first_values(table, name))
            else roles
        )
        known_at = Feature(name, timed.time_kind or "date", spelling=timed.time_spelling, is_guard=True)
        for column in (table.require(late, "--known_at") for late in late_columns):
            if column in map(table.find, given.links) or column == roles.names.get("time"):
                raise UserError(
                    f"--known_at has {column!r}, but only features can come late. "
                    "Give a late link as a table of `edges` with its own `time`."
                )
            if column in features and features[column].known_at:
                raise UserError(f"--known_at has {column!r} twice. Give it one column of times.")
            if column in features:
                features[column] = replace(features[column], known_at=known_at.stored_name)
        features[name] = known_at
    return replace(roles, features=tuple(features.values()))


def node_roles(table: Table, given: NodeSchema, options: Options) -> tuple[Roles, LabelReader | None]:
    """The roles of a node table's columns, and a reader for its labels if it has any."""
    schema = _with_table_names(table, given)
    links = [table.require(name, "--link-column") for name in given.links]
    asked = {"id": given.id, "label": given.label, "split": given.split, "graph": given.graph}
    asked["time"] = given.time
    names = _role_columns(table, asked, [*(schema.features or ()), *schema.exclude, *schema.text, *links])
    picked = schema.features
    if picked is None:
        # A column called `id` or `label` is no feature, even if another column has that role.
        reserved = {*RESERVED, *MASKS, *asked}
        parts = [part for name in (names["id"], *links) for part in table.parts(name)]
        free = []
        for name in table.columns:
            is_reserved = plain(name) in reserved or name in links or name in parts
            if name not in names.values() and (name in schema.categorical or not is_reserved):
                free.append(name)
        ready = [name for name in free if plain(name) == "features" and name not in schema.exclude]
        picked = [*ready, *schema.categorical] if ready else free
    label = names.get("label")
    picked = [name for name in picked if name not in map(table.find, given.known_at)]
    features, evidence = _features(table, schema, picked, label, options)
    if not features and not links and not schema.exclude:
        log.warning("%s has no feature columns, so every node gets a constant feature.", table.name)
    decimal = _column_format(label, "number", features, evidence, options)
    roles = Roles(names, features, table.given_header, tuple(options.formats), decimal)
    if not given.time_from:
        roles = _with_times(table, roles, schema, options)
    roles = _with_known_at(table, given, roles, options)
    describe_roles(table, schema, roles, links, [*picked, *schema.exclude])
    roles = replace(roles, unused=tuple(sorted({*table.columns} - {*used_columns(table, roles), *links})))
    return roles, LabelReader(table, label, decimal, evidence.get(label)) if label else None


def edge_roles(source: EdgeSource, options: Options, source_nodes: TypeNodes) -> Roles:
    """The roles of the columns of an edge table or a link. `source_nodes` are the nodes at its `src`."""
    table = source.table
    ends = dict(zip(("src", "dst"), source.columns, strict=True))
    if source.is_link and source_nodes.revisions:  # a revision's links last until the next revision
        node_columns = source_nodes.roles
        return Roles(
            ends | {"time": node_columns.names["time"]},
            time_kind=node_columns.time_kind,
            time_spelling=node_columns.time_spelling,
            has_history=True,
        )
    if source.is_link:
        return Roles(ends)
    schema = _with_table_names(table, source.schema)
    asked = ends | {"weight": source.schema.weight, "label": schema.label, "split": schema.split}
    asked["time"] = schema.time
    picked = [*filter(None, [table.find("features")])] if schema.features is None else schema.features
    picked = [*picked, *schema.categorical]
    names = _role_columns(table, asked, [*picked, *schema.exclude, *schema.text])
    features, _ = _features(table, schema, picked, names.get("label"), replace(options, halved=False))
    if schema.features is None and any(
        plain(feature.name) == "features" and not feature.as_is for feature in features
    ):
        raise UserError(f"{table.name}: column 'features' must hold lists of numbers. Mend or rename it.")
    decimal = options.decimal
    if not decimal and "weight" in names:
        decimal = written_format(table, names["weight"], "number")
    roles = Roles(names, features, table.given_header, tuple(options.formats), decimal or None)
    roles = _with_times(table, roles, schema, options)
    # a table with several relations is described only once
    if source.shared_table is None or source.shared_table[2] == table.selected_values[0]:
        describe_roles(table, schema, roles, [], [*picked, *schema.exclude])
    return replace(roles, unused=tuple(sorted({*table.columns} - {*used_columns(table, roles)})))
