"""The differences between a node type's whole table and its stored rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.store.history import has_revisions, revision_rows
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.reader import split_codes
from dist_gnn.store.row_checks import duplicate_ids_error
from dist_gnn.store.sorted_arrays import NONE, among, last_of_each, union
from dist_gnn.store.times import latest_time, time_columns
from dist_gnn.store.updates.differences import Buckets, bucket_count, mixed, row_hashes, unmatched
from dist_gnn.store.updates.sync_ids import SyncedIds
from dist_gnn.store.updates.update import new_rows
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.labels import label_text, labels_like
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.rows import Keep, RowReader, Rows, link_role
from dist_gnn.tables.schema.definition import FOREVER, NO_SPLIT, NO_TIME
from dist_gnn.tables.source import Source

_RECORD = pa.schema({"hash": pa.uint64(), "number": pa.int64()})
_NODES_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class NodeDifferences:
    rows: Rows  # the table's rows that are new or changed
    gone: np.ndarray  # the stored nodes that the table lacks, ascending
    are_bare: np.ndarray  # which of those had no row before either, and only came from being named


def _joined(records: list[pa.RecordBatch], name: str) -> np.ndarray:
    return pa.concat_batches(records)[name].to_numpy()


class NodeComparison:
    """Hashes each row on both sides. A row with a key is hashed with its node, and one without by content."""

    def __init__(
        self, ids: SyncedIds, reader: RowReader, node_type: int, source: Source, keeps_past: bool
    ) -> None:
        self._ids = ids
        self._stored = stored = ids.stored
        self._reader = reader
        self._node_type = node_type
        self._source = source
        self._definition = stored.manifest.node_types[node_type]
        self._links = stored.manifest.links(node_type)
        self._is_keyless = ids.is_keyless(node_type)
        self._keeps_past = keeps_past
        self._features = [feature.stored_name for feature in self._definition.roles.features]
        self._others = list[str]()  # those of label, split and time that are compared

    def _read(self, keep: Keep) -> Rows:
        return new_rows(
            self._stored, replace(self._reader, keep=keep), "nodes", self._node_type, self._source
        )

    def _note_columns(self, rows: Rows) -> None:
        roles = self._definition.roles
        needed = {feature.stored_name: feature.name for feature in roles.features}
        needed |= {link_role(link): name for link, name in self._links.items()}
        needed |= {role: roles.names[role] for role in ("label", "time") if role in roles.names}
        if not roles.time_kind:
            needed.pop("time", None)
        if missing := [name for column, name in needed.items() if column not in rows.columns]:
            raise UserError(f"{rows.name} has no column {listed(missing)}. --sync needs all stored columns.")
        # Where the past is kept, a stored row's time stays as it is, and so makes no difference.
        compares_time = "time" in needed and (self._is_keyless or not self._keeps_past)
        self._others = [name for name in ("label", "split") if name in rows.columns] + [
            "time"
        ] * compares_time

    def _cell_hashes(self, columns: Mapping[str, pa.Array], nodes: np.ndarray) -> np.ndarray:
        hashes = row_hashes({name: columns[name] for name in self._features + self._others}, len(nodes))
        return hashes if self._is_keyless else hashes + mixed(nodes, "node")

    def _given_hashes(self, rows: Rows) -> np.ndarray:
        self._note_columns(rows)
        columns = dict(rows.columns)
        if "label" in columns:  # written as the stored labels are
            label_type = self._stored.schema("nodes", self._node_type).field("label").type
            columns["label"] = label_text(labels_like(columns["label"], label_type))
        nodes = (
            np.zeros(len(rows), np.int64)
            if self._is_keyless
            else self._ids.find(self._node_type, columns["id"])
        )
        hashes = self._cell_hashes(columns, nodes)
        for link in self._links:
            places, links = rows.exploded(link_role(link))
            linked_type = self._stored.manifest.ends(link)[1]
            targets, is_link = self._ids.stored_ends(
                linked_type, links.columns[link_role(link)], is_link=True
            )
            if linked_type == self._node_type:
                is_link &= (targets != nodes[places]) | (targets < 0)  # a link to itself is dropped
            if links is not rows:  # a list may repeat an id
                is_link &= np.isin(np.arange(len(places)), last_of_each(places << 32 | targets + 1))
            np.add.at(hashes, places[is_link], mixed(targets[is_link], link))
        return hashes

    def _add_links(self, hashes: np.ndarray, span: range, link: int) -> None:
        """Add the current links of the nodes in `span`. If the past is not kept, any history differs."""
        stored = self._stored
        reverse = stored.manifest.metagraph.edge_types_of(link)[1]
        for edges in stored.scan("edges", ["src", *time_columns(stored, reverse)], span, reverse):
            nodes, terms = edges["dst"].to_numpy(), mixed(edges["src"].to_numpy(), link)
            if "until" in edges.schema.names:
                has_ended = edges["until"].to_numpy() < FOREVER
                if self._keeps_past:
                    terms[has_ended] = 0
                else:
                    terms += has_ended | (edges["time"].to_numpy() > node_times(stored)[nodes])
            np.add.at(hashes, nodes - span.start, terms)

    def _revise(self, hashes: np.ndarray, first_rows: np.ndarray, span: range) -> None:
        """Replace the features' hashes, `first_rows`, by those of the latest revisions.

        If the past is not kept, any revision that differs from the first row is a difference.
        """
        latest = first_rows.copy()
        for rows in revision_rows(
            self._stored, self._node_type, self._features, np.arange(span.start, span.stop)
        ):
            nodes = rows["node"].to_numpy()
            rows = rows.filter((nodes >= span.start) & (nodes < span.stop))
            places = rows["node"].to_numpy() - span.start
            revised = row_hashes({name: rows[name] for name in self._features}, len(rows))
            if self._keeps_past:
                last = last_of_each(places)
                latest[places[last]] = revised[last]
            else:
                latest[places[revised != first_rows[places]]] += np.uint64(1)
        hashes += latest - first_rows

    def _stored_hashes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The type's nodes and their rows' hashes, in chunks."""
        stored, size = self._stored, self._stored.manifest.size
        is_revised = has_revisions(stored, self._node_type)
        for start in range(0, size, _NODES_AT_ONCE):
            span = range(start, min(start + _NODES_AT_ONCE, size))
            hashes, features = np.zeros((2, len(span)), np.uint64)
            nodes = [NONE]
            for rows in stored.scan("nodes", self._features + self._others, span, self._node_type):
                columns = dict(zip(rows.schema.names, rows.columns, strict=True))
                if "label" in columns:
                    columns["label"] = label_text(columns["label"])
                if "split" in columns:
                    columns["split"] = pa.array(split_codes(columns["split"]))
                nodes.append(rows["node"].to_numpy())
                hashes[nodes[-1] - start] = self._cell_hashes(columns, nodes[-1])
                if is_revised:
                    features[nodes[-1] - start] = row_hashes(
                        {name: rows[name] for name in self._features}, len(rows)
                    )
            if len(found := np.concatenate(nodes)):
                if is_revised:
                    self._revise(hashes, features, span)
                for link in self._links:
                    self._add_links(hashes, span, link)
                yield found, hashes[found - start]

    def _bare_hashes(self, nodes: np.ndarray) -> np.ndarray:
        """The hashes that these nodes have if no row describes them."""
        columns = {
            feature.stored_name: null_column(feature, len(nodes))
            for feature in self._definition.roles.features
        }
        columns["label"] = pa.nulls(len(nodes), pa.string())
        columns["split"] = pa.array(np.full(len(nodes), NO_SPLIT))
        columns["time"] = pa.array(np.full(len(nodes), NO_TIME))
        return self._cell_hashes(columns, nodes)

    def _unmatched(self, folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The table's rows that match no stored row, and the nodes that match no row, with their hashes."""
        count = bucket_count(16 * self._stored.manifest.nodes_by_type[self._node_type])
        given, stored = (Buckets(folder / name, _RECORD, count) for name in ("given", "stored"))

        def note(first: int, _: int, read: Callable[[], Rows]) -> np.ndarray:
            hashes = self._given_hashes(read())
            given.add(pa.record_batch([hashes, first + np.arange(len(hashes))], _RECORD), hashes)
            return NONE

        self._read(note)
        for nodes, hashes in self._stored_hashes():
            stored.add(pa.record_batch([hashes, nodes], _RECORD), hashes)
        rows, gone = [], []
        for new, old in zip(given, stored, strict=True):
            left = unmatched(new["hash"].to_numpy(), old["hash"].to_numpy())
            rows.append(new.take(left[0]))
            gone.append(old.take(left[1]))
        order = _joined(gone, "number").argsort()
        return np.sort(_joined(rows, "number")), _joined(gone, "number")[order], _joined(gone, "hash")[order]

    def _revisions(self, differing: Rows, is_repeated: np.ndarray) -> Rows:
        """The rows to apply, if some ids have several rows.

        Only an id's last row says what holds now. Its rows from before the graph's latest time are past.
        """
        keys = self._ids.text(self._node_type, differing.columns["id"])
        if not (self._keeps_past and "time" in differing.columns):
            examples = keys.filter(is_repeated).unique()
            error = duplicate_ids_error(
                differing.name, differing.roles, len(examples), examples[:6].to_pylist(), False
            )
            if "time" in differing.columns:
                raise UserError(
                    f"{error} If these rows are revisions, leave --correct out, or partition again."
                )
            raise error
        rows = self._read(
            lambda _, __, read: np.flatnonzero(
                pc.is_in(self._ids.text(self._node_type, read().columns["id"]), keys)
            )
        )
        nodes, times = self._ids.find(self._node_type, rows.columns["id"]), rows.columns["time"].to_numpy()
        order = np.lexsort([times, nodes])
        is_twice = (
            (np.diff(nodes[order]) == 0) & (times[order][1:] == times[order][:-1]) & (nodes[order][1:] >= 0)
        )
        last = order[last_of_each(nodes[order])]
        stored = [hashes[among(found, union(nodes))[0]] for found, hashes in self._stored_hashes()]
        is_wanted = (nodes < 0) | (times > latest_time(self._stored))
        is_wanted[last] |= ~np.isin(self._given_hashes(rows)[last], np.concatenate(stored))
        is_wanted[order[1:][is_twice]] = is_wanted[order[:-1][is_twice]] = True  # so that they are refused
        return rows.take(np.flatnonzero(is_wanted))

    def differences(self, folder: Path) -> NodeDifferences:
        """`folder` is an empty one, for the hashes."""
        numbers, gone, gone_hashes = self._unmatched(folder)
        rows = self._read(
            lambda first, count, _: numbers[slice(*numbers.searchsorted([first, first + count]))] - first
        )
        if self._is_keyless:
            rows = replace(rows, columns=rows.columns | {"id": pa.array(np.arange(len(rows)))})
            return NodeDifferences(rows, gone, np.zeros(len(gone), bool))
        nodes = self._ids.find(self._node_type, rows.columns["id"])
        is_changed, _ = among(gone, union(nodes))
        is_repeated = (nodes >= 0) & ~among(nodes, gone)[0]  # another row of that id matched
        is_repeated[np.setdiff1d(np.arange(len(nodes)), last_of_each(nodes))] = True
        is_repeated &= nodes >= 0
        if is_repeated.any():
            rows = self._revisions(rows, is_repeated)
        if rows.roles.names["id"] == ROW_NUMBER:  # other tables name these numbers, so they are real ids
            rows = replace(rows, roles=replace(rows.roles, names=rows.roles.names | {"id": "id"}))
        gone, gone_hashes = gone[~is_changed], gone_hashes[~is_changed]
        return NodeDifferences(
            rows, gone, (gone_hashes == self._bare_hashes(gone)) & self._definition.adds_unknown
        )
