"""What an update does to the nodes' rows: each gets only the columns that were given, or that follow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import among, last_of_each
from dist_gnn.store.times import node_times
from dist_gnn.tables.features import gaps
from dist_gnn.tables.masks import hashed_splits
from dist_gnn.tables.schema import NO_SPLIT, NO_TIME
from dist_gnn.updates.edges import EdgeChange, RelationUpdate, edges_after
from dist_gnn.updates.request import Given, link_column
from dist_gnn.updates.roster import Roster


class TypeUpdate:
    """Labels are text here, and splits are codes."""

    def __init__(self, stored: StoredGraph, of: int, roster: Roster) -> None:
        self._of = of
        self._own = stored.manifest.node_types[of]
        self._links = stored.manifest.links(of)
        self._roster = roster
        self._given = dict[str, list[tuple[np.ndarray, pa.Array]]]()

    def set(self, serials: np.ndarray, columns: Mapping[str, Any]) -> None:
        for name, values in columns.items():
            self._given.setdefault(name, []).append((serials, pa.array(values)))

    def values(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """The serials that got this column, ascending, and their last values."""
        if name not in self._given:
            return np.empty(0, np.int64), pa.nulls(0)
        serials, values = zip(*self._given[name], strict=True)
        rows = last_of_each(np.concatenate(serials))
        return np.concatenate(serials)[rows], pa.concat_arrays(values).take(rows)

    def add(self, given: Given) -> np.ndarray:
        """Returns the rows' serials."""
        rows = given.rows
        roles = self._own.roles
        ids = pc.coalesce(self._roster.typed(self._of, rows["id"]).cast(pa.string()), rows["id"])
        values, counts = ids.value_counts().flatten()
        if repeats := values.filter(pc.greater(counts, 1))[:6].to_pylist():
            raise UserError(f"{given.name} has duplicate ids: {listed(repeats)}. Keep one row per node.")
        new = ids.filter(self._roster.find(self._of, ids) < 0)
        needed = {each.stored_name: each.name for each in roles.features}
        needed |= {link_column(relation): name for relation, name in self._links.items()}
        needed |= {"time": roles.names["time"]} if roles.time_kind else {}
        missing = [name for column, name in needed.items() if column not in rows.schema.names]
        if len(new) and missing:
            raise UserError(
                f"{given.name} has new ids, {listed(new[:6].to_pylist())}, but lacks {listed(missing)}. "
                "A new node needs those columns, even if they are empty."
            )
        self._roster.add(self._of, new, given.name)
        serials = self._roster.find(self._of, ids)
        columns = {
            name: rows[name] for name in rows.schema.names if name != "id" and not name.startswith("link_")
        }
        if "label" in columns and "split" not in columns and "split" not in roles.names:
            columns["split"] = hashed_splits(ids, columns["label"])
        self.set(serials, columns)
        return serials

    def fill_gaps(self) -> None:
        """In the new nodes' rows."""
        new = self._roster.new[self._of]
        roles = self._own.roles
        self.set(new, {"id": self._roster.new_keys[self._of]})
        defaults = {"label": pa.scalar(None, pa.string()), "split": pa.scalar(NO_SPLIT, pa.int8())}
        defaults |= {"time": pa.scalar(NO_TIME)} if "time" in roles.names else {}
        defaults |= {"graph": pa.scalar(None, pa.string())} if "graph" in roles.names else {}
        features = {each.stored_name: each for each in roles.features}
        for name in [*defaults, *features]:
            if count := len(serials := np.setdiff1d(new, self.values(name)[0])):
                values = pa.repeat(defaults[name], count) if name in defaults else gaps(features[name], count)
                self.set(serials, {name: values})


def inherit_times(
    stored: StoredGraph,
    roster: Roster,
    types: Sequence[TypeUpdate],
    relations: Sequence[RelationUpdate],
    changes: Sequence[EdgeChange],
) -> None:
    """A row whose link changed, or whose linked row's time did, takes that time anew."""
    manifest = stored.manifest
    givers = {
        manifest.ends(number)[0]: number for number in range(len(relations)) if manifest.gives_time(number)
    }

    def steps_to_own(of: int) -> int:
        return 1 + steps_to_own(manifest.ends(givers[of])[1]) if of in givers else 0

    for of in sorted(givers, key=steps_to_own):
        relation = givers[of]
        change = changes[relation]
        timed, times = types[manifest.ends(relation)[1]].values("time")
        links = np.append(edges_after(stored, relation, change, timed[timed < roster.first_new]), change.ends)
        is_given, places = among(links >> 32, timed)
        inherited = np.empty(len(links))
        inherited[is_given] = times.cast(pa.float64()).to_numpy()[places[is_given]]
        is_stored = ~is_given & (links >> 32 < roster.first_new)
        inherited[~is_given] = NO_TIME
        inherited[is_stored] = node_times(stored)[roster.numbering.nodes[links[is_stored] >> 32]]
        emptied = np.intersect1d(change.emptied & 0xFFFFFFFF, relations[relation].relinked)
        types[of].set(emptied, {"time": np.full(len(emptied), NO_TIME)})
        types[of].set(links & 0xFFFFFFFF, {"time": inherited})


def remove_orphans(stored: StoredGraph, roster: Roster, changes: Sequence[EdgeChange]) -> None:
    """A node of a type without a table goes with its last edge."""
    manifest = stored.manifest
    for of in (of for of, own in enumerate(manifest.node_types) if not own.has_table):
        roles = [[end == of for end in manifest.ends(number)] for number in range(len(changes))]
        lost = [np.empty(0, np.int64)]
        for change, (is_src, is_dst) in zip(changes, roles, strict=True):
            lost += [change.emptied & 0xFFFFFFFF] * is_src + [change.emptied >> 32] * is_dst
        orphans = np.setdiff1d(np.concatenate(lost), roster.removed[of])
        for number, (is_src, is_dst) in enumerate(roles):
            into, out_of = (orphans if is_end else orphans[:0] for is_end in (is_dst, is_src))
            ends = edges_after(stored, number, changes[number], into, out_of)
            orphans = np.setdiff1d(orphans, np.append(ends >> 32, ends & 0xFFFFFFFF))
        roster.remove(of, orphans)
