"""Writing nodes, edges and the key index in their final order, a bounded window at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from threading import Event

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from dist_gnn.columns import SPLITS
from dist_gnn.ingest.edges import Edges
from dist_gnn.ingest.nodes import Nodes, spooled
from dist_gnn.store.key_index import GROUP_ROWS, write_index
from dist_gnn.store.manifest import part_file
from dist_gnn.store.writer import GraphWriter
from dist_gnn.tables.labels import labels_like
from dist_gnn.tables.values import keys_like

_EDGE_GROUP_ROWS = 1 << 19
_NODE_GROUP_VALUES = 1 << 21
_NODE_GROUP_TEXT = 16 << 20  # bytes


@dataclass(frozen=True)
class Numbering:
    nodes: np.ndarray  # by rank
    bounds: list[int]  # part p holds the nodes from bounds[p] up to bounds[p + 1]

    @classmethod
    def of(cls, parts: np.ndarray, communities: np.ndarray) -> "Numbering":
        nodes = np.empty(len(parts), np.int32)
        nodes[np.lexsort((communities, parts))] = np.arange(len(parts), dtype=np.int32)
        return cls(nodes, [0, *np.cumsum(np.bincount(parts)).tolist()])


def split_names(codes: np.ndarray) -> pa.Array:
    return pa.array(SPLITS).take(pa.array(codes, mask=codes < 0))


def _until(stop: Event, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for batch in batches:
        if stop.is_set():
            raise CancelledError
        yield batch


def _regrouped(pieces: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Tables of exactly `rows` rows, and a last one. The files then do not depend on `--memory`."""
    held = None
    for piece in pieces:
        held = piece if held is None else pa.concat_tables([held, piece])
        while len(held) >= rows:
            yield held[:rows].combine_chunks()
            held = held[rows:]
    if held:
        yield held.combine_chunks()


def _write_parts(
    writer: GraphWriter,
    table: str,
    schema: pa.Schema,
    rows: Iterator[pa.Table],
    bounds: list[int],
    group: int,
    folder: Path,
) -> list[int]:
    """Cut a stream, sorted by its first column, into the parts' files. Returns their lengths."""
    pending = next(rows, None)

    def below(bound: int) -> Iterator[pa.Table]:
        nonlocal pending
        while pending is not None:
            cut = np.searchsorted(pending[0].to_numpy(), bound)
            yield pending[:cut]
            if cut < len(pending):
                pending = pending[cut:]
                return
            pending = next(rows, None)

    lengths = [0] * (len(bounds) - 1)
    for part, bound in enumerate(bounds[1:]):
        with writer.parquet(part_file(part, table), schema, folder) as file:
            for piece in _regrouped(below(bound), group):
                file.write_table(piece)
                lengths[part] += len(piece)
    return lengths


