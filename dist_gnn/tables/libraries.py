"""Other libraries' graphs as a node table and an edge table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.columns import SPLITS
from dist_gnn.tables.features import list_array

_NAMES = {
    "features": ("x", "feat", "features", "edge_attr"),
    "label": ("y", "label", "labels", "edge_label"),
    "weight": ("edge_weight", "weight"),
    "graph": ("batch",),
}


def _columns(tensors: Mapping[str, Any], rows: int) -> dict[str, Any]:
    def array(name: str) -> np.ndarray:
        return tensors[name].detach().cpu().to_dense().numpy().reshape(rows, -1)

    columns = {}
    for role, names in _NAMES.items():
        if (name := next((name for name in names if name in tensors), None)) is None:
            continue
        values = array(name)
        if role == "features":
            columns[role] = list_array(values.astype(np.float32))
        else:  # a row of zeros and ones is several labels
            columns[role] = values[:, 0] if values.shape[1] == 1 else [np.flatnonzero(row) for row in values]
    if masks := {split: array(f"{split}_mask")[:, 0] > 0 for split in SPLITS if f"{split}_mask" in tensors}:
        columns["split"] = np.select(list(masks.values()), list(masks), "")
    return columns


def as_tables(
    count: int, ends: Any, on_nodes: Mapping[str, Any], on_edges: Mapping[str, Any]
) -> tuple[pa.Table, pa.Table]:
    sources, destinations = (end.cpu().numpy() for end in ends)
    nodes = {"id": np.arange(count)} | _columns(on_nodes, count)
    return pa.table(nodes), pa.table({"src": sources, "dst": destinations} | _columns(on_edges, len(sources)))
