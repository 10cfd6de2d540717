"""The node and edge tables of a DGL or PyTorch Geometric graph."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.tables.libraries.tensors import EDGE_ROLES, NODE_ROLES, TensorReader, are_indices, as_numpy
from dist_gnn.tables.schema.file import with_schema_keys

_PYG_STRUCTURE = ("edge_index", "ptr", "src", "dst")


def _named_columns(table: pa.Table) -> dict[str, str]:
    """The roles that `partition` never finds by a column's name alone."""
    return {role: role for role in ("time", "relation") if role in table.column_names}


def _node_table(reader: TensorReader, count: int, tensors: Mapping[str, Any], place: str) -> pa.Table:
    table = pa.table({"id": np.arange(count)} | reader.columns(tensors, count, NODE_ROLES, place))
    return with_schema_keys(table, _named_columns(table))


def _edge_table(reader: TensorReader, ends: Any, tensors: Mapping[str, Any], place: str) -> pa.Table:
    sources, destinations = (as_numpy(end).astype(np.int64) for end in ends)
    columns = reader.columns(tensors, len(sources), EDGE_ROLES, place)
    return pa.table({"src": sources, "dst": destinations} | columns)


def _mirrors(mirror: pa.Table, edges: pa.Table) -> bool:
    """Whether `mirror` is `edges` reversed, and has no other columns or values."""
    if not 0 < len(mirror) == len(edges) or not set(mirror.column_names) <= set(edges.column_names):
        return False
    turned = mirror.rename_columns({"src": "dst", "dst": "src"})
    order = [(field.name, "ascending") for field in turned.schema if not pa.types.is_nested(field.type)]
    return turned.sort_by(order).equals(edges.select(turned.column_names).sort_by(order))


def _with_direction(edges: pa.Table, is_within_type: bool = True) -> pa.Table:
    """The edges marked as undirected if each is listed both ways, as DGL and PyG do. Otherwise forward."""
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
        opposite = (
            relation for relation in relations.values() if (relation["src"], relation["dst"]) == (dst, src)
        )
        if twin := next((relation for relation in opposite if _mirrors(table, relation["table"])), None):
            twin["direction"] = "both"
        else:
            relations[name if names[name] == 1 else f"{src}_{name}_{dst}"] = {
                "table": _with_direction(table, src == dst),
                "src": src,
                "dst": dst,
            }
    return {name: {"table": table} for name, table in nodes.items()}, relations


def dgl_tables(graph: Any, reader: TensorReader) -> tuple[Any, Any]:
    """A DGL graph's node table and edge table, or a schema's two sections if it has several types."""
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
    """Whether a tensor of a `Data` describes edges, not nodes. Its name tells, or else its length."""
    if reader.is_named(name, NODE_ROLES | EDGE_ROLES):
        return reader.is_named(name, EDGE_ROLES)
    if name.startswith("edge_") or are_indices(name):
        return name.startswith("edge_")
    if "src" in data and "edge_index" not in data:  # a `TemporalData`, which holds only events
        return True
    return getattr(data[name], "shape", ())[:1] == (data.num_edges,) != (data.num_nodes,)


def _count_from_edges(node_type: str, edges: Mapping[tuple[str, str, str], pa.Table]) -> int:
    """The number of nodes of a type that only edges name: one more than its largest index."""
    count = 0
    for (src, _, dst), table in edges.items():
        for end, end_type in (("src", src), ("dst", dst)):
            if end_type == node_type and len(table):
                count = max(count, pc.max(table[end]).as_py() + 1)
    return count


def pyg_tables(data: Any, reader: TensorReader) -> tuple[Any, Any]:
    """A PyG graph's node table and edge table, or a schema's two sections if it has several types."""
    if hasattr(data, "node_types"):
        reader.leave(data.stores[0], "the whole graph")
        edges = {
            key: _pyg_edges(reader, data[key], _pyg_tensors(data[key]), key[1]) for key in data.edge_types
        }
        nodes = {}
        for name in dict.fromkeys([*data.node_types, *(key[end] for key in edges for end in (0, 2))]):
            store = data[name] if name in data.node_types else {}
            count = getattr(store, "num_nodes", None) or _count_from_edges(name, edges)
            nodes[name] = _node_table(reader, count, _pyg_tensors(store), name)
        return _sections(nodes, edges)
    on_nodes = _pyg_tensors(data.stores[0])
    on_edges = {name: on_nodes.pop(name) for name in list(on_nodes) if _is_on_edges(reader, data, name)}
    table = _with_direction(_pyg_edges(reader, data, on_edges, "the edges"))
    return _node_table(reader, data.num_nodes, on_nodes, "the nodes"), table
