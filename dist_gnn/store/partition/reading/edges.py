"""Reading each relation's table: finding each end's position, and writing each edge to both ends' buckets.

Each edge thus becomes two entries. An entry's `ends` pack a position, a neighbour's position and one bit. The
bit marks a mirror: a directed edge, listed under its source. Mirrors help to choose the parts, and are stored
only if the relation goes both ways.
"""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.partition.reading.codes import PositionIndex
from dist_gnn.store.partition.reading.nodes import TypeNodes, feature_bytes
from dist_gnn.store.partition.reading.revisions import link_times
from dist_gnn.store.partition.reading.sources import EdgeSource, in_terms_of
from dist_gnn.store.partition.shuffle import BucketFile, Shuffle, in_chunks, packed, write_buckets
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import ArrowType, Stages
from dist_gnn.store.repeats import entry_schema
from dist_gnn.store.row_checks import check_ends
from dist_gnn.tables.cells.labels import LabelReader
from dist_gnn.tables.cells.values import as_text
from dist_gnn.tables.rows import convert, used_columns
from dist_gnn.tables.schema.definition import Roles
from dist_gnn.tables.source import Chunk, Table

log = logging.getLogger("dist_gnn")

_FEW_UNKNOWN_IDS = 10  # up to this many unknown ids are taken for typos, and not for another node type
_COUNTED_IDS = 10_000
_TEXT_BYTES = 200


@dataclass(frozen=True)
class Joined:
    """One relation's entries in their buckets, and the counts of its table's rows."""

    table_name: str
    entries: Shuffle
    label_type: ArrowType
    rows: int
    self_loops: int
    unknown: int  # the number of rows with an unknown id


def entry_bytes(roles: Roles) -> int:
    """Estimates an entry's bytes in memory, including its text and the index that sorts its columns."""
    texts = sum(feature.kind == "text" for feature in roles.features)
    return 8 + 12 * (len(entry_schema(roles)) - 1) + feature_bytes(roles) + _TEXT_BYTES * texts


@dataclass
class _Summary:
    """The files, counts and unknown ids from some subtables of an edge table."""

    labels: LabelReader | None
    bucket_files: list[BucketFile] = field(default_factory=list)
    rows: int = 0
    self_loops: int = 0
    unknown: int = 0
    # for src and for dst
    unknown_ids: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    first_unknown: str = ""

    def note_unknown(self, chunk: Chunk, keys: list[pa.Array], are_unknown: list[np.ndarray]) -> None:
        self.first_unknown = self.first_unknown or chunk.describe(int(np.argmax(np.logical_or(*are_unknown))))
        for ids, column, is_unknown in zip(self.unknown_ids, keys, are_unknown, strict=True):
            if len(ids) <= _COUNTED_IDS:
                ids.update(
                    column.filter(is_unknown).unique()[: _COUNTED_IDS + 1].cast(pa.string()).to_pylist()
                )

    def absorb(self, later: "_Summary") -> None:
        if self.labels and later.labels:
            self.labels.absorb(later.labels)
        self.bucket_files += later.bucket_files
        self.rows += later.rows
        self.self_loops += later.self_loops
        self.unknown += later.unknown
        self.first_unknown = self.first_unknown or later.first_unknown
        for ours, theirs in zip(self.unknown_ids, later.unknown_ids, strict=True):
            if len(ours) <= _COUNTED_IDS:
                ours.update(theirs)


@dataclass(frozen=True)
class _Join:
    name: str  # the prefix of its files' names
    roles: Roles
    positions: list[PositionIndex]  # for src and for dst
    key_types: list[pa.DataType]
    labels: LabelReader | None
    directed: bool
    is_link: bool
    drop_unknown: bool
    cuts: list[int]
    chunk_bytes: int


def _entries(spill: Spill, join: _Join, table: Table, seen: _Summary) -> Iterator[pa.RecordBatch]:
    """Two entries for each of the table's edges, one under each end. `seen` counts the rows."""
    schema = entry_schema(join.roles)
    ends = ("src", "link" if join.is_link else "dst")
    names = {ends[1] if role == "dst" else role: name for role, name in join.roles.names.items()}
    roles = replace(join.roles, names=names)
    for chunk in table.chunks(used_columns(table, roles)):
        if join.is_link:
            _, chunk = chunk.exploded(roles.names["link"])
        columns = convert(chunk, roles, seen.labels.read if seen.labels else as_text, join.drop_unknown)
        keys = [columns.pop(end) for end in ends]
        src, dst = map(PositionIndex.named, join.positions, keys, join.key_types)
        is_kept, is_null, self_loops, unknown = check_ends(src, dst, keys[1] if join.is_link else None)
        seen.rows += len(chunk) - int(np.count_nonzero(is_null))
        seen.unknown += unknown
        seen.self_loops += self_loops
        if unknown and not join.drop_unknown:
            seen.note_unknown(chunk, keys, [src < 0, (dst < 0) & ~is_null])
        if roles.has_history:
            columns |= link_times(spill, src, columns["time"].to_numpy())
        if not seen.first_unknown:
            kept = {name: column.filter(is_kept) for name, column in columns.items()}
            src = src[is_kept].view(np.uint32)
            dst = dst[is_kept].view(np.uint32)
            yield pa.record_batch({"ends": packed(dst, src << 1)} | kept, schema=schema)
            yield pa.record_batch({"ends": packed(src, dst << 1 | join.directed)} | kept, schema=schema)


