"""`model.embeddings`: the row of a node's id in the model's table of embeddings.

The row takes two columns, which the model replaces by the embedding.
Row 0 stands for every id that has no embedding.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from dist_gnn.errors import UserError, suggestion
from dist_gnn.kernels.records import to_device
from dist_gnn.loader.examples.interactions import destination_type, steps_to_destination
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import EdgesByType, Input, InputReader, OpenedGraph, TrainingData
from dist_gnn.loader.inputs.node_values import NodeValues
from dist_gnn.loader.inputs.withholding import Withholding
from dist_gnn.store.indexes.keys import key_index, key_reader, nodes_by_key
from dist_gnn.store.updates.delta import Delta
from dist_gnn.tables.cells.values import keys_like

log = logging.getLogger("dist_gnn")

_ROW_BASE = 1 << 16

NewKeys = Sequence[tuple[pa.Array, np.ndarray]]  # for each node type: the new keys as text, and their nodes


def row_columns(rows: Tensor) -> Tensor:
    """Row numbers as two digits of base 2¹⁶. One float32 cannot tell the rows past 2²⁴ apart."""
    return torch.stack([rows // _ROW_BASE, rows % _ROW_BASE], 1).float()


def rows_in_columns(columns: Tensor) -> Tensor:
    """Undoes `row_columns`."""
    return columns[:, 0].long() * _ROW_BASE + columns[:, 1].long()


def _embedded_types(data: TrainingData) -> list[str]:
    """The names of the node types whose ids get embeddings."""
    stored, setting = data.stored, data.config.embeddings
    names = stored.manifest.type_names
    if isinstance(setting, list):
        if unknown := [name for name in setting if name not in names]:
            raise UserError(
                f"model.embeddings has the unknown type {unknown[0]!r}. {suggestion(unknown[0], names)}"
            )
        return setting
    chosen = names
    # A pair's history says more than ids, which go stale. So embed only the types without features.
    if setting == "auto" and data.scores_pairs:
        chosen = [node_type.name for node_type in stored.manifest.node_types if not node_type.roles.features]
    events_type = stored.target_relation.src
    if len(steps_to_destination(stored)) > 1:  # the events to predict will have new ids, so don't embed those
        ends = names[stored.target.node_type], names[destination_type(stored)]
        chosen = [name for name in chosen if name in ends or name != events_type]
    return chosen


def _visible_degrees(stored: TargetedGraph, view: View) -> np.ndarray:
    """Each node's in-degree plus out-degree, over the edges that `view` shows."""
    is_hidden = hidden_nodes(stored, view)
    degrees = np.zeros(len(is_hidden), np.int64)
    for edge_type in range(len(stored.manifest.edge_types)):
        for rows in visible_edges(stored, view, ["src"], range(len(is_hidden)), edge_type):
            ends = np.stack([rows["src"].to_numpy(), rows["dst"].to_numpy()])
            np.add.at(degrees, ends[:, ~is_hidden[ends].any(axis=0)].reshape(-1), 1)
    return degrees


def _best_connected_ids(stored: TargetedGraph, node_type: int, degrees: np.ndarray, limit: int) -> list[str]:
    """Up to `limit` of a type's ids that have an edge, as text, in key order."""
    nodes = nodes_by_key(stored, node_type)
    nodes = nodes[degrees[nodes] > 0]
    if len(nodes) > limit:
        log.info(
            "The %s best-connected of %s ids of %s get a vector. For more, raise model.max_embeddings.",
            f"{limit:,}",
            f"{len(nodes):,}",
            stored.manifest.type_names[node_type],
        )
        nodes = nodes[np.sort(np.argsort(-degrees[nodes], kind="stable")[:limit])]
    return key_reader(stored, node_type)(pa.array(nodes)).cast(pa.string()).to_pylist()


class Ids(Input):
    is_inherited = False
    is_withheld = True

    # By node type, or None for a type without embeddings. In this order, the ids have the rows from 1 on.
    ids: list[list[str] | None]
    width: int  # the width of an embedding

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        if not data.config.embeddings:
            return None
        chosen = _embedded_types(data)
        degrees = _visible_degrees(data.stored, data.view)
        limit = data.config.max_embeddings
        ids = [
            _best_connected_ids(data.stored, node_type, degrees, limit) if name in chosen else None
            for node_type, name in enumerate(data.stored.manifest.type_names)
        ]
        return cls(ids=ids, width=data.config.embedding_width)

    def names(self, node_type: int) -> list[tuple[str, int]]:
        return [] if self.ids[node_type] is None else [("(id)", self.width)]

    def open(self, graph: OpenedGraph) -> InputReader:
        keys_by_type = [None if ids is None else pa.array(ids, pa.string()) for ids in self.ids]
        node_by_row = [np.full(1, -1)]
        for node_type, keys in enumerate(keys_by_type):
            if keys is not None:
                index = key_index(graph.stored, node_type)
                node_by_row.append(index.find(keys_like(keys, index.type)))
        nodes = torch.from_numpy(np.concatenate(node_by_row))
        is_stored = nodes >= 0
        rows = NodeValues.from_nodes(nodes[is_stored], is_stored.nonzero()[:, 0].int())
        return IdReader(keys_by_type, rows, graph.withholding)

    def read_new_rows(self, delta: Delta, edges: EdgesByType) -> NewKeys:
        return [(delta.ids.new_keys(node_type), nodes) for node_type, nodes in enumerate(delta.ids.new)]


@dataclass(frozen=True)
class IdReader(InputReader):
    keys_by_type: Sequence[pa.Array | None]
    rows: NodeValues
    withholding: Withholding

    def columns(self, graph: Graph, node_type: int, nodes: Tensor) -> list[Tensor]:
        if self.keys_by_type[node_type] is None:
            return []
        nodes = to_device(nodes, self.rows.nodes.device)
        rows, has_row = self.rows.find(nodes)
        return [self.withholding.applied(row_columns(rows * has_row), node_type, nodes)]

    def with_new_rows(self, new_rows: NewKeys) -> InputReader:
        """A new node whose id was there in training gets that id's embedding."""
        nodes, rows = [], []
        first_row = 1
        for trained_keys, (new_keys, new_nodes) in zip(self.keys_by_type, new_rows, strict=True):
            if trained_keys is None:
                continue
            if len(new_keys):
                places = pc.index_in(trained_keys, new_keys)  # this way round, only the new keys are hashed
                nodes.append(torch.from_numpy(new_nodes[places.drop_null().to_numpy()]).int())
                rows.append(torch.from_numpy(first_row + np.flatnonzero(places.is_valid())).int())
            first_row += len(trained_keys)
        if not any(map(len, nodes)):
            return self
        all_nodes = torch.cat([self.rows.nodes[:-1], *nodes])
        return replace(self, rows=NodeValues.from_nodes(all_nodes, torch.cat([self.rows.values[:-1], *rows])))

    def for_view(self, view: View) -> InputReader:
        return replace(self, withholding=replace(self.withholding, seed=view.epoch_seed))

    def on_device(self, device: torch.device) -> InputReader:
        return replace(self, rows=self.rows.to(device), withholding=self.withholding.on_device(device))
