"""Reading a stored graph."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dist_gnn.columns import NO_SPLIT, SPLITS
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.store.manifest import FORMAT, GRAPH_INDEX, MANIFEST, Checksum, Manifest, part_file

_SORTED_BY = {"nodes": "node", "edges": "dst"}


def split_codes(splits: pa.Array) -> np.ndarray:
    """A stored `split` column as TRAIN, VAL, TEST and NO_SPLIT."""
    return pc.index_in(splits, pa.array(SPLITS)).fill_null(NO_SPLIT).to_numpy().astype(np.int8)


def _row_groups(file: pq.ParquetFile, nodes: range) -> Iterator[int]:
    """Those that hold rows of these nodes."""
    for group in range(file.num_row_groups):
        span = file.metadata.row_group(group).column(0).statistics
        if span is not None and span.max >= nodes.start and span.min < nodes.stop:
            yield group


class StoredGraph:
    def __init__(self, location: Location) -> None:
        self.location = location
        if not location.is_folder() or not (location / MANIFEST).exists():
            raise UserError(
                f"There is no complete graph at {location}: it has no {MANIFEST}. "
                "Check the path, or build the graph with `dist-gnn partition`."
            )
        with self._decoding(MANIFEST):
            content = json.loads((location / MANIFEST).read())
            if content["format"] > FORMAT:
                raise UserError(f"{location} has the newer format {content['format']}. Upgrade dist-gnn.")
            self.manifest = Manifest.model_validate(content)
        found = location.entries(recursive=True)
        for name, checksum in self.manifest.files.items():
            if name not in found:
                raise self._damaged(name, "it is missing")
            if found[name].size != checksum.size:
                raise self._damaged(name, f"it has {found[name].size} bytes instead of {checksum.size}")

    def _damaged(self, name: str, why: object) -> UserError:
        return UserError(
            f"{self.location / name} is damaged: {why}. Restore it, or run `dist-gnn partition --overwrite`."
        )

    @contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise self._damaged(name, str(error).strip().splitlines()[0]) from error

    @contextmanager
    def parquet(self, name: str, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        with (self.location / name).open() as file, self._decoding(name):
            yield pq.ParquetFile(file, metadata=footer, page_checksum_verification=True)

    def _parts(self, nodes: range) -> list[int]:
        bounds = self.manifest.bounds
        return [p for p in range(len(bounds) - 1) if bounds[p] < nodes.stop and nodes.start < bounds[p + 1]]

    def edges_at_most(self, nodes: range) -> int:
        """A bound on these nodes' incoming edges, from the footers: within two row groups of their number."""
        total = 0
        for part in self._parts(nodes):
            with self.parquet(part_file(part, "edges")) as file:
                total += sum(file.metadata.row_group(group).num_rows for group in _row_groups(file, nodes))
        return total

    def verify(self, nodes: range) -> None:
        """Check the files that hold these nodes against their checksums."""
        for name in (part_file(part, table) for part in self._parts(nodes) for table in _SORTED_BY):
            with (self.location / name).open() as file, self._decoding(name):
                if Checksum.of(file) != self.manifest.files[name]:
                    raise self._damaged(name, "its checksum is wrong")

    def schema(self, table: str) -> pa.Schema:
        with self.parquet(part_file(0, table)) as file:
            return file.schema_arrow

    def scan(
        self, table: str, columns: Sequence[str], nodes: range | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of `nodes`, or their incoming `edges`, in order, a row group at a time."""
        nodes = range(self.manifest.nodes) if nodes is None else nodes
        order = _SORTED_BY[table]
        for part in self._parts(nodes):
            with self.parquet(part_file(part, table)) as file:
                for group in _row_groups(file, nodes):
                    rows = file.read_row_group(group, list(dict.fromkeys([order, *columns])))
                    first, last = np.searchsorted(rows[order].to_numpy(), [nodes.start, nodes.stop])
                    yield from rows.slice(first, last - first).combine_chunks().to_batches()

    def graphs(self) -> pa.RecordBatch:
        """Each graph's first `node`, number of `nodes`, `id`, `label` and `split`."""
        if GRAPH_INDEX not in self.manifest.files:
            raise UserError(
                f"{self.location} is a single graph. For a task on graphs, partition nodes that have a "
                "'graph' column, and give their labels with --graphs."
            )
        with self.parquet(GRAPH_INDEX) as file:
            return file.read().combine_chunks().to_batches()[0]
