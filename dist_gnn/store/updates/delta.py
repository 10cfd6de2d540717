"""Rows with their ids resolved against one version of a graph, and merged by that graph's rules.

An update is a delta that is committed. A request to predict new rows is a delta that never is, so both accept
and refuse the same rows. A request only adds: it names no stored id as new, and no edge of two stored nodes.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed, shown
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.repeats import entry_schema
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, among, timed_keys
from dist_gnn.store.times import latest_time, time_range
from dist_gnn.store.updates.delta_edges import EdgeChange, RelationDelta
from dist_gnn.store.updates.delta_nodes import NodeColumns, NodeIds
from dist_gnn.store.updates.delta_versions import LaterRows
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.rows import RowReader, Rows, check_versions, link_role, total_warnings, used_columns
from dist_gnn.tables.schema.definition import NO_TIME, Roles, plain

Tables = Sequence[tuple[int, Rows]]
"""Each with the number of its type or relation."""


def row_reader(stored: StoredGraph, drops_unknown: bool = False) -> RowReader:
    return RowReader(
        stored.manifest, lambda: time_range(stored), drops_unknown or stored.manifest.drops_unknown
    )


def _require(rows: Rows, needed: dict[str, str], subject: str) -> None:
    """`needed` has the user's name for each column."""
    if missing := [name for column, name in needed.items() if column not in rows.columns]:
        others = {
            plain(name): name
            for name in rows.table.columns
            if name not in used_columns(rows.table, rows.roles)
        }
        nearest = get_close_matches(plain(missing[0]), others, n=1)
        hint = f" Did you mean it by {others[nearest[0]]!r}?" if nearest else ""
        raise UserError(
            f"{rows.name} has no column {listed(missing)}.{hint} "
            f"{subject} needs those columns, even if they are empty."
        )


class ReadFeatures(NamedTuple):
    """What a request's model reads."""

    relations: Collection[int]
    columns: Sequence[Collection[str]]  # of each type, by their stored names


