"""Reading the edges and the rows of this machine's shard."""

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

from dist_gnn.files.arrays import mapped
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.paging import page_in, page_in_range, read_at_random
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw, draw_edges
from dist_gnn.kernels.segments import ends_until, offsets, spans
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.region import Region
from dist_gnn.loader.shard.removed_edges import RemovedEdges
from dist_gnn.loader.shard.shard import SPLIT_INDPTR, Shard
from dist_gnn.loader.sources import FEATURES, Neighbours, NodeRows, NodeTable, feature_tables

T = TypeVar("T")

# A shard's memory maps are read-only, and nothing writes to them. So torch's warning is needless.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def shared(array: np.ndarray) -> Tensor:
    """A tensor on the array's memory, with no warning if that memory is read-only."""
    return torch.from_numpy(array)


def nodes_in(ranges: Ranges) -> Tensor:
    """Every node of the set, in ascending order."""
    return torch.cat([torch.arange(nodes.start, nodes.stop, dtype=torch.int32) for nodes in ranges])


def rows_in(ranges: Ranges, nodes: Tensor) -> Tensor:
    """Each node's row in the set. A request's new nodes get the rows after the last range."""
    ascending = list(ranges)
    first_node = ascending[0].start
    rows = nodes - first_node if first_node else nodes.clone()
    for earlier, later in pairwise(ascending):
        rows.sub_((nodes >= later.start).int(), alpha=later.start - earlier.stop)
    return rows


def _are_consecutive(rows: Tensor) -> bool:
    return rows.is_cpu and len(rows) > 1 and bool((rows.diff() == 1).all())


def _draw_between(sources: Tensor, starts: Tensor, stops: Tensor, draw: Draw, nodes: Tensor) -> Tensor:
    """The places of the edges that are drawn from spans with these bounds in `sources`."""
    if draw.fanout == 0:
        return starts[:0]
    if draw.fanout < 0:
        return spans(starts, stops - starts)
    # In this `indptr`, the even rows are the spans. The odd rows lie between spans, and are not read.
    indptr = functional.pad(torch.stack([starts, stops], 1).view(-1), (0, 1))
    rows = torch.arange(0, 2 * len(starts), 2, device=starts.device)
    return draw_edges(indptr, sources, rows, draw, nodes)[0]


