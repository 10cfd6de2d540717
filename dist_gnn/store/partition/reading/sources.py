"""A schema's tables, opened. Types and relations are numbered in the order of their names."""

import logging
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from dist_gnn.errors import UserError, reworded
from dist_gnn.tables.formats.pieces import second_name
from dist_gnn.tables.schema.definition import Direction, plain
from dist_gnn.tables.schema.file import MAX_RELATIONS, EdgeSchema, NodeSchema, SchemaFile
from dist_gnn.tables.source import Selected, Selection, Source, Table, relation_values, stamp_of

log = logging.getLogger("dist_gnn")

_FLAG = re.compile(
    r"(?<![\w/-])--(?:(?:edge-)?(\w+)-column|(?:node|edge)-(header)|(features|exclude|categorical|text|numbers|dates(?=\.)|known_at))"
    r"(?!\w|[-./]\w)"  # so that the start of a file's name does not match
    r"( --\S+)?"  # its value, which is a column's name
)


@contextmanager
def in_terms_of(key: str) -> Iterator[None]:
    """Inside this block, errors and warnings name the schema file's keys under `key`, instead of flags."""
    thread = threading.get_ident()

    def with_keys(message: str) -> str:
        message = message.replace(" or --edge-header", "").replace(", or `time` in a schema", "")
        message = message.replace("--link-column", f"{key}.links")
        return _FLAG.sub(lambda flag: f"{key}.{flag[1] or flag[2] or flag[3]}{flag[4] or ''}", message)

    def reword_warning(record: logging.LogRecord) -> bool:
        if key and record.thread == thread:
            record.msg, record.args = reworded(record.getMessage(), with_keys), ()
        return True

    log.addFilter(reword_warning)
    try:
        yield
    except UserError as error:
        if not key:
            raise
        message = reworded(str(error), with_keys)
        raise UserError(message if key in message else f"{key}: {message}") from None
    finally:
        log.removeFilter(reword_warning)


@dataclass(frozen=True)
class NodeSource:
    name: str
    key: str  # its key in the schema file, such as "nodes.user"; empty if flags describe it
    schema: NodeSchema
    table: Table | None


@dataclass(frozen=True)
class EdgeSource:
    name: str
    key: str
    schema: EdgeSchema
    table: Table
    columns: tuple[str, str]  # the names of the `src` and `dst` columns
    types: tuple[int, int]
    direction: Direction
    is_link: bool
    shared_table: tuple[str, str, str] | None = None  # as in `Relation`


@dataclass(frozen=True)
class Sources:
    nodes: list[NodeSource]
    edges: list[EdgeSource]
    graphs: Table | None
    assignment: Table | None
    stamp: str  # changes whenever a table or its schema may have changed


def _node_source(name: str, key: str, given: NodeSchema) -> NodeSource:
    with in_terms_of(key):
        table = None
        if given.table is not None:
            table = Table(given.table, f"the {name} table", {given.id: "--id-column"}, given.header)
    return NodeSource(name, key, given.model_copy(update={"table": None}), table)


def _link_source(name: str, column: str, schema: SchemaFile) -> EdgeSource:
    given = schema.nodes[name]
    key = f"nodes.{name}"
    with in_terms_of(key):
        table = Table(
            given.table, f"the {name} table", {given.id: "--id-column", column: "--link-column"}, given.header
        )
    columns = table.require(given.id), table.require(column)
    types = sorted(schema.nodes).index(name), sorted(schema.nodes).index(given.links[column])
    return EdgeSource(f"{name}.{column}", key, EdgeSchema(), table, columns, types, "both", is_link=True)


def _edge_source(name: str, key: str, schema: SchemaFile, selection: Selection | None = None) -> EdgeSource:
    given = schema.edges[name]
    (src_column, src), (dst_column, dst) = (schema.end(name, role) for role in ("src", "dst"))
    with in_terms_of(key):
        if plain(src_column) == plain(dst_column):  # the file's header may have that name twice
            dst_column = second_name(src_column)
        table = Table(
            Selected(given.table, selection) if selection else given.table,
            f"the {name} table",
            {src_column: "--src-column", dst_column: "--dst-column"},
            given.header,
        )
    columns = table.require(src_column), table.require(dst_column)
    types = sorted(schema.nodes).index(src), sorted(schema.nodes).index(dst)
    direction = given.direction or ("undirected" if src == dst else "both")
    # the two directions join different types, so each needs its own edge type
    if direction == "undirected" and src != dst:
        direction = "both"
    given = given.model_copy(update={"table": None})
    return EdgeSource(name, key, given, table, columns, types, direction, is_link=False)


def _edge_sources(name: str, key: str, schema: SchemaFile, taken: Collection[str]) -> list[EdgeSource]:
    """One relation, or one for each value of the `relation` column.

    A relation is named after its value. If that name is `taken`, the table's name is put before it.
    """
    whole = _edge_source(name, key, schema)
    if whole.schema.relation is None:
        return [whole]
    values = set[str]()
    with in_terms_of(key):
        column = whole.table.require(whole.schema.relation, "--relation-column")
        for chunk in whole.table.chunks([column]):
            with chunk.column(column) as cells:
                values.update(relation_values(cells).unique().to_pylist())
            if len(values) > MAX_RELATIONS:
                raise UserError(
                    f"--relation-column {column!r} has over {MAX_RELATIONS} values. Make it a feature."
                )
    sources = []
    for value in sorted(values):
        source = _edge_source(name, key, schema, Selection(column, value, sorted(values)))
        relation_name = f"{name}.{value}" if value in taken else value
        sources.append(replace(source, name=relation_name, shared_table=(name, column, value)))
    return sources or [whole]


def open_sources(
    schema: SchemaFile, from_flags: bool, graphs: Source | None, assignment: Source | None
) -> Sources:
    """Open all tables of a schema. With `from_flags`, messages name flags and not the schema's keys."""
    if len(schema.nodes) > 1 and not (graphs is None and assignment is None):
        raise UserError("--graphs and --assignment are for graphs with one type of node. Leave them out.")
    keyed = {f"nodes.{name}": given for name, given in schema.nodes.items()}
    stamps = []
    for key, given in (keyed | {f"edges.{name}": given for name, given in schema.edges.items()}).items():
        with in_terms_of("" if from_flags else key):
            stamps.append(
                (key, given.model_dump(exclude={"table"}), given.table is None or stamp_of(given.table))
            )
    others = [table is None or stamp_of(table) for table in (graphs, assignment)]
    nodes = [
        _node_source(name, "" if from_flags else f"nodes.{name}", schema.nodes[name])
        for name in sorted(schema.nodes)
    ]
    edges = [
        _link_source(name, column, schema) for name, given in schema.nodes.items() for column in given.links
    ]
    for name in sorted(schema.edges):
        taken = {*schema.edges, *(source.name for source in edges)}
        edges += _edge_sources(name, "" if from_flags else f"edges.{name}", schema, taken)
    return Sources(
        nodes,
        sorted(edges, key=lambda source: source.name),
        None if graphs is None else Table(graphs, "the graph table", {"id": ""}),
        None if assignment is None else Table(assignment, "the assignment table", {"id": "", "part": ""}),
        repr((stamps, others)),
    )
