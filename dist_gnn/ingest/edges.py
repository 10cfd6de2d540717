"""Reading the edge table: joining it to the nodes, and merging repeats."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection, OutOfMemoryException

from dist_gnn.columns import Roles, plain
from dist_gnn.errors import Outage, UserError, listed
from dist_gnn.ingest.options import Reading, assign_roles
from dist_gnn.tables.evidence import gather_evidence, written_spelling
from dist_gnn.tables.features import converted, describe_features
from dist_gnn.tables.labels import LabelReader
from dist_gnn.tables.masks import read_splits, split_columns
from dist_gnn.tables.source import Chunk, Table
from dist_gnn.tables.values import as_keys, as_weights, keys_like

log = logging.getLogger("dist_gnn")

_STRAY_IDS = 10  # so few unknown ids are slips, and not another kind of thing
_TYPES = {
    "weight": pa.float32(),
    "label": pa.string(),
    "split": pa.int8(),
    "features": pa.list_(pa.float32()),
}


@dataclass(frozen=True)
class Edges:
    """The database now holds `edges(a, b, …)` by rank: from a to b, or with a < b if undirected."""

    roles: Roles
    directed: bool
    label_type: pa.DataType
    dropped: dict[str, int]

    @property
    def attributes(self) -> list[str]:
        return _attributes(self.roles)


def _attributes(roles: Roles) -> list[str]:
    return [name for name in _TYPES if name in roles.names or (name == "features" and roles.features)]


def edge_roles(table: Table, reading: Reading) -> Roles:
    features = describe_features(table, gather_evidence(table, [*filter(None, [table.find("features")])]))
    if features and features[0].kind != "list":
        raise UserError(f"{table.name}: column 'features' must hold lists of numbers. Mend or rename it.")
    names = assign_roles(table, reading.edge_names)
    decimal = reading.decimal or ("weight" in names and written_spelling(table, names["weight"], "number"))
    return Roles(names, tuple(features), table.given_header, tuple(reading.spellings), decimal or None)


def _checked(
    chunk: Chunk, roles: Roles, key_type: pa.DataType, labels: LabelReader | None, allow_empty: bool
) -> dict[str, pa.Array]:
    columns = {plain(feature.name): converted(chunk, feature.name, feature) for feature in roles.features}
    for role, name in roles.names.items():
        with chunk.column(name) as column:
            if role == "weight":
                columns[role] = as_weights(column, roles.decimal)
            elif role == "split":
                columns[role] = read_splits(chunk, name)
            elif role == "label" and labels:
                columns[role] = labels.read(column)
            else:
                columns[role] = keys_like(as_keys(column, allow_empty), key_type)
    return columns


def read_edges(
    table: Table,
    roles: Roles,
    database: DuckDBPyConnection,
    key_type: pa.DataType,
    directed: bool,
    merge: str,
    drop_unknown: bool,
    memory: int,
) -> Edges:
    labels = LabelReader(table, roles.names["label"], roles.decimal) if "label" in roles.names else None
    wanted = [*roles.names.values(), *split_columns(table, roles.names.get("split"))]
    attributes = _attributes(roles)
    schema = pa.schema({"src": key_type, "dst": key_type} | {name: _TYPES[name] for name in attributes})
    mistakes: list[BaseException] = []

    def rows() -> Iterator[pa.RecordBatch]:
        try:
            for chunk in table.chunks([*wanted, *(feature.name for feature in roles.features)]):
                yield pa.record_batch(_checked(chunk, roles, key_type, labels, drop_unknown), schema=schema)
        except (UserError, Outage, KeyboardInterrupt) as error:  # DuckDB would wrap it beyond recognition
            mistakes.append(error)

    swap = "false" if directed else "s.rank > d.rank"
    ends = f"if({swap}, d.rank, s.rank) a, if({swap}, s.rank, d.rank) b"
    database.register("edge_rows", pa.RecordBatchReader.from_batches(schema, rows()))
    # DuckDB cannot size a stream, and would build its hash table on the edges.
    database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
    database.execute(f"""CREATE TABLE joined AS SELECT {ends} {"".join(f", e.{name}" for name in attributes)}
        FROM edge_rows e LEFT JOIN keys s ON s.key = e.src LEFT JOIN keys d ON d.key = e.dst""")
    database.execute("RESET disabled_optimizers")
    if mistakes:
        raise mistakes[0]
    total, unknown, loops = database.sql(
        "SELECT count(*), count(*) FILTER (a IS NULL OR b IS NULL), count(*) FILTER (a = b) FROM joined"
    ).fetchall()[0]
    if unknown and not drop_unknown:
        raise UserError(_unknown_ends(table, database, key_type, unknown))
    row_bytes = 48 + 24 * len(attributes) + 8 * sum(feature.width for feature in roles.features)
    _merge(table, database, attributes, merge, passes=1 + total * row_bytes // memory)
    kept = database.sql("SELECT count(*) FROM edges").fetchall()[0][0]
    dropped = {"self_loops": loops, "unknown_ids": unknown, "repeats": total - unknown - loops - kept}
    if unknown:
        log.warning("Dropped %s edges to unknown ids.", f"{unknown:,}")
    if merge == "sum":  # repeats weigh something even without the column
        roles = replace(roles, names={"weight": "weight"} | roles.names)
    return Edges(roles, directed, labels.finish() if labels else pa.string(), dropped)


def _unknown_ends(table: Table, database: DuckDBPyConnection, key_type: pa.DataType, count: int) -> str:
    """Finds the ids by reading again, so that the good case carries none through the join."""
    database.execute("DROP TABLE joined; CREATE TABLE unknown (place INT, id VARCHAR)")
    first = ""
    for chunk in table.chunks([]):
        rows = []
        for place, name in enumerate(table.identity):
            keys = as_keys(chunk.columns[name])
            ends = {
                "key": keys_like(keys, key_type),
                "id": keys.cast(pa.string()),
                "row": np.arange(len(keys)),
            }
            database.register("ends", pa.table(ends))
            unknown = "FROM ends ANTI JOIN keys USING (key)"
            database.execute(f"INSERT INTO unknown SELECT DISTINCT {place}, id {unknown}")
            rows += [
                row for (row,) in database.sql(f"SELECT min(row) {unknown}").fetchall() if row is not None
            ]
        first = first or (chunk.describe(min(rows)) if rows else "")
    query = "SELECT place, count(*), min(id, 6) FROM (SELECT DISTINCT * FROM unknown) GROUP BY 1 ORDER BY 1"
    found = database.sql(query).fetchall()
    lines = [f"{count:,} edges of {table.name} reach unknown ids, which are not in the node table."]
    lines += [f"{table.identity[place]!r} has {ids:,} of them: {listed(some)}." for place, ids, some in found]
    lines += [f"The first is in {first}."]
    if len(found) == 1 and found[0][1] > _STRAY_IDS:
        only = table.identity[found[0][0]]
        lines += [
            f"Only {only!r} is affected, so it may name another kind of thing. Both ends must be nodes of"
        ]
        lines[-1] += " the node table: add them there, with ids of their own."
    else:
        lines += ["Add those nodes, check --id-column, or drop such edges with --drop-unknown."]
    return "\n".join(lines)


def _merge(
    table: Table, database: DuckDBPyConnection, attributes: list[str], merge: str, passes: int
) -> None:
    merged = {name: f"max({name})" for name in attributes}
    if merge == "sum":
        merged["weight"] = "sum(weight)::FLOAT" if "weight" in attributes else "count(*)::FLOAT"
    agreeing = [name for name in ("label", "split") if name in attributes]
    columns = "".join(f", {value} AS {name}" for name, value in merged.items())
    columns += "".join(f", min({name}) <> max({name}) AS torn_{name}" for name in agreeing)
    group_in_passes(database, columns, passes)
    database.execute("DROP TABLE joined")
    for name in agreeing:
        query = f"""SELECT s.key, d.key FROM edges JOIN keys s ON s.rank = a JOIN keys d ON d.rank = b
            WHERE torn_{name} ORDER BY a, b LIMIT 6"""
        if torn := database.sql(query).fetchall():
            raise UserError(
                f"{table.name} repeats edges with another {name}: {listed(torn)}. Give each edge one {name}."
            )


def group_in_passes(database: DuckDBPyConnection, columns: str, passes: int) -> None:
    """DuckDB spills only part of a grouping, and cannot say how much. A pass that does not fit is halved."""
    query = f"SELECT a, b {columns} FROM joined WHERE a <> b AND {{}} GROUP BY a, b"
    database.execute(f"CREATE TABLE edges AS {query.format('false')}")
    pending = [(passes, share) for share in range(passes)]
    while pending:
        shares, share = pending.pop()
        try:
            database.execute(f"INSERT INTO edges {query.format(f'hash(a, b) % {shares} = {share}')}")
        except OutOfMemoryException:
            if shares >= 16 * passes:
                raise
            pending += [(2 * shares, share), (2 * shares, share + shares)]
