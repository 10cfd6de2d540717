"""What an update does to one relation. It finds the stored edges that it touches, and their next rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.partitioning.codes import codes_of
from dist_gnn.partitioning.merge import merged_columns
from dist_gnn.partitioning.write import hashed_edge_splits
from dist_gnn.store.changes import pairs_of
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.sorted_arrays import among, union
from dist_gnn.tables.labels import label_text
from dist_gnn.tables.schema import NO_SPLIT, NO_TIME
from dist_gnn.updates.lookup import NONE, stored_edges
from dist_gnn.updates.request import Given
from dist_gnn.updates.roster import Roster

log = logging.getLogger("dist_gnn")


def reversed_pairs(pairs: np.ndarray) -> np.ndarray:
    return (pairs & 0xFFFFFFFF) << 32 | pairs >> 32


def _working_form(rows: pa.RecordBatch) -> pa.RecordBatch:
    """As `partition` merges them: `ends` first, labels as text and splits as codes."""
    columns = {name: rows[name] for name in rows.schema.names if name not in ("dst", "src", "reverse_split")}
    columns |= {"label": label_text(rows["label"])} if "label" in columns else {}
    columns |= {"split": split_codes(rows["split"])} if "split" in columns else {}
    return pa.record_batch({"ends": pairs_of(rows)} | columns)


def _are_in(rows: pa.RecordBatch, others: pa.RecordBatch) -> np.ndarray:
    """By their ends and their times, if both have those."""
    if "time" not in rows.schema.names or "time" not in others.schema.names:
        return np.zeros(len(rows), bool)
    ours, theirs = (
        pd.MultiIndex.from_frame(each.select(["ends", "time"]).to_pandas()) for each in (rows, others)
    )
    return ours.isin(theirs)


@dataclass(frozen=True)
class EdgeChange:
    """In the relation's own direction. An undirected edge is there both ways."""

    before: np.ndarray  # the ends of each stored row that it replaces
    after: pa.RecordBatch  # in working form, sorted

    @property
    def ends(self) -> np.ndarray:
        return self.after["ends"].to_numpy()

    @property
    def emptied(self) -> np.ndarray:
        return union(self.before[~among(self.before, self.ends)[0]])


