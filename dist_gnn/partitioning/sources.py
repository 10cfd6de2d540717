"""A schema's tables, opened. Types and relations are numbered in the order of their names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dist_gnn.errors import UserError
from dist_gnn.tables.schema_file import Direction, EdgeSchema, NodeSchema, Schema
from dist_gnn.tables.source import Source, Table, stamp_of

_FLAG = re.compile(
    r"(?<![\w/-])--(?:(?:edge-)?(\w+)-column|(?:node|edge)-(header)|(features|exclude|categorical|text))\b"
)


@contextmanager
def in_terms_of(key: str) -> Iterator[None]:
    """Messages name flags. For a table that a schema describes under `key`, they name its keys instead."""
    try:
        yield
    except UserError as error:
        if not key:
            raise
        message = str(error).replace(" or --edge-header", "").replace("--link-column", f"{key}.links")
        message = _FLAG.sub(lambda flag: f"{key}.{flag[flag.lastindex or 0]}", message)
        raise UserError(message if key in message else f"{key}: {message}") from None


@dataclass(frozen=True)
class NodeSource:
    name: str
    key: str  # in the schema; empty if flags describe it
    schema: NodeSchema
    table: Table | None


@dataclass(frozen=True)
class EdgeSource:
    name: str
    key: str
    schema: EdgeSchema
    table: Table
    columns: tuple[str, str]  # of `src` and `dst`
    types: tuple[int, int]
    direction: Direction
    is_link: bool


@dataclass(frozen=True)
class Sources:
    nodes: list[NodeSource]
    edges: list[EdgeSource]
    graphs: Table | None
    assignment: Table | None
    stamp: str  # changes whenever a table or its schema may have


def _node_source(name: str, key: str, own: NodeSchema) -> NodeSource:
    with in_terms_of(key):
        table = None if own.table is None else Table(own.table, name, {own.id: "--id-column"}, own.header)
    return NodeSource(name, key, own.model_copy(update={"table": None}), table)


def _link_source(name: str, column: str, schema: Schema) -> EdgeSource:
    own = schema.nodes[name]
    key = f"nodes.{name}"
    with in_terms_of(key):
        table = Table(own.table, name, {own.id: "--id-column", column: "--link-column"}, own.header)
    columns = table.require(own.id), table.require(column)
    types = sorted(schema.nodes).index(name), sorted(schema.nodes).index(own.links[column])
    return EdgeSource(f"{name}.{column}", key, EdgeSchema(), table, columns, types, "both", is_link=True)


def _edge_source(name: str, key: str, schema: Schema) -> EdgeSource:
    own = schema.edges[name]
    (src_column, src), (dst_column, dst) = (schema.end(name, role) for role in ("src", "dst"))
    with in_terms_of(key):
        table = Table(own.table, name, {src_column: "--src-column", dst_column: "--dst-column"}, own.header)
    columns = table.require(src_column), table.require(dst_column)
    types = sorted(schema.nodes).index(src), sorted(schema.nodes).index(dst)
    direction = own.direction or ("undirected" if src == dst else "both")
    if direction == "undirected" and src != dst:  # each way has its own types, so it is its own relation
        direction = "both"
    own = own.model_copy(update={"table": None})
    return EdgeSource(name, key, own, table, columns, types, direction, is_link=False)


def open_sources(
    schema: Schema, from_flags: bool, graphs: Source | None, assignment: Source | None
) -> Sources:
    if len(schema.nodes) > 1 and not (graphs is None and assignment is None):
        raise UserError("--graphs and --assignment are for graphs with one type of node. Leave them out.")
    keyed = {f"nodes.{name}": own for name, own in schema.nodes.items()}
    stamps = []
    for key, own in (keyed | {f"edges.{name}": own for name, own in schema.edges.items()}).items():
        with in_terms_of("" if from_flags else key):
            stamps.append((key, own.model_dump(exclude={"table"}), own.table is None or stamp_of(own.table)))
    others = [table is None or stamp_of(table) for table in (graphs, assignment)]
    nodes = [
        _node_source(name, "" if from_flags else f"nodes.{name}", schema.nodes[name])
        for name in sorted(schema.nodes)
    ]
    edges = [_edge_source(name, "" if from_flags else f"edges.{name}", schema) for name in schema.edges]
    edges += [
        _link_source(name, column, schema) for name, own in schema.nodes.items() for column in own.links
    ]
    return Sources(
        nodes,
        sorted(edges, key=lambda source: source.name),
        None if graphs is None else Table(graphs, "graph", {"id": ""}),
        None if assignment is None else Table(assignment, "assignment", {"id": "", "part": ""}),
        repr((stamps, others)),
    )
