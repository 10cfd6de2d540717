"""The nodes that this machine owns."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.interface import Neighbours, NodeTable, Rows
from dist_gnn.kernels.sample import Draw, draw_edges
from dist_gnn.store.arrays import mapped
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard
from dist_gnn.store.view import View

# Maps of shards and arrays from Ray's object store are read-only, and nothing writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def shared(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def job_folder(job: str, shard: Shard) -> str:
    """It names the shard too, as machines on one host may share a scratch folder."""
    return f"{job}-{shard.nodes.start}"


class LocalGraph:
    def __init__(
        self, shard: Shard, scratch: Scratch, view: View, copies: Mapping[str, Tensor] | None = None
    ) -> None:
        """`copies` are used instead of the shard's arrays of the same names."""
        self.shard = shard
        self.size = shard.graph_nodes
        self._scratch = scratch
        self._hides_nodes = view.hides_nodes
        self._arrays = {name: shared(array) for name, array in shard.arrays.items()} | dict(copies or {})
        self._indptr = self._arrays["halves" if view.hides_nodes else "indptr"]
        self._degrees = self._arrays["training_degrees" if view.hides_nodes else "degrees"]
        self.device = self._indptr.device
        self._latest: tuple[NodeTable, Tensor] | None = None

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        rows = nodes - self.shard.nodes.start
        sources = self._arrays["sources"]
        spans = rows.long() * 2 if self._hides_nodes else rows
        edges, totals = draw_edges(self._indptr, sources, self.size, spans, draw, nodes)

        def of_edges(name: str) -> Tensor | None:
            return self._arrays[name].index_select(0, edges) if name in self._arrays else None

        return Neighbours(
            counts=draw.counts(totals.int()),
            totals=totals.int(),
            degrees=self._degrees.index_select(0, rows),
            sources=sources.index_select(0, edges).int(),
            weights=of_edges("weights"),
            features=of_edges("edge_features"),
        )

    def degrees(self, nodes: Tensor) -> Tensor:
        return self._degrees.index_select(0, nodes - self.shard.nodes.start)

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        values = self._mapped(table) if table.job else self._arrays[table.name]
        return Rows(values, nodes - self.shard.nodes.start)

    def path_of(self, table: NodeTable) -> Path:
        """The file of a table that a job writes."""
        return self._scratch.path_of_temporary(job_folder(table.job, self.shard)) / table.name

    def _mapped(self, table: NodeTable) -> Tensor:
        # Only the latest stays mapped: a map would keep a deleted file's space in use.
        latest = self._latest
        if latest is None or latest[0] != table:
            latest = self._latest = table, shared(mapped(self.path_of(table), np.float32, (table.width,)))
        return latest[1]