class Delta:
    def __init__(
        self,
        stored: StoredGraph,
        drops_unknown: bool = False,
        read: ReadFeatures | None = None,
        at: float | None = None,
        corrects: bool = False,
    ) -> None:
        """A request gives `read`. `at` and `corrects` are an update's --at and --correct."""
        self.stored = stored
        self.is_request = read is not None
        self._read = read
        self._at = at
        self._keeps_past = bool(stored.manifest.time) and not corrects
        self._later = [LaterRows(stored, of) for of in range(len(stored.manifest.node_types))]
        self.versions = dict[int, pa.RecordBatch]()  # by type, once they are resolved
        self.ids = NodeIds(stored, drops_unknown or stored.manifest.drops_unknown, self.is_request)
        self.columns = [NodeColumns() for _ in self.ids.types]
        self._read_features = read and read.relations
        self._relations = dict[int, RelationDelta]()
        self.changes = dict[int, EdgeChange]()  # by relation, once it is resolved

    def _edge_schema(self, relation: int) -> pa.Schema:
        roles = self.stored.manifest.relations[relation].roles
        if self._read_features is None:
            stored = self.stored.schema("edges", self.stored.manifest.metagraph.edge_types_of(relation)[0])
            return entry_schema(replace(roles, names=dict.fromkeys(stored.names, "")))
        names = {role: name for role, name in roles.names.items() if role in ("weight", "time")}
        return entry_schema(Roles(names, roles.features if relation in self._read_features else ()))

    def relation(self, number: int) -> RelationDelta:
        if number not in self._relations:
            key = "edge schema", number, self.is_request, number in (self._read_features or ())
            schema = self.stored.remembered(key, lambda: self._edge_schema(number))
            self._relations[number] = RelationDelta(self.stored, number, self.ids, schema)
        return self._relations[number]

    @property
    def dropped(self) -> dict[str, int]:
        """Input rows that left no edge, by reason."""
        counts = [each.dropped for each in self._relations.values()]
        return {
            reason: sum(each[reason] for each in counts)
            for reason in ("self_loops", "unknown_ids", "repeats")
        }

    def remove(self, nodes: Tables, edges: Tables) -> None:
        """Call this before anything is added."""
        for relation, rows in edges:
            self.relation(relation).remove(rows)
        found = [(of, self.ids.named(of, rows, "id", may_add=False)) for of, rows in nodes]
        for of, removed in found:
            self.ids.remove(of, removed)

    def _add_nodes(self, of: int, rows: Rows) -> tuple[pa.Array, np.ndarray]:
        own = self.ids.types[of]
        if not (own.has_table or self.is_request):
            raise UserError(
                f"{own.name} has no table: its nodes come and go with their edges. Give those instead."
            )
        keys = pc.add(rows.columns["id"], self.ids.next_row(of)) if rows.is_numbered else rows.columns["id"]
        is_first = self._first_rows(of, keys, rows)
        nodes = self.ids.find(of, keys)
        if self.is_request:
            rows.refuse("id", nodes >= self.ids.first_new, "is a duplicate. Keep one row per node.")
            rows.refuse(
                "id",
                nodes >= 0,
                "is already stored in the graph. Give it a new id. To predict it, use --ids.",
            )
        if (is_new := (nodes < 0) & is_first).any():
            new = keys if is_new.all() else keys.filter(is_new)
            if is_new[-1]:
                are_numbers = own.key_type == "integer"
                self.ids.warnings += total_warnings(rows.table, str(keys[-1].as_py()), are_numbers)
            needed = {
                each.stored_name: each.name
                for each in own.roles.inputs
                if not each.known_at and (self._read is None or each.stored_name in self._read.columns[of])
            }
            needed |= {link_role(relation): name for relation, name in self.stored.manifest.links(of).items()}
            needed |= {"time": own.roles.names["time"]} if own.roles.time_kind else {}
            _require(rows, needed, f"A new node, such as {shown(new[0].as_py())},")
            nodes[is_new] = self.ids.add(of, new, rows.name)
            nodes = nodes if is_first.all() else self.ids.find(of, keys)
        columns = {
            name: values
            for name, values in rows.columns.items()
            if name != "id" and not name.startswith("link")
        }
        if not self.is_request and "label" in columns and "split" not in {*columns, *own.roles.names}:
            columns["split"] = hashed_splits(self.ids.text(of, keys), columns["label"])
        if self._keeps_past and not is_new.all():
            versioned = {name: columns.pop(name) for name in list(columns) if name.startswith(("x_", "time"))}
            self.columns[of].set(
                nodes[is_new], {name: each.filter(is_new) for name, each in versioned.items()}
            )
            self._later[of].add(
                nodes[~is_new], {name: each.filter(~is_new) for name, each in versioned.items()}
            )
        if is_first.all():
            self.columns[of].set(nodes, columns)
        else:  # the label and the split are left, which have no versions
            self.columns[of].set(
                nodes[is_first], {name: each.filter(is_first) for name, each in columns.items()}
            )
        return keys, nodes

    def _first_rows(self, of: int, keys: pa.Array, rows: Rows) -> np.ndarray:
        """Marks each id's earliest row. Only versions, which have different times, may share an id."""
        is_first = np.ones(len(keys), bool)
        if len(keys) < 2:
            return is_first
        text = self.ids.text(of, keys)
        has_times = self._keeps_past and "time" in rows.columns
        identities = timed_keys(
            text.dictionary_encode().indices.to_numpy(), rows.columns["time"] if has_times else 0
        )
        order = identities.argsort()
        identities = identities[order]
        if len(repeats := text.take(order[1:][identities[1:] == identities[:-1]]).unique()):
            raise UserError(
                f"{rows.name} has duplicate ids: {listed(repeats[:6].to_pylist())}. "
                f"Keep one row per node{' and time' * has_times}."
            )
        is_later = np.diff(identities.real) == 0
        if "label" in rows.columns and is_later.any():
            labels = rows.columns["label"].fill_null("").to_numpy(zero_copy_only=False)
            check_versions(rows.name, rows.roles, is_later, labels[order])
        is_first[order[1:]] = ~is_later
        return is_first

    def _add_edges(self, relation: int, rows: Rows) -> None:
        own = self.stored.manifest.relations[relation]
        if own.is_link:
            raise UserError(f"{own.name} is a link. Give it as a column of {own.src}, in --nodes.")
        are_read = self._read_features is None or relation in self._read_features
        needed = {each.stored_name: each.name for each in own.roles.features if are_read}
        _require(
            rows, needed | ({"time": own.roles.names["time"]} if own.roles.time_kind else {}), "A new edge"
        )
        pairs = self.relation(relation).add(rows)
        is_old = (pairs >= 0) & (np.maximum(pairs >> 32, pairs & LOW_HALF) < self.ids.first_new)
        if self.is_request and is_old.any():
            raise UserError(
                f"{rows.describe(int(is_old.argmax()))} joins two stored nodes. "
                "Give only the new nodes' edges."
            )

    def add(self, nodes: Tables, edges: Tables) -> list[tuple[pa.Array, np.ndarray]]:
        """Returns the keys and the nodes of each table in `nodes`."""
        added = [self._add_nodes(of, rows) for of, rows in nodes]  # before any link, which may name them
        for (of, rows), (keys, sources) in zip(nodes, added, strict=True):
            for relation in self.stored.manifest.links(of):
                if link_role(relation) in rows.columns:
                    self.relation(relation).link(sources, keys, rows, link_role(relation), self._keeps_past)
        for relation, rows in edges:
            if len(rows):
                self._add_edges(relation, rows)
        return added

    def resolve(self) -> None:
        """Work out what follows from the rows, once all are in."""
        relations = range(len(self.stored.manifest.relations))
        self.changes = {
            number: self.relation(number).resolve()
            for number in relations
            if number in self._relations or not self.is_request
        }
        self._inherit_times()
        if not self.is_request:
            self._remove_orphans()
        for own, columns, new in zip(self.ids.types, self.columns, self.ids.new, strict=True):
            columns.fill_gaps(new, own.roles.features)
        if any(self._later):
            before = latest_time(self.stored)
            after = max(before, latest_time(self.stored, new=self.new_times()))
            self.versions = {
                of: later.resolve(self.columns[of], before, after, self._at)
                for of, later in enumerate(self._later)
                if later
            }

    def new_times(self) -> Iterator[np.ndarray]:
        """All times that the rows bring."""
        for own, columns, later in zip(self.ids.types, self.columns, self._later, strict=True):
            for name in ["time", *(each.stored_name for each in own.roles.known_at_columns)]:
                times = known_at_times(columns.get(name)[1])
                yield times[times < np.inf]
            yield from later.times()
        edges = (change.after for change in self.changes.values())
        yield from (rows["time"].to_numpy() for rows in edges if "time" in rows.schema.names)

    def _inherit_times(self) -> None:
        """A row takes its link's time anew if that link changed, or if the linked row's time did."""
        manifest = self.stored.manifest
        givers = {manifest.ends(number)[0]: number for number in self.changes if manifest.gives_time(number)}

        def steps_to_own(of: int) -> int:
            return 1 + steps_to_own(manifest.ends(givers[of])[1]) if of in givers else 0

        for of in sorted(givers, key=steps_to_own):
            relation, change = self.relation(givers[of]), self.changes[givers[of]]
            timed, times = self.columns[manifest.ends(givers[of])[1]].get("time")
            moved = timed[timed < self.ids.first_new]
            links = np.append(relation.ends_near(change, moved) if len(moved) else NONE, change.ends)
            targets = links >> 32
            is_given, places = among(targets, timed)
            is_stored = targets < self.ids.first_new
            inherited = np.full(len(links), NO_TIME)
            inherited[is_stored] = node_times(self.stored)[targets[is_stored]]
            inherited[is_given] = times.cast(pa.float64()).to_numpy()[places[is_given]]
            if len(emptied := np.intersect1d(change.emptied & LOW_HALF, relation.relinked)):
                self.columns[of].set(emptied, {"time": np.full(len(emptied), NO_TIME)})
            self.columns[of].set(links & LOW_HALF, {"time": inherited})

    def _remove_orphans(self) -> None:
        """A node of a type without a table goes with its last edge."""
        manifest = self.stored.manifest
        for of in (of for of, own in enumerate(manifest.node_types) if not own.has_table):
            is_end = {number: [end == of for end in manifest.ends(number)] for number in self.changes}
            lost = [NONE]
            for number, (is_src, is_dst) in is_end.items():
                emptied = self.changes[number].emptied
                lost += [emptied & LOW_HALF] * is_src + [emptied >> 32] * is_dst
            orphans = np.setdiff1d(np.concatenate(lost), self.ids.removed[of])
            for number, (is_src, is_dst) in is_end.items():
                ends = self.relation(number).ends_near(
                    self.changes[number], orphans if is_dst else NONE, orphans if is_src else NONE
                )
                orphans = np.setdiff1d(orphans, np.append(ends >> 32, ends & LOW_HALF))
            self.ids.remove(of, orphans)
