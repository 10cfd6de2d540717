"""Reading the edge table: finding each end's rank, and dealing each edge to the buckets of both.

An entry's `ends` hold a rank, a neighbour's rank and one bit. That is set where a directed edge only leaves
the rank. Such mirrors serve to choose the parts, and are not stored.
"""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dist_gnn.columns import Roles, plain
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.codes import Ranks
from dist_gnn.ingest.nodes import Nodes
from dist_gnn.ingest.options import Reading, assign_roles, used_columns
from dist_gnn.ingest.shuffle import Dealt, Shuffle, deal, in_pieces, packed
from dist_gnn.ingest.spill import Spill
from dist_gnn.ingest.stages import ArrowType, Stages
from dist_gnn.tables.evidence import gather_evidence, written_spelling
from dist_gnn.tables.features import converted, describe_features
from dist_gnn.tables.labels import LabelReader
from dist_gnn.tables.masks import read_splits
from dist_gnn.tables.source import Chunk, Table
from dist_gnn.tables.values import as_keys, as_weights, keys_like

log = logging.getLogger("dist_gnn")

_STRAY_IDS = 10  # so few unknown ids are slips, and not another kind of thing
_COUNTED_IDS = 10_000


@dataclass(frozen=True)
class Joined:
    entries: Shuffle
    label_type: ArrowType
    rows: int
    self_loops: int
    unknown: int  # rows


def entry_schema(roles: Roles) -> pa.Schema:
    types = {"weight": pa.float32(), "label": pa.string(), "split": pa.int8()}
    columns = {"ends": pa.int64()} | {name: kind for name, kind in types.items() if name in roles.names}
    if roles.features:
        columns["features"] = pa.list_(pa.float32(), roles.features[0].width)
    return pa.schema(columns)


def entry_bytes(roles: Roles) -> int:
    """With room for the order that sorts them, if they have columns."""
    return 8 + 12 * (len(entry_schema(roles)) - 1) + 4 * sum(feature.width for feature in roles.features)


def edge_roles(table: Table, reading: Reading) -> Roles:
    features = describe_features(table, gather_evidence(table, [*filter(None, [table.find("features")])]))
    if features and features[0].kind != "list":
        raise UserError(f"{table.name}: column 'features' must hold lists of numbers. Mend or rename it.")
    names = assign_roles(table, reading.edge_names)
    decimal = reading.decimal or ("weight" in names and written_spelling(table, names["weight"], "number"))
    return Roles(names, tuple(features), table.given_header, tuple(reading.spellings), decimal or None)


def _checked(
    chunk: Chunk, roles: Roles, key_type: pa.DataType, labels: LabelReader | None, allow_empty: bool
) -> dict[str, pa.Array]:
    columns = {plain(feature.name): converted(chunk, feature.name, feature) for feature in roles.features}
    for role, name in roles.names.items():
        with chunk.column(name) as column:
            if role == "weight":
                columns[role] = as_weights(column, roles.decimal)
            elif role == "split":
                columns[role] = read_splits(chunk, name)
            elif role == "label" and labels:
                columns[role] = labels.read(column)
            else:
                columns[role] = keys_like(as_keys(column, allow_empty), key_type)
    return columns


@dataclass
class _Seen:
    """What some rows showed."""

    labels: LabelReader | None
    dealt: list[Dealt] = field(default_factory=list)
    rows: int = 0
    self_loops: int = 0
    unknown: int = 0
    unknown_ids: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))  # of each end
    first_unknown: str = ""

    def note_unknown(self, chunk: Chunk, ends: list[np.ndarray]) -> None:
        self.first_unknown = self.first_unknown or chunk.describe(int(np.argmax(np.minimum(*ends) < 0)))
        for ids, name, ranks in zip(self.unknown_ids, chunk.table.identity, ends, strict=True):
            if len(ids) <= _COUNTED_IDS:
                keys = as_keys(chunk.columns[name]).filter(ranks < 0).unique()
                ids.update(keys[: _COUNTED_IDS + 1].cast(pa.string()).to_pylist())

    def absorb(self, later: "_Seen") -> None:
        if self.labels and later.labels:
            self.labels.absorb(later.labels)
        self.dealt += later.dealt
        self.rows += later.rows
        self.self_loops += later.self_loops
        self.unknown += later.unknown
        self.first_unknown = self.first_unknown or later.first_unknown
        for ours, theirs in zip(self.unknown_ids, later.unknown_ids, strict=True):
            ours.update(theirs if len(ours) <= _COUNTED_IDS else ())


