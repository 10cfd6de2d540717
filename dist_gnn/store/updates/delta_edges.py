"""The edges of a `Delta`, for one relation: the stored edges that it touches, and the rows that replace them.

Edges are held as `partition` merges them, with the columns of `entry_schema`. `ends` holds an edge's pair.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.changes import find_edges, pairs_of
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.repeats import merged_columns
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, among, last_of_each, reversed_pairs, union
from dist_gnn.store.times import latest_time
from dist_gnn.store.updates.delta_nodes import NodeIds
from dist_gnn.tables.cells.labels import label_text
from dist_gnn.tables.cells.times import next_time
from dist_gnn.tables.rows import Rows
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME


def _working_form(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Turn stored edges into the columns of `entry_schema`."""
    columns = {name: rows[name] for name in rows.schema.names if name not in ("dst", "src", "reverse_split")}
    columns |= {"label": label_text(rows["label"])} if "label" in columns else {}
    columns |= {"split": split_codes(rows["split"])} if "split" in columns else {}
    return pa.record_batch({"ends": pairs_of(rows)} | columns)


def _are_in(rows: pa.RecordBatch, others: pa.RecordBatch) -> np.ndarray:
    """Which `rows` are among the `others`, by their ends and times. None is, if either lacks times."""
    if "time" not in rows.schema.names or "time" not in others.schema.names:
        return np.zeros(len(rows), bool)
    import pandas as pd

    ours, theirs = (
        pd.MultiIndex.from_frame(each.select(["ends", "time"]).to_pandas()) for each in (rows, others)
    )
    return ours.isin(theirs)


@dataclass(frozen=True)
class EdgeChange:
    """What a delta does to one relation's edges. An undirected edge is there both ways."""

    before: np.ndarray  # the ends of each stored row that it replaces
    after: pa.RecordBatch  # sorted

    @property
    def ends(self) -> np.ndarray:
        return self.after["ends"].to_numpy()

    @property
    def emptied(self) -> np.ndarray:
        return union(self.before[~among(self.before, self.ends)[0]])


