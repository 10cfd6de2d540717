"""Merging repeated edges, a bucket at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.partition.clustering.adjacency import Adjacency
from dist_gnn.store.partition.reading.edges import Joined
from dist_gnn.store.partition.reading.nodes import TypeNodes
from dist_gnn.store.partition.reading.positions import keys_of
from dist_gnn.store.partition.shuffle import Shuffle, unpacked
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.repeats import Repeats, entry_schema, first_entries, merged_columns
from dist_gnn.tables.schema.definition import NO_SPLIT, Relation, Roles


@dataclass(frozen=True)
class _Bucket:
    degrees: np.ndarray  # the number of entries of each position
    entries: list[int]  # the number of entries of each relation
    conflicts: dict[tuple[int, str], np.ndarray]  # some ends whose repeats disagree, by relation and column


@dataclass(frozen=True)
class Merged:
    adjacency: Adjacency  # of all relations together
    edges: list[int]  # the number of edges of each relation


def _reverse_splits(ends: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """The split of each directed edge's reverse.

    In the sorted `ends`, an edge comes right before the mirror of its reverse: only their last bit differs.
    """
    pairs = np.flatnonzero(ends[1:] == (ends[:-1] ^ 1))
    reverse = np.full(len(ends), NO_SPLIT, np.int8)
    reverse[pairs] = splits[pairs + 1]
    reverse[pairs + 1] = splits[pairs]
    return reverse


def _merge_relation(
    spill: Spill, shuffle: Shuffle, roles: Roles, relation: Relation, bucket: int
) -> tuple[np.ndarray, dict[str, pa.Array], dict[str, np.ndarray]]:
    """The distinct ends, their columns, and some edges whose repeats disagree."""
    directed, merge = relation.direction != "undirected", relation.merge
    entries = shuffle.bucket(spill, bucket, entry_schema(roles))
    ends = entries["ends"].to_numpy()
    is_first = first_entries(ends)
    if "time" in entries.schema.names:  # a bucket is sorted only by its ends
        repeats = Repeats.find(is_first)
        order = np.arange(len(ends))
        order[repeats.rows] = repeats.descending(-entries["time"].to_numpy()[repeats.rows, None])
        entries = entries.take(order)
        is_first = first_entries(ends, entries)
    ends = ends[is_first]
    columns, conflicts = dict[str, pa.Array](), dict[str, np.ndarray]()
    if entries.num_columns > 1 or merge == "sum":
        columns, conflicts = merged_columns(entries, is_first, merge)
    if directed:
        columns["is_mirror"] = (unpacked(ends)[1] & 1) == 1
        if "split" in columns and "time" not in columns:
            columns["reverse_split"] = _reverse_splits(ends, columns["split"].to_numpy())
    return ends, columns, {name: _example_edges(pairs, directed) for name, pairs in conflicts.items()}


def _merge_bucket(spill: Spill, relations: Sequence[tuple[Shuffle, Roles, Relation]], bucket: int) -> _Bucket:
    """Merges a bucket's repeats, and saves each relation's columns and all relations' neighbours.

    If there is only one relation, its columns are in the neighbours' order, so its `ends` are not saved.
    """
    all_ends = []
    all_conflicts = dict[tuple[int, str], np.ndarray]()
    for number, relation in enumerate(relations):
        ends, columns, conflicts = _merge_relation(spill, *relation, bucket)
        if len(relations) > 1:
            columns = {"ends": ends} | columns
        spill.save_rows(f"columns-{number}-{bucket}", pa.record_batch(columns))
        all_ends.append(ends)
        all_conflicts |= {(number, name): edges for name, edges in conflicts.items() if len(edges)}
    if len(relations) > 1:
        ends = np.sort(np.concatenate(all_ends))
    spill.save(f"neighbours-{bucket}", unpacked(ends)[1] >> 1)
    cuts = relations[0][0].cuts
    positions = np.arange(cuts[bucket], cuts[bucket + 1] + 1)
    degrees = np.diff(np.searchsorted(ends, positions << 32)).astype(np.uint32)
    return _Bucket(degrees, list(map(len, all_ends)), all_conflicts)


def _example_edges(ends: np.ndarray, directed: bool) -> np.ndarray:
    """A few distinct edges for a message, as (edges, 2) positions of their sources and destinations."""
    dst, low = unpacked(ends)
    is_once = (low & 1) == 0 if directed else low >> 1 < dst
    return np.column_stack([low >> 1, dst])[is_once][:6]


def merge_edges(
    stages: Stages,
    definitions: Sequence[Relation],
    all_roles: Sequence[Roles],
    types: Sequence[TypeNodes],
    joined: Sequence[Joined],
) -> Merged:
    """Merges repeated edges in every bucket. `all_roles` describes each relation's entry columns."""
    relations = [
        (edges.entries, roles, definition)
        for definition, roles, edges in zip(definitions, all_roles, joined, strict=True)
    ]
    cuts = joined[0].entries.cuts
    indptr = np.zeros(cuts[-1] + 1, np.int64)
    entries = np.zeros(len(relations), np.int64)
    for first, bucket in zip(
        cuts[:-1], stages.map(_merge_bucket, range(len(cuts) - 1), relations), strict=True
    ):
        indptr[first + 1 : first + 1 + len(bucket.degrees)] = bucket.degrees
        entries += bucket.entries
        for (number, name), positions in bucket.conflicts.items():
            keys = keys_of(stages.spill, types, positions.reshape(-1))
            raise UserError(
                f"{joined[number].table_name} repeats edges with another {name}: "
                f"{listed(zip(keys[::2], keys[1::2], strict=True))}. Give each edge one {name}."
            )
    stages.spill.save("indptr", np.cumsum(indptr, out=indptr))
    return Merged(Adjacency(cuts, indptr[cuts].tolist()), (entries // 2).tolist())
