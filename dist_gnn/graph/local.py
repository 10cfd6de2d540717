"""The nodes that this machine owns."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.interface import Neighbours, Rows, StateTable
from dist_gnn.kernels.sample import Draw, draw_edges
from dist_gnn.store.arrays import mapped
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard

# Maps of shards and arrays from Ray's object store are read-only, and nothing writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def shared(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def state_folder(job: str, shard: Shard) -> str:
    """Machines on one host may share a scratch folder."""
    return f"{job}-{shard.nodes.start}"


class LocalGraph:
    """One view of a shard: what training sees, or the whole graph."""

    remote_bytes = 0

    def __init__(
        self, shard: Shard, scratch: Scratch, training: bool, copies: Mapping[str, Tensor] | None = None
    ) -> None:
        """`copies` stand in for the shard's arrays of the same names."""
        self.shard, self.training, self.size = shard, training, shard.graph_nodes
        self._scratch = scratch
        self._arrays = {name: shared(array) for name, array in shard.arrays.items()} | dict(copies or {})
        self._indptr = self._arrays["halves" if training else "indptr"]
        self.degrees = self._arrays["training_degrees" if training else "degrees"]
        self.device = self._indptr.device
        self._state: tuple[StateTable, Tensor] | None = None

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        rows, sources = nodes - self.shard.nodes.start, self._arrays["sources"]
        edges, totals = draw_edges(
            self._indptr, sources, self.size, rows.long() * 2 if self.training else rows, draw, nodes
        )
        weights, features = (
            self._arrays[name].index_select(0, edges) if name in self._arrays else None
            for name in ("weights", "edge_features")
        )
        totals, degrees = totals.int(), self.degrees.index_select(0, rows)
        return Neighbours(
            draw.counts(totals), totals, degrees, sources.index_select(0, edges).int(), weights, features
        )

    def read(self, nodes: Tensor, state: StateTable | None = None) -> Rows:
        tables = (self._arrays["features"], self.degrees) if state is None else (self._mapped(state),)
        return Rows(tables, nodes - self.shard.nodes.start, gathered=False)

    def state_path(self, state: StateTable) -> Path:
        return self._scratch.path_of_temporary(state_folder(state.job, self.shard)) / state.name

    def _mapped(self, state: StateTable) -> Tensor:
        # Only the latest stays mapped: a map would keep a deleted file's space in use.
        latest = self._state
        if latest is None or latest[0] != state:
            self._state = latest = state, shared(mapped(self.state_path(state), np.float32, (state.width,)))
        return latest[1]
