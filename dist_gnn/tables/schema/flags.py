"""The flags of `partition` that describe a node table and an edge table, as a schema."""

from collections.abc import Mapping
from typing import Any

from dist_gnn.errors import UserError, listed
from dist_gnn.tables.schema.definition import plain
from dist_gnn.tables.schema.file import EdgeSchema, NodeSchema, SchemaFile, TableSchema, joined_names

TABLE_FLAGS = {  # with their defaults
    **dict.fromkeys(
        ["nodes", "edges", "features", "edge_features", "node_header", "edge_header", "direction"]
    ),
    **dict.fromkeys(["label_column", "split_column", "graph_column", "weight_column"]),
    **dict.fromkeys(["time_column", "edge_time_column", "relation_column"]),
    **dict.fromkeys(["exclude", "categorical", "text"], ()),
    **{"id_column": "id", "src_column": "src", "dst_column": "dst", "directed": False},
}
_NODE_FLAGS = (
    "features",
    "exclude",
    "categorical",
    "text",
    "node_header",
    "id_column",
    "label_column",
    "split_column",
    "graph_column",
    "time_column",
)


def _given(flags: Mapping[str, Any]) -> list[str]:
    """The flags that differ from their defaults."""

    def differs(value: Any, default: Any) -> bool:
        if default is None:  # the value may be a data frame, which `!=` cannot test
            return value is not None
        return bool(value) and value != default

    return [name for name, value in flags.items() if differs(value, TABLE_FLAGS[name])]


def _flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_table_flags(flags: Mapping[str, Any]) -> None:
    """Refuses flags that describe a table, when a schema describes the tables."""
    if given := _given(flags):
        raise UserError(
            f"{listed(map(_flag_name, given))} cannot go with a schema. "
            "Put the same settings in the schema instead."
        )


def schema_of_flags(flags: Mapping[str, Any]) -> SchemaFile:
    """The schema of one node type and one relation that says what these flags say."""
    if flags["edges"] is None:
        raise UserError("Give an edge table with --edges, or several tables with --schema.")
    flags = {
        **flags,
        **{name: joined_names(flags[name]) for name in ("id_column", "src_column", "dst_column")},
    }
    for name, value in flags.items():
        if name.endswith("_column") and not isinstance(value, str | int | None):
            raise UserError(f"{_flag_name(name)} names one column. Join the columns into one first.")
    if flags["directed"] and flags["direction"] not in (None, "forward"):
        raise UserError(f"--directed means --direction forward, not {flags['direction']}. Keep one.")
    lists = TableSchema(
        features=flags["edge_features"], categorical=flags["categorical"] or [], text=flags["text"] or []
    )
    edge_columns = set(map(plain, lists.features or ()))

    def columns_for(names: list[str], is_edges: bool) -> list[str]:
        """The edges' names or the nodes' names. A name is the edges' if --edge-features lists it."""
        return [name for name in names if (plain(name) in edge_columns) == is_edges]

    node_flags: dict[str, Any] = dict(flags) | {
        key: columns_for(getattr(lists, key), is_edges=False) for key in ("categorical", "text")
    }
    if flags["nodes"] is None and (given := [name for name in _given(node_flags) if name in _NODE_FLAGS]):
        raise UserError(f"{_flag_name(given[0])} describes the node table. Give that table with --nodes.")
    nodes = NodeSchema(
        table=flags["nodes"],
        header=flags["node_header"],
        id=flags["id_column"] or "@index",
        **{role: flags[f"{role}_column"] for role in ("label", "split", "graph", "time")},
        **{key: node_flags[key] for key in ("features", "exclude", "categorical", "text")},
    )
    edges = EdgeSchema(
        table=flags["edges"],
        header=flags["edge_header"],
        src={flags["src_column"]: "node"},
        dst={flags["dst_column"]: "node"},
        weight=flags["weight_column"],
        relation=flags["relation_column"],
        time=flags["edge_time_column"],
        features=flags["edge_features"],
        categorical=columns_for(lists.categorical, is_edges=True),
        text=columns_for(lists.text, is_edges=True),
        direction="forward" if flags["directed"] else flags["direction"],
    )
    return SchemaFile(nodes={"node": nodes}, edges={"edge": edges})