@dataclass(frozen=True)
class _Join:
    roles: Roles
    key_type: pa.DataType
    labels: LabelReader | None
    directed: bool
    drop_unknown: bool
    cuts: list[int]
    piece_bytes: int


def _entries(spill: Spill, join: _Join, table: Table, seen: _Seen) -> Iterator[pa.RecordBatch]:
    schema = entry_schema(join.roles)
    for chunk in table.chunks(used_columns(table, join.roles)):
        columns = _checked(chunk, join.roles, join.key_type, seen.labels, join.drop_unknown)
        src, dst = (Ranks(spill).find(columns.pop(end)) for end in ("src", "dst"))
        is_known = np.minimum(src, dst) >= 0
        is_kept = is_known & (src != dst)
        known = np.count_nonzero(is_known)
        seen.rows += len(chunk)
        seen.unknown += len(chunk) - int(known)
        seen.self_loops += int(known - np.count_nonzero(is_kept))
        if known < len(chunk) and not join.drop_unknown:
            seen.note_unknown(chunk, [src, dst])
        if not seen.first_unknown:
            kept = {name: pa.array(column).filter(is_kept) for name, column in columns.items()}
            src = src[is_kept].view(np.uint32)
            dst = dst[is_kept].view(np.uint32)
            yield pa.record_batch({"ends": packed(dst, src << 1)} | kept, schema=schema)
            yield pa.record_batch({"ends": packed(src, dst << 1 | join.directed)} | kept, schema=schema)


def _join_portion(spill: Spill, join: _Join, portion: tuple[int, Table]) -> _Seen:
    number, table = portion
    seen = _Seen(deepcopy(join.labels))
    for rows in in_pieces(_entries(spill, join, table, seen), join.piece_bytes):
        seen.dealt.append(deal(spill, f"entries-{number}-{len(seen.dealt)}", rows, join.cuts))
    return seen


def join_edges(
    stages: Stages, table: Table, roles: Roles, nodes: Nodes, directed: bool, drop_unknown: bool
) -> Joined:
    labels = LabelReader(table, roles.names["label"], roles.decimal) if "label" in roles.names else None
    total = 2 * table.rows * entry_bytes(roles)
    size = stages.piece_bytes(total)
    # Ranks are in a random order, so equal ranges of them have about equal numbers of edges.
    cuts = np.unique(np.linspace(0, len(nodes), 2 + total // size).astype(int)).tolist()
    join = _Join(roles, nodes.key_type, labels, directed, drop_unknown, cuts, size)
    portions = table.portions(used_columns(table, roles), max(1, size // (2 * entry_bytes(roles))))
    seen = _Seen(deepcopy(labels))
    for found in stages.map(_join_portion, list(enumerate(portions)), join):
        seen.absorb(found)
    if seen.unknown and not drop_unknown:
        raise UserError(_unknown_ends(table, seen))
    if seen.unknown:
        log.warning("Dropped %s edges to unknown ids.", f"{seen.unknown:,}")
    entries = Shuffle.of(stages.spill, "entries", cuts, seen.dealt)
    label_type = seen.labels.finish() if seen.labels else pa.string()
    return Joined(entries, label_type, seen.rows, seen.self_loops, seen.unknown)


def _unknown_ends(table: Table, seen: _Seen) -> str:
    found = {name: ids for name, ids in zip(table.identity, seen.unknown_ids, strict=True) if ids}
    lines = [f"{seen.unknown:,} edges of {table.name} reach unknown ids, which are not in the node table."]
    for name, ids in found.items():
        count = f"over {_COUNTED_IDS:,}" if len(ids) > _COUNTED_IDS else f"{len(ids):,}"
        lines.append(f"{name!r} has {count} of them: {listed(sorted(ids))}.")
    lines.append(f"The first is in {seen.first_unknown}.")
    if len(found) == 1 and len(ids) > _STRAY_IDS:
        lines.append(
            f"Only {name!r} is affected, so it may name another kind of thing. Both ends must be nodes of "
            "the node table: add them there, with ids of their own."
        )
    else:
        lines.append("Add those nodes, check --id-column, or drop such edges with --drop-unknown.")
    return "\n".join(lines)
