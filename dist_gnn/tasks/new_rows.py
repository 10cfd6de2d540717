"""Users' raw rows and edges, checked and encoded as at training time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.columns import Feature, Roles
from dist_gnn.errors import UserError, listed
from dist_gnn.graph.extended import Additions
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.shard_spec import ShardSpec
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tables.evidence import spelling_of_new_rows
from dist_gnn.tables.features import converted
from dist_gnn.tables.labels import LabelReader, label_text, without_nulls
from dist_gnn.tables.pieces import ROW_NUMBER, SAVED_INDEX
from dist_gnn.tables.source import Source, Table
from dist_gnn.tables.spelling import refuse
from dist_gnn.tables.types import decoded
from dist_gnn.tables.values import as_integers, as_keys, as_text, as_weights, keys_like
from dist_gnn.tasks.new_edges import merged


@dataclass(frozen=True)
class NewNodes:
    keys: pa.Array  # as the user wrote them
    nodes: np.ndarray  # their numbers, which follow those of the stored nodes
    column: pa.Array | None  # the one that `role` asked for, as text
    additions: Additions


@dataclass(frozen=True)
class Pairs:
    keys: dict[str, pa.Array]  # `src` and `dst`, as the user wrote them
    ends: np.ndarray  # (2, pairs) nodes
    weights: np.ndarray
    features: np.ndarray


def _joined(pieces: Sequence[pa.Array], untyped: bool) -> pa.Array:
    """The keys of all chunks. Text from an `untyped` file becomes integers if every key is one."""
    if all(pa.types.is_integer(piece.type) for piece in pieces):
        return pa.concat_arrays([pa.array([], pa.int64()), *pieces])
    text = pa.concat_arrays([piece.cast(pa.string()) for piece in pieces])
    return numbers if untyped and (numbers := as_integers(text)).null_count == 0 else text


def _spelling(table: Table, column: str, kind: str, known: str | None, roles: Roles) -> str | None:
    return known if known and kind in roles.flagged else spelling_of_new_rows(table, column, kind, known)


@dataclass(frozen=True)
class RowReader:
    """Reads tables with the stored graph's column names, or the standard ones."""

    spec: ShardSpec
    index: KeyIndex
    encoder: Encoder
    pair_width: int  # of the features of a pair to score; 0 if the task reads none
    takes_new_nodes: bool

    @property
    def manifest(self) -> Manifest:
        return self.spec.stored.manifest

    def _open(self, source: Source, what: str, roles: Sequence[str]) -> Table:
        stored = self.manifest.node_roles if "id" in roles else self.manifest.edge_roles
        own = [stored.names[role] for role in roles]
        if ROW_NUMBER in own:
            names = [list(roles)]
        elif own[0] == SAVED_INDEX:
            names = [list(roles), own]
        else:
            names = [own, list(roles)]
        unlabelled = [name for name in stored.header if name not in map(stored.names.get, ("label", "split"))]
        errors = []
        for header in [stored.header, unlabelled, None] if stored.header else [None]:
            for required in names:
                try:
                    return Table(source, what, dict.fromkeys(required, ""), header)
                except UserError as error:
                    errors.append(error)
        raise errors[0]

    def _spelled(self, table: Table, feature: Feature) -> Feature:
        column = table.require(feature.name)
        roles = self.manifest.node_roles
        return replace(feature, spelling=_spelling(table, column, feature.kind, feature.spelling, roles))

    def _label_reader(self, table: Table, column: str) -> Callable[[pa.Array], pa.Array]:
        if self.spec.stored.schema("nodes").field("label").type == pa.string():
            return lambda labels: without_nulls(label_text(decoded(labels)))  # 1.10 is not 1.1 there
        roles = self.manifest.node_roles
        return LabelReader(table, column, _spelling(table, column, "number", roles.decimal, roles)).read

    def _comparable(self, keys: pa.Array) -> pa.Array:
        """Text in which 7 and 7.0 are one id, if the graph's ids are numbers."""
        return pc.coalesce(keys_like(keys, self.index.type).cast(pa.string()), keys.cast(pa.string()))

    def _stored(self, keys: pa.Array) -> np.ndarray:
        return self.index.find(keys_like(keys, self.index.type))

    def stored_nodes(self, source: Source) -> tuple[pa.Array, np.ndarray]:
        """The keys and the nodes of a list of ids."""
        table = self._open(source, "id", ["id"])
        keys = [pa.array([], self.index.type)]
        nodes = [np.empty(0, int)]
        for chunk in table.chunks([]):
            with chunk.column(table.identity[0]) as column:
                keys.append(keys_like(as_keys(column), self.index.type))
                nodes.append(self.index.find(keys[-1]))
                refuse(
                    nodes[-1] < 0,
                    lambda _: "is not in the graph. New nodes go in --nodes, with their features.",
                )
        return pa.concat_arrays(keys), np.concatenate(nodes)

    def new_nodes(self, nodes: Source, edges: Source | None, role: str | None = None) -> NewNodes:
        """`role`, "label" or "graph", asks for that column too."""
        if not self.takes_new_nodes:
            raise UserError(
                "This model is built from the stored graph's eigenvectors, which new nodes lack. Use chebnet."
            )
        table = self._open(nodes, "node", ["id"])
        columns = {self._spelled(table, each): table.require(each.name) for each in self.encoder.features}
        label = role and (table.find(self.manifest.node_roles.names.get(role, role)) or table.require(role))
        keys = []
        labels = [pa.array([], pa.string())]
        read_label = self._label_reader(table, label) if label and role == "label" else as_text
        features = [np.empty((0, self.encoder.width), np.float32)]
        for chunk in table.chunks([*columns.values(), *([label] if label else [])]):
            with chunk.column(table.identity[0]) as column:
                keys.append(as_keys(column))
                remedy = "is already stored in the graph. Give it a new id. To predict it, use --ids."
                refuse(self._stored(keys[-1]) >= 0, lambda _: remedy)  # noqa: B023
            stored = {
                feature.stored_name: converted(chunk, name, feature) for feature, name in columns.items()
            }
            features.append(self.encoder.encode(pa.record_batch({"id": keys[-1]} | stored)))
            if label:
                with chunk.column(label) as column:
                    labels.append(read_label(column))
        all_keys = _joined(keys, table.is_untyped(table.identity[0]) and pa.types.is_integer(self.index.type))
        known = self._comparable(all_keys)
        values, counts = known.value_counts().flatten()
        if repeats := values.filter(pc.greater(counts, 1))[:6].to_pylist():
            raise UserError(f"{table.name} has duplicate ids: {listed(repeats)}. Keep one row per node.")
        if edges is None:
            edges = pa.table({"src": [], "dst": []})
        found = self._pairs(edges, known, self.spec.edge_width, are_edges=True)
        additions = merged(np.concatenate(features), found.ends, found.weights, found.features, self.manifest)
        numbers = self.manifest.nodes + np.arange(len(all_keys))
        return NewNodes(all_keys, numbers, pa.concat_arrays(labels) if label else None, additions)

    def pairs(self, source: Source, new: NewNodes | None) -> Pairs:
        """Pairs to score, of stored or new nodes."""
        new_keys = self._comparable(new.keys) if new else pa.array([], pa.string())
        return self._pairs(source, new_keys, self.pair_width, are_edges=False)

    def _nodes_of(self, keys: pa.Array, new_keys: pa.Array) -> np.ndarray:
        places = pc.index_in(self._comparable(keys), new_keys).fill_null(-1).to_numpy().astype(np.int64)
        nodes = np.where(places >= 0, self.manifest.nodes + places, self._stored(keys))
        refuse(nodes < 0, lambda _: "is an unknown id: neither stored nor new. Mend or drop that row.")
        return nodes

    def _pairs(self, source: Source, new_keys: pa.Array, width: int, are_edges: bool) -> Pairs:
        table = self._open(source, "edge" if are_edges else "pair", ["src", "dst"])
        weight = are_edges and (
            table.find(self.manifest.edge_roles.names.get("weight", "weight")) or table.find("weight")
        )
        roles = self.manifest.edge_roles
        decimal = _spelling(table, weight, "number", roles.decimal, roles) if weight else None
        keys: dict[str, list[pa.Array]] = {"src": [], "dst": []}
        ends = [np.empty((2, 0), np.int64)]
        weights = [np.empty(0, np.float32)]
        features = [np.empty((0, width), np.float32)]
        for chunk in table.chunks([name for name in (weight, width and table.find("features")) if name]):
            pair = []
            for end, name in zip(keys.values(), table.identity, strict=True):
                with chunk.column(name) as column:
                    end.append(as_keys(column))
                    pair.append(self._nodes_of(end[-1], new_keys))
            ends.append(np.stack(pair))
            if are_edges and len(old := np.flatnonzero(ends[-1].max(axis=0) < self.manifest.nodes)):
                raise UserError(
                    f"{chunk.describe(old[0])} joins two stored nodes. Give only the new nodes' edges."
                )
            with chunk.column(weight or table.identity[0]) as column:
                weights.append(as_weights(column, decimal) if weight else np.ones(len(column), np.float32))
            values = (
                converted(chunk, table.require("features"), self.manifest.edge_roles.features[0]).flatten()
                if width
                else []
            )
            features.append(np.asarray(values, np.float32).reshape(len(chunk), width))
        numbered = table.is_untyped(table.identity[0]) and pa.types.is_integer(self.index.type)
        named = {end: _joined(pieces, numbered) for end, pieces in keys.items()}
        return Pairs(named, np.concatenate(ends, axis=1), np.concatenate(weights), np.concatenate(features))
