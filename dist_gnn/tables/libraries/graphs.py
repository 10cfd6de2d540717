"""Other libraries' graphs as tables."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.tables.libraries.tensors import OF_EDGES, OF_NODES, TensorReader, are_indices, as_numpy
from dist_gnn.tables.schema.file import with_schema_keys

_PYG_STRUCTURE = ("edge_index", "ptr", "src", "dst")


def _named_columns(table: pa.Table) -> dict[str, str]:
    """The roles that `partition` never finds by a column's name alone."""
    return {role: role for role in ("time", "relation") if role in table.column_names}


def _node_table(reader: TensorReader, count: int, tensors: Mapping[str, Any], place: str) -> pa.Table:
    table = pa.table({"id": np.arange(count)} | reader.columns(tensors, count, OF_NODES, place))
    return with_schema_keys(table, _named_columns(table))


def _edge_table(reader: TensorReader, ends: Any, tensors: Mapping[str, Any], place: str) -> pa.Table:
    sources, destinations = (as_numpy(end).astype(np.int64) for end in ends)
    columns = reader.columns(tensors, len(sources), OF_EDGES, place)
    return pa.table({"src": sources, "dst": destinations} | columns)


def _mirrors(mirror: pa.Table, edges: pa.Table) -> bool:
    """Whether `mirror` is `edges` reversed, and has no other columns or values."""
    if not 0 < len(mirror) == len(edges) or not set(mirror.column_names) <= set(edges.column_names):
        return False
    turned = mirror.rename_columns({"src": "dst", "dst": "src"})
    order = [(field.name, "ascending") for field in turned.schema if not pa.types.is_nested(field.type)]
    return turned.sort_by(order).equals(edges.select(turned.column_names).sort_by(order))


def _with_direction(edges: pa.Table, is_within_type: bool = True) -> pa.Table:
    """In DGL and PyG every edge goes one way. An undirected graph lists each edge in both."""
    direction = "undirected" if is_within_type and _mirrors(edges, edges) else "forward"
    return with_schema_keys(edges, _named_columns(edges) | {"direction": direction})


def _sections(nodes: dict[str, pa.Table], edges: dict[tuple[str, str, str], pa.Table]) -> tuple[Any, Any]:
    """A schema's `nodes` and `edges`.

    DGL and PyG store reverse edges as a second relation. We merge the two into one relation that goes both
    ways, so that hiding an edge also hides its reverse.
    """
    names = Counter(name for _, name, _ in edges)
    relations = dict[str, dict[str, Any]]()
    for src, name, dst in sorted(edges, key=lambda key: key[1].startswith("rev")):
        table = edges[src, name, dst]
        opposite = (each for each in relations.values() if (each["src"], each["dst"]) == (dst, src))
        if twin := next((each for each in opposite if _mirrors(table, each["table"])), None):
            twin["direction"] = "both"
        else:
            relations[name if names[name] == 1 else f"{src}_{name}_{dst}"] = {
                "table": _with_direction(table, src == dst),
                "src": src,
                "dst": dst,
            }
    return {name: {"table": table} for name, table in nodes.items()}, relations


def dgl_tables(graph: Any, reader: TensorReader) -> tuple[Any, Any]:
    if not graph.is_homogeneous:
        return _sections(
            {
                name: _node_table(reader, graph.num_nodes(name), graph.nodes[name].data, name)
                for name in graph.ntypes
            },
            {
                key: _edge_table(reader, graph.edges(etype=key), graph.edges[key].data, key[1])
                for key in graph.canonical_etypes
            },
        )
    on_nodes = dict(graph.ndata)
    if graph.batch_size > 1:
        on_nodes["batch"] = np.repeat(np.arange(graph.batch_size), as_numpy(graph.batch_num_nodes()))
    nodes = _node_table(reader, graph.num_nodes(), on_nodes, "the nodes")
    return nodes, _with_direction(_edge_table(reader, graph.edges(), graph.edata, "the edges"))


def _pyg_tensors(store: Any) -> dict[str, Any]:
    return {name: value for name, value in store.items() if name not in _PYG_STRUCTURE}


def _pyg_edges(reader: TensorReader, data: Any, tensors: dict[str, Any], place: str) -> pa.Table:
    if getattr(data, "edge_index", None) is None:
        raise UserError("This graph has no edge_index. If it has adj_t, load it without ToSparseTensor.")
    if "edge_label_index" in tensors and "edge_label" in tensors:  # these labels belong to other pairs
        reader.leave({"edge_label": tensors.pop("edge_label")}, place)
    return _edge_table(reader, data.edge_index, tensors, place)


def _is_on_edges(reader: TensorReader, data: Any, name: str) -> bool:
    """A `Data` keeps the tensors of nodes and of edges together. Their names tell, or else their lengths."""
    if reader.is_named(name, OF_NODES | OF_EDGES):
        return reader.is_named(name, OF_EDGES)
    if name.startswith("edge_") or are_indices(name):
        return name.startswith("edge_")
    if "src" in data and "edge_index" not in data:  # a `TemporalData`, which holds only events
        return True
    return getattr(data[name], "shape", ())[:1] == (data.num_edges,) != (data.num_nodes,)


def pyg_tables(data: Any, reader: TensorReader) -> tuple[Any, Any]:
    if hasattr(data, "node_types"):
        reader.leave(data.stores[0], "the whole graph")
        edges = {
            key: _pyg_edges(reader, data[key], _pyg_tensors(data[key]), key[1]) for key in data.edge_types
        }
        nodes = {}
        for name in dict.fromkeys([*data.node_types, *(key[end] for key in edges for end in (0, 2))]):
            own = data[name] if name in data.node_types else {}
            ends = [
                edges[key][end]
                for key in edges
                for end, its in (("src", key[0]), ("dst", key[2]))
                if its == name
            ]
            named = 1 + max((pc.max(end).as_py() for end in ends if len(end)), default=-1)
            count = getattr(own, "num_nodes", None) or named
            nodes[name] = _node_table(reader, count, _pyg_tensors(own), name)
        return _sections(nodes, edges)
    on_nodes = _pyg_tensors(data.stores[0])
    on_edges = {name: on_nodes.pop(name) for name in list(on_nodes) if _is_on_edges(reader, data, name)}
    table = _with_direction(_pyg_edges(reader, data, on_edges, "the edges"))
    return _node_table(reader, data.num_nodes, on_nodes, "the nodes"), table
