"""Nodes that no table lists: the ids that links and edges name.

All of a type's ids go into buckets by their hash, and each bucket then drops its repeats.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.store.partition.reading.nodes import NodeChunk, TypeNodes, bare_rows, may_be_integers
from dist_gnn.store.partition.reading.sources import EdgeSource, NodeSource, in_terms_of
from dist_gnn.store.partition.shuffle import BucketFile, Shuffle, in_chunks, packed, write_buckets
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.row_checks import null_words_are_ids
from dist_gnn.tables.cells.values import are_null_keys, as_integers, as_keys, keys_like, link_keys
from dist_gnn.tables.rows import null_word_warning, unlisted_keys
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_ID_BYTES = 32
_SCHEMA = pa.schema({"bucket": pa.int64(), "id": pa.string(), "is_listed": pa.bool_()})


@dataclass(frozen=True)
class _Column:
    """A subtable of a column that names nodes."""

    key: str  # its table's key in the schema file
    table: Table
    name: str
    is_link: bool


@dataclass(frozen=True)
class _Bucketing:
    prefix: str
    buckets: int
    chunk_bytes: int

    @property
    def cuts(self) -> list[int]:
        return list(range(self.buckets + 1))

    def rows(self, keys: pa.Array, is_listed: bool) -> pa.RecordBatch:
        text = keys.cast(pa.string())
        # trimmed and parsed, because " 7", 7 and 7.0 must share a bucket
        trimmed = pc.utf8_trim_whitespace(text)
        alike = pc.coalesce(as_integers(trimmed).cast(pa.string()), trimmed)
        buckets = codes_of(alike)[:, 0] % np.uint64(self.buckets)
        return pa.record_batch([packed(buckets, 0), text, np.full(len(text), is_listed)], schema=_SCHEMA)


def _bucket_listed(spill: Spill, bucketing: _Bucketing, chunk: NodeChunk) -> BucketFile:
    rows = bucketing.rows(chunk.keys(spill)["id"], is_listed=True)
    return write_buckets(spill, f"{bucketing.prefix}-listed-{chunk.name}", rows, bucketing.cuts)


def _bucket_named(
    spill: Spill, bucketing: _Bucketing, skips_null_words: bool, item: tuple[int, _Column]
) -> tuple[list[BucketFile], bool, set[str]]:
    """Writes a column's ids into buckets.

    Returns the files, whether any id is text, and the null-like words, such as NA, found in a link column.
    """
    number, column = item
    has_text = False
    null_words = set[str]()

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal has_text
        for chunk in column.table.chunks([]):
            if column.is_link:
                _, chunk = chunk.exploded(column.name)
            with chunk.column(column.name) as values:
                keys = (link_keys(values) if column.is_link else as_keys(values, True)).unique().drop_null()
            is_null = are_null_keys(keys) & column.is_link
            has_text |= as_integers(keys.filter(~is_null)).null_count > 0
            null_words.update(keys.filter(is_null).to_pylist())
            yield bucketing.rows(keys.filter(~is_null) if skips_null_words else keys, is_listed=False)

    with in_terms_of(column.key):
        chunks = enumerate(in_chunks(batches(), bucketing.chunk_bytes))
        bucket_files = [
            write_buckets(spill, f"{bucketing.prefix}-{number}-{n}", rows, bucketing.cuts)
            for n, rows in chunks
        ]
    return bucket_files, has_text, null_words


def _unlisted(
    spill: Spill, shuffle: Shuffle, nodes: TypeNodes, size: int, bucket: int
) -> tuple[list[NodeChunk], int]:
    """Saves as new nodes those ids of a bucket that no table lists.

    Returns the nodes' chunks, and the number of bytes of text in their ids.
    """
    rows = shuffle.bucket(spill, bucket, _SCHEMA)
    keys = keys_like(rows["id"], nodes.key_type)
    is_listed = rows["is_listed"]
    text = unlisted_keys(keys.filter(pc.invert(is_listed)), keys.filter(is_listed)).cast(pa.string())
    step = max(1, size // nodes.row_bytes)
    chunks = [
        NodeChunk.saved(
            spill,
            f"{shuffle.name}-{bucket}-{start}",
            nodes.roles,
            bare_rows(nodes.roles, text[start : start + step]),
        )
        for start in range(0, len(text), step)
    ]
    return chunks, pc.sum(pc.binary_length(text)).as_py() or 0


def _naming_columns(node_type: int, sources: Sequence[EdgeSource]) -> Iterator[_Column]:
    """The columns of edges and links that name nodes of one type."""
    for source in sources:
        ends = list(zip(source.columns, source.types, strict=True))
        if source.is_link:
            del ends[0]  # the table's own ids
        for column, end_type in ends:
            if end_type == node_type:
                yield _Column(source.key, source.table, column, source.is_link)


def add_named_nodes(
    stages: Stages, node_type: int, source: NodeSource, listed_nodes: TypeNodes, edges: Sequence[EdgeSource]
) -> TypeNodes:
    """The nodes of a type's table, if it has one, plus the nodes that only edges or links name."""
    ends = list(_naming_columns(node_type, edges))
    total = _ID_BYTES * (len(listed_nodes) + sum(end.table.rows for end in ends))
    size = stages.chunk_bytes(total)
    bucketing = _Bucketing(f"named-{node_type}", 1 + total // size, size)
    subtables = [
        replace(end, table=table) for end in ends for table in end.table.subtables([], size // _ID_BYTES)
    ]
    bucket_files = list(stages.map(_bucket_listed, listed_nodes.chunks, bucketing))
    are_integers = pa.types.is_integer(listed_nodes.key_type)
    are_integers &= len(listed_nodes) > 0 or all(may_be_integers(end.table, end.name) for end in ends)
    has_table = source.table is not None
    null_words = set[str]()
    for files, has_text, words in stages.map(_bucket_named, list(enumerate(subtables)), bucketing, has_table):
        bucket_files += files
        are_integers &= not has_text
        null_words |= words
    if null_words and null_words_are_ids(has_table, are_integers):
        log.warning("%s", null_word_warning(null_words, source.name))
    nodes = replace(listed_nodes, key_type=pa.int64() if are_integers else pa.string())
    shuffle = Shuffle.from_files(stages.spill, bucketing.prefix, bucketing.cuts, bucket_files)
    chunks, sizes = zip(*stages.map(_unlisted, range(bucketing.buckets), shuffle, nodes, size), strict=True)
    added = [chunk for bucket_chunks in chunks for chunk in bucket_chunks]
    if added and len(listed_nodes):
        log.info("Added %s nodes that only edges name.", f"{sum(chunk.rows for chunk in added):,}")
    return replace(nodes, chunks=[*nodes.chunks, *added], text_bytes=nodes.text_bytes + sum(sizes))
