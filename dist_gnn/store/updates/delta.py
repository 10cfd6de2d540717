"""Rows with their ids resolved against one version of a graph, and merged by that graph's rules.

An update is a delta that is committed. A request to predict new rows is a delta that is never committed, so
updates and requests accept and refuse the same rows. A request gives its new rows and its changed rows
apart, so that a reused id is an error.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed, shown
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.repeats import entry_schema
from dist_gnn.store.row_checks import duplicate_ids_error, find_revisions, inheritance_order
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, among
from dist_gnn.store.times import latest_time, time_range
from dist_gnn.store.updates.delta_edges import EdgeChange, MayBeStored, RelationDelta
from dist_gnn.store.updates.delta_nodes import NodeColumns, NodeIds
from dist_gnn.store.updates.delta_revisions import Dating, NewRevisions
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.rows import RowReader, Rows, link_role, total_warnings, used_columns
from dist_gnn.tables.schema.definition import NO_SPLIT, NO_TIME, plain

Tables = Sequence[tuple[int, Rows]]
"""Tables, each with the number of its node type or relation."""


def row_reader(stored: StoredGraph, drops_unknown: bool = False) -> RowReader:
    """A reader for the tables of an update or a request to this graph."""
    return RowReader(
        stored.manifest, lambda: time_range(stored), drops_unknown or stored.manifest.drops_unknown
    )


def _require(rows: Rows, needed: dict[str, str], subject: str) -> None:
    """Refuse rows that lack a column. `needed` maps each stored name or role to the user's name for it."""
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


def _filtered(columns: dict[str, pa.Array], mask: np.ndarray) -> dict[str, pa.Array]:
    return {name: values.filter(mask) for name, values in columns.items()}


class ReadFeatures(NamedTuple):
    """What a request's model reads."""

    relations: Collection[int]
    columns: Sequence[Collection[str]]  # for each node type, the columns' stored names
    may_be_stored: MayBeStored | None = None  # spares a search of the graph's files


