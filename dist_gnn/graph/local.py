"""The edges and rows that this machine holds."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.graph.interface import FEATURES, Neighbours, NodeTable, Rows, feature_tables
from dist_gnn.graph.ranges import Ranges
from dist_gnn.graph.shard import Shard
from dist_gnn.kernels.sample import Draw, draw_edges
from dist_gnn.kernels.segments import ends_until
from dist_gnn.store.scratch import Scratch, mapped

T = TypeVar("T")

# Maps of shards are read-only, and nothing writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def shared(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def nodes_in(ranges: Ranges) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, dtype=torch.int32) for run in ranges])


def rows_in(ranges: Ranges, nodes: Tensor) -> Tensor:
    """The row of each of these nodes. New nodes, numbered on from the last run, have the rows after it."""
    runs = list(ranges)
    rows = nodes - runs[0].start
    for before, run in pairwise(runs):
        rows.sub_((nodes >= run.start).int(), alpha=run.start - before.stop)
    return rows


def _is_one_run(rows: Tensor) -> bool:
    return rows.is_cpu and len(rows) > 1 and bool((rows.diff() == 1).all())


class LocalEdges:
    def __init__(self, shard: Shard, hides_nodes: bool, copies: Mapping[str, Tensor] | None = None) -> None:
        """`copies` are used instead of the shard's arrays."""
        self.size = shard.graph_nodes
        self.hides_nodes = hides_nodes
        self.metagraph = shard.metagraph
        self._nodes = shard.edges.nodes
        self._arrays = copies or {
            name: shared(array) for name, array in shard.edges_for(hides_nodes).arrays.items()
        }
        self._indptr = self._arrays["halves" if hides_nodes else "indptr"]
        self._degrees = self._arrays["training_degrees" if hides_nodes else "degrees"]
        self.device = self._indptr.device

    def types(self, nodes: Tensor) -> Tensor:
        if "types" not in self._arrays:
            return torch.zeros_like(nodes, dtype=torch.int8)
        return self._arrays["types"].index_select(0, nodes)

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        rows = rows_in(self._nodes, nodes)
        if "type_rows" in self._arrays:
            rows = self._arrays["type_rows"].index_select(0, rows)
        if edge_types is not None:
            rows = rows + self._arrays["first_rows"].index_select(0, edge_types)
        sources = self._arrays["sources"]
        spans = rows.long() * 2 if self.hides_nodes else rows
        edges: Tensor | slice
        if until is not None:
            edges, totals, degrees = self._past(spans, draw, nodes, until)
        elif draw.fanout < 0 and _is_one_run(spans):  # as in a pass over the whole graph: nothing is gathered
            indptr = self._indptr[int(spans[0]) : int(spans[-1]) + 2]
            edges = slice(int(indptr[0]), int(indptr[-1]))
            totals = indptr.diff()
        else:
            edges, totals = draw_edges(self._indptr, sources, self.size, spans, draw, nodes)

        def pick(values: Tensor) -> Tensor:
            return values[edges] if isinstance(edges, slice) else values.index_select(0, edges)

        def of_edges(name: str) -> Tensor | None:
            return pick(self._arrays[name]) if name in self._arrays else None

        return Neighbours(
            counts=draw.counts(totals.int()),
            totals=totals.int(),
            degrees=self._degrees.index_select(0, rows) if until is None else degrees,
            sources=pick(sources).int(),
            weights=of_edges("weights"),
            features=of_edges("edge_features"),
            times=None if until is None else of_edges("times"),
        )

    def _past(self, spans: Tensor, draw: Draw, nodes: Tensor, until: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The edges drawn, and each span's totals and degrees."""
        starts = self._indptr.index_select(0, spans)
        ends = ends_until(self._arrays["times"], starts, self._indptr.index_select(0, spans + 1), until)
        indptr = functional.pad(torch.stack([starts, ends], 1).view(-1), (0, 1))  # only even rows are read
        rows = torch.arange(0, 2 * len(spans), 2, device=self.device)
        edges, totals = draw_edges(indptr, self._arrays["sources"], self.size, rows, draw, nodes)
        sums = self._arrays.get("weight_sums")
        if sums is None or not len(sums):
            return edges, totals, totals.float()
        return edges, totals, torch.where(totals > 0, sums.index_select(0, (ends - 1).clamp_(min=0)), 0)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self._degrees.index_select(0, rows_in(self._nodes, nodes))


class OpenTables(Generic[T]):
    """Opens each table once. Only the latest temporary one stays open: a map keeps a deleted file's space."""

    def __init__(self) -> None:
        self._open: dict[NodeTable, T] = {}
        self._lock = threading.Lock()

    def get(self, table: NodeTable, opener: Callable[[NodeTable], T]) -> T:
        with self._lock:
            if table not in self._open:
                lasting = {other: value for other, value in self._open.items() if not other.is_temporary}
                self._open = lasting | {table: opener(table)}
            return self._open[table]


class LocalRows:
    def __init__(self, shard: Shard, scratch: Scratch) -> None:
        self.shard = shard
        self._scratch = scratch
        self._tables = OpenTables[Tensor]()

    def entry(self, key: str) -> str:
        """A table's entry names the nodes too, as machines on one host may share a scratch folder."""
        return f"{key}-{self.shard.nodes.key}"

    def path_of(self, table: NodeTable) -> Path:
        if not table.key:
            return self.shard.features.folder / table.name
        path_of = self._scratch.path_of_temporary if table.is_temporary else self._scratch.path_of_kept
        return path_of(self.entry(table.key)) / table.name

    def values(self, table: NodeTable) -> Tensor:
        """A row for each of this machine's nodes."""
        return self._tables.get(table, self._mapped)

    def _mapped(self, table: NodeTable) -> Tensor:
        if not table.key:
            return shared(self.shard.features.arrays[table.name])
        return shared(
            mapped(self.path_of(table), np.float16 if table.is_halved else np.float32, (table.width,))
        )

    def tables(self, table: NodeTable) -> list[NodeTable]:
        """The features of several types are several tables."""
        return feature_tables(self.shard.metagraph) if table == FEATURES else [table]

    def by_table(self, table: NodeTable, nodes: Tensor) -> dict[NodeTable, Tensor]:
        """Any of the graph's nodes, divided among `tables`."""
        if len(tables := self.tables(table)) == 1:
            return {table: nodes}
        types = shared(self.shard.edges.arrays["types"]).index_select(0, nodes)
        return {each: nodes[types == each.node_type] for each in tables}

    def size(self, table: NodeTable) -> int:
        """In bytes."""
        return sum(self.values(each).nbytes for each in self.tables(table))

    def row_bytes(self, table: NodeTable) -> int:
        """On average."""
        return max(1, self.size(table) // max(1, len(self.shard.nodes)))

    def write(self, table: NodeTable, nodes: Tensor, values: Tensor) -> None:
        """The rows of a run of this machine's nodes, into a temporary table. Its workers share the file."""
        with self._scratch.reporting():
            handle = os.open(self.path_of(table), os.O_WRONLY | os.O_CREAT, 0o644)
            with open(handle, "wb") as file:
                file.seek(4 * table.width * int(rows_in(self.shard.nodes, nodes[:1]).sum()))
                file.write(values.float().cpu().contiguous().numpy().data)

    def rows_of(self, table: NodeTable, nodes: Tensor) -> Tensor:
        """Another machine's node gets a number that means nothing."""
        rows = rows_in(self.shard.nodes, nodes)
        if table.node_type is None or not len(self.shard.nodes):
            return rows
        type_rows = shared(self.shard.features.arrays["type_rows"])
        return type_rows.index_select(0, rows.clamp_(0, len(type_rows) - 1))

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        return Rows(self.values(table), self.rows_of(table, nodes))
