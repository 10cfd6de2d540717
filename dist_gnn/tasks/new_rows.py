"""Users' raw rows and edges, checked and encoded as at training time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.graph.clock import ByNode
from dist_gnn.graph.extended import Additions
from dist_gnn.graph.shard_spec import ShardSpec
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.manifest import Manifest
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tables.labels import LabelReader, label_text, without_nulls
from dist_gnn.tables.named import (
    Named,
    feature_columns,
    open_table,
    spelling_in,
    stored_form,
    time_reader,
    weight_column,
)
from dist_gnn.tables.schema import Feature, Roles
from dist_gnn.tables.source import Chunk, Source, Table
from dist_gnn.tables.spelling import refuse
from dist_gnn.tables.values import (
    are_gaps,
    as_integers,
    as_keys,
    as_text,
    as_weights,
    decoded,
    is_text,
    keys_like,
    link_keys,
)
from dist_gnn.tasks.arrivals import Arrivals
from dist_gnn.tasks.examples import Examples
from dist_gnn.tasks.new_edges import additions, edge_rows
from dist_gnn.tasks.new_times import GivenTimes, StoredTimes, asked_times

_UNKNOWN = "is an unknown id: neither stored nor new. Mend or drop that row."


@dataclass(frozen=True)
class RowReader:
    """What it takes to read new rows for one model and graph."""

    spec: ShardSpec
    indices: Sequence[KeyIndex]  # by type
    encoders: Sequence[Encoder]
    edge_encoders: Sequence[Encoder | None]  # by relation; None if messages carry none of its features
    pair_encoder: Encoder | None  # of a pair to score
    labels_are_text: bool
    takes_new_nodes: bool
    times: StoredTimes | None

    @property
    def manifest(self) -> Manifest:
        return self.spec.stored.manifest


@dataclass(frozen=True)
class Pairs:
    keys: dict[str, pa.Array]  # `src` and `dst`, as the user wrote them
    ends: np.ndarray  # (2, pairs) nodes
    features: np.ndarray
    times: GivenTimes | None


@dataclass(frozen=True)
class Listed:
    keys: pa.Array
    nodes: np.ndarray
    times: GivenTimes | None = None


def joined_keys(pieces: Sequence[pa.Array], numbered: bool = False) -> pa.Array:
    """With `numbered`, text becomes integers if every key is one."""
    if all(pa.types.is_integer(piece.type) for piece in pieces):
        return pa.concat_arrays([pa.array([], pa.int64()), *pieces])
    text = pa.concat_arrays([piece.cast(pa.string()) for piece in pieces])
    return numbers if numbered and (numbers := as_integers(text)).null_count == 0 else text


def _feature_columns(table: Table, encoder: Encoder | None, roles: Roles) -> dict[str, Feature]:
    return feature_columns(table, encoder.features if encoder else (), roles)


class NewRows:
    """The tables of one call. They have the stored graph's column names, or the standard ones."""

    def __init__(
        self, reader: RowReader, nodes: Named, edges: Named, role: str | None = None, at: float | None = None
    ) -> None:
        """`role`, "label" or "graph", asks for that column of the target type too."""
        if (nodes or edges) and not reader.takes_new_nodes:
            raise UserError(
                "This model is built from the stored graph's eigenvectors, which new nodes lack. Use chebnet."
            )
        self.warnings = list[str]()  # about the times asked for
        self._reader = reader
        self._at = at
        self._manifest = reader.manifest
        self._target = reader.spec.stored.target
        self._arrivals = Arrivals(reader.manifest.nodes, reader.indices, reader.encoders)
        self._edges = defaultdict[int, list[pa.RecordBatch]](list)
        self._links = list[tuple[int, np.ndarray, Chunk]]()  # they may name any later row
        self._keys = list[pa.Array]()  # of the target type's rows
        self._nodes = [np.empty(0, np.int64)]
        self._column = [pa.array([], pa.string())]
        for node_type, source in nodes:
            self._read_nodes(node_type, source, role if node_type == self._target.node_type else None)
        for link in self._links:
            self._read_link(*link)
        for relation, source in edges:
            self._read_edges(relation, source)
        if reader.times:
            self._inherit_times(reader.times)

    def _inherit_times(self, stored: StoredTimes) -> None:
        """Each round passes them along one more link."""
        times = self._arrivals.times
        links = [
            rows for number, own in self._edges.items() if self._manifest.gives_time(number) for rows in own
        ]
        for rows in links * len({*self._edges}):
            linked = ByNode(stored.nodes, times)[rows["dst"].to_numpy()]
            times[rows["src"].to_numpy() - self._arrivals.first] = linked

    def timed(self, examples: Examples, given: GivenTimes | None = None, has_own: bool = False) -> Examples:
        """As of --at, or else the `given` times, or else their nodes' own, or else the latest."""
        if not (stored := self._reader.times):
            return examples
        of_nodes = ByNode(stored.nodes, self._arrivals.times)
        of_edges = [rows["time"].to_numpy() for own in self._edges.values() for rows in own]
        new = [self._arrivals.times, *of_edges]
        wishes = [
            self._at,
            given.times if given else None,
            of_nodes[examples.nodes.numpy()] if has_own else None,
            stored.default(new),
        ]
        times = asked_times(examples, of_nodes, wishes, self._manifest.time)
        self.warnings = stored.outside_warnings(times, new)
        return examples.at(times)

    def _given_times(self, table: Table, roles: Roles) -> GivenTimes | None:
        return None if self._at is not None else GivenTimes.of(table, roles, self._manifest.time)

    def of_target(self) -> tuple[list[pa.Array], np.ndarray]:
        """The keys and nodes of the target type's rows. The list is empty if no such table was given."""
        return self._keys, np.concatenate(self._nodes)

    def named_targets(self) -> tuple[pa.Array, np.ndarray]:
        """The target type's new nodes, also those that only edges name."""
        keys, nodes = self._arrivals.of_type(self._target.node_type)
        return joined_keys([keys], self._has_numbers(self._target.node_type)), nodes

    def column(self) -> pa.Array:
        """The one that `role` asked for, as text."""
        return pa.concat_arrays(self._column)

    def additions(self) -> Additions | None:
        if not self._arrivals.count:
            return None
        return additions(self._reader.spec, self._arrivals, self._edges, self._reader.times)

    def _has_numbers(self, node_type: int) -> bool:
        return pa.types.is_integer(self._reader.indices[node_type].type)

    def _as_written(self, table: Table, column: str, node_type: int, pieces: list[pa.Array]) -> pa.Array:
        return joined_keys(pieces, table.is_untyped(column) and self._has_numbers(node_type))

    def _label_reader(self, table: Table, column: str, roles: Roles) -> Callable[[pa.Array], pa.Array]:
        if self._reader.labels_are_text:
            return lambda labels: without_nulls(label_text(decoded(labels)))  # 1.10 is not 1.1 there
        return LabelReader(table, column, spelling_in(table, column, "number", roles.decimal, roles)).read

    def _read_nodes(self, node_type: int, source: Source, role: str | None) -> None:
        own = self._manifest.node_types[node_type]
        links = self._manifest.links(node_type)
        table = open_table(source, own.name, ["id"], own.roles, list(links.values()))
        columns = _feature_columns(table, self._reader.encoders[node_type], own.roles)
        label = role and (table.find(own.roles.names.get(role, role)) or table.require(role))
        read_label = self._label_reader(table, label, own.roles) if label and role == "label" else as_text
        keys = []
        nodes = []
        time, times_of = time_reader(table, own.roles, own.roles.time_kind)
        for chunk in table.chunks([*columns, *time, *([label] if label else [])]):
            with chunk.column(table.identity[0]) as column:
                keys.append(as_keys(column))
                remedy = "is already stored in the graph. Give it a new id. To predict it, use --ids."
                refuse(self._arrivals.stored(node_type, keys[-1]) >= 0, lambda _: remedy)  # noqa: B023
            nodes.append(
                self._arrivals.add(node_type, keys[-1], stored_form(chunk, columns), times_of(chunk))
            )
            self._links += [(relation, nodes[-1], chunk) for relation in links]
            if label:
                with chunk.column(label) as column:
                    self._column.append(read_label(column))
        values, counts = self._arrivals.of_type(node_type)[0].value_counts().flatten()
        if repeats := values.filter(pc.greater(counts, 1))[:6].to_pylist():
            raise UserError(f"{table.name} has duplicate ids: {listed(repeats)}. Keep one row per node.")
        if node_type == self._target.node_type:
            self._keys.append(self._as_written(table, table.identity[0], node_type, keys))
            self._nodes += nodes

    def _nodes_of(
        self, node_type: int, keys: pa.Array, may_add: bool, is_gap: np.ndarray | None = None
    ) -> np.ndarray:
        """-1 for a key that `is_gap`, unless a node has it."""
        nodes = self._arrivals.find(node_type, keys)
        # The graph's may have come from a text file, which trims them.
        if is_text(keys) and (nodes < 0).any():
            trimmed = self._arrivals.find(node_type, pc.utf8_trim_whitespace(keys))
            nodes = np.where(nodes < 0, trimmed, nodes)
        is_unknown = (nodes < 0) if is_gap is None else (nodes < 0) & ~is_gap
        if not (may_add and is_unknown.any()):
            refuse(is_unknown, lambda _: _UNKNOWN)
            return nodes
        self._arrivals.add_bare(node_type, keys.filter(is_unknown))
        return np.where(is_unknown, self._arrivals.find(node_type, keys), nodes)

    def _read_link(self, relation: int, sources: np.ndarray, chunk: Chunk) -> None:
        _, node_type = self._manifest.ends(relation)
        own = self._manifest.node_types[node_type]
        with chunk.column(
            chunk.table.require(self._manifest.relations[relation].roles.names["dst"])
        ) as column:
            keys = link_keys(column)
            takes_any_word = not own.has_table and own.key_type == "text"  # as in `partition`
            is_gap = np.asarray(keys.is_null()) if takes_any_word else are_gaps(keys)
            nodes = self._nodes_of(node_type, keys, own.adds_unknown, is_gap)
        self._edges[relation].append(edge_rows(sources[nodes >= 0], nodes[nodes >= 0], None, {}))

    def _ends(self, relation: int, chunk: Chunk, are_edges: bool) -> tuple[list[pa.Array], list[np.ndarray]]:
        keys = []
        nodes = []
        for name, node_type in zip(chunk.table.identity, self._manifest.ends(relation), strict=True):
            own = self._manifest.node_types[node_type]
            with chunk.column(name) as column:
                keys.append(as_keys(column))
                nodes.append(
                    self._nodes_of(node_type, keys[-1], own.adds_unknown if are_edges else not own.has_table)
                )
        return keys, nodes

    def _read_edges(self, relation: int, source: Source) -> None:
        own = self._manifest.relations[relation]
        table = open_table(source, own.name, ["src", "dst"], own.roles)
        columns = _feature_columns(table, self._reader.edge_encoders[relation], own.roles)
        weight = weight_column(table, own.roles, own.is_link)
        decimal = spelling_in(table, weight, "number", own.roles.decimal, own.roles) if weight else None
        time, times_of = time_reader(table, own.roles, own.roles.time_kind)
        for chunk in table.chunks([*columns, *time, *([weight] if weight else [])]):
            _, (sources, destinations) = self._ends(relation, chunk, are_edges=True)
            if len(old := np.flatnonzero(np.maximum(sources, destinations) < self._manifest.nodes)):
                raise UserError(
                    f"{chunk.describe(old[0])} joins two stored nodes. Give only the new nodes' edges."
                )
            with chunk.column(weight or table.identity[0]) as column:
                weights = as_weights(column, decimal) if weight else None
            self._edges[relation].append(
                edge_rows(sources, destinations, weights, stored_form(chunk, columns), times_of(chunk))
            )

    def ids(self, source: Source) -> Listed:
        """A list of the target type's ids."""
        node_type = self._target.node_type
        table = open_table(source, "id", ["id"], self._manifest.node_types[node_type].roles)
        keys = [pa.array([], self._reader.indices[node_type].type)]
        nodes = [np.empty(0, int)]
        for chunk in table.chunks([]):
            with chunk.column(table.identity[0]) as column:
                written = as_keys(column)
                typed = keys_like(written, keys[0].type)
                keys.append(written if typed.null_count else typed)
                nodes.append(self._arrivals.find(node_type, written))
                remedy = "is not in the graph. New nodes go in --nodes, with their features."
                refuse(nodes[-1] < 0, lambda _: remedy)  # noqa: B023
        times = self._given_times(table, replace(self._manifest.node_types[node_type].roles, names={}))
        return Listed(joined_keys(keys), np.concatenate(nodes), times)

    def pairs(self, source: Source) -> Pairs:
        """Pairs of the target relation to score, of stored or new nodes."""
        relation = self._target.relation
        roles = self._manifest.relations[relation].roles
        table = open_table(source, "pair", ["src", "dst"], roles)
        encoder = self._reader.pair_encoder
        columns = _feature_columns(table, encoder, roles)
        keys = []
        ends = [np.empty((2, 0), np.int64)]
        features = [np.empty((0, encoder.width if encoder else 0), np.float32)]
        for chunk in table.chunks(list(columns)):
            own_keys, nodes = self._ends(relation, chunk, are_edges=False)
            keys.append(own_keys)
            ends.append(np.stack(nodes))
            rows = pa.record_batch(stored_form(chunk, columns))
            features.append(encoder.encode(rows) if encoder else np.empty((len(chunk), 0), np.float32))
        named = {
            end: self._as_written(table, table.identity[place], node_type, [own[place] for own in keys])
            for place, (end, node_type) in enumerate(
                zip(("src", "dst"), self._manifest.ends(relation), strict=True)
            )
        }
        return Pairs(
            named, np.concatenate(ends, axis=1), np.concatenate(features), self._given_times(table, roles)
        )
