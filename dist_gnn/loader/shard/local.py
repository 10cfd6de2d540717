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

from dist_gnn.files.scratch import Scratch, mapped
from dist_gnn.kernels.paging import page_in, page_in_run, read_at_random
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw, draw_edges
from dist_gnn.kernels.segments import ends_until, offsets, owners, spans
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.region import Region
from dist_gnn.loader.shard.shard import Shard
from dist_gnn.loader.sources import FEATURES, Neighbours, NodeRows, NodeTable, feature_tables

T = TypeVar("T")

# Maps of shards are read-only, and nothing writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def shared(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def nodes_in(ranges: Ranges) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, dtype=torch.int32) for run in ranges])


def rows_in(ranges: Ranges, nodes: Tensor) -> Tensor:
    """The row of each of these nodes. A request's new nodes have the rows after the last run."""
    runs = list(ranges)
    rows = nodes - runs[0].start if runs[0].start else nodes.clone()
    for before, run in pairwise(runs):
        rows.sub_((nodes >= run.start).int(), alpha=run.start - before.stop)
    return rows


def _is_one_run(rows: Tensor) -> bool:
    return rows.is_cpu and len(rows) > 1 and bool((rows.diff() == 1).all())


class _Removed:
    """Edges that updates removed. They stay in the shard, and draws step over them."""

    def __init__(self, places: Tensor) -> None:
        self._places = places  # ascending
        self._kept_before = places - torch.arange(len(places), dtype=places.dtype, device=places.device)

    def before(self, places: Tensor) -> Tensor:
        return torch.searchsorted(self._places, places, out_int32=places.dtype == torch.int32)

    def stepped_over(self, edges: Tensor, counts: Tensor, before: Tensor, rows: Tensor) -> Tensor:
        """The true places of `edges`, which were drawn as if the spans at `rows` had closed their gaps."""
        entries = spans(offsets(counts)[rows], counts[rows])
        closed = (edges[entries] - before[rows].repeat_interleave(counts[rows], output_size=len(entries))).to(
            self._places.dtype
        )
        true = closed + torch.searchsorted(self._kept_before, closed, right=True)
        return edges.index_copy(0, entries, true.to(edges.dtype))


