"""Giving each column its role, and telling the user. Kinds and spellings are decided from all values."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.store.partition.options import Options
from dist_gnn.store.partition.reading.nodes import TypeNodes
from dist_gnn.store.partition.reading.sources import EdgeSource
from dist_gnn.tables.cells.features import describe_features
from dist_gnn.tables.cells.labels import LabelReader
from dist_gnn.tables.cells.splits import MASKS, mask_columns, split_columns
from dist_gnn.tables.cells.text_model import pinned
from dist_gnn.tables.cells.times import first_values, kind_of
from dist_gnn.tables.cells.values import as_integers, as_text, decoded, is_text
from dist_gnn.tables.rows import TIME_LIKE_NAME, used_columns
from dist_gnn.tables.schema.definition import Feature, Roles, plain
from dist_gnn.tables.schema.evidence import Evidence, gather_evidence, usual_format, written_format
from dist_gnn.tables.schema.file import NodeSchema, TableSchema
from dist_gnn.tables.schema.profile import ID_LIKE_NAME
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

RESERVED = ("time", "type")
HASHED_WIDTH = 1024
_GLANCED_ROWS = 1000


def _flag(role: str, is_edges: bool) -> str:
    return "--edge-time-column" if is_edges and role == "time" else f"--{role}-column"


def _with_times(table: Table, roles: Roles, options: Options) -> Roles:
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
    spelling = options.formats.get(kind) or written_format(table, name, kind)
    return replace(roles, time_kind=kind, time_spelling=spelling)


def _role_columns(table: Table, names: dict[str, str | None], claimed: Sequence[str]) -> dict[str, str]:
    """The table's column for each role that it has."""
    chosen = {role: table.require(name, _flag(role, "src" in names)) for role, name in names.items() if name}
    taken = {*chosen.values(), *(table.find(name) for name in claimed)}
    found = {role: chosen.get(role) or table.find(role) for role in names if role != "time" or role in chosen}
    if not found["split"]:
        found["split"] = next((name for name in mask_columns(table) if name not in taken), None)
    return {role: name for role, name in found.items() if name and (role in chosen or name not in taken)}


def _with_table_names(table: Table, schema: TableSchema) -> TableSchema:
    """The schema, with each listed column named as the table names it. A missing column is an error."""
    lists = {key: getattr(schema, key) for key in ("features", "exclude", "categorical", "text")}
    found = {
        key: [table.require(name, f"--{key}") for name in names] for key, names in lists.items() if names
    }
    if both := set(found.get("text", ())) & set(found.get("categorical", ())):
        raise UserError(f"{listed(sorted(both))} is in both --text and --categorical. Keep it in one.")
    return schema.model_copy(update=found)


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
    features = describe_features(
        table,
        {name: evidence[name] for name in columns},
        named=schema.features or (),
        categorical=schema.categorical,
        halved=options.halved,
    )
    spelled = [
        replace(each, spelling=_spelling(each.name, each.kind, features, evidence, options))
        for each in features
    ]
    for name in set(schema.text) - set(schema.exclude):
        hashed = Feature(name, "text", HASHED_WIDTH, halved=options.halved)
        spelled.append(pinned(name, options.text_model, options.halved) if options.text_model else hashed)
    return tuple(sorted(spelled, key=lambda feature: plain(feature.name))), evidence


def _spelling(
    name: str | None,
    kind: str,
    features: Sequence[Feature],
    evidence: Mapping[str, Evidence],
    options: Options,
) -> str | None:
    own = evidence[name].formats.get(kind) if name and name in evidence else None
    alike = [evidence[feature.name] for feature in features if feature.kind == kind]
    return options.formats.get(kind) or own or usual_format(alike, kind)


def _with_guards(table: Table, given: NodeSchema, roles: Roles, options: Options) -> Roles:
    """Adds each column of times in `known_at`, and marks the features that wait for it."""
    features = {each.name: each for each in roles.features}
    for name, guarded in given.known_at.items():
        name = table.require(name, "--known_at")
        own = _with_times(table, Roles({"time": name}), options) if len(first_values(table, name)) else roles
        guard = Feature(name, own.time_kind or "date", spelling=own.time_spelling, is_guard=True)
        for column in (table.require(each, "--known_at") for each in guarded):
            if column in map(table.find, given.links) or column == roles.names.get("time"):
                raise UserError(
                    f"--known_at has {column!r}, but only features can come late. "
                    "Give a late link as a table of `edges` with its own `time`."
                )
            if column in features and features[column].known_at:
                raise UserError(f"--known_at has {column!r} twice. Give it one column of times.")
            if column in features:
                features[column] = replace(features[column], known_at=guard.stored_name)
        features[name] = guard
    return replace(roles, features=tuple(features.values()))


