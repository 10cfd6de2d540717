"""Reading a stored graph. Updates are merged in here, so higher packages need not know about them."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.store.changes import current_edges, current_nodes, new_nodes, removed_nodes
from dist_gnn.store.graph_files import SORTED_BY, GraphFiles, row_groups
from dist_gnn.store.manifest import GRAPH_INDEX, part_file
from dist_gnn.tables.schema.definition import NO_SPLIT, SPLITS


def split_codes(splits: pa.Array) -> np.ndarray:
    """A stored `split` column as TRAIN, VAL, TEST and NO_SPLIT."""
    if pa.types.is_dictionary(splits.type):
        return np.append(split_codes(splits.dictionary), np.int8(NO_SPLIT))[splits.indices.fill_null(-1)]
    return pc.index_in(splits, pa.array(SPLITS)).fill_null(NO_SPLIT).to_numpy().astype(np.int8)


def split_names(codes: np.ndarray) -> pa.Array:
    """Codes such as TRAIN as a `split` column to store."""
    return pa.array(SPLITS).take(pa.array(codes, mask=codes < 0))


def whole_rows(chunks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """These chunks of edges, cut anew so that all edges into a node are in one chunk."""
    tail = None
    for chunk in chunks:
        chunk = chunk if tail is None else pa.concat_batches([tail, chunk])
        destinations = chunk["dst"].to_numpy()
        cut = np.searchsorted(destinations, destinations[-1])
        tail = chunk.slice(cut)
        if cut:
            yield chunk.slice(0, cut)
    if tail is not None:
        yield tail


class StoredGraph(GraphFiles):
    is_blank = False  # whether it stands for --graph none

    def __init__(
        self, location: Location, scratch: Scratch | None = None, version: int | None = None
    ) -> None:
        super().__init__(location, version)
        self.scratch = scratch  # for files derived from the graph; None is the default folder

    def using(self, scratch: Scratch | None) -> Self:
        """The same graph, on the machine that has this scratch folder."""
        stored = copy(self)
        stored.scratch = scratch
        return stored

    def _by_part(self, nodes: range) -> dict[int, range]:
        """These nodes, divided by part. Parts that hold none of them are left out."""
        shares = (
            range(max(part.start, nodes.start), min(part.stop, nodes.stop)) for part in self.manifest.parts
        )
        return {number: share for number, share in enumerate(shares) if share}

    def _files(self, table: str, nodes: range) -> list[str]:
        """The base's files that hold these nodes' rows, of all types."""
        types = self.manifest.node_types if table == "nodes" else self.manifest.edge_types
        return [
            part_file(part, table, type_index)
            for part in self._by_part(nodes)
            for type_index in range(len(types))
        ]

    def edges_at_most(self, nodes: range) -> int:
        """An upper bound on the number of these nodes' incoming edges in the base.

        It is too high by at most two row groups for each file.
        """
        total = 0
        for name in self._files("edges", nodes):
            with self.parquet(name) as file:
                total += sum(file.metadata.row_group(group).num_rows for group in row_groups(file, nodes))
        return total

    def verify(self, table: str, nodes: Iterable[range]) -> None:
        """Check the files that hold these nodes' rows of a table against their checksums."""
        for name in sorted({name for node_range in nodes for name in self._files(table, node_range)}):
            self.verify_file(name)

    def scan(
        self,
        table: str,
        columns: Sequence[str],
        nodes: range | None = None,
        type_index: int = 0,
        near: np.ndarray | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """One type's rows for a range of nodes, in order, a row group at a time.

        The `table` "nodes" gives each node's first row, without revisions, and "edges" gives the nodes'
        incoming edges. If the sorted nodes `near` are given, row groups that hold none of them may be left
        out.
        """
        manifest = self.manifest
        nodes = range(manifest.size) if nodes is None else nodes
        names = [SORTED_BY[table], *columns]
        if table == "edges" and manifest.is_updated:
            names.append("src")  # changed edges are matched by both ends
        names = list(dict.fromkeys(names))
        rows = (
            chunk
            for part, share in self._by_part(nodes).items()
            for chunk in self.base_rows(table, names, type_index, part, share, near)
        )
        if not manifest.is_updated:
            return rows
        if table == "edges":
            return current_edges(self, names, type_index, nodes, rows)
        return chain(current_nodes(self, type_index, rows), new_nodes(self, names, type_index, nodes))

    def versioned(self, key: str) -> str:
        """A key for the scratch folder, whose entry replaces those of this graph's other versions."""
        return f"{key}@{self.manifest.fingerprint}"

    def are_alive(self) -> np.ndarray:
        """A mask over all node numbers, which is False for the removed nodes."""
        mask = np.ones(self.manifest.size, bool)
        mask[removed_nodes(self)] = False
        return mask

    def dense_numbers(self) -> np.ndarray:
        """Each node's number if the removed nodes are not counted. A removed node's entry means nothing."""
        return (self.are_alive().cumsum() - 1).clip(min=0).astype(np.int32)

    def graphs(self) -> pa.RecordBatch:
        """Each graph's first `node`, number of `nodes`, `id`, `label` and `split`."""
        if GRAPH_INDEX not in self.manifest.base.files:
            raise UserError(
                f"{self.location} is a single graph. For a task on graphs, partition nodes that have a "
                "'graph' column, and give their labels with --graphs."
            )
        with self.parquet(GRAPH_INDEX) as file:
            return file.read().combine_chunks().to_batches()[0]


AnyGraph = TypeVar("AnyGraph", bound=StoredGraph)