class RelationUpdate:
    def __init__(self, stored: StoredGraph, relation: int, roster: Roster) -> None:
        self._stored = stored
        self._relation = relation
        self._own = stored.manifest.relations[relation]
        self._types = stored.manifest.ends(relation)
        self._roster = roster
        self._schema = stored.schema("edges", stored.manifest.metagraph.of_relation(relation)[0])
        self._keys = [name for name in self._schema.names if name in ("dst", "src", "time")]
        self._empty = _working_form(pa.RecordBatch.from_pylist([], self._schema))
        self._added = [self._empty]
        self._removed = [pa.record_batch({"ends": NONE, "time": np.empty(0)})]
        self._sources: list[tuple[Given, np.ndarray]] = []
        self.relinked = NONE
        self.dropped = {"self_loops": 0, "unknown_ids": 0, "repeats": 0}

    def _pairs(self, given: Given, may_add: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each row's ends, and whether both are known."""
        src, dst = (
            self._roster.named(of, given.rows[end], given.name, may_add)
            for of, end in zip(self._types, ("src", "dst"), strict=True)
        )
        return dst << 32 | src, np.minimum(src, dst) >= 0

    def _both_ways(self, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        back = rows.set_column(0, "ends", pa.array(reversed_pairs(rows["ends"].to_numpy())))
        return [rows, back] if self._own.direction == "undirected" else [rows]

    def remove(self, given: Given) -> None:
        pairs, are_known = self._pairs(given, may_add=False)
        times = given.rows["time"] if "time" in given.rows.schema.names else np.full(len(pairs), NO_TIME)
        self._removed += self._both_ways(pa.record_batch({"ends": pairs, "time": times}).filter(are_known))

    def _hashed_splits(self, keys: Sequence[pa.Array]) -> np.ndarray:
        texts = (
            self._roster.typed(of, own).cast(pa.string()) for of, own in zip(self._types, keys, strict=True)
        )
        hashes = np.concatenate([codes_of(text)[:, 0].astype(np.uint32) for text in texts])
        rows = np.arange(len(keys[0]))
        return hashed_edge_splits(rows, rows + len(rows), hashes)

    def _add(self, pairs: np.ndarray, rows: pa.RecordBatch) -> None:
        """`rows` have the ids `src` and `dst`, and any of the other columns."""
        is_loop = pairs == reversed_pairs(pairs)
        self.dropped["self_loops"] += int(is_loop.sum())
        rows = rows.filter(~is_loop)
        columns = {"ends": pa.array(pairs[~is_loop])}
        for field in list(self._empty.schema)[1:]:
            if field.name in rows.schema.names:
                columns[field.name] = rows[field.name].cast(field.type)
            elif field.name == "split" and "split" not in self._own.roles.names:
                columns["split"] = pa.array(self._hashed_splits([rows["src"], rows["dst"]]))
            else:
                default = {"weight": 1, "split": NO_SPLIT, "time": NO_TIME}.get(field.name)
                columns[field.name] = pa.repeat(pa.scalar(default, field.type), len(rows))
        self._added += self._both_ways(pa.record_batch(columns))

    def add(self, given: Given) -> None:
        pairs, are_known = self._pairs(given, may_add=True)
        self.dropped["unknown_ids"] += int((~are_known).sum())
        self._sources.append((given, pairs))
        self._add(pairs[are_known], given.rows.filter(are_known))

    def relink(self, sources: np.ndarray, ids: pa.Array, keys: pa.Array, table_name: str) -> None:
        """These rows now refer to these `keys`."""
        targets = self._roster.named(self._types[1], keys, table_name, may_add=True, is_link=True)
        self._added = [
            rows.filter(~np.isin(rows["ends"].to_numpy() & 0xFFFFFFFF, sources)) for rows in self._added
        ]
        self.relinked = union(self.relinked, sources)
        rows = pa.record_batch({"src": ids, "dst": keys})
        self._add((targets << 32 | sources)[targets >= 0], rows.filter(targets >= 0))

    def _is_removed(self, old: pa.RecordBatch) -> np.ndarray:
        """A removal without a time covers all of a pair's."""
        removed = pa.concat_batches(self._removed)
        whole = removed["ends"].to_numpy()[removed["time"].to_numpy() == NO_TIME]
        return np.isin(old["ends"].to_numpy(), whole) | _are_in(old, removed)

    def _warn_of_missing(self, old: pa.RecordBatch) -> None:
        removed = pa.concat_batches(self._removed)
        is_whole = removed["time"].to_numpy() == NO_TIME
        has_pair = np.isin(removed["ends"].to_numpy(), old["ends"].to_numpy())
        if missed := self._as_given(~(is_whole & has_pair) & ~_are_in(removed, old)):
            log.warning("%s of the edges to remove from %s do not exist.", f"{missed:,}", self._own.name)

    def _as_given(self, rows: np.ndarray) -> int:
        """How many of these rows are set, with an undirected edge once."""
        return int(rows.sum()) // (2 if self._own.direction == "undirected" else 1)

    def _merged(self, old: pa.RecordBatch, new: pa.RecordBatch) -> pa.RecordBatch:
        # A stored edge keeps its split, which may have come from format 1's hash.
        if "split" in old.schema.names and "split" not in self._own.roles.names:
            old = old.sort_by("ends")
            is_stored, places = among(new["ends"].to_numpy(), old["ends"].to_numpy())
            splits = new["split"].to_numpy().copy()
            splits[is_stored] = old["split"].to_numpy()[places[is_stored]]
            new = new.set_column(new.schema.get_field_index("split"), "split", pa.array(splits))
        keys = [name for name in ("ends", "time") if name in old.schema.names]
        rows = pa.concat_batches([old, new]).sort_by([(name, "ascending") for name in keys])
        is_first = np.ones(len(rows), bool)
        columns = [rows[name].to_numpy() for name in keys]
        is_first[1:] = np.any([values[1:] != values[:-1] for values in columns], axis=0)
        self.dropped["repeats"] += self._as_given(~is_first)
        merged, torn = merged_columns(rows, is_first, self._own.merge)
        for name, ends in torn.items():
            for given, pairs in self._sources:
                if len(own := given.rows.filter(np.isin(pairs, ends))[:6]):
                    raise UserError(
                        f"{given.name} repeats edges with another {name}: "
                        f"{listed(zip(own['src'].to_pylist(), own['dst'].to_pylist(), strict=True))}. "
                        "To change one, give it in --remove-edges too."
                    )
        return pa.record_batch({"ends": rows["ends"].filter(is_first)} | merged, schema=rows.schema)

    def resolve(self) -> EdgeChange:
        roster = self._roster
        new = pa.concat_batches(self._added)
        pairs = union(new["ends"].to_numpy(), pa.concat_batches(self._removed)["ends"].to_numpy())
        has_reverse = "reverse_split" in self._schema.names
        pairs = union(pairs, reversed_pairs(pairs)) if has_reverse else pairs
        out_of = union(roster.removed[self._types[0]], self.relinked[self.relinked < roster.first_new])
        into = roster.removed[self._types[1]]
        is_stored = np.maximum(pairs >> 32, pairs & 0xFFFFFFFF) < roster.first_new
        wanted = self._stored, self._relation, self._keys, pairs[is_stored], into
        if self._own.direction == "undirected":  # what leaves a node mirrors what reaches it
            old = _working_form(stored_edges(*wanted))
            ends = old["ends"].to_numpy()
            mirrored = old.filter(~among(reversed_pairs(ends), union(ends))[0])
            old = pa.concat_batches([old, self._both_ways(mirrored)[1]])
        else:
            old = _working_form(stored_edges(*wanted, out_of))
        if self._own.is_link:  # one that stays as it is changes nothing
            same = np.intersect1d(old["ends"].to_numpy(), new["ends"].to_numpy())
            old, new = (rows.filter(~np.isin(rows["ends"].to_numpy(), same)) for rows in (old, new))
        self._warn_of_missing(old)
        ends = old["ends"].to_numpy()
        is_gone = self._is_removed(old) | np.isin(ends >> 32, into) | np.isin(ends & 0xFFFFFFFF, out_of)
        # Few stay, so only now are the other columns read.
        kept = _working_form(
            stored_edges(self._stored, self._relation, self._schema.names, union(ends[~is_gone]))
        )
        return EdgeChange(ends, self._merged(kept.filter(~self._is_removed(kept)), new))


def edges_after(
    stored: StoredGraph,
    relation: int,
    change: EdgeChange,
    into: np.ndarray,
    out_of: np.ndarray = NONE,
) -> np.ndarray:
    """The ends of the next version's edges that end or start at these nodes."""
    old = pairs_of(stored_edges(stored, relation, ["dst", "src"], into=into, out_of=out_of))
    is_near = np.isin(change.ends >> 32, into) | np.isin(change.ends & 0xFFFFFFFF, out_of)
    return np.append(old[~np.isin(old, change.before)], change.ends[is_near])
