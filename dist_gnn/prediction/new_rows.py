"""A request's rows: read into a `Delta`, like an update's, and then encoded."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.clock import ByNode
from dist_gnn.loader.features.history import History
from dist_gnn.loader.inputs.input import EdgesByType, Input
from dist_gnn.loader.overlay import AddedEdges, Additions, added_arrays
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.store.indexes.node_arrays import key_hashes, node_hashes, node_times
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, reversed_pairs
from dist_gnn.store.times import with_since
from dist_gnn.store.updates.delta import Delta, ReadFeatures
from dist_gnn.store.updates.delta_edges import MayBeStored
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.rows import Rows
from dist_gnn.tables.schema.definition import NO_TIME


class NewRows:
    def __init__(
        self,
        spec: ShardSpec,
        inputs: Sequence[Input],
        nodes: Sequence[tuple[int, Rows]],
        edges: Sequence[tuple[int, Rows]],
        changed: Sequence[tuple[int, Rows]] = (),
        may_be_stored: MayBeStored | None = None,
    ) -> None:
        """Each of the request's tables comes with the number of its type or relation."""
        self._spec = spec
        self._inputs = inputs
        self.given = {"nodes": [*nodes, *changed], "edges": list(edges)}  # to check their values' ranges
        self.stored = stored = spec.stored
        relations_read = [relation for relation, encoder in enumerate(spec.edge_encoders) if encoder]
        for fitted in inputs:
            relations_read += fitted.relations_read(stored.manifest)
        columns_read = [encoder.stored_names for encoder in spec.encoders]
        self.delta = Delta(stored, read=ReadFeatures(relations_read, columns_read, may_be_stored))
        added = self.delta.add(nodes, edges, changed)
        # These four describe the rows of the target type, in the request's order.
        self._target_rows = list[Rows]()
        self.target_keys = list[pa.Array]()
        self.target_nodes = NONE
        self.target_times = np.empty(0)  # a revision's time differs from its node's
        for (node_type, rows), (keys, numbers) in zip(nodes, added, strict=True):
            if node_type != stored.target.node_type:
                continue
            self._target_rows.append(rows)
            self.target_keys.append(keys if rows.is_numbered else self.keys_as_written(rows, "id", node_type))
            self.target_nodes = np.append(self.target_nodes, numbers)
            times = rows.columns.get("time", np.full(len(numbers), NO_TIME))
            self.target_times = np.append(self.target_times, times)

    def target_column(self, role: str) -> pa.Array:
        """The `label` or `graph` of the target type's rows, as text. Refuses a table without that column."""
        chunks = [pa.array([], pa.string())]
        for rows in self._target_rows:
            if role not in rows.columns:
                rows.table.require(role)
            chunks.append(rows.columns[role])
        return pa.concat_arrays(chunks)

    def keys_as_written(self, rows: Rows, role: str, node_type: int) -> pa.Array:
        """A column of ids as the answer shows it."""
        return rows.as_written(role, self.delta.ids.types[node_type].key_type == "integer")

    def _new_times(self, column: str, null: float, node_types: Sequence[int]) -> np.ndarray:
        """A column of times, with an entry for each new node. Nodes of other types get `null`."""
        ids = self.delta.ids
        times = np.full(ids.size - ids.first_new, null)
        for node_type in node_types:
            nodes, values = self.delta.columns[node_type].get(column)
            times[nodes - ids.first_new] = known_at_times(values)
        return times

    def node_times(self) -> ByNode:
        """The time of each stored and each new node."""
        all_types = range(len(self.delta.columns))
        return ByNode(node_times(self.stored), self._new_times("time", NO_TIME, all_types))

    def resolve(self) -> None:
        """Join the rows to the graph. With time, a request cannot take a stored edge away."""
        self.delta.resolve()
        manifest = self.stored.manifest
        for relation, (lost, _) in self._net_changes.items():
            if manifest.time and len(lost):
                raise UserError(
                    f"This call would end or alter {len(lost):,} stored edge(s) of "
                    f"{manifest.relations[relation].name}. In a graph with time, a call can only add edges. "
                    "Give a new edge a time of its own, leave a changed link out, or use `update`."
                )

    @cached_property
    def _net_changes(self) -> dict[int, tuple[np.ndarray, pa.RecordBatch]]:
        changes = self.delta.changes.items()
        return {relation: self.delta.relation(relation).net(change) for relation, change in changes}

    def _hidden(self) -> dict[int, np.ndarray]:
        """For each edge type, the pairs whose stored edges the request replaces or removes."""
        hidden = dict[int, np.ndarray]()
        for relation, (lost, _) in self._net_changes.items():
            if len(lost):
                edge_types = self.stored.manifest.metagraph.edge_types_of(relation)
                hidden |= dict(zip(edge_types, [lost, reversed_pairs(lost)], strict=False))
        return hidden

    def _changed_rows(self) -> dict[int, tuple[np.ndarray, Tensor]]:
        """For each node type, the changed nodes and their encoded rows."""
        return {
            node_type: (rows["node"].to_numpy(), shared(self._spec.encoders[node_type].encode(rows)))
            for node_type, rows in self.delta.revisions.items()
            if len(rows)
        }

    def edges(self, times: ByNode | None) -> EdgesByType:
        """The new edges of each edge type, with the stored columns. `times` are the `node_times`, if any."""
        edges = []
        for relation, (_, added) in self._net_changes.items():
            others = dict(zip(added.schema.names[1:], added.columns[1:], strict=True))
            ends = added["ends"].to_numpy()
            dst, src = ends >> 32, ends & LOW_HALF
            for edge_type in self.stored.manifest.metagraph.edge_types_of(relation):
                rows = pa.record_batch({"dst": dst, "src": src} | others)
                edges.append((edge_type, rows if times is None else with_since(rows, times)))
                dst, src = src, dst  # a relation's second edge type is its reverse
        return edges

    def _encoded_rows(self) -> TypedRows:
        """The new nodes' features as a shard would hold them."""
        ids = self.delta.ids
        count = ids.size - ids.first_new
        types, index = np.zeros(count, np.int8), np.zeros(count, np.int32)
        tables = []
        for node_type, (encoder, nodes) in enumerate(zip(self._spec.encoders, ids.new, strict=True)):
            places = np.sort(nodes) - ids.first_new
            types[places], index[places] = node_type, np.arange(len(places))
            encoded = encoder.blank(0)
            if len(nodes):
                columns = {name: self.delta.columns[node_type].get(name)[1] for name in encoder.stored_names}
                encoded = encoder.encode(pa.record_batch(columns or {"node": nodes}))
            tables.append(shared(encoded))
        return TypedRows(tables, shared(types), shared(index))

    def key_hashes(self) -> np.ndarray:
        """The hashes that the new nodes' keys would have if they were stored."""
        ids = self.delta.ids
        hashes = np.zeros(ids.size - ids.first_new, np.int64)
        for node_type, nodes in enumerate(ids.new):
            if len(nodes):
                hashes[nodes - ids.first_new] = key_hashes(
                    self.typed_keys(node_type, ids.new_keys(node_type))
                )
        return hashes

    def typed_keys(self, node_type: int, keys: pa.Array) -> pa.Array:
        """Keys in the type's own key type, or as they are if some do not fit it."""
        typed = self.delta.ids.typed(node_type, keys)
        return keys if typed.null_count else typed

    def additions(self, times: ByNode | None) -> Additions | None:
        """What to lay over the graph, or None if nothing. `times` are the `node_times`, if any."""
        ids = self.delta.ids
        if ids.size == ids.first_new and not (self.delta.changes or self.delta.revisions):
            return None
        rows = self._encoded_rows()
        hashes = None if times is None else ByNode(node_hashes(self.stored), self.key_hashes())
        edges = self.edges(times)
        arrays = added_arrays(self._spec, edges, hashes)
        known_at = [
            [
                self._new_times(column.stored_name, np.inf, [node_type])
                for column in table.roles.known_at_columns
            ]
            for node_type, table in enumerate(ids.types)
        ]
        return Additions(
            rows,
            keys=[(ids.new_keys(node_type), nodes) for node_type, nodes in enumerate(ids.new)],
            edges=AddedEdges(rows.types, **{name: shared(array) for name, array in arrays.items()}),
            times=np.empty(0) if times is None else times.new,
            hashes=np.empty(0, np.int64) if hashes is None else hashes.new,
            known_at=known_at,
            revisions=self.delta.revisions,
            for_inputs=[fitted.read_new_rows(self.delta, edges) for fitted in self._inputs],
            blank_histories={
                of: History(self._spec.encoders[of], ids.types[of].roles, [], [])
                for of in self.delta.revisions
            },
            changed=self._changed_rows() if times is None else {},
            hidden=self._hidden(),
        )
