"""Reading a stored graph."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dist_gnn.columns import NO_SPLIT, SPLITS
from dist_gnn.errors import Damaged, UserError
from dist_gnn.files import Location, reporting
from dist_gnn.store.manifest import (
    FORMAT,
    GRAPH_INDEX,
    MANIFEST,
    Checksum,
    Manifest,
    NodeType,
    Relation,
    part_file,
)
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.target import Target

_SORTED_BY = {"nodes": "node", "edges": "dst"}
_IN_FORMAT_1 = {"x_features": "features"}  # of edges


def split_codes(splits: pa.Array) -> np.ndarray:
    """A stored `split` column as TRAIN, VAL, TEST and NO_SPLIT."""
    if pa.types.is_dictionary(splits.type):
        return np.append(split_codes(splits.dictionary), np.int8(NO_SPLIT))[splits.indices.fill_null(-1)]
    return pc.index_in(splits, pa.array(SPLITS)).fill_null(NO_SPLIT).to_numpy().astype(np.int8)


def split_names(codes: np.ndarray) -> pa.Array:
    return pa.array(SPLITS).take(pa.array(codes, mask=codes < 0))


def _row_groups(file: pq.ParquetFile, nodes: range) -> Iterator[int]:
    """The row groups that hold rows of these nodes."""
    for group in range(file.num_row_groups):
        span = file.metadata.row_group(group).column(0).statistics
        if span is not None and span.max >= nodes.start and span.min < nodes.stop:
            yield group


class StoredGraph:
    """One content of a graph. If the graph is replaced, reading raises: it never mixes two."""

    is_blank = False  # whether it stands for --graph none

    def __init__(self, location: Location, scratch: Scratch | None = None) -> None:
        self.location = location
        self.scratch = scratch  # for files that are made from it; None is the default folder
        self.target = Target()
        if not location.is_folder() or not (location / MANIFEST).exists():
            raise UserError(
                f"There is no complete graph at {location}: it has no {MANIFEST}. "
                "Check the path, or build the graph with `dist-gnn partition`."
            )
        self._stamp = self._manifest_stamp()
        self.manifest = self._read_manifest()
        found = location.files()
        self._check_unreplaced()
        for name, checksum in self.manifest.paths.items():
            if name not in found:
                raise self._damaged(name, "it is missing")
            if found[name].size != checksum.size:
                raise self._damaged(name, f"it has {found[name].size} bytes instead of {checksum.size}")

    def using(self, scratch: Scratch) -> "StoredGraph":
        """The same graph, on the machine that has this scratch folder."""
        stored = copy(self)
        stored.scratch = scratch
        return stored

    def targeting(self, target: Target) -> "StoredGraph":
        stored = copy(self)
        stored.target = target
        return stored

    @property
    def target_type(self) -> NodeType:
        return self.manifest.node_types[self.target.node_type]

    @property
    def target_relation(self) -> Relation:
        return self.manifest.relations[self.target.relation]

    @property
    def target_edge_type(self) -> int:
        """The one that has the target relation's edges as they were given."""
        return self.manifest.metagraph.of_relation(self.target.relation)[0]

    def _read_manifest(self) -> Manifest:
        with self._decoding(MANIFEST):
            content = json.loads((self.location / MANIFEST).read())
            if content["format"] > FORMAT:
                raise UserError(
                    f"{self.location} has the newer format {content['format']}. Upgrade dist-gnn."
                )
            manifest = Manifest.model_validate(content)
        if len(manifest.versions) > 1:
            raise UserError(f"{self.location} has times or versions. Upgrade dist-gnn.")
        return manifest

    def _manifest_stamp(self) -> tuple[int, int] | None:
        info = (self.location / MANIFEST).info()
        return (info.size, info.mtime_ns) if info.is_file else None

    def _check_unreplaced(self) -> None:
        """A writer changes the manifest before any old file, so what was read before this check is ours."""
        stamp = self._manifest_stamp()
        if stamp == self._stamp:
            return
        if stamp is None or (manifest := self._read_manifest()).fingerprint != self.manifest.fingerprint:
            raise Damaged(f"The graph {self.location} was replaced or removed while in use. Start again.")
        self.manifest = manifest  # the same content, in another folder
        self._stamp = stamp

    def _damaged(self, name: str, why: object) -> Damaged:
        return Damaged(
            f"{self.location / name} is damaged: {why}. Restore it, or run `dist-gnn partition --overwrite`."
        )

    @contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise self._damaged(name, str(error).strip().splitlines()[0]) from error

    @contextmanager
    def _opened(self, name: str) -> Iterator[pa.NativeFile]:
        self._check_unreplaced()
        path = self.manifest.base.path(name)
        try:
            with (self.location / path).open() as file, self._decoding(path):
                self._check_unreplaced()
                yield file
        except UserError:
            self._check_unreplaced()  # which would be the better explanation
            raise
        if not self.location.is_local:  # only a local file keeps its content once it is open
            self._check_unreplaced()

    @contextmanager
    def parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        with self._opened(name) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)

    def _verify(self, name: str, file: BinaryIO) -> None:
        if Checksum.of(file) != self.manifest.files[name]:
            raise self._damaged(self.manifest.base.path(name), "its checksum is wrong")

    def copy(self, name: str, target: Path) -> None:
        with target.open("w+b") as written:
            with self._opened(name) as file:
                while piece := file.read(8 << 20):
                    with reporting("write", target):
                        written.write(piece)
            written.seek(0)
            self._verify(name, written)

    def _parts(self, nodes: range) -> list[int]:
        bounds = self.manifest.bounds
        return [p for p in range(len(bounds) - 1) if bounds[p] < nodes.stop and nodes.start < bounds[p + 1]]

    def _files(self, table: str, nodes: range) -> list[str]:
        """Those that hold these nodes' rows, of all types."""
        types = self.manifest.node_types if table == "nodes" else self.manifest.edge_types
        return [part_file(part, table, of) for part in self._parts(nodes) for of in range(len(types))]

    def edges_at_most(self, nodes: range) -> int:
        """A bound on these nodes' incoming edges, from the footers: within two row groups a file."""
        total = 0
        for name in self._files("edges", nodes):
            with self.parquet(name) as file:
                total += sum(file.metadata.row_group(group).num_rows for group in _row_groups(file, nodes))
        return total

    def verify(self, table: str, nodes: Iterable[range]) -> None:
        """Check the files that hold these nodes' rows of a table against their checksums."""
        for name in sorted({name for run in nodes for name in self._files(table, run)}):
            with self._opened(name) as file:
                self._verify(name, file)

    def schema(self, table: str, of: int = 0) -> pa.Schema:
        with self.parquet(part_file(0, table, of)) as file:
            return file.schema_arrow

    def scan(
        self, table: str, columns: Sequence[str], nodes: range | None = None, of: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """The rows of `nodes`, or their incoming `edges`, of one type, in order, a row group at a time."""
        nodes = range(self.manifest.nodes) if nodes is None else nodes
        order = _SORTED_BY[table]
        names = list(dict.fromkeys([order, *columns]))
        renamed = _IN_FORMAT_1 if table == "edges" and self.manifest.base.format == 1 else {}
        for part in self._parts(nodes):
            with self.parquet(part_file(part, table, of)) as file:
                for group in _row_groups(file, nodes):
                    rows = file.read_row_group(group, [renamed.get(name, name) for name in names])
                    first, last = np.searchsorted(rows[order].to_numpy(), [nodes.start, nodes.stop])
                    yield from rows.rename_columns(names)[first:last].combine_chunks().to_batches()

    def graphs(self) -> pa.RecordBatch:
        """Each graph's first `node`, number of `nodes`, `id`, `label` and `split`."""
        if GRAPH_INDEX not in self.manifest.files:
            raise UserError(
                f"{self.location} is a single graph. For a task on graphs, partition nodes that have a "
                "'graph' column, and give their labels with --graphs."
            )
        with self.parquet(GRAPH_INDEX) as file:
            return file.read().combine_chunks().to_batches()[0]