class Delta:
    """Call `remove`, `add` and `resolve`, in that order. The result is in the public attributes."""

    def __init__(
        self,
        stored: StoredGraph,
        drops_unknown: bool = False,
        read: ReadFeatures | None = None,
        at: float | None = None,
        corrects: bool = False,
    ) -> None:
        """Only a request passes `read`. `at` and `corrects` are an update's --at and --correct."""
        self.stored = stored
        self.is_request = read is not None
        self._read = read
        self._at = at
        self.keeps_past = bool(stored.manifest.time) and not corrects
        self._revised = dict[int, NewRevisions]()  # only for the types that get revisions
        self.revisions = dict[int, pa.RecordBatch]()  # by type, once resolved
        self.ids = NodeIds(stored, drops_unknown or stored.manifest.drops_unknown, self.is_request)
        self.columns = [NodeColumns() for _ in self.ids.types]
        self.changed_columns = dict[int, set[str]]()  # by type: the columns that a request changes
        self._relations = dict[int, RelationDelta]()
        self.changes = dict[int, EdgeChange]()  # by relation, once it is resolved

    def _needs_features(self, relation: int) -> bool:
        """Whether this relation's features are kept. A request keeps only what its model reads."""
        return self._read is None or relation in self._read.relations

    def _edge_schema(self, relation: int) -> pa.Schema:
        manifest = self.stored.manifest
        roles = manifest.relations[relation].roles
        roles = replace(roles, has_history=bool(manifest.time) and manifest.relations[relation].is_link)
        if not self.is_request:
            stored = self.stored.schema("edges", manifest.metagraph.edge_types_of(relation)[0])
            return entry_schema(replace(roles, names=dict.fromkeys(stored.names, "")))
        names = {role: name for role, name in roles.names.items() if role in ("weight", "time")}
        return entry_schema(
            replace(roles, names=names, features=roles.features if self._needs_features(relation) else ())
        )

    def relation(self, number: int) -> RelationDelta:
        """The delta's edges of one relation."""
        if number not in self._relations:
            key = "edge schema", number, self.is_request, self._needs_features(number)
            schema = self.stored.remembered(key, lambda: self._edge_schema(number))
            self._relations[number] = RelationDelta(
                self.stored, number, self.ids, schema, self._read and self._read.may_be_stored
            )
        return self._relations[number]

    @property
    def dropped(self) -> dict[str, int]:
        """Input rows that left no edge, by reason."""
        return {
            reason: sum(relation.dropped[reason] for relation in self._relations.values())
            for reason in ("self_loops", "unknown_ids", "repeats")
        }

    def remove(self, nodes: Tables, edges: Tables) -> None:
        """Remove these nodes and edges. Call this before anything is added."""
        for relation, rows in edges:
            self.relation(relation).remove(rows)
        named = [
            (node_type, self.ids.named(node_type, rows, "id", may_add=False)) for node_type, rows in nodes
        ]
        for node_type, removed in named:
            self.ids.remove(node_type, removed)

    def empty(self, node_type: int, nodes: np.ndarray) -> None:
        """Erase these stored nodes' rows and links, at all times. The nodes stay, as ids that others name."""
        if not len(nodes):
            return
        roles = self.ids.types[node_type].roles
        columns = {feature.stored_name: null_column(feature, len(nodes)) for feature in roles.features}
        columns |= {
            "label": pa.nulls(len(nodes), pa.string()),
            "split": np.full(len(nodes), NO_SPLIT, np.int8),
        }
        if "time" in roles.names:
            columns["time"] = np.full(len(nodes), NO_TIME)
        self.columns[node_type].set(nodes, columns)
        for link in self.stored.manifest.links(node_type):
            self.relation(link).unlink(nodes)

    def _check_new_rows(self, node_type: int, rows: Rows, keys: pa.Array, is_new: np.ndarray) -> None:
        """Refuse new nodes that lack a column, and warn of a last row that looks like a total."""
        definition = self.ids.types[node_type]
        if is_new[-1]:
            are_numbers = definition.key_type == "integer"
            self.ids.warnings += total_warnings(rows.table, str(keys[-1].as_py()), are_numbers)
        needed = {}
        for feature in definition.roles.inputs:
            is_read = self._read is None or feature.stored_name in self._read.columns[node_type]
            if is_read and not feature.known_at:
                needed[feature.stored_name] = feature.name
        for relation, name in self.stored.manifest.links(node_type).items():
            needed[link_role(relation)] = name
        if definition.roles.time_kind:
            needed["time"] = definition.roles.names["time"]
        _require(rows, needed, f"A new node, such as {shown(keys[int(is_new.argmax())].as_py())},")

    def _node_columns(self, node_type: int, rows: Rows, keys: pa.Array) -> dict[str, pa.Array]:
        """The rows' columns that are stored with a node. Labelled rows without a split get one."""
        columns = {
            name: values
            for name, values in rows.columns.items()
            if name != "id" and not name.startswith("link")
        }
        has_splits = "split" in columns or "split" in self.ids.types[node_type].roles.names
        if "label" in columns and not (has_splits or self.is_request):
            columns["split"] = pa.array(hashed_splits(self.ids.text(node_type, keys), columns["label"]))
        return columns

    def _add_nodes(self, node_type: int, rows: Rows) -> tuple[pa.Array, np.ndarray]:
        """Add or change the nodes of one table. Returns each row's key and node."""
        definition = self.ids.types[node_type]
        if not (definition.has_table or self.is_request):
            raise UserError(
                f"{definition.name} has no table: its nodes come and go with their edges. Give those instead."
            )
        keys = rows.columns["id"]
        if rows.is_numbered:
            keys = pc.add(keys, self.ids.next_row(node_type))
        is_first = self._first_rows(node_type, keys, rows)
        nodes = self.ids.find(node_type, keys)
        if self.is_request:
            rows.refuse("id", nodes >= self.ids.first_new, "is a duplicate. Keep one row per node.")
            rows.refuse(
                "id",
                nodes >= 0,
                "is already stored in the graph. Give it a new id. To predict it, use --ids. "
                "To try other values for it, use --changed.",
            )
        is_new = (nodes < 0) & is_first
        if is_new.any():
            self._check_new_rows(node_type, rows, keys, is_new)
            nodes[is_new] = self.ids.add(node_type, keys if is_new.all() else keys.filter(is_new), rows.name)
            if not is_first.all():
                nodes = self.ids.find(node_type, keys)

        columns = self._node_columns(node_type, rows, keys)
        if self.keeps_past and not is_new.all():
            # Features and times can be revised. The label and the split cannot, so they are overwritten.
            revisable = {name: columns.pop(name) for name in list(columns) if name.startswith(("x_", "time"))}
            self.columns[node_type].set(nodes[is_new], _filtered(revisable, is_new))
            if node_type not in self._revised:
                self._revised[node_type] = NewRevisions(self.stored, node_type)
            self._revised[node_type].add(nodes[~is_new], _filtered(revisable, ~is_new))
        if is_first.all():
            self.columns[node_type].set(nodes, columns)
        else:
            self.columns[node_type].set(nodes[is_first], _filtered(columns, is_first))
        return keys, nodes

    def _change_nodes(self, node_type: int, rows: Rows) -> tuple[pa.Array, np.ndarray]:
        """Take a request's new values for stored nodes. They become revisions, even without time."""
        if rows.is_numbered:
            raise UserError(f"{rows.name} has no ids. Say which stored rows change, in a column `id`.")
        keys = rows.columns["id"]
        nodes = self.ids.find(node_type, keys)
        is_stored = (nodes >= 0) & (nodes < self.ids.first_new)
        rows.refuse("id", ~is_stored, "is not in the graph. New nodes go in --nodes, with their features.")
        self._first_rows(node_type, keys, rows)
        columns = {name: values for name, values in rows.columns.items() if name.startswith(("x_", "time"))}
        if not (columns or any(name.startswith("link") for name in rows.columns)):
            names = [feature.name for feature in self.ids.types[node_type].roles.features]
            raise UserError(f"{rows.name} changes nothing. Give it some of the columns {listed(names)}.")
        self.changed_columns.setdefault(node_type, set()).update(columns)
        self._revised.setdefault(node_type, NewRevisions(self.stored, node_type)).add(nodes, columns)
        return keys, nodes

    def _first_rows(self, node_type: int, keys: pa.Array, rows: Rows) -> np.ndarray:
        """Marks each id's earliest row. Only revisions, which have different times, may share an id."""
        is_first = np.ones(len(keys), bool)
        if len(keys) < 2:
            return is_first
        text = self.ids.text(node_type, keys)
        encoded = text.dictionary_encode()
        if len(encoded.dictionary) == len(keys):
            return is_first
        has_times = self.keeps_past and "time" in rows.columns
        times = rows.columns["time"].to_numpy() if has_times else np.zeros(len(keys))
        labels = None
        if "label" in rows.columns:
            labels = rows.columns["label"].fill_null("").dictionary_encode().indices.to_numpy()
        shared = find_revisions(rows.name, rows.roles, encoded.indices.to_numpy()[:, None], times, labels)
        duplicates = text.take(shared.order[shared.is_duplicate]).unique()
        if len(duplicates):
            examples = duplicates[:6].to_pylist()
            raise duplicate_ids_error(rows.name, rows.roles, len(duplicates), examples, has_times)
        is_first[shared.order] = ~shared.is_revision
        return is_first

    def _add_edges(self, relation: int, rows: Rows) -> None:
        definition = self.stored.manifest.relations[relation]
        if definition.is_link:
            raise UserError(
                f"{definition.name} is a link. Give it as a column of {definition.src}, in --nodes."
            )
        needed = {}
        if self._needs_features(relation):
            needed = {feature.stored_name: feature.name for feature in definition.roles.features}
        if definition.roles.time_kind:
            needed["time"] = definition.roles.names["time"]
        _require(rows, needed, "A new edge")
        self.relation(relation).add(rows)

    def add(self, nodes: Tables, edges: Tables, changed: Tables = ()) -> list[tuple[pa.Array, np.ndarray]]:
        """Add or change these nodes and edges. Returns the keys and the nodes of each table in `nodes`.

        Only a request has `changed` tables.
        """
        # All nodes are added before any link, because a link may name a new node.
        added = [self._add_nodes(node_type, rows) for node_type, rows in nodes]
        others = [self._change_nodes(node_type, rows) for node_type, rows in changed]
        for (node_type, rows), (keys, sources) in zip([*nodes, *changed], added + others, strict=True):
            for relation in self.stored.manifest.links(node_type):
                if link_role(relation) in rows.columns:
                    self.relation(relation).link(sources, keys, rows, link_role(relation), self.keeps_past)
        for relation, rows in edges:
            if len(rows):
                self._add_edges(relation, rows)
        return added

    def resolve(self, is_snapshot: bool = False) -> None:
        """Work out the edge changes, inherited times and revisions, once all rows are added.

        A snapshot of whole tables shows that its new rows did not exist before. Those of a table without
        time are then linked only from now on.
        """
        manifest = self.stored.manifest
        relations = manifest.relations
        numbers = [
            number for number in range(len(relations)) if number in self._relations or not self.is_request
        ]

        @cache
        def dating() -> Dating:
            latest = latest_time(self.stored)
            return Dating(
                self.stored, latest, max(latest, latest_time(self.stored, new=self.new_times())), self._at
            )

        # The links come last, since a changed link may be dated by the times of the new edges.
        for number in sorted(numbers, key=lambda number: relations[number].is_link):
            dates_new = is_snapshot and not manifest.timed_types[manifest.ends(number)[0]]
            self.changes[number] = self.relation(number).resolve(dating, dates_new)
        if manifest.time:
            self._inherit_times()
        if not self.is_request:
            self._remove_orphans()
        for definition, columns, new in zip(self.ids.types, self.columns, self.ids.new, strict=True):
            columns.fill_nulls(new, definition.roles.features)
        self.revisions = {
            node_type: revisions.resolve(
                self.columns[node_type], dating() if manifest.time else None, fills_in=not self.is_request
            )
            for node_type, revisions in self._revised.items()
        }

    def new_times(self) -> Iterator[np.ndarray]:
        """All times that the rows bring."""
        for definition, columns in zip(self.ids.types, self.columns, strict=True):
            for name in ["time", *(column.stored_name for column in definition.roles.known_at_columns)]:
                times = known_at_times(columns.get(name)[1])
                yield times[times < np.inf]
        for revisions in self._revised.values():
            yield from revisions.times()
        for rows in self.revisions.values():
            yield rows["known_from"].to_numpy()
        for change in self.changes.values():
            if "time" in change.after.schema.names:
                yield change.after["time"].to_numpy()

    def _inherit_times(self) -> None:
        """Give new times to the types that take theirs from a link."""
        manifest = self.stored.manifest
        links = {manifest.ends(number)[0]: number for number in self.changes if manifest.gives_time(number)}
        time_from = {node_type: manifest.ends(link)[1] for node_type, link in links.items()}
        for node_type in inheritance_order(links, time_from):
            self._inherit_through(links[node_type])

    def _inherit_through(self, link: int) -> None:
        """Set a node's time from its first link again, if that link or the linked node's time changed."""
        node_type, linked_type = self.stored.manifest.ends(link)
        relation, change = self.relation(link), self.changes[link]
        retimed, new_times = self.columns[linked_type].get("time")
        pairs = change.ends[change.after["time"].to_numpy() == NO_TIME]
        if len(stored_retimed := retimed[retimed < self.ids.first_new]):
            pairs = np.append(relation.first_links_into(change, stored_retimed), pairs)
        targets = pairs >> 32
        is_retimed, places = among(targets, retimed)
        is_stored = targets < self.ids.first_new
        times = np.full(len(pairs), NO_TIME)
        times[is_stored] = node_times(self.stored)[targets[is_stored]]
        times[is_retimed] = new_times.cast(pa.float64()).to_numpy()[places[is_retimed]]
        if len(unlinked := np.intersect1d(change.emptied & LOW_HALF, relation.relinked)):
            self.columns[node_type].set(unlinked, {"time": np.full(len(unlinked), NO_TIME)})
        self.columns[node_type].set(pairs & LOW_HALF, {"time": times})

    def _orphans(self, node_type: int) -> np.ndarray:
        """The nodes of one type whose last edge the delta removes."""
        manifest = self.stored.manifest
        lost_an_edge = [NONE]
        for number, change in self.changes.items():
            src_type, dst_type = manifest.ends(number)
            if src_type == node_type:
                lost_an_edge.append(change.emptied & LOW_HALF)
            if dst_type == node_type:
                lost_an_edge.append(change.emptied >> 32)
        orphans = np.setdiff1d(np.concatenate(lost_an_edge), self.ids.removed[node_type])
        for number, change in self.changes.items():
            src_type, dst_type = manifest.ends(number)
            into = orphans if dst_type == node_type else NONE
            out_of = orphans if src_type == node_type else NONE
            remaining = self.relation(number).ends_near(change, into, out_of)
            orphans = np.setdiff1d(orphans, np.append(remaining >> 32, remaining & LOW_HALF))
        return orphans

    def _remove_orphans(self) -> None:
        """In a node type without a table, remove each node that has lost its last edge."""
        for node_type, definition in enumerate(self.stored.manifest.node_types):
            if not definition.has_table:
                self.ids.remove(node_type, self._orphans(node_type))
