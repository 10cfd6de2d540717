"""The files of one version of a stored graph, checked as they are read."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import Damaged, UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.snapshot import Snapshot, read_whole
from dist_gnn.pool import Threads
from dist_gnn.store.manifest import (
    FORMAT,
    MANIFEST,
    UNFINISHED,
    Checksum,
    Manifest,
    Version,
    change_file,
    part_file,
)
from dist_gnn.store.old_formats import current_manifest, current_schema, names_in_base
from dist_gnn.tables.schema.definition import FOREVER, NO_TIME

T = TypeVar("T")

SORTED_BY = {"nodes": "node", "history": "node", "edges": "dst"}
_VERSION = re.compile(r"/?@(\d+)/?(?=\?|$)")
_UNCHANGED_LINK = {"time": NO_TIME, "until": FOREVER}


def _with_link_times(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    """These columns of a file's rows. A file of links that never changed lacks their times."""
    for name in columns:
        if name in _UNCHANGED_LINK and name not in rows.column_names:
            rows = rows.append_column(name, pa.array(np.full(len(rows), _UNCHANGED_LINK[name])))
    return rows.select(columns)


def split_version(location: Location) -> tuple[Location, int | None]:
    """GRAPH@N is version N of GRAPH, unless a path of that name exists."""
    match = _VERSION.search(location.uri)
    if match is None or location.exists():
        return location, None
    return Location(location.uri[: match.start()] + location.uri[match.end() :]), int(match[1])


def row_groups(file: pq.ParquetFile, nodes: range, near: np.ndarray | None = None) -> Iterator[int]:
    """The row groups that hold rows of these nodes, and that may hold one of the sorted nodes `near`."""
    for group in range(file.num_row_groups):
        bounds = file.metadata.row_group(group).column(0).statistics
        is_wanted = bounds is not None and bounds.max >= nodes.start and bounds.min < nodes.stop
        if is_wanted and (near is None or np.ptp(near.searchsorted([bounds.min, bounds.max + 1]))):
            yield group


class _Memo:
    """A cache of values derived from the files. Another process gets an empty cache."""

    def __init__(self) -> None:
        self.values = dict[object, Any]()
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memo, ()


