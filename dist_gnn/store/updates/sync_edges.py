"""The differences between a relation's whole table and its stored edges."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.repeats import entry_schema
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, reversed_pairs
from dist_gnn.store.updates.delta_edges import RelationDelta, Removals, as_entries
from dist_gnn.store.updates.differences import Buckets, bucket_count, mixed, row_hashes, unmatched
from dist_gnn.store.updates.sync_ids import SyncedIds
from dist_gnn.store.updates.update import new_rows
from dist_gnn.tables.cells.labels import label_text, labels_like
from dist_gnn.tables.rows import Keep, RowReader, Rows
from dist_gnn.tables.schema.definition import NO_TIME
from dist_gnn.tables.source import Source


@dataclass(frozen=True)
class EdgeDifferences:
    removals: pa.RecordBatch  # the `ends` and `time` of the stored edges that are gone or changed
    rows: Rows  # the table's rows that are new, or that take a removed edge's place


def _keys(entries: pa.RecordBatch) -> pa.RecordBatch:
    """The entries' `ends` and `time`."""
    has_times = "time" in entries.schema.names
    times = entries["time"] if has_times else np.full(len(entries), NO_TIME)
    return pa.record_batch({"ends": entries["ends"], "time": times})


class EdgeComparison:
    """Merges the table's repeats as `partition` would, a bucket of pairs at a time, and compares hashes."""

    def __init__(self, ids: SyncedIds, reader: RowReader, relation: int, source: Source) -> None:
        self._ids = ids
        self._stored = stored = ids.stored
        self._reader = reader
        self._number = relation
        self._source = source
        self._relation = stored.manifest.relations[relation]
        self._edge_type = stored.manifest.metagraph.edge_types_of(relation)[0]
        self._schema = entry_schema(self._relation.roles)
        self._entries = RelationDelta(stored, relation, ids, self._schema)

    def _read(self, keep: Keep) -> Rows:
        return new_rows(self._stored, replace(self._reader, keep=keep), "edges", self._number, self._source)

    def _given(self, rows: Rows) -> tuple[pa.RecordBatch, np.ndarray, np.ndarray]:
        """The rows as entries; which of them join two stored nodes; and which others make an edge."""
        roles = self._relation.roles
        needed = {feature.stored_name: feature.name for feature in roles.features}
        needed |= {role: name for role, name in roles.names.items() if role in ("time", "label", "split")}
        if missing := [name for column, name in needed.items() if column not in rows.columns]:
            raise UserError(f"{rows.name} has no column {listed(missing)}. --sync needs all stored columns.")
        (src, has_src), (dst, has_dst) = (
            self._ids.stored_ends(node_type, rows.columns[end], is_link=False)
            for node_type, end in zip(self._stored.manifest.ends(self._number), ("src", "dst"), strict=True)
        )
        columns = dict(rows.columns)
        if "label" in needed:  # written as the stored labels are
            label_type = self._stored.schema("edges", self._edge_type).field("label").type
            columns["label"] = label_text(labels_like(columns["label"], label_type))
        pairs, are_stored = dst << 32 | src, np.minimum(src, dst) >= 0
        if self._relation.direction == "undirected":
            pairs = np.maximum(pairs, reversed_pairs(pairs))
        return (
            self._entries.entries(pairs, columns),
            are_stored & (src != dst),
            ~are_stored & has_src & has_dst,
        )

    def _differing(self, folder: Path) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """The keys of the table's edges that match no stored edge, and of stored edges that match none."""
        stored = self._stored
        count = bucket_count(16 * len(self._schema) * stored.manifest.edges_by_type[self._edge_type])
        given, old = (Buckets(folder / name, self._schema, count) for name in ("given", "stored"))

        def add(buckets: Buckets, entries: pa.RecordBatch) -> None:
            buckets.add(entries, mixed(entries["ends"].to_numpy(), "pair"))

        def note(_: int, __: int, read: Callable[[], Rows]) -> np.ndarray:
            entries, are_stored, _are_new = self._given(read())
            add(given, entries.filter(are_stored))
            return NONE

        self._read(note)
        for edges in stored.scan("edges", ["src", *self._schema.names[1:]], type_index=self._edge_type):
            entries = as_entries(edges).cast(self._schema)
            if self._relation.direction == "undirected":
                ends = entries["ends"].to_numpy()
                entries = entries.filter(ends >> 32 > ends & LOW_HALF)
            add(old, entries)
        new_keys, gone_keys = [], []
        for entries, stored_entries in zip(given, old, strict=True):
            merged, conflicts = self._entries.merged_with_conflicts([entries])
            sides = merged, stored_entries
            hashes = (
                row_hashes(dict(zip(rows.schema.names, rows.columns, strict=True)), len(rows))
                for rows in sides
            )
            new, gone = unmatched(*hashes)
            in_conflict = np.isin(entries["ends"].to_numpy(), np.concatenate([NONE, *conflicts.values()]))
            new_keys += [
                _keys(merged.take(new)),
                _keys(entries.filter(in_conflict)),
            ]  # the delta refuses those
            gone_keys.append(_keys(stored_entries.take(gone)))
        return pa.concat_batches(new_keys), pa.concat_batches(gone_keys)

    def differences(self, folder: Path) -> EdgeDifferences:
        """`folder` is an empty one, for the buckets."""
        new, gone = self._differing(folder)
        # A key without a time stands for all of its pair's edges, so those are all removed and added again.
        if "time" in self._schema.names:
            gone = pa.concat_batches([gone, new.filter(new["time"].to_numpy() == NO_TIME)])
        wanted = Removals([new, gone])

        def keep(_: int, __: int, read: Callable[[], Rows]) -> np.ndarray:
            entries, are_stored, are_new = self._given(read())
            return np.flatnonzero(are_new | (are_stored & wanted.cover(entries)))

        return EdgeDifferences(gone, self._read(keep))
