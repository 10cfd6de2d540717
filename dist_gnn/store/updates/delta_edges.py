"""The edges of a `Delta`, for one relation: the stored edges that it touches, and the rows that replace them.

Edges are held as `partition` merges them, with the columns of `entry_schema`. `ends` holds an edge's pair,
which is `dst << 32 | src`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.changes import find_edges, pairs_of
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.repeats import first_entries, merged_columns
from dist_gnn.store.row_checks import check_ends
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, among, last_of_each, reversed_pairs, union
from dist_gnn.store.updates.delta_links import GivenLinks, with_history
from dist_gnn.store.updates.delta_nodes import NodeIds
from dist_gnn.store.updates.delta_revisions import Dating
from dist_gnn.tables.cells.labels import label_text
from dist_gnn.tables.rows import Rows
from dist_gnn.tables.schema.definition import FOREVER, NO_SPLIT, NO_TIME

MayBeStored = Callable[[int, np.ndarray, np.ndarray | None], bool]
"""Given an edge type, some pairs and their times if they have any: whether one may repeat a stored edge."""


def as_entries(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Turn stored edges into the columns of `entry_schema`."""
    columns = {name: rows[name] for name in rows.schema.names if name not in ("dst", "src", "reverse_split")}
    if "label" in columns:
        columns["label"] = label_text(rows["label"])
    if "split" in columns:
        columns["split"] = split_codes(rows["split"])
    return pa.record_batch({"ends": pairs_of(rows)} | columns)


def _are_in(rows: pa.RecordBatch, others: pa.RecordBatch) -> np.ndarray:
    """Which `rows` are among the `others`, by their ends and times. All False if either lacks times."""
    if "time" not in rows.schema.names or "time" not in others.schema.names:
        return np.zeros(len(rows), bool)
    return _are_among(rows, others)


def _are_among(rows: pa.RecordBatch, others: pa.RecordBatch) -> np.ndarray:
    """Which `rows` are among the `others`, by their ends and whichever times both have."""
    names = [name for name in ("time", "until") if name in rows.schema.names and name in others.schema.names]
    are_among = np.isin(_ends(rows), _ends(others))
    if names and are_among.any():
        import pandas as pd

        ours, theirs = (
            pd.MultiIndex.from_frame(edges.select(["ends", *names]).to_pandas())
            for edges in (rows.filter(are_among), others)
        )
        are_among[are_among] = ours.isin(theirs)
    return are_among


def _ends(rows: pa.RecordBatch) -> np.ndarray:
    return rows["ends"].to_numpy()


class Removals:
    """The edges to remove, by `ends` and `time`. A removal without a time covers all of a pair's edges."""

    def __init__(self, chunks: Sequence[pa.RecordBatch]) -> None:
        self._rows = pa.concat_batches([pa.record_batch({"ends": NONE, "time": np.empty(0)}), *chunks])
        self._is_whole_pair = self._rows["time"].to_numpy() == NO_TIME

    def cover(self, edges: pa.RecordBatch) -> np.ndarray:
        """Which of these edges are removed."""
        return np.isin(_ends(edges), _ends(self._rows)[self._is_whole_pair]) | _are_in(edges, self._rows)

    def miss(self, edges: pa.RecordBatch) -> np.ndarray:
        """Which removals cover none of these edges."""
        hits_pair = self._is_whole_pair & np.isin(_ends(self._rows), _ends(edges))
        return ~(hits_pair | _are_in(self._rows, edges))


@dataclass(frozen=True)
class EdgeChange:
    """What a delta does to one relation's edges. An undirected edge is there both ways."""

    before: np.ndarray  # the ends of each stored row that it replaces
    after: pa.RecordBatch  # sorted

    @property
    def ends(self) -> np.ndarray:
        return self.after["ends"].to_numpy()

    @property
    def has_history(self) -> bool:
        """Whether it writes a link that has ended, or that began after its row did."""
        if "until" not in self.after.schema.names:
            return False
        return bool(
            ((self.after["time"].to_numpy() > NO_TIME) | (self.after["until"].to_numpy() < FOREVER)).any()
        )

    @property
    def emptied(self) -> np.ndarray:
        """The pairs that had edges and now have none, sorted."""
        return union(self.before[~among(self.before, self.ends)[0]])


