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
from dist_gnn.store.partition.reading.nodes import NodePiece, TypeNodes, bare_rows, may_be_integers
from dist_gnn.store.partition.reading.sources import EdgeSource, in_terms_of
from dist_gnn.store.partition.shuffle import BucketFile, Shuffle, in_pieces, packed, write_buckets
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.tables.cells.values import are_null_keys, as_integers, as_keys, keys_like, link_keys
from dist_gnn.tables.rows import null_word_warning, unlisted_keys
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_ID_BYTES = 32
_SCHEMA = pa.schema({"bucket": pa.int64(), "id": pa.string(), "is_listed": pa.bool_()})


@dataclass(frozen=True)
class _Column:
    """A portion of a column that names nodes."""

    key: str  # of its table in the schema
    table: Table
    name: str
    is_link: bool


@dataclass(frozen=True)
class _Bucketing:
    prefix: str
    buckets: int
    piece_bytes: int

    @property
    def cuts(self) -> list[int]:
        return list(range(self.buckets + 1))

    def rows(self, keys: pa.Array, is_listed: bool) -> pa.RecordBatch:
        text = keys.cast(pa.string())
        trimmed = pc.utf8_trim_whitespace(text)  # " 7", 7 and 7.0 must share a bucket
        alike = pc.coalesce(as_integers(trimmed).cast(pa.string()), trimmed)
        buckets = codes_of(alike)[:, 0] % np.uint64(self.buckets)
        return pa.record_batch([packed(buckets, 0), text, np.full(len(text), is_listed)], schema=_SCHEMA)


def _bucket_listed(spill: Spill, bucketing: _Bucketing, piece: NodePiece) -> BucketFile:
    rows = bucketing.rows(piece.keys(spill)["id"], is_listed=True)
    return write_buckets(spill, f"{bucketing.prefix}-listed-{piece.name}", rows, bucketing.cuts)


def _bucket_named(
    spill: Spill, bucketing: _Bucketing, skips_gaps: bool, item: tuple[int, _Column]
) -> tuple[list[BucketFile], bool, set[str]]:
    """Buckets a column's ids. Returns the files, whether any id is text, and a link's words such as NA."""
    number, column = item
    has_text = False
    gap_words = set[str]()

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal has_text
        for chunk in column.table.chunks([]):
            chunk = chunk.exploded(column.name)[1] if column.is_link else chunk
            with chunk.column(column.name) as values:
                keys = (link_keys(values) if column.is_link else as_keys(values, True)).unique().drop_null()
            is_gap = are_null_keys(keys) & column.is_link
            has_text |= as_integers(keys.filter(~is_gap)).null_count > 0
            gap_words.update(keys.filter(is_gap).to_pylist())
            yield bucketing.rows(keys.filter(~is_gap) if skips_gaps else keys, is_listed=False)

    with in_terms_of(column.key):
        pieces = enumerate(in_pieces(batches(), bucketing.piece_bytes))
        bucket_files = [
            write_buckets(spill, f"{bucketing.prefix}-{number}-{n}", rows, bucketing.cuts)
            for n, rows in pieces
        ]
    return bucket_files, has_text, gap_words


def _unlisted(
    spill: Spill, shuffle: Shuffle, nodes: TypeNodes, size: int, bucket: int
) -> tuple[list[NodePiece], int]:
    rows = shuffle.bucket(spill, bucket, _SCHEMA)
    keys = keys_like(rows["id"], nodes.key_type)
    is_listed = rows["is_listed"]
    text = unlisted_keys(keys.filter(pc.invert(is_listed)), keys.filter(is_listed)).cast(pa.string())
    step = max(1, size // nodes.row_bytes)
    pieces = [
        NodePiece.saved(
            spill,
            f"{shuffle.name}-{bucket}-{start}",
            nodes.roles,
            bare_rows(nodes.roles, text[start : start + step]),
        )
        for start in range(0, len(text), step)
    ]
    return pieces, pc.sum(pc.binary_length(text)).as_py() or 0


def add_named_nodes(
    stages: Stages, node_type: int, name: str, listed_nodes: TypeNodes, sources: Sequence[EdgeSource]
) -> TypeNodes:
    """The nodes of a type's table, if it has one, and all others that an edge names."""
    ends = [
        _Column(source.key, source.table, column, source.is_link)
        for source in sources
        for column, its_type in list(zip(source.columns, source.types, strict=True))[source.is_link :]
        if its_type == node_type
    ]
    total = _ID_BYTES * (len(listed_nodes) + sum(end.table.rows for end in ends))
    size = stages.piece_bytes(total)
    bucketing = _Bucketing(f"named-{node_type}", 1 + total // size, size)
    portions = [
        replace(end, table=table) for end in ends for table in end.table.portions([], size // _ID_BYTES)
    ]
    bucket_files = list(stages.map(_bucket_listed, listed_nodes.pieces, bucketing))
    are_integers = pa.types.is_integer(listed_nodes.key_type)
    are_integers &= len(listed_nodes) > 0 or all(may_be_integers(end.table, end.name) for end in ends)
    gap_words = set[str]()
    for its_bucket_files, has_text, words in stages.map(
        _bucket_named, list(enumerate(portions)), bucketing, len(listed_nodes) > 0
    ):
        bucket_files += its_bucket_files
        are_integers &= not has_text
        gap_words |= words
    if gap_words and not are_integers and not len(listed_nodes):
        log.warning("%s", null_word_warning(gap_words, name))
    nodes = replace(listed_nodes, key_type=pa.int64() if are_integers else pa.string())
    shuffle = Shuffle.from_pieces(stages.spill, bucketing.prefix, bucketing.cuts, bucket_files)
    pieces, sizes = zip(*stages.map(_unlisted, range(bucketing.buckets), shuffle, nodes, size), strict=True)
    added = [piece for own in pieces for piece in own]
    if added and len(listed_nodes):
        log.info("Added %s nodes that only edges name.", f"{sum(piece.rows for piece in added):,}")
    return replace(nodes, pieces=[*nodes.pieces, *added], text_bytes=nodes.text_bytes + sum(sizes))