def write_nodes(
    writer: GraphWriter, nodes: Nodes, numbering: Numbering, folder: Path, memory: int, stop: Event
) -> None:
    """Wide rows sort badly in SQL. Each row's place is known, so we deal them into files that fit memory."""

    def final_rows() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in _until(stop, spooled(nodes.spool)):
            ranks = nodes.ranks[start : start + len(batch)]
            start += len(batch)
            columns = {
                "node": numbering.nodes[ranks].astype(np.int64),
                "id": keys_like(batch["id"], nodes.key_type),
                "label": labels_like(batch["label"], nodes.label_type),
                "split": split_names(nodes.splits[ranks]),
            }
            yield pa.record_batch(
                columns | {name: batch[name] for name in batch.schema.names if name not in columns}
            )

    schema = next(final_rows()).schema
    count = min(500, nodes.spool.stat().st_size // min(memory // 8, 1 << 30) + 1)  # each is an open file
    cuts = np.linspace(0, len(nodes), count + 1).astype(np.int64)
    paths = [folder / f"bucket-{bucket}.arrow" for bucket in range(count)]
    with ExitStack() as stack:
        buckets = [stack.enter_context(pa.ipc.new_stream(str(path), schema)) for path in paths]
        for batch in final_rows():
            batch = batch.take(np.argsort(batch["node"].to_numpy()))
            places = np.searchsorted(batch["node"].to_numpy(), cuts)
            for bucket, (first, last) in zip(buckets, pairwise(places), strict=True):
                bucket.write_batch(batch[first:last])
    nodes.spool.unlink()
    group = int(np.clip(_NODE_GROUP_VALUES // (1 + sum(f.width for f in nodes.roles.features)), 256, 1 << 17))
    group = min(group, max(256, _NODE_GROUP_TEXT // max(1, nodes.text_bytes)))

    def in_order() -> Iterator[pa.Table]:
        for path in paths:
            bucket = pa.concat_batches(list(spooled(path)))
            path.unlink()
            order = np.argsort(bucket["node"].to_numpy())
            for start in range(0, len(order), group):
                yield pa.table(bucket.take(order[start : start + group]))
            del bucket

    _write_parts(writer, "nodes", schema, _until(stop, in_order()), numbering.bounds, group, folder)


def write_edges(
    writer: GraphWriter, database: DuckDBPyConnection, edges: Edges, numbering: Numbering, folder: Path
) -> tuple[list[int], int]:
    """Returns the parts' numbers of edges, and how many edges join two parts."""
    attributes = edges.attributes
    merged = (
        database.cursor()
        .sql(f"SELECT {', '.join(['a', 'b', *attributes])} FROM edges")
        .to_arrow_reader(1 << 18)
    )
    packed = pa.schema([("ends", pa.int64()), *(merged.schema.field(name) for name in attributes)])
    part_of = np.repeat(np.arange(len(numbering.bounds) - 1, dtype=np.int32), np.diff(numbering.bounds))
    cut = 0

    def directed_rows() -> Iterator[pa.RecordBatch]:
        nonlocal cut
        for batch in merged:
            a, b = (numbering.nodes.take(batch[end].to_numpy()) for end in "ab")
            crossing = int(np.count_nonzero(part_of.take(a) != part_of.take(b)))
            for source, destination in [(a, b)] if edges.directed else [(a, b), (b, a)]:
                cut += crossing
                yield pa.record_batch(
                    [destination.astype(np.int64) << 32 | source, *batch.columns[2:]], schema=packed
                )

    types = {
        "weight": pa.float32(),
        "label": edges.label_type,
        "split": pa.string(),
        "features": pa.list_(pa.float32()),
    }
    schema = pa.schema({"dst": pa.int64(), "src": pa.int64()} | {name: types[name] for name in attributes})

    def in_order() -> Iterator[pa.Table]:
        for batch in database.sql("FROM directed_rows ORDER BY ends").to_arrow_reader(_EDGE_GROUP_ROWS):
            ends = batch["ends"].to_numpy()
            columns = {"dst": ends >> 32, "src": ends & 0xFFFFFFFF} | {
                name: batch[name] for name in attributes
            }
            if "label" in columns:
                columns["label"] = labels_like(batch["label"], edges.label_type)
            if "split" in columns:
                columns["split"] = split_names(batch["split"].to_numpy())
            yield pa.table(columns, schema=schema)

    database.register("directed_rows", pa.RecordBatchReader.from_batches(packed, directed_rows()))
    lengths = _write_parts(writer, "edges", schema, in_order(), numbering.bounds, _EDGE_GROUP_ROWS, folder)
    return lengths, cut


def write_keys(
    writer: GraphWriter, database: DuckDBPyConnection, nodes: Nodes, numbering: Numbering, folder: Path
) -> None:
    batches = database.sql("SELECT key, rank FROM keys ORDER BY rank").to_arrow_reader(GROUP_ROWS)
    tables = (
        pa.table({"id": batch["key"], "node": numbering.nodes[batch["rank"].to_numpy()].astype(np.int64)})
        for batch in batches
    )
    write_index(writer, _regrouped(tables, GROUP_ROWS), nodes.key_type, folder)