class RelationDelta:
    def __init__(self, stored: StoredGraph, relation: int, ids: NodeIds, schema: pa.Schema) -> None:
        self._stored = stored
        self._own = stored.manifest.relations[relation]
        self._types = stored.manifest.ends(relation)
        self._edge_type = stored.manifest.metagraph.edge_types_of(relation)[0]
        self._ids = ids
        self._schema = schema
        self._added = list[pa.RecordBatch]()
        self._removed = list[pa.RecordBatch]()
        self._tables = list[tuple[Rows, np.ndarray]]()  # and their pairs, for messages
        self.relinked = NONE  # the nodes whose link was given
        self.dropped = {"self_loops": 0, "unknown_ids": 0, "repeats": 0}

    def _pairs(self, rows: Rows, may_add: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each row's ends, and whether both are known."""
        ids = self._ids
        src, dst = (
            ids.named(of, rows, end, may_add and ids.types[of].adds_unknown)
            for of, end in zip(self._types, ("src", "dst"), strict=True)
        )
        return dst << 32 | src, np.minimum(src, dst) >= 0

    def _both_ways(self, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        if self._own.direction != "undirected":
            return [rows]
        return [rows, rows.set_column(0, "ends", pa.array(reversed_pairs(rows["ends"].to_numpy())))]

    def _as_given(self, rows: np.ndarray) -> int:
        """How many of these rows are set, with an undirected edge once."""
        return int(rows.sum()) // (2 if self._own.direction == "undirected" else 1)

    def remove(self, rows: Rows) -> None:
        pairs, are_known = self._pairs(rows, may_add=False)
        times = rows.columns.get("time", np.full(len(pairs), NO_TIME))
        self._removed += self._both_ways(pa.record_batch({"ends": pairs, "time": times}).filter(are_known))

    def _hashed_splits(self, columns: Mapping[str, pa.Array]) -> np.ndarray:
        from dist_gnn.store.indexes.hashes import codes_of, hashed_edge_splits  # numba is slow to import

        texts = (
            self._ids.text(of, columns[end]) for of, end in zip(self._types, ("src", "dst"), strict=True)
        )
        hashes = np.concatenate([codes_of(text)[:, 0].astype(np.uint32) for text in texts])
        rows = np.arange(len(columns["src"]))
        return hashed_edge_splits(rows, rows + len(rows), hashes)

    def _add(self, pairs: np.ndarray, are_known: np.ndarray, given: Mapping[str, pa.Array]) -> None:
        """`given` has the ids `src` and `dst`, and any of the other columns."""
        is_loop = are_known & (pairs == reversed_pairs(pairs))
        self.dropped["self_loops"] += int(is_loop.sum())
        columns = [pa.array(pairs)]
        for field in list(self._schema)[1:]:
            if field.name in given:
                columns.append(given[field.name])
            elif field.name == "split" and "split" not in self._own.roles.names:
                columns.append(pa.array(self._hashed_splits(given)))
            else:
                default = {"weight": 1, "split": NO_SPLIT, "time": NO_TIME}.get(field.name)
                columns.append(pa.repeat(pa.scalar(default, field.type), len(pairs)))
        rows = pa.RecordBatch.from_arrays(columns, schema=self._schema)
        is_kept = are_known & ~is_loop
        self._added += self._both_ways(rows if is_kept.all() else rows.filter(is_kept))

    def add(self, rows: Rows) -> np.ndarray:
        """Returns each row's pair, which is negative if the row is dropped."""
        if "weight" in rows.columns and "weight" not in self._own.roles.names:
            is_weighted = rows.columns["weight"].to_numpy() != 1
            rows.refuse(
                "weight",
                is_weighted,
                "is a weight, but the graph has none. Leave it out, or partition again.",
            )
        pairs, are_known = self._pairs(rows, may_add=True)
        self.dropped["unknown_ids"] += int((~are_known).sum())
        self._tables.append((rows, pairs))
        self._add(pairs, are_known, rows.columns)
        return pairs

    def link(self, sources: np.ndarray, keys: pa.Array, rows: Rows, role: str, keeps_past: bool) -> None:
        """These nodes, with these keys, now refer to the ids in a column of their rows.

        Their earlier links go, unless links have times. They do if the type's table had versions.
        """
        of = self._types[1]
        places, links = rows.exploded(role)
        targets = self._ids.named(of, links, role, self._ids.types[of].adds_unknown)
        given = {"src": keys if links is rows else keys.take(places), "dst": links.columns[role]}
        times = rows.columns["time"].to_numpy() if "time" in rows.columns else np.full(len(rows), NO_TIME)
        are_linked = targets >= 0
        if "time" in self._schema.names and keeps_past:
            earliest = next_time(latest_time(self._stored), self._stored.manifest.time)
            times = np.where(sources < self._ids.first_new, times.clip(min=earliest), times)
        else:
            self._added = [
                each.filter(~np.isin(each["ends"].to_numpy() & LOW_HALF, sources)) for each in self._added
            ]
            self.relinked = np.append(self.relinked, sources)
            if len(rows) > 1:  # of several versions, the last one's
                order = times.argsort(kind="stable")
                are_linked &= np.isin(places, order[last_of_each(sources[order])])
        given |= {"time": pa.array(times[places])} if "time" in self._schema.names else {}
        self._add(targets << 32 | sources[places], are_linked, given)

    def _merged(self, pieces: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        rows = pa.concat_batches(pieces) if pieces else pa.RecordBatch.from_pylist([], self._schema)
        keys = [rows[name].to_numpy() for name in ("time", "ends") if name in self._schema.names]
        order = np.lexsort(keys)
        rows = rows.take(order)
        is_first = np.zeros(len(rows), bool)
        is_first[:1] = True
        for values in (each[order] for each in (keys[-1:] if self._own.is_link else keys)):
            is_first[1:] |= values[1:] != values[:-1]
        if is_first.all():
            return rows
        self.dropped["repeats"] += self._as_given(~is_first)
        merged, torn = merged_columns(rows, is_first, self._own.merge)
        for name, ends in torn.items():
            for table, pairs in self._tables:
                if len(own := np.flatnonzero(np.isin(pairs, ends))[:6]):
                    src, dst = (table.columns[end].take(own).to_pylist() for end in ("src", "dst"))
                    raise UserError(
                        f"{table.name} repeats edges with another {name}: "
                        f"{listed(zip(src, dst, strict=True))}. "
                        "To change one, give it in --remove-edges too."
                    )
        return pa.record_batch({"ends": rows["ends"].filter(is_first)} | merged, schema=rows.schema)

    def _touched(self, pairs: np.ndarray, into: np.ndarray, out_of: np.ndarray) -> pa.RecordBatch:
        """The `ends` and `time` of the stored edges of these pairs and nodes."""
        wanted = self._stored, self._edge_type, ["dst", "src", *["time"] * ("time" in self._schema.names)]
        if self._own.direction != "undirected":
            return _working_form(find_edges(*wanted, pairs, into, out_of))
        old = _working_form(find_edges(*wanted, pairs, into))  # what leaves a node mirrors what reaches it
        ends = old["ends"].to_numpy()
        mirrored = old.filter(~among(reversed_pairs(ends), union(ends))[0])
        return pa.concat_batches([old, self._both_ways(mirrored)[1]])

    def _with_stored_splits(self, new: pa.RecordBatch, kept: pa.RecordBatch) -> pa.RecordBatch:
        """A stored edge keeps its split, whatever hash made it."""
        if "split" not in self._schema.names or "split" in self._own.roles.names:
            return new
        kept = kept.sort_by("ends")
        is_stored, places = among(new["ends"].to_numpy(), kept["ends"].to_numpy())
        splits = new["split"].to_numpy().copy()
        splits[is_stored] = kept["split"].to_numpy()[places[is_stored]]
        return new.set_column(new.schema.get_field_index("split"), "split", pa.array(splits))

    def resolve(self) -> EdgeChange:
        """Stored files are read only if the delta touches stored edges. A request never does."""
        first_new = self._ids.first_new
        pairs = np.concatenate([NONE, *(rows["ends"].to_numpy() for rows in (*self._added, *self._removed))])
        pairs = pairs[np.maximum(pairs >> 32, pairs & LOW_HALF) < first_new]
        out_of = np.append(self._ids.removed[self._types[0]], self.relinked[self.relinked < first_new])
        into = self._ids.removed[self._types[1]]
        if not (len(pairs) or len(into) or len(out_of) or self._removed):
            return EdgeChange(NONE, self._merged(self._added))
        roles = self._own.roles.names
        has_reverse = self._own.direction != "undirected" and "split" in roles and "time" not in roles
        old = self._touched(union(pairs, reversed_pairs(pairs) if has_reverse else NONE), into, union(out_of))
        new = pa.concat_batches([pa.RecordBatch.from_pylist([], self._schema), *self._added])
        removed = pa.concat_batches([pa.record_batch({"ends": NONE, "time": np.empty(0)}), *self._removed])
        is_whole = removed["time"].to_numpy() == NO_TIME  # a removal without a time covers all of a pair's

        def are_removed(rows: pa.RecordBatch) -> np.ndarray:
            return np.isin(rows["ends"].to_numpy(), removed["ends"].to_numpy()[is_whole]) | _are_in(
                rows, removed
            )

        if self._own.is_link:  # one that stays as it is changes nothing
            same = np.intersect1d(old["ends"].to_numpy(), new["ends"].to_numpy())
            old, new = (rows.filter(~np.isin(rows["ends"].to_numpy(), same)) for rows in (old, new))
        ends = old["ends"].to_numpy()
        exists = (is_whole & np.isin(removed["ends"].to_numpy(), ends)) | _are_in(removed, old)
        if missed := self._as_given(~exists):
            self._ids.warnings.append(
                f"{missed:,} of the edges to remove from {self._own.name} do not exist."
            )
        is_gone = are_removed(old) | np.isin(ends >> 32, into) | np.isin(ends & LOW_HALF, out_of)
        # Few stay, so only now are the other columns read.
        kept = find_edges(
            self._stored, self._edge_type, ["dst", "src", *self._schema.names[1:]], union(ends[~is_gone])
        )
        kept = _working_form(kept).cast(self._schema)
        kept = kept.filter(~are_removed(kept))
        return EdgeChange(ends, self._merged([kept, self._with_stored_splits(new, kept)]))

    def ends_near(self, change: EdgeChange, into: np.ndarray, out_of: np.ndarray = NONE) -> np.ndarray:
        """The pairs of the edges that end or start at these nodes, after the change."""
        old = pairs_of(find_edges(self._stored, self._edge_type, ["dst", "src"], into=into, out_of=out_of))
        is_near = np.isin(change.ends >> 32, into) | np.isin(change.ends & LOW_HALF, out_of)
        return np.append(old[~np.isin(old, change.before)], change.ends[is_near])