class LocalEdges:
    """The base's edges, without those that updates removed."""

    def __init__(self, shard: Shard, hides_nodes: bool, copies: Mapping[str, Tensor] | None = None) -> None:
        """`copies` are used instead of the shard's arrays."""
        self.size = shard.base_size
        self.hides_nodes = hides_nodes
        self.metagraph = shard.metagraph
        self._nodes = shard.edges.nodes
        self._arrays = copies or {
            name: shared(array) for name, array in shard.edges_for(hides_nodes).arrays.items()
        }
        self._indptr = self._arrays["halves" if hides_nodes else "indptr"]
        self._degrees = self._arrays["training_degrees" if hides_nodes else "degrees"]
        self.device = self._indptr.device
        self._empty_row = len(self._degrees) - 1
        self.largest_span = int(shard.edges_for(hides_nodes).arrays["largest_span"][0])
        changes = shard.changed_edges.get(hides_nodes)
        self._removed = None
        if changes and len(removed := changes.arrays["removed"]):
            self._removed = _Removed(shared(removed).to(self.device, self._indptr.dtype))

    def types(self, nodes: Tensor) -> Tensor:
        if "types" not in self._arrays:
            return torch.zeros_like(nodes, dtype=torch.int8)
        return self._arrays["types"].index_select(0, nodes)

    def span_rows(self, nodes: Tensor, edge_types: Tensor | None) -> Tensor:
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
        rows = self.span_rows(nodes, edge_types)
        sources = self._arrays["sources"]
        halves = rows.long() * 2 if self.hides_nodes else rows
        page_in(self._degrees, rows)
        page_in(self._indptr, halves, 2)
        degrees = self._degrees.index_select(0, rows)
        edges: Tensor | slice
        if until is not None or self._removed:
            edges, totals, degrees = self._some_of(halves, draw, nodes, until, degrees)
        elif draw.fanout < 0 and _is_one_run(halves):  # as in a pass over the graph: nothing is gathered
            indptr = self._indptr[int(halves[0]) : int(halves[-1]) + 2]
            edges = slice(int(indptr[0]), int(indptr[-1]))
            totals = indptr.diff()
        else:
            edges, totals = draw_edges(self._indptr, sources, halves, draw, nodes)

        def pick(values: Tensor) -> Tensor:
            if isinstance(edges, slice):
                return page_in_run(values, edges)
            page_in(values, edges)
            return values.index_select(0, edges)

        def of_edges(name: str) -> Tensor | None:
            return pick(self._arrays[name]) if name in self._arrays else None

        totals = totals.int()
        return Neighbours(
            counts=draw.counts(totals),
            totals=totals,
            degrees=degrees,
            sources=pick(sources).int(),
            weights=of_edges("weights"),
            features=of_edges("edge_features"),
            times=None if until is None else of_edges("times"),
        )

    def _draw(self, sources: Tensor, starts: Tensor, stops: Tensor, draw: Draw, nodes: Tensor) -> Tensor:
        if draw.fanout <= 0:
            return spans(starts, stops - starts) if draw.fanout else starts[:0]
        indptr = functional.pad(torch.stack([starts, stops], 1).view(-1), (0, 1))  # only even rows are read
        rows = torch.arange(0, 2 * len(starts), 2, device=self.device)
        return draw_edges(indptr, sources, rows, draw, nodes)[0]

    def _some_of(
        self, rows: Tensor, draw: Draw, nodes: Tensor, until: Tensor | None, degrees: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A draw that leaves out later and removed edges. Also returns each span's total and degree."""
        sources, weights = self._arrays["sources"], self._arrays.get("weights")
        starts, stops = self._indptr.index_select(0, rows), self._indptr.index_select(0, rows + 1)
        if until is not None:
            stops = ends_until(self._arrays["times"], starts, stops, until)
            if weights is not None and len(weights):
                sums = self._arrays["weight_sums"].index_select(0, (stops - 1).clamp_(min=0))
                degrees = torch.where(stops > starts, sums, 0)
        hit = starts[:0]
        if removed := self._removed:
            before = removed.before(starts)
            gaps = removed.before(stops) - before
            stops = stops - gaps
            hit = gaps.nonzero()[:, 0]
        totals = stops - starts
        degrees = totals.float() if weights is None else degrees
        if not removed or not len(hit):
            return self._draw(sources, starts, stops, draw, nodes), totals, degrees
        if weights is not None:  # subtracting the removed weights could cancel all digits
            sizes = totals[hit]
            kept = removed.stepped_over(
                spans(starts[hit], sizes), sizes, before[hit], torch.arange(len(hit), device=self.device)
            )
            sums = torch.zeros(len(hit), dtype=torch.float64, device=self.device)
            degrees[hit] = sums.index_add_(
                0, owners(offsets(sizes), len(kept)), weights[kept].double()
            ).float()
        if draw.labor and draw.fanout > 0:  # it reads the sources, so it needs the true ones
            kept = removed.stepped_over(spans(starts, totals), totals, before, hit)
            ends = offsets(totals).to(starts.dtype)
            return kept[self._draw(sources[kept], ends[:-1], ends[1:], draw, nodes)], totals, degrees
        edges = self._draw(sources, starts, stops, draw, nodes)
        return removed.stepped_over(edges, draw.counts(totals), before, hit), totals, degrees

    def degrees(self, nodes: Tensor) -> Tensor:
        if self._removed:
            return self.neighbours(nodes, COUNT, None).degrees
        rows = self.span_rows(nodes, None)
        page_in(self._degrees, rows)
        return self._degrees.index_select(0, rows)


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

    def files_of(self, table: NodeTable) -> list[Path]:
        """The features of changed nodes are in a second file."""
        changed = None if table.key else self.shard.changed_features
        return [self.path_of(table), *([changed.folder / table.name] if changed else [])]

    def values(self, table: NodeTable) -> Tensor:
        """A row for each of this machine's nodes."""
        return self._tables.get(table, self._mapped)

    def _mapped(self, table: NodeTable) -> Tensor:
        if not table.key:
            rows = self.shard.features.arrays[table.name]
            files = self.files_of(table)
            return shared(rows) if len(files) == 1 else Region(files, rows.shape[1], 1, rows.dtype).lend(0)[0]
        return shared(read_at_random(mapped(self.path_of(table), table.dtype, (table.width,))))

    def tables(self, table: NodeTable) -> list[NodeTable]:
        """The features of several types are several tables."""
        return feature_tables(self.shard.metagraph) if table == FEATURES else [table]

    def by_table(self, table: NodeTable, nodes: Tensor) -> dict[NodeTable, Tensor]:
        """Any of the graph's nodes, divided among `tables`."""
        if len(tables := self.tables(table)) == 1:
            return {table: nodes}
        new = [each.arrays["new_types"] for each in self.shard.changed_edges.values()][:1]
        types = shared(np.concatenate([self.shard.edges.arrays["types"], *new])).index_select(0, nodes)
        return {each: nodes[types == each.node_type] for each in tables}

    def size(self, table: NodeTable) -> int:
        """The bytes of this machine's rows of a table."""
        return sum(self.values(each).nbytes for each in self.tables(table))

    def row_bytes(self, table: NodeTable) -> int:
        """The mean bytes of a row."""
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
        changed = self.shard.changed_features
        places = changed.arrays["rows"] if changed else self.shard.features.arrays.get("type_rows")
        if table.key or places is None or not len(places):
            return rows
        return shared(places).index_select(0, rows.clamp_(0, len(places) - 1))

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        rows = NodeRows(self.values(table), self.rows_of(table, nodes))
        page_in(rows.table, rows.index)
        return rows
