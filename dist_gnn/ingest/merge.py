"""Merging repeated edges, a bucket at a time. No result depends on the order of the repeats."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.columns import NO_SPLIT, Roles
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.adjacency import Adjacency
from dist_gnn.ingest.edges import Joined, entry_schema
from dist_gnn.ingest.nodes import Nodes
from dist_gnn.ingest.ranking import keys_of
from dist_gnn.ingest.shuffle import Shuffle, halves
from dist_gnn.ingest.spill import Spill
from dist_gnn.ingest.stages import Stages


@dataclass(frozen=True)
class _Repeats:
    """The entries that share their ends with another, in groups."""

    rows: np.ndarray
    starts: np.ndarray  # of the groups, among `rows`
    merged: np.ndarray  # each group's place after merging

    @classmethod
    def of(cls, is_first: np.ndarray) -> "_Repeats":
        rows = np.flatnonzero(~(is_first & np.append(is_first[1:], True)))
        starts = np.flatnonzero(is_first[rows])
        return cls(rows, starts, rows[starts] - starts + np.arange(len(starts)))

    def descending(self, values: np.ndarray) -> np.ndarray:
        """`rows`, with each group's greatest values first. A row of values compares number by number."""
        groups = np.repeat(np.arange(len(self.starts)), np.diff(self.starts, append=len(self.rows)))
        return self.rows[np.lexsort([*-values[self.rows].T[::-1], groups])]

    def agreed(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's row with the greatest code, and whether its codes differ. -1 is a gap."""
        rows = self.descending(codes[:, None])
        lowest = np.minimum.reduceat(codes[rows].astype(np.uint32), self.starts)
        return rows[self.starts], lowest != codes[rows[self.starts]].astype(np.uint32)


@dataclass(frozen=True)
class _Bucket:
    degrees: np.ndarray  # entries of each rank
    torn: dict[str, np.ndarray]  # some ends whose repeats disagree, by column


def _attributes(
    entries: pa.RecordBatch, is_first: np.ndarray, merge: str
) -> tuple[dict[str, pa.Array], dict[str, np.ndarray]]:
    firsts = np.flatnonzero(is_first)
    repeats = _Repeats.of(is_first)
    columns = {}
    torn = {}
    if merge == "sum" and "weight" not in entries.schema.names:
        columns["weight"] = np.diff(firsts, append=len(entries)).astype(np.float32)
    for name in entries.schema.names[1:]:
        column = entries[name]
        if name == "weight":
            weights = column.to_numpy()
            columns[name] = weights[firsts]
            values = weights[repeats.descending(weights[:, None])].astype(np.float64)
            combine = np.add if merge == "sum" else np.maximum
            columns[name][repeats.merged] = combine.reduceat(values, repeats.starts)
            continue
        if name == "features":
            lists = column.flatten().to_numpy().reshape(len(column), column.type.list_size)
            best = repeats.descending(lists)[repeats.starts]
        else:
            codes = column if name == "split" else column.dictionary_encode().indices.fill_null(-1)
            best, differ = repeats.agreed(codes.to_numpy())
            torn[name] = entries["ends"].to_numpy()[best[differ]]
        chosen = firsts.copy()
        chosen[repeats.merged] = best
        columns[name] = column.take(chosen)
    return columns, torn


def _reverse_splits(ends: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """The split of each directed edge's reverse, whose mirror comes right after it."""
    has_reverse = np.append(ends[1:] == (ends[:-1] ^ 1), False)[: len(ends)]
    return np.where(has_reverse, np.roll(splits, -1), np.int8(NO_SPLIT))


def _merge_bucket(
    spill: Spill, shuffle: Shuffle, roles: Roles, directed: bool, merge: str, bucket: int
) -> _Bucket:
    entries = shuffle.bucket(spill, bucket, entry_schema(roles))
    ends = entries["ends"].to_numpy()
    is_first = np.ones(len(ends), bool)
    np.not_equal(ends[1:], ends[:-1], out=is_first[1:])
    ends = ends[is_first]
    columns, torn = (
        _attributes(entries, is_first, merge) if entries.num_columns > 1 or merge == "sum" else ({}, {})
    )
    del entries
    low = halves(ends)[1]
    if directed:
        columns["is_stored"] = (low & 1) == 0
        if "split" in columns:
            columns["reverse_split"] = _reverse_splits(ends, columns["split"].to_numpy())
    spill.save(f"neighbours-{bucket}", low >> 1)
    spill.save_rows(f"columns-{bucket}", pa.record_batch(columns))
    ranks = np.arange(shuffle.cuts[bucket], shuffle.cuts[bucket + 1] + 1)
    degrees = np.diff(np.searchsorted(ends, ranks << 32)).astype(np.uint32)
    return _Bucket(degrees, {name: _some_edges(found, directed) for name, found in torn.items()})


def _some_edges(ends: np.ndarray, directed: bool) -> np.ndarray:
    """(edges, 2) ranks of sources and destinations, with each edge once."""
    dst, low = halves(ends)
    is_once = (low & 1) == 0 if directed else low >> 1 < dst
    return np.column_stack([low >> 1, dst])[is_once][:6]


def merge_edges(
    stages: Stages, table_name: str, roles: Roles, nodes: Nodes, joined: Joined, directed: bool, merge: str
) -> Adjacency:
    cuts = joined.entries.cuts
    indptr = np.zeros(len(nodes) + 1, np.int64)
    buckets = stages.map(_merge_bucket, range(len(cuts) - 1), joined.entries, roles, directed, merge)
    for first, bucket in zip(cuts[:-1], buckets, strict=True):
        indptr[first + 1 : first + 1 + len(bucket.degrees)] = bucket.degrees
        for name, ranks in bucket.torn.items():
            if len(ranks):
                keys = keys_of(stages.spill, nodes, ranks.reshape(-1))
                raise UserError(
                    f"{table_name} repeats edges with another {name}: "
                    f"{listed(zip(keys[::2], keys[1::2], strict=True))}. Give each edge one {name}."
                )
    stages.spill.save("indptr", np.cumsum(indptr, out=indptr))
    return Adjacency(cuts, indptr[cuts].tolist())