def node_roles(table: Table, given: NodeSchema, options: Options) -> tuple[Roles, LabelReader | None]:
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
        free = [name for name in table.columns if name not in names.values()]
        free = [
            n for n in free if n in schema.categorical or not (plain(n) in reserved or n in links + parts)
        ]
        ready = [name for name in free if plain(name) == "features" and name not in schema.exclude]
        picked = [*ready, *schema.categorical] if ready else free
    label = names.get("label")
    picked = [name for name in picked if name not in map(table.find, given.known_at)]
    features, evidence = _features(table, schema, picked, label, options)
    if not features:
        log.warning("%s has no feature columns, so every node gets a constant feature.", table.name)
    decimal = _spelling(label, "number", features, evidence, options)
    roles = Roles(names, features, table.given_header, tuple(options.formats), decimal)
    roles = roles if given.time_from else _with_times(table, roles, options)
    roles = _with_guards(table, given, roles, options)
    _describe(table, schema, roles, links, [*picked, *schema.exclude])
    roles = replace(roles, unused=tuple(sorted({*table.columns} - {*used_columns(table, roles), *links})))
    return roles, LabelReader(table, label, decimal, evidence.get(label)) if label else None


def edge_roles(source: EdgeSource, options: Options, of_sources: TypeNodes) -> Roles:
    table = source.table
    ends = dict(zip(("src", "dst"), source.columns, strict=True))
    if source.is_link and of_sources.versions:  # a link exists from the first version that has it
        own = of_sources.roles
        return Roles(
            ends | {"time": own.names["time"]}, time_kind=own.time_kind, time_spelling=own.time_spelling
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
    if schema.features is None and any(plain(f.name) == "features" and not f.as_is for f in features):
        raise UserError(f"{table.name}: column 'features' must hold lists of numbers. Mend or rename it.")
    decimal = options.decimal or ("weight" in names and written_format(table, names["weight"], "number"))
    roles = Roles(names, features, table.given_header, tuple(options.formats), decimal or None)
    roles = _with_times(table, roles, options)
    if source.shared_table is None or source.shared_table[2] == table.selected_values[0]:  # once for a table
        _describe(table, schema, roles, [], [*picked, *schema.exclude])
    return replace(roles, unused=tuple(sorted({*table.columns} - {*used_columns(table, roles)})))


def _is_language(column: pa.Array) -> bool:
    """Whether most values are several words, and differ."""
    column = decoded(column).drop_null()
    if not is_text(column) or 2 * len(column.unique()) <= len(column):
        return False
    return 2 * pc.match_substring_regex(column, r"\pL\pL\W*\s\W*\pL\pL").true_count > len(column)


def _is_like_an_id(name: str, column: pa.Array) -> bool:
    """Whether the column holds whole numbers under a name like `user_id`, or row numbers under any name."""
    text = as_text(column).drop_null()
    numbers = as_integers(text).drop_null().to_numpy()
    if 2 * len(numbers) <= len(text):
        return False
    return bool(ID_LIKE_NAME.search(name)) or (len(numbers) >= 50 and set(np.diff(numbers)) == {1})


def _warn_of_unused_times(table: Table, roles: Roles, unread: Mapping[str, pa.Array]) -> None:
    kinds = {name: kind_of(decoded(column[:_GLANCED_ROWS]).drop_null()) for name, column in unread.items()}
    found = [name for name, kind in kinds.items() if kind == "date" or (kind and TIME_LIKE_NAME.search(name))]
    found += [each.name for each in roles.inputs if each.kind == "date" and TIME_LIKE_NAME.search(each.name)]
    if found:
        log.warning(
            "%s: %s looks like a time, but is not used as one, so a model may see the future. "
            "Name it with %s, or `time` in a schema.",
            table.name,
            listed(found),
            _flag("time", "src" in roles.names),
        )


def _describe(table: Table, schema: TableSchema, roles: Roles, links: list[str], judged: list[str]) -> None:
    """Prints the columns' roles, and warns of any role that the first rows put in doubt."""
    groups = {role: [name] for role, name in roles.names.items()}
    groups |= {"split": split_columns(table, roles.names.get("split")), "link": links}
    for feature in roles.features:
        kind = f"list of {feature.width}" if feature.kind == "list" else feature.kind
        kind += ", known later" * bool(feature.known_at)
        groups.setdefault("known_at" if feature.is_guard else f"feature ({kind})", []).append(feature.name)
    groups["relation"] = [table.require(name) for name in [getattr(schema, "relation", None)] if name]
    used = {*used_columns(table, roles), *links, *groups["relation"], *chain(*map(table.parts, links))}
    groups["unused"] = [name for name in table.columns if name not in used]
    lines = [f"  {role}: {listed(names, 30)}" for role, names in groups.items() if names]
    log.info("\n".join([f"Columns of {table.name}", *lines]))

    numbers = [] if schema.features else [each.name for each in roles.inputs if each.kind == "number"]
    unread = [name for name in groups["unused"] if name not in judged and table.is_in_every_file(name)]
    first = next(table.chunks([*numbers, *unread]), None) if numbers or unread else None
    if "time" not in roles.names:
        _warn_of_unused_times(table, roles, {name: first.columns[name] for name in unread} if first else {})
    if first is None:
        return
    if ids := [name for name in numbers if _is_like_an_id(name, first.columns[name][:_GLANCED_ROWS])]:
        log.warning(
            "%s: %s looks like an id, but is read as a number and becomes a feature. Leave it out with "
            "--exclude, or use --categorical. If it refers to other rows, make it one of a schema's `links`.",
            table.name,
            listed(ids),
        )
    if texts := [name for name in unread if _is_language(first.columns[name][:_GLANCED_ROWS])]:
        log.warning("%s: %s is left out. --text would read it as language.", table.name, listed(texts))
