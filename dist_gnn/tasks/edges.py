"""A class for each edge, from its ends and its own features.

Held-out edges still carry messages in training. Only their labels are hidden.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.labels import relation_target
from dist_gnn.loader.examples.splits import split_edges
from dist_gnn.loader.examples.target import Target, TargetedGraph
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.quantiles import shifted
from dist_gnn.models.bins import BinnedLinear
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.manifest import Manifest
from dist_gnn.tables.cells.times import time_column
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task, Unit


def distinct_edges(
    stored: TargetedGraph, nodes: range, columns: list[str], both_ways: bool
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """The target relation's edges into these nodes, with their splits.

    An undirected edge is stored in two directions, but is yielded only once. `both_ways` does not change
    that: it is passed to `split_edges`, and affects only which split an edge gets.
    """
    hashes = node_hashes(stored) if stored.target_relation.direction == "undirected" else None
    for batch, splits in split_edges(stored, columns, nodes, stored.target_edge_type, both_ways):
        if hashes is not None:
            rows = np.flatnonzero(hashes[batch["src"].to_numpy()] < hashes[batch["dst"].to_numpy()])
            batch = batch.take(rows)
            splits = splits[rows]
        yield batch, splits


def _stored_edges(
    stored: TargetedGraph, nodes: range, keyed: bool, encoder: Encoder | None
) -> Iterator[KeyedExamples]:
    has_labels = "label" in stored.target_relation.roles.names
    columns = ["label"] if has_labels else []
    if encoder:
        columns += encoder.stored_names
    edge_type = stored.manifest.edge_types[stored.target_edge_type]
    readers = {end: key_reader(stored, getattr(edge_type, end)) for end in ("src", "dst") if keyed}
    for rows, splits in distinct_edges(stored, nodes, columns, both_ways=False):
        examples = Examples.from_columns(rows["src"].to_numpy(), rows["dst"].to_numpy())
        if encoder:
            examples = replace(examples, features=torch.from_numpy(encoder.encode(rows)))
        keys = {end: read_keys(rows[end]) for end, read_keys in readers.items()}
        if stored.manifest.is_timed(stored.target.relation):
            examples = examples.at(rows["since"].to_numpy())
            keys["time"] = time_column(rows["since"].to_numpy(), stored.manifest.time)
        yield KeyedExamples(examples, keys, rows["label"] if has_labels else pa.nulls(len(rows)), splits)


class EdgeUnit(Unit):
    name = "edges"

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        return _stored_edges(stored, nodes, keyed, None)


class EdgeClassification(Task):
    """An MLP on the outputs of an edge's two ends and the edge's own features.

    In an undirected graph, the result is averaged over both orders of the ends.
    """

    unit = EdgeUnit()
    objective_type = Classes
    trains_on = "edges"
    reads_edges = True

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        self._directed = labels.directed
        self._encoder = edge_encoder
        self._edge_width = edge_encoder.width if edge_encoder else 0
        bins = shifted(edge_encoder.bins, 2 * self.width) if edge_encoder else {}
        self.head = nn.Sequential(
            BinnedLinear(2 * self.width + self._edge_width, self.width, bins),
            nn.ReLU(),
            nn.Linear(self.width, self.objective.width),
        )

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        directed = stored.target_relation.direction != "undirected"
        return super().summarise_labels(stored).model_copy(update={"directed": directed})

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        return relation_target(name, graph, by_labels=True)

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        return _stored_edges(stored, nodes, keyed, self._encoder)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        features = examples.features[:, : self._edge_width].reshape(len(examples), self._edge_width)
        sources, destinations = z[0::2], z[1::2]
        orders = [(sources, destinations)]
        if not self._directed:
            orders.append((destinations, sources))
        return torch.stack([self.head(torch.cat([*ends, features], 1)) for ends in orders]).mean(0)
