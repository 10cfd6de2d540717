"""A class for each edge, from its ends and its own features. Held-out edges hide only their labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.store.keys import KeyOrder, key_reader
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import split_edges
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.new_rows import RowReader
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.questions import Inputs, Question, Unit
from dist_gnn.tasks.task import Task


def single_edges(
    stored: StoredGraph, nodes: range, columns: list[str], both_ways: bool
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """`split_edges`, with an undirected edge once, in a direction that does not depend on the parts."""
    hashes = None if stored.manifest.directed else KeyOrder.of(stored).hashes
    for batch, splits in split_edges(stored, columns, nodes, both_ways):
        if hashes is not None:
            rows = np.flatnonzero(hashes[batch["src"].to_numpy()] < hashes[batch["dst"].to_numpy()])
            batch = batch.take(rows)
            splits = splits[rows]
        yield batch, splits


class Edges(Unit):
    name = "edges"

    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        columns = [name for name in ("label", "features") if name in stored.schema("edges").names]
        keys_of = key_reader(stored) if keyed else None
        for rows, splits in single_edges(stored, nodes, columns, both_ways=False):
            examples = Examples.of(rows["src"].to_numpy(), rows["dst"].to_numpy())
            if "features" in columns:
                values = torch.tensor(rows["features"].flatten().to_numpy())
                examples = replace(examples, features=values.view(len(rows), stored.manifest.edge_width))
            keys = {} if keys_of is None else {end: keys_of(rows[end]) for end in ("src", "dst")}
            labels = rows["label"] if "label" in columns else pa.nulls(len(rows))
            yield KeyedExamples(examples, keys, labels, splits)

    def read(self, inputs: Inputs, rows: RowReader, task: str) -> Question | None:
        if inputs.nodes is None and inputs.pairs is None:  # --edges alone means the pairs to score
            inputs = replace(inputs, edges=None, pairs=inputs.edges)
        inputs.refuse_lone_edges()
        self.refuse_ids(inputs, task)
        if inputs.pairs is None:
            if inputs.nodes is not None:
                raise UserError(f"{task} predicts edges. Say which with --pairs, a table of src and dst.")
            return None
        new = None if inputs.nodes is None else rows.new_nodes(inputs.nodes, inputs.edges)
        pairs = rows.pairs(inputs.pairs, new)
        examples = replace(Examples.of(*pairs.ends), features=torch.from_numpy(pairs.features))
        return Question(KeyedExamples.asked(examples, None, **pairs.keys), new.additions if new else None)


class EdgeClassification(Task):
    """An MLP on [z_src ‖ z_dst ‖ x]. In an undirected graph it is averaged over both orders."""

    unit = Edges()
    objective_type = Classes
    reads_edges = True

    def __init__(self, config: Config, labels: Labels, edge_width: int) -> None:
        super().__init__(config, labels, edge_width)
        self._directed = labels.directed
        self._edge_width = edge_width
        self.head = nn.Sequential(
            nn.Linear(2 * self.width + edge_width, self.width),
            nn.ReLU(),
            nn.Linear(self.width, self.objective.width),
        )

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        return super().survey(stored).model_copy(update={"directed": stored.manifest.directed})

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        own = examples.features[:, : self._edge_width].reshape(len(examples), self._edge_width)
        orders = [(z[0::2], z[1::2]), (z[1::2], z[0::2])][: 1 if self._directed else 2]
        return torch.stack([self.head(torch.cat([*ends, own], 1)) for ends in orders]).mean(0)
