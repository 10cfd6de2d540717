"""A class or a number for each graph: an MLP on the sum, mean or maximum of its nodes' outputs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.kernels.aggregate import aggregate
from dist_gnn.kernels.segments import spans
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.store.reader import split_codes
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task, Unit


class GraphUnit(Unit):
    name = "graphs"

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        """The graphs whose first node is in `nodes`."""
        graphs = stored.graphs()
        first, last = np.searchsorted(graphs["node"].to_numpy(), [nodes.start, nodes.stop])
        rows = graphs[first:last]
        starts = torch.tensor(rows["node"].to_numpy())
        sizes = torch.tensor(rows["nodes"].to_numpy())
        examples = Examples.ragged(spans(starts, sizes), sizes)
        yield KeyedExamples(examples, {"id": rows["id"]}, rows["label"], split_codes(rows["split"]))


class GraphTask(Task):
    unit = GraphUnit()
    trains_on = "graphs"

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__(config, labels)
        self.head = nn.Sequential(
            nn.Linear(self.width, self.width), nn.ReLU(), nn.Linear(self.width, self.objective.width)
        )

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        readout = self.config.model.readout
        rows = torch.arange(len(z), device=z.device)
        pooled = aggregate(examples.indptr, rows, z.float(), "max" if readout == "max" else "sum")
        return self.head(pooled / examples.sizes[:, None] if readout == "mean" else pooled)

    @property
    def training_view(self) -> View:
        return View(hides_held_out_graphs=self.is_inductive)


class GraphClassification(GraphTask):
    objective_type = Classes


class GraphRegression(GraphTask):
    objective_type = Numbers