def _join_subtable(spill: Spill, join: _Join, subtable: tuple[int, Table]) -> _Summary:
    number, table = subtable
    seen = _Summary(deepcopy(join.labels))
    for rows in in_chunks(_entries(spill, join, table, seen), join.chunk_bytes):
        seen.bucket_files.append(
            write_buckets(spill, f"{join.name}-{number}-{len(seen.bucket_files)}", rows, join.cuts)
        )
    return seen


def bucket_cuts(types: Sequence[TypeNodes], count: int) -> list[int]:
    """Cuts the positions into equal ranges. Positions are random, so each range has about as many edges."""
    return np.unique(np.linspace(0, sum(map(len, types)), 2 + count).astype(int)).tolist()


def join_edges(
    stages: Stages,
    sources: Sequence[EdgeSource],
    all_roles: Sequence[Roles],
    types: Sequence[TypeNodes],
    drop_unknown: bool,
) -> list[Joined]:
    """Writes all relations' edges into buckets with the same cuts. One error reports all unknown ids."""
    relations = list(zip(sources, all_roles, strict=True))
    total = sum(2 * source.table.rows * entry_bytes(roles) for source, roles in relations)
    size = stages.chunk_bytes(total)
    cuts = bucket_cuts(types, total // size)
    joined = []
    problems = []
    for number, (source, roles) in enumerate(relations):
        table = source.table
        with in_terms_of(source.key):
            labels = (
                LabelReader(table, roles.names["label"], roles.decimal) if "label" in roles.names else None
            )
            join = _Join(
                name=f"entries-{number}",
                roles=roles,
                positions=[
                    PositionIndex(stages.spill, node_type, len(types) == 1) for node_type in source.types
                ],
                key_types=[types[node_type].key_type for node_type in source.types],
                labels=labels,
                directed=source.direction != "undirected",
                is_link=source.is_link,
                drop_unknown=drop_unknown,
                cuts=cuts,
                chunk_bytes=size,
            )
            subtables = table.subtables(used_columns(table, roles), max(1, size // (2 * entry_bytes(roles))))
            seen = _Summary(deepcopy(labels))
            for summary in stages.map(_join_subtable, list(enumerate(subtables)), join):
                seen.absorb(summary)
            label_type = seen.labels.finish() if seen.labels else pa.string()
        if seen.unknown and drop_unknown:
            where = f" in {source.name}" if source.key else ""
            log.warning("Dropped %s edges to unknown ids%s.", f"{seen.unknown:,}", where)
        elif seen.unknown:
            problems.append((source, seen))
        entries = Shuffle.from_files(stages.spill, join.name, cuts, seen.bucket_files)
        joined.append(Joined(table.name, entries, label_type, seen.rows, seen.self_loops, seen.unknown))
    if problems:
        raise UserError(
            "\n".join([*(_unknown_ends(*problem) for problem in problems), _remedy(*problems[0])])
        )
    return joined


def _unknown_ends(source: EdgeSource, seen: _Summary) -> str:
    what = f"rows of {source.table.name} link to" if source.is_link else f"edges of {source.table.name} reach"
    lines = [f"{seen.unknown:,} {what} unknown ids, which are not in the node table."]
    if source.key:
        lines = [f"{source.name}: {seen.unknown:,} {what} unknown ids, which are not in their type's table."]
    for name, ids in zip(source.columns, seen.unknown_ids, strict=True):
        count = f"over {_COUNTED_IDS:,}" if len(ids) > _COUNTED_IDS else f"{len(ids):,}"
        if ids:
            lines.append(f"{name!r} has {count} of them: {listed(sorted(ids))}.")
    return "\n".join([*lines, f"The first is in {seen.first_unknown}."])


def _remedy(source: EdgeSource, seen: _Summary) -> str:
    flags = "--drop-unknown drops such edges, and --add-unknown makes a node without features of each id."
    by_column = {name: ids for name, ids in zip(source.columns, seen.unknown_ids, strict=True) if ids}
    if source.key:
        return f"Add those nodes, or check the types' `id`. {flags}"
    if len(by_column) == 1 and len(*by_column.values()) > _FEW_UNKNOWN_IDS:
        return (
            f"Only {listed(by_column)} is affected, so it may name another kind of thing. "
            "Give each kind its own type in a --schema."
        )
    return f"Add those nodes, or check --id-column. {flags}"