class GraphFiles:
    """The files of one version. If the graph is replaced or compacted meanwhile, reading them raises."""

    def __init__(self, location: Location, version: int | None = None) -> None:
        """A version in the location, as in GRAPH@3, overrides `version`. The default is the latest."""
        self.location, named = split_version(location)
        self._memo = _Memo()
        read_whole(self.location / MANIFEST, partial(self._open, version if named is None else named))

    def _open(self, version: int | None, snapshot: Snapshot) -> None:
        if snapshot.content is None or snapshot.content.startswith(UNFINISHED):
            raise UserError(
                f"There is no complete graph at {self.location}: it has no finished {MANIFEST}. "
                "Check the path, or build the graph with `dist-gnn partition`."
            )
        self.snapshot = snapshot
        self.manifest = self._parsed(snapshot.content)
        if version is not None:
            self.manifest = self.manifest_at(version)
        present = self.location.files()
        for name, checksum in self.manifest.paths.items():
            if name not in present:
                raise self._damaged(name, "it is missing")
            if present[name].size != checksum.size:
                raise self._damaged(name, f"it has {present[name].size} bytes instead of {checksum.size}")

    def manifest_at(self, version: int) -> Manifest:
        """The manifest as it was at that version. Refuses a version that is erased or does not exist yet."""
        if manifest := self.manifest.at(version):
            return manifest
        first = self.manifest.base.number
        fate = "was erased by --compact" if 1 <= version < first else "does not exist"
        raise UserError(
            f"{self.location}@{version} {fate}. "
            f"The graph has versions {first} to {self.manifest.latest.number}."
        )

    def remembered(self, key: object, make: Callable[[], T]) -> T:
        """The result of `make`, which is called once for this object and its copies."""
        with self._memo.lock:
            if key not in self._memo.values:
                self._memo.values[key] = make()
            return self._memo.values[key]

    def at_version(self, version: int) -> Self:
        """The graph as it was at that version."""
        if version == self.manifest.latest.number:
            return self
        earlier = copy(self)
        earlier.manifest, earlier._memo = self.remembered(
            ("at", version), lambda: (self.manifest_at(version), _Memo())
        )
        return earlier

    @property
    def base(self) -> Self:
        """The graph without its updates."""
        return self.at_version(self.manifest.base.number)

    def _read_column(self, path: str, column: str) -> np.ndarray:
        """One column of a file, read before the manifest is known."""
        if not (self.location / path).exists():
            raise self._damaged(path, "it is missing")
        with self._decoding(path):
            file = pq.ParquetFile(pa.py_buffer((self.location / path).read()))
            return file.read([column])[column].to_numpy()

    def _parsed(self, manifest: bytes) -> Manifest:
        with self._decoding(MANIFEST):
            content = json.loads(manifest)
            if content["format"] > FORMAT:
                raise UserError(
                    f"{self.location} has the newer format {content['format']}. Upgrade dist-gnn."
                )
            if needs := content.get("needs"):
                raise UserError(
                    f"{self.location} has {listed(needs)}, which a later release added. Upgrade dist-gnn."
                )
            return current_manifest(content, self._read_column)

    def _follow_manifest(self) -> None:
        """After a failed read, raise if the graph was replaced or compacted.

        If the new commit has the same content, switch to its manifest, so that the read can be tried again.
        """
        content = self.snapshot.pointer.read_if_there()
        number = self.manifest.latest.number
        now = self._parsed(content) if content else None
        if now and now.base.number > number:
            raise Damaged(f"{self.location}@{number} was erased by --compact while in use. Start again.")
        if not now or not (manifest := now.at(number)) or manifest.fingerprint != self.manifest.fingerprint:
            raise Damaged(f"The graph {self.location} was replaced or removed while in use. Start again.")
        self.manifest = manifest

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
    def _opened(self, name: str, version: Version | None = None) -> Iterator[pa.NativeFile]:
        number = (version or self.manifest.base).number

        def path() -> str:
            return self.manifest.versions[number - self.manifest.base.number].path(name)

        try:
            file = (self.location / path()).open()
        except UserError:
            self._follow_manifest()
            file = (self.location / path()).open()
        try:
            with file, self._decoding(path()):
                yield file
        except UserError:
            self._follow_manifest()  # if the graph was replaced, report that instead of damage
            raise

    @contextmanager
    def parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        """A file of the base."""
        with self._opened(name) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)

    def _verify(self, name: str, file: BinaryIO, version: Version) -> None:
        if Checksum.from_file(file) != version.files[name]:
            raise self._damaged(version.path(name), "its checksum is wrong")

    def verify_file(self, name: str) -> None:
        with self._opened(name) as file:
            self._verify(name, file, self.manifest.base)

    def _base_schema(self, table: str, type_index: int) -> pa.Schema:
        def read() -> pa.Schema:
            with self.parquet(part_file(0, table, type_index)) as file:
                return current_schema(self.manifest, table, file.schema_arrow)

        return self.remembered(("base schema", table, type_index), read)

    def base_has(self, column: str, edge_type: int) -> bool:
        """Whether the base's files of this edge type store the column."""
        return column in self._base_schema("edges", edge_type).names

    def schema(self, table: str, type_index: int = 0) -> pa.Schema:
        """The columns of a node type's `nodes` or `history`, or of an edge type's `edges`."""
        if table == "history":
            features = [field for field in self.schema("nodes", type_index) if field.name.startswith("x_")]
            return pa.schema([("node", pa.int64()), ("known_from", pa.float64()), *features])

        def read() -> pa.Schema:
            manifest, schema = self.manifest, self._base_schema(table, type_index)
            if table == "nodes":  # an update decides the kind of ids, if the base has no node of this type
                return schema.set(1, pa.field("id", manifest.node_types[type_index].arrow_key_type))
            if manifest.time and manifest.relations[manifest.edge_types[type_index].relation].is_link:
                missing = [(name, pa.float64()) for name in _UNCHANGED_LINK if name not in schema.names]
                return pa.schema([*schema, *missing])
            return schema

        return self.remembered(("schema", table, type_index), read)

    def base_rows(
        self,
        table: str,
        columns: Sequence[str],
        type_index: int,
        part: int,
        nodes: range,
        near: np.ndarray | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """Some of a part's rows as `partition` wrote them, in order, a row group at a time."""
        order = SORTED_BY[table]
        names = names_in_base(self.manifest, table, columns)
        with self.parquet(part_file(part, table, type_index)) as file:
            for group in row_groups(file, nodes, near):
                rows = _with_link_times(file.read_row_group(group, names), names)
                first, last = np.searchsorted(rows[order].to_numpy(), [nodes.start, nodes.stop])
                yield from rows.rename_columns(list(columns))[first:last].combine_chunks().to_batches()

    def _change_file(self, name: str, version: Version) -> pa.Buffer:
        with self._opened(name, version) as file:
            content = file.read_buffer()
            self._verify(name, pa.BufferReader(content), version)
            return content

    def changed_rows(
        self,
        table: str,
        schema: pa.Schema,
        type_index: int,
        after: int = 0,
        chosen: Callable[[pa.RecordBatch], np.ndarray] | None = None,
    ) -> pa.RecordBatch:
        """The rows that updates wrote, oldest first. Only files of versions later than `after` are read."""
        name = change_file(table, type_index)
        files = [
            (version, self.remembered((name, version.number), partial(self._change_file, name, version)))
            for version in self.manifest.layers
            if version.number > after and name in version.files
        ]

        def decoded(file: tuple[Version, pa.Buffer]) -> list[pa.RecordBatch]:
            version, content = file
            columns = [column for column in schema.names if column != "version" or version.merged]
            rows = pq.ParquetFile(content).read(columns, use_threads=False)
            if "version" in schema.names and not version.merged:
                rows = rows.append_column("version", pa.array(np.full(len(rows), version.number, np.int32)))
            chunks = _with_link_times(rows, schema.names).cast(schema).to_batches()
            return [chunk.take(np.flatnonzero(chosen(chunk))) for chunk in chunks] if chosen else chunks

        by_file = Threads(pa.cpu_count()).map(decoded, files) if len(files) > 2 else map(decoded, files)
        return pa.concat_batches([pa.RecordBatch.from_pylist([], schema), *chain.from_iterable(by_file)])