class LocalEdges:
    """An `EdgeSource` for a shard: the edges of the graph's base, without those that updates removed."""

    def __init__(self, shard: Shard, hides_nodes: bool, copies: Mapping[str, Tensor] | None = None) -> None:
        """`copies` of the shard's edge arrays, such as those on a GPU, are read in place of the arrays."""
        self.size = shard.base_size
        self.hides_nodes = hides_nodes
        self.metagraph = shard.metagraph
        self._nodes = shard.edges.nodes
        self._arrays = copies or {
            name: shared(array) for name, array in shard.edges_for(hides_nodes).arrays.items()
        }
        self._indptr = self._arrays[SPLIT_INDPTR if hides_nodes else "indptr"]
        self._degrees = self._arrays["training_degrees" if hides_nodes else "degrees"]
        self.device = self._indptr.device
        self._empty_row = len(self._degrees) - 1
        self.largest_span = int(shard.edges_for(hides_nodes).arrays["largest_span"][0])
        changes = shard.changed_edges.get(hides_nodes)
        self._removed = None
        if changes and len(removed := changes.arrays["removed"]):
            self._removed = RemovedEdges(shared(removed).to(self.device, self._indptr.dtype))

    def types(self, nodes: Tensor) -> Tensor:
        if "types" not in self._arrays:
            return torch.zeros_like(nodes, dtype=torch.int8)
        return self._arrays["types"].index_select(0, nodes)

    def span_rows(self, nodes: Tensor, edge_types: Tensor | None) -> Tensor:
        """The row in the shard's edge arrays of each pair of a node and an edge type.

        A node that the base lacks gets the last row, which is empty.
        """
        rows = rows_in(self._nodes, nodes)
        if (type_rows := self._arrays.get("type_rows")) is not None:
            rows = type_rows.index_select(0, rows.clamp_(max=type_rows.shape[0] - 1))
        if edge_types is not None:
            rows = torch.where(
                nodes < self.size,
                rows + self._arrays["first_rows"].index_select(0, edge_types),
                self._empty_row,
            )
        return rows.clamp_(max=self._empty_row)

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        """The drawn edges of each node's span of its edge type, among those that came by its `until`."""
        rows = self.span_rows(nodes, edge_types)
        sources = self._arrays["sources"]
        # A split `indptr` has two rows for each span, and the first is what training sees.
        indptr_rows = rows.long() * 2 if self.hides_nodes else rows
        page_in(self._degrees, rows)
        page_in(self._indptr, indptr_rows, 2)
        degrees = self._degrees.index_select(0, rows)
        edges: Tensor | slice
        if until is not None or self._removed:
            edges, totals, degrees = self._draw_visible(indptr_rows, draw, nodes, until, degrees)
        elif draw.fanout < 0 and _are_consecutive(indptr_rows):  # a slice needs no gather
            indptr = self._indptr[int(indptr_rows[0]) : int(indptr_rows[-1]) + 2]
            edges = slice(int(indptr[0]), int(indptr[-1]))
            totals = indptr.diff()
        else:
            edges, totals = draw_edges(self._indptr, sources, indptr_rows, draw, nodes)

        def drawn(values: Tensor) -> Tensor:
            if isinstance(edges, slice):
                return page_in_range(values, edges)
            page_in(values, edges)
            return values.index_select(0, edges)

        def drawn_if_stored(name: str) -> Tensor | None:
            return drawn(self._arrays[name]) if name in self._arrays else None

        totals = totals.int()
        return Neighbours(
            counts=draw.counts(totals),
            totals=totals,
            degrees=degrees,
            sources=drawn(sources).int(),
            weights=drawn_if_stored("weights"),
            features=drawn_if_stored("edge_features"),
            times=None if until is None else drawn_if_stored("times"),
        )

    def _draw_visible(
        self, rows: Tensor, draw: Draw, nodes: Tensor, until: Tensor | None, degrees: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw among the visible edges: those that came by `until`, and that no update removed.

        Returns the drawn edges' places, and each span's number of visible edges and their total weight.
        `degrees` has the total weight of each whole span, and may be overwritten.
        """
        sources = self._arrays["sources"]
        weights = self._arrays.get("weights")
        starts = self._indptr.index_select(0, rows)
        stops = self._indptr.index_select(0, rows + 1)
        if until is not None:  # a span is sorted by time, so the later edges are cut off its end
            stops = ends_until(self._arrays["times"], starts, stops, until)
            if weights is not None and len(weights):
                weight_so_far = self._arrays["weight_sums"].index_select(0, (stops - 1).clamp_(min=0))
                degrees = torch.where(stops > starts, weight_so_far, 0)
        packed = None
        if self._removed:
            packed = self._removed.packed(starts, stops)
            stops = packed.stops
        totals = stops - starts
        if weights is None:
            degrees = totals.float()
        if packed is None or not len(packed.shortened):
            return _draw_between(sources, starts, stops, draw, nodes), totals, degrees

        if weights is not None:
            degrees[packed.shortened] = packed.shortened_degrees(weights, totals)
        if draw.labor and draw.fanout > 0:  # LABOR hashes the sources, so it needs a copy of the visible ones
            visible = packed.true_places(spans(starts, totals), totals)
            indptr = offsets(totals).to(starts.dtype)
            edges = visible[_draw_between(sources[visible], indptr[:-1], indptr[1:], draw, nodes)]
        else:
            drawn = _draw_between(sources, starts, stops, draw, nodes)
            edges = packed.true_places(drawn, draw.counts(totals))
        return edges, totals, degrees

    def degrees(self, nodes: Tensor) -> Tensor:
        """Each node's weighted in-degree, in a plain graph."""
        if self._removed:
            return self.neighbours(nodes, COUNT, None).degrees
        rows = self.span_rows(nodes, None)
        page_in(self._degrees, rows)
        return self._degrees.index_select(0, rows)


class OpenTables(Generic[T]):
    """Opens each table once.

    Only the latest temporary table stays open, because a deleted file takes disk space while it is mapped.
    """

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
    """A `RowSource` for this machine's nodes: their features, and tables in the scratch folder."""

    def __init__(self, shard: Shard, scratch: Scratch) -> None:
        self.shard = shard
        self._scratch = scratch
        self._tables = OpenTables[Tensor]()

    def entry(self, key: str) -> str:
        """A table's name in the scratch folder. It names the nodes too, since machines may share a folder."""
        return f"{key}-{self.shard.nodes.key}"

    def path_of(self, table: NodeTable) -> Path:
        if not table.key:
            return self.shard.features.folder / table.name
        path_of = self._scratch.path_of_temporary if table.is_temporary else self._scratch.path_of_kept
        return path_of(self.entry(table.key)) / table.name

    def files_of(self, table: NodeTable) -> list[Path]:
        """The files that hold a table's rows. The features of changed nodes are in a second file."""
        files = [self.path_of(table)]
        if not table.key and self.shard.changed_features:
            files.append(self.shard.changed_features.folder / table.name)
        return files

    def values(self, table: NodeTable) -> Tensor:
        """A row for each of this machine's nodes."""
        return self._tables.get(table, self._mapped)

    def _mapped(self, table: NodeTable) -> Tensor:
        if table.key:
            return shared(read_at_random(mapped(self.path_of(table), table.dtype, (table.width,))))
        rows = self.shard.features.arrays[table.name]
        files = self.files_of(table)
        if len(files) == 1:
            return shared(rows)
        joined, _ = Region(files, rows.shape[1], 1, rows.dtype).lend(0)
        return joined

    def tables(self, table: NodeTable) -> list[NodeTable]:
        """The stored tables that `table` stands for. `FEATURES` is one table for each node type."""
        return feature_tables(self.shard.metagraph) if table == FEATURES else [table]

    def by_table(self, table: NodeTable, nodes: Tensor) -> dict[NodeTable, Tensor]:
        """The nodes, which may be any machine's, grouped by the stored table that has their rows."""
        if len(tables := self.tables(table)) == 1:
            return {table: nodes}
        type_arrays = [self.shard.edges.arrays["types"]]
        if changes := next(iter(self.shard.changed_edges.values()), None):  # all views have the same types
            type_arrays.append(changes.arrays["new_types"])
        types = shared(np.concatenate(type_arrays)).index_select(0, nodes)
        return {typed_table: nodes[types == typed_table.node_type] for typed_table in tables}

    def size(self, table: NodeTable) -> int:
        """The bytes of this machine's rows of a table."""
        return sum(self.values(typed_table).nbytes for typed_table in self.tables(table))

    def row_bytes(self, table: NodeTable) -> int:
        """The mean bytes of a row."""
        return max(1, self.size(table) // max(1, len(self.shard.nodes)))

    def write(self, table: NodeTable, nodes: Tensor, values: Tensor) -> None:
        """Write consecutive nodes' rows into a temporary table, whose file the machine's workers share."""
        with self._scratch.reporting():
            handle = os.open(self.path_of(table), os.O_WRONLY | os.O_CREAT, 0o644)
            with open(handle, "wb") as file:
                file.seek(4 * table.width * int(rows_in(self.shard.nodes, nodes[:1]).sum()))
                file.write(values.float().cpu().contiguous().numpy().data)

    def rows_of(self, table: NodeTable, nodes: Tensor) -> Tensor:
        """Each node's row in `values(table)`. Another machine's node gets a number that means nothing."""
        rows = rows_in(self.shard.nodes, nodes)
        changed = self.shard.changed_features
        places = changed.arrays["rows"] if changed else self.shard.features.arrays.get("type_rows")
        if table.key or places is None or not len(places):
            return rows
        return shared(places).index_select(0, rows.clamp_(0, len(places) - 1))

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        """The nodes' rows, as an index into the mapped table. Their pages are brought into memory."""
        rows = NodeRows(self.values(table), self.rows_of(table, nodes))
        page_in(rows.table, rows.index)
        return rows
