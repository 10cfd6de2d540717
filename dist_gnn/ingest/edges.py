"""Reading the edge table: joining it to the nodes, and merging repeats."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
from duckdb import DuckDBPyConnection, OutOfMemoryException

from dist_gnn.columns import Roles, plain
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.options import Reading, assign_roles
from dist_gnn.tables.features import converted, describe_features
from dist_gnn.tables.labels import LabelType
from dist_gnn.tables.source import Chunk, Table
from dist_gnn.tables.values import as_keys, as_splits, as_weights, keys_like

log = logging.getLogger("dist_gnn")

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
    names = [name for name in [table.find("features")] if name]
    features = describe_features(table, names, (), {}, halved=False) if names else []
    if features and features[0].kind != "list":
        raise UserError(f"{table.name}: column {names[0]!r} must hold lists of numbers. Mend or rename it.")
    return Roles(assign_roles(table, reading.edge_names), tuple(features))


def _checked(
    chunk: Chunk, roles: Roles, key_type: pa.DataType, labels: LabelType, decimal: str | None
) -> dict:
    readers = {
        "weight": lambda column: as_weights(column, decimal),
        "label": labels.watch,
        "split": as_splits,
    }
    columns = {plain(feature.name): converted(chunk, feature.name, feature) for feature in roles.features}
    for role, name in roles.names.items():
        with chunk.column(name) as column:
            columns[role] = readers[role](column) if role in readers else keys_like(as_keys(column), key_type)
    return columns


def read_edges(
    table: Table,
    roles: Roles,
    database: DuckDBPyConnection,
    key_type: pa.DataType,
    decimal: str | None,
    directed: bool,
    merge: str,
    drop_unknown: bool,
    memory: int,
) -> Edges:
    labels = LabelType(table.is_untyped(roles.names.get("label", "")))
    attributes = _attributes(roles)
    schema = pa.schema({"src": key_type, "dst": key_type} | {name: _TYPES[name] for name in attributes})
    mistakes: list[BaseException] = []

    def rows() -> Iterator[pa.RecordBatch]:
        try:
            for chunk in table.chunks([*roles.names.values(), *(feature.name for feature in roles.features)]):
                yield pa.record_batch(_checked(chunk, roles, key_type, labels, decimal), schema=schema)
        except (UserError, KeyboardInterrupt) as error:  # DuckDB would wrap it beyond recognition
            mistakes.append(error)

    swap = "false" if directed else "s.rank > d.rank"
    ends = f"if({swap}, d.rank, s.rank) a, if({swap}, s.rank, d.rank) b"
    database.register("edge_rows", pa.RecordBatchReader.from_batches(schema, rows()))
    database.execute(
        "SET disabled_optimizers = 'join_order,build_side_probe_side'"
    )  # it cannot size a stream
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
    return Edges(roles, directed, labels.type, dropped)


def _unknown_ends(table: Table, database: DuckDBPyConnection, key_type: pa.DataType, count: int) -> str:
    """Finds examples by reading again, so that the good case carries no ids through the join."""
    for chunk in table.chunks([]):
        found: list[tuple[int, object]] = []
        for name in table.identity:
            keys = as_keys(chunk.columns[name])
            database.register("ends", pa.table({"key": keys_like(keys, key_type), "row": range(len(keys))}))
            query = "SELECT row FROM ends ANTI JOIN keys USING (key) ORDER BY row LIMIT 6"
            found += [(row, keys[row].as_py()) for (row,) in database.sql(query).fetchall()]
        if found:
            found.sort(key=lambda pair: pair[0])
            return (
                f"{count:,} edges of {table.name} reach unknown ids, which are not in the node table: "
                f"{listed(dict.fromkeys(key for _, key in found))}.\n"
                f"The first is in {chunk.describe(found[0][0])}.\n"
                "Add those nodes, check --id-column, or drop such edges with --drop-unknown."
            )
    raise UserError(f"{table.name} changed while it was being read. Try again.")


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
