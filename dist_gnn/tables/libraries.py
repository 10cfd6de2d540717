"""Other libraries' graphs as a node table and an edge table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.columns import SPLITS
from dist_gnn.errors import UserError
from dist_gnn.tables.masks import MASKS
from dist_gnn.tables.types import list_array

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
    """NaN is no label, and a row of zeros and ones is several."""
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
    """A mask has a flag for each row, or lists some rows' indices. Of several folds, the first is taken."""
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


def _tables(
    count: int, ends: Any, on_nodes: Mapping[str, Any], on_edges: Mapping[str, Any]
) -> tuple[Any, Any]:
    sources, destinations = map(_array, ends)
    nodes = {"id": np.arange(count)} | _columns(on_nodes, count)
    return pa.table(nodes), pa.table({"src": sources, "dst": destinations} | _columns(on_edges, len(sources)))


def dgl_tables(graph: Any) -> tuple[pa.Table, pa.Table]:
    if not graph.is_homogeneous:
        raise UserError("This graph has several types of node or edge. Convert it with dgl.to_homogeneous.")
    on_nodes = dict(graph.ndata)
    if graph.batch_size > 1:
        on_nodes["batch"] = np.repeat(np.arange(graph.batch_size), _array(graph.batch_num_nodes()))
    return _tables(graph.num_nodes(), graph.edges(), on_nodes, graph.edata)


def pyg_tables(data: Any) -> tuple[pa.Table, pa.Table]:
    if hasattr(data, "node_types"):
        raise UserError("This graph has several types of node or edge. Convert it with to_homogeneous().")
    if data.edge_index is None:
        raise UserError("This graph has no edge_index. If it has adj_t, load it without ToSparseTensor.")
    on_edges = {name: data[name] for name in ("edge_attr", "edge_label", "edge_weight") if name in data}
    if "edge_label_index" in data:  # its labels belong to other pairs
        on_edges.pop("edge_label", None)
    on_edges |= {name: data[name] for name in data.edge_attrs() if name in ("weight", *MASKS)}
    on_nodes = {name: value for name, value in data if name not in on_edges and not name.startswith("edge_")}
    return _tables(data.num_nodes, data.edge_index, on_nodes, on_edges)
