"""Other libraries' graphs as tables."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.tables.masks import MASKS
from dist_gnn.tables.schema import SPLITS
from dist_gnn.tables.values import list_array

_NAMES = {
    "features": ("x", "feat", "features", "edge_attr"),
    "label": ("y", "label", "labels", "edge_label"),
    "weight": ("edge_weight", "weight"),
    "graph": ("batch",),
}


def _array(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().to_dense()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    return np.asarray(tensor)


def _labels(values: np.ndarray, name: str) -> pa.Array:
    """A tensor's labels. NaN means no label, and a row of zeros and ones means a list of classes."""
    if values.shape[1] == 1:
        return pa.array(values[:, 0], from_pandas=True)
    is_gap = values != values
    if not (np.isin(values, (0, 1)).all(axis=1) | is_gap.all(axis=1)).all():
        raise UserError(
            f"{name} has {values.shape[1]} columns that are not all 0 or 1. "
            f"A run has one regression target, so pick one: {name}[:, 0]."
        )
    rows = [None if gap else np.flatnonzero(row) for row, gap in zip(values, is_gap[:, 0], strict=True)]
    return pa.array(rows, pa.list_(pa.int64()))


def _splits(tensors: Mapping[str, Any], rows: int) -> np.ndarray | None:
    """Each row's split, from masks of flags or of row indices. Of several folds, the first is taken."""
    masks = {name: _array(tensors[name]) for name in MASKS if name in tensors}
    splits = np.full(rows, "", object)
    for name, mask in reversed(masks.items()):
        if len(mask) == rows and np.isin(mask, (0, 1)).all():
            mask = np.flatnonzero(mask.reshape(rows, -1)[:, 0])
        elif mask.ndim > 1 or mask.dtype.kind not in "iu" or not ((mask >= 0) & (mask < rows)).all():
            raise UserError(f"{name} is neither a flag for each of the {rows:,} rows, nor their indices.")
        splits[mask] = SPLITS[MASKS[name]]
    return splits if masks else None


def _columns(tensors: Mapping[str, Any], rows: int) -> dict[str, Any]:
    columns = {}
    for role, names in _NAMES.items():
        name = next((name for name in names if name in tensors), None)
        if name is None or not (values := _array(tensors[name])).size:
            continue
        if len(values) != rows:
            raise UserError(
                f"{name} has {len(values):,} rows instead of {rows:,}. If it describes whole graphs, "
                "take it out, and give it to `partition` as the table `graphs`, with `id` and `label`."
            )
        values = values.reshape(rows, -1)
        if role == "features":
            columns[role] = list_array(values.astype(np.float32))
        else:
            columns[role] = _labels(values, name) if role == "label" else values[:, 0]
    splits = _splits(tensors, rows)
    return columns if splits is None else columns | {"split": splits}


def _node_table(count: int, tensors: Mapping[str, Any]) -> pa.Table:
    return pa.table({"id": np.arange(count)} | _columns(tensors, count))


def _edge_table(ends: Any, tensors: Mapping[str, Any]) -> pa.Table:
    sources, destinations = (_array(end).astype(np.int64) for end in ends)
    return pa.table({"src": sources, "dst": destinations} | _columns(tensors, len(sources)))


def _mirrors(mirror: pa.Table, edges: pa.Table) -> bool:
    """Whether `mirror` is `edges` reversed, and has no other columns or values."""
    if not 0 < len(mirror) == len(edges) or not set(mirror.column_names) <= set(edges.column_names):
        return False
    turned = mirror.rename_columns({"src": "dst", "dst": "src"})
    order = [("src", "ascending"), ("dst", "ascending")]
    return turned.sort_by(order).equals(edges.select(turned.column_names).sort_by(order))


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
                "table": table,
                "src": src,
                "dst": dst,
            }
    return {name: {"table": table} for name, table in nodes.items()}, relations


def dgl_tables(graph: Any) -> tuple[Any, Any]:
    if not graph.is_homogeneous:
        return _sections(
            {name: _node_table(graph.num_nodes(name), graph.nodes[name].data) for name in graph.ntypes},
            {
                key: _edge_table(graph.edges(etype=key), graph.edges[key].data)
                for key in graph.canonical_etypes
            },
        )
    on_nodes = dict(graph.ndata)
    if graph.batch_size > 1:
        on_nodes["batch"] = np.repeat(np.arange(graph.batch_size), _array(graph.batch_num_nodes()))
    return _node_table(graph.num_nodes(), on_nodes), _edge_table(graph.edges(), graph.edata)


def _pyg_edges(data: Any) -> tuple[pa.Table, set[str]]:
    """The edge table, and the names of the tensors that went into it."""
    if data.get("edge_index") is None:
        raise UserError("This graph has no edge_index. If it has adj_t, load it without ToSparseTensor.")
    on_edges = {name: data[name] for name in ("edge_attr", "edge_label", "edge_weight") if name in data}
    if "edge_label_index" in data:  # its labels belong to other pairs
        on_edges.pop("edge_label", None)
    on_edges |= {name: data[name] for name in data.edge_attrs() if name in ("weight", *MASKS)}
    return _edge_table(data.edge_index, on_edges), set(on_edges)


def pyg_tables(data: Any) -> tuple[Any, Any]:
    if hasattr(data, "node_types"):
        edges = {key: _pyg_edges(data[key])[0] for key in data.edge_types}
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
            nodes[name] = _node_table(getattr(own, "num_nodes", None) or named, own)
        return _sections(nodes, edges)
    table, of_edges = _pyg_edges(data)
    on_nodes = {name: value for name, value in data if name not in of_edges and not name.startswith("edge_")}
    return _node_table(data.num_nodes, on_nodes), table