class RelationDelta:
    """Collects one relation's added and removed edges, and resolves them into an `EdgeChange`."""

    def __init__(
        self,
        stored: StoredGraph,
        relation: int,
        ids: NodeIds,
        schema: pa.Schema,
        may_be_stored: MayBeStored | None = None,
    ) -> None:
        self._may_be_stored = may_be_stored
        self._stored = stored
        self._relation = stored.manifest.relations[relation]
        self._types = stored.manifest.ends(relation)
        self._edge_type = stored.manifest.metagraph.edge_types_of(relation)[0]
        self._ids = ids
        self._schema = schema
        self._added = list[pa.RecordBatch]()
        self._removed = list[pa.RecordBatch]()
        self._tables = list[tuple[Rows, np.ndarray]]()  # each added table and its pairs, for messages
        self._given_links = list[GivenLinks]()  # in place of `_added`, if the past is kept
        self.relinked = NONE  # the nodes whose link was given for all times
        self.counts = 0, 0, 0  # the edges added, changed and removed, once they are resolved
        self.dropped = {"self_loops": 0, "unknown_ids": 0, "repeats": 0}

    def _nodes(self, rows: Rows, may_add: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source and destination, or -1 for an unknown id."""
        ids = self._ids
        src, dst = (
            ids.named(node_type, rows, end, may_add and ids.types[node_type].adds_unknown)
            for node_type, end in zip(self._types, ("src", "dst"), strict=True)
        )
        return src, dst

    def _kept(self, src: np.ndarray, dst: np.ndarray, link_keys: pa.Array | None = None) -> np.ndarray:
        """Which rows make an edge. The others are counted as dropped."""
        checked = check_ends(src, dst, link_keys)
        self.dropped["self_loops"] += checked.self_loops
        self.dropped["unknown_ids"] += checked.unknown
        return checked.is_kept

    def _both_ways(self, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        if self._relation.direction != "undirected":
            return [rows]
        return [rows, rows.set_column(0, "ends", pa.array(reversed_pairs(rows["ends"].to_numpy())))]

    def _count_edges(self, mask: np.ndarray) -> int:
        """How many edges a mask over entries marks. An undirected edge has two entries."""
        return int(mask.sum()) // (2 if self._relation.direction == "undirected" else 1)

    def remove(self, rows: Rows) -> None:
        src, dst = self._nodes(rows, may_add=False)
        times = rows.columns.get("time", np.full(len(src), NO_TIME))
        self.remove_entries(
            pa.record_batch({"ends": dst << 32 | src, "time": times}).filter(np.minimum(src, dst) >= 0)
        )

    def remove_entries(self, removals: pa.RecordBatch) -> None:
        """Remove the edges with these `ends` and `time`, as `Removals` takes them."""
        if len(removals):
            self._removed += self._both_ways(removals)

    def _hashed_splits(self, columns: Mapping[str, pa.Array]) -> np.ndarray:
        """The split that `partition` would give to each of these rows, from its ids."""
        from dist_gnn.store.indexes.hashes import codes_of, hashed_edge_splits  # numba is slow to import

        texts = (
            self._ids.text(node_type, columns[end])
            for node_type, end in zip(self._types, ("src", "dst"), strict=True)
        )
        hashes = np.concatenate([codes_of(text)[:, 0].astype(np.uint32) for text in texts])
        rows = np.arange(len(columns["src"]))
        return hashed_edge_splits(rows, rows + len(rows), hashes)

    def entries(self, pairs: np.ndarray, given: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """Rows as entries. `given` has the ids `src` and `dst`, and any of the other columns."""
        columns = [pa.array(pairs)]
        for field in list(self._schema)[1:]:
            if field.name in given:
                columns.append(given[field.name])
            elif field.name == "split" and "split" not in self._relation.roles.names:
                columns.append(pa.array(self._hashed_splits(given)))
            else:
                default = {"weight": 1, "split": NO_SPLIT, "time": NO_TIME, "until": FOREVER}.get(field.name)
                columns.append(pa.repeat(pa.scalar(default, field.type), len(pairs)))
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)

    def _add(self, rows: pa.RecordBatch, is_kept: np.ndarray) -> None:
        self._added += self._both_ways(rows if is_kept.all() else rows.filter(is_kept))

    def add(self, rows: Rows) -> None:
        """Add a table's edges."""
        if "weight" in rows.columns and "weight" not in self._relation.roles.names:
            is_weighted = rows.columns["weight"].to_numpy() != 1
            rows.refuse(
                "weight",
                is_weighted,
                "is a weight, but the graph has none. Leave it out, or partition again.",
            )
        src, dst = self._nodes(rows, may_add=True)
        pairs = dst << 32 | src
        self._tables.append((rows, pairs))
        self._add(self.entries(pairs, rows.columns), self._kept(src, dst))

    def link(self, sources: np.ndarray, keys: pa.Array, rows: Rows, role: str, keeps_past: bool) -> None:
        """Link the nodes `sources`, which have these keys, to the ids in a column of their rows.

        The nodes' earlier links end if `keeps_past` is set, and are otherwise removed.
        """
        linked_type = self._types[1]
        places, links = rows.exploded(role)  # a row may list several ids
        targets = self._ids.named(linked_type, links, role, self._ids.types[linked_type].adds_unknown)
        is_kept = self._kept(sources[places], targets, links.columns[role])
        given = {"src": keys if links is rows else keys.take(places), "dst": links.columns[role]}
        times = rows.columns["time"].to_numpy() if "time" in rows.columns else np.full(len(rows), NO_TIME)
        edges = self.entries(targets << 32 | sources[places], given)
        if keeps_past:
            self._given_links.append(GivenLinks(sources, times, edges.filter(is_kept), places[is_kept]))
            return
        self.unlink(sources)
        if len(rows) > 1:  # of a node's several rows, only the last one's links stay
            order = times.argsort(kind="stable")
            is_kept &= np.isin(places, order[last_of_each(sources[order])])
        self._add(edges, is_kept)

    def unlink(self, sources: np.ndarray) -> None:
        """Remove these nodes' links, at all times."""
        self._added = [chunk.filter(~np.isin(_ends(chunk) & LOW_HALF, sources)) for chunk in self._added]
        self.relinked = np.append(self.relinked, sources)

    def _refuse_conflict(self, column: str, ends: np.ndarray) -> None:
        """Refuse the first table with one of these pairs, whose repeats disagree in a column."""
        for table, pairs in self._tables:
            if len(examples := np.flatnonzero(np.isin(pairs, ends))[:6]):
                src, dst = (table.columns[end].take(examples).to_pylist() for end in ("src", "dst"))
                raise UserError(
                    f"{table.name} repeats edges with another {column}: "
                    f"{listed(zip(src, dst, strict=True))}. "
                    "To change one, give it in --remove-edges too."
                )

    def _joined(self, chunks: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        return pa.concat_batches(chunks) if chunks else pa.RecordBatch.from_pylist([], self._schema)

    def merged(self, chunks: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        """These entries, sorted, with their repeats merged."""
        rows, conflicts = self.merged_with_conflicts(chunks)
        for column, ends in conflicts.items():
            self._refuse_conflict(column, ends)
        return rows

    def merged_with_conflicts(
        self, chunks: Sequence[pa.RecordBatch]
    ) -> tuple[pa.RecordBatch, dict[str, np.ndarray]]:
        """`merged`, and by column the pairs whose repeats disagree."""
        rows = self._joined(chunks)
        sort_keys = [rows[name].to_numpy() for name in ("time", "ends") if name in self._schema.names]
        rows = rows.take(np.lexsort(sort_keys))
        is_first = first_entries(_ends(rows), rows)
        if is_first.all():
            return rows, {}
        if not self._given_links:  # there, a repeat is a link that goes on
            self.dropped["repeats"] += self._count_edges(~is_first)
        merged, conflicts = merged_columns(rows, is_first, self._relation.merge)
        return pa.record_batch(
            {"ends": rows["ends"].filter(is_first)} | merged, schema=rows.schema
        ), conflicts

    def _touched(self, pairs: np.ndarray, into: np.ndarray, out_of: np.ndarray) -> pa.RecordBatch:
        """The `ends` and times of the stored edges of these pairs, and `into` or `out_of` these nodes."""
        columns = ["dst", "src", *(name for name in ("time", "until") if name in self._schema.names)]
        if self._relation.direction == "undirected":
            # A node's outgoing edges mirror its incoming edges, so the slow search by source is not needed.
            old = as_entries(find_edges(self._stored, self._edge_type, columns, union(pairs), into))
            lacks_mirror = ~among(reversed_pairs(_ends(old)), union(_ends(old)))[0]
            _, mirrors = self._both_ways(old.filter(lacks_mirror))
            return pa.concat_batches([old, mirrors])
        roles = self._relation.roles.names
        if "split" in roles and "time" not in roles:  # the reverse edges' `reverse_split` may change
            pairs = np.append(pairs, reversed_pairs(pairs))
        return as_entries(
            find_edges(self._stored, self._edge_type, columns, union(pairs), into, union(out_of))
        )

    def _stored_entries(self, pairs: np.ndarray) -> pa.RecordBatch:
        """The stored edges of these pairs, with all their columns."""
        columns = ["dst", "src", *self._schema.names[1:]]
        return as_entries(find_edges(self._stored, self._edge_type, columns, union(pairs))).cast(self._schema)

    def _with_stored_splits(self, new: pa.RecordBatch, kept: pa.RecordBatch) -> pa.RecordBatch:
        """The `new` entries, in which a repeat of a `kept` edge takes that edge's split.

        The stored split may come from an older hash, so hashing again could give another split.
        """
        if "split" not in self._schema.names or "split" in self._relation.roles.names:
            return new
        kept = kept.sort_by("ends")
        is_stored, places = among(new["ends"].to_numpy(), kept["ends"].to_numpy())
        splits = new["split"].to_numpy().copy()
        splits[is_stored] = kept["split"].to_numpy()[places[is_stored]]
        return new.set_column(new.schema.get_field_index("split"), "split", pa.array(splits))

    def _count(self, old: pa.RecordBatch, new: pa.RecordBatch, after: pa.RecordBatch) -> None:
        """Set `counts` from the touched edges, the given ones, and those that take their place."""
        is_old = _are_among(after, old)
        masks = ~is_old, is_old & _are_among(after, new), ~_are_among(old, after)
        added, changed, removed = map(self._count_edges, masks)
        self.counts = added, changed, removed

    def _with_given_links(
        self, change: EdgeChange, dating: Callable[[], Dating], dates_new: bool
    ) -> EdgeChange:
        """The change that the removals make, with that of the links whose past is kept."""
        first_new = self._ids.first_new
        nodes = union(*(links.nodes for links in self._given_links))
        nodes = nodes[nodes < first_new]
        stored = self._joined([])
        if len(nodes):  # the reverse edges are sorted by these nodes
            columns = ["dst", "src", *self._schema.names[1:]]
            reverse = find_edges(self._stored, self._edge_type + 1, columns, into=nodes)
            stored = as_entries(reverse.rename_columns({"dst": "src", "src": "dst"})).cast(self._schema)
        is_given = np.isin(change.ends & LOW_HALF, nodes)
        stored = stored.filter(~np.isin(_ends(stored), change.before))
        current = pa.concat_batches([stored, change.after.filter(is_given)])
        after = self.merged([with_history(current, self._given_links, first_new, dating, dates_new)])
        if not len(nodes) and not len(change.before):
            return EdgeChange(NONE, after)
        differing = np.append(
            _ends(stored)[~_are_among(stored, after)], _ends(after)[~_are_among(after, stored)]
        )
        after = [after.filter(np.isin(_ends(after), differing)), change.after.filter(~is_given)]
        before = np.append(change.before, _ends(stored)[np.isin(_ends(stored), differing)])
        return EdgeChange(before, self.merged(after))

    def resolve(self, dating: Callable[[], Dating], dates_new: bool) -> EdgeChange:
        """The stored edges that the delta touches, and the edges that take their place."""
        change = self._resolved()
        return self._with_given_links(change, dating, dates_new) if self._given_links else change

    def _resolved(self) -> EdgeChange:
        """The change for all times. Stored files are read only if it may touch a stored edge."""
        first_new = self._ids.first_new
        src_type, dst_type = self._types
        pairs = np.concatenate([NONE, *map(_ends, self._added), *map(_ends, self._removed)])
        stored_pairs = pairs[np.maximum(pairs >> 32, pairs & LOW_HALF) < first_new]
        if len(stored_pairs) and self._may_be_stored and not self._relation.is_link:
            times = self._joined(self._added)["time"].to_numpy() if "time" in self._schema.names else None
            if not self._may_be_stored(self._edge_type, stored_pairs, times):
                stored_pairs = NONE
        # Remove all edges into a removed node, and all edges out of a removed or relinked node.
        into = self._ids.removed[dst_type]
        out_of = np.append(self._ids.removed[src_type], self.relinked[self.relinked < first_new])
        if not (len(stored_pairs) or len(into) or len(out_of) or self._removed):
            after = self.merged(self._added)
            self.counts = self._count_edges(np.ones(len(after), bool)), 0, 0
            return EdgeChange(NONE, after)

        old = self._touched(stored_pairs, into, out_of)
        new = self._joined(self._added)
        if self._relation.is_link:  # a link that is given again changes nothing
            unchanged = _ends(old)[_are_among(old, new)]
            old = old.filter(~np.isin(_ends(old), unchanged))
            new = new.filter(~np.isin(_ends(new), unchanged))

        removals = Removals(self._removed)
        if missed := self._count_edges(removals.miss(old)):
            self._ids.warnings.append(
                f"{missed:,} of the edges to remove from {self._relation.name} do not exist."
            )
        ends = _ends(old)
        is_gone = removals.cover(old) | np.isin(ends >> 32, into) | np.isin(ends & LOW_HALF, out_of)

        # Few of the touched edges stay, so their other columns are read only now. That read returns each
        # pair's edges at all times, so the removals are applied again.
        kept = self._stored_entries(ends[~is_gone])
        kept = kept.filter(~removals.cover(kept))
        after = self.merged([kept, self._with_stored_splits(new, kept)])
        self._count(old, new, after)
        return EdgeChange(ends, after)

    def net(self, change: EdgeChange) -> tuple[np.ndarray, pa.RecordBatch]:
        """The pairs that lose an edge and the entries that are new, without what the change leaves alone."""
        if not len(change.before):
            return NONE, change.after
        from dist_gnn.store.updates.differences import row_hashes

        old = self._stored_entries(change.before)
        before, after = (
            row_hashes(dict(zip(rows.schema.names, rows.columns, strict=True)), len(rows))
            for rows in (old, change.after)
        )
        return _ends(old)[~np.isin(before, after)], change.after.filter(~np.isin(after, before))

    def first_links_into(self, change: EdgeChange, into: np.ndarray) -> np.ndarray:
        """The pairs of the rows' first links that lead to these nodes, and that the change leaves alone."""
        old = find_edges(self._stored, self._edge_type, ["dst", "src", "time"], into=into)
        return pairs_of(old)[(old["time"].to_numpy() == NO_TIME) & ~np.isin(pairs_of(old), change.before)]

    def ends_near(self, change: EdgeChange, into: np.ndarray, out_of: np.ndarray = NONE) -> np.ndarray:
        """The pairs of the edges that end or start at these nodes, after the change."""
        old = pairs_of(find_edges(self._stored, self._edge_type, ["dst", "src"], into=into, out_of=out_of))
        is_near = np.isin(change.ends >> 32, into) | np.isin(change.ends & LOW_HALF, out_of)
        return np.append(old[~np.isin(old, change.before)], change.ends[is_near])
