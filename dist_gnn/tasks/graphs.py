"""A class or a number for each graph: an MLP on the sum, mean or maximum of its nodes' outputs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.kernels.aggregate import aggregate
from dist_gnn.kernels.segments import spans
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.target import View
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tables.values import as_integers
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.new_rows import RowReader
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.questions import Inputs, Question, Unit
from dist_gnn.tasks.task import Task


class Graphs(Unit):
    name = "graphs"
    node_roles = ("id", "graph")

    def stored(self, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        """A graph belongs to its first node."""
        graphs = stored.graphs()
        first, last = np.searchsorted(graphs["node"].to_numpy(), [nodes.start, nodes.stop])
        rows = graphs[first:last]
        starts = torch.tensor(rows["node"].to_numpy())
        sizes = torch.tensor(rows["nodes"].to_numpy())
        examples = Examples.ragged(spans(starts, sizes), sizes)
        yield KeyedExamples(examples, {"id": rows["id"]}, rows["label"], split_codes(rows["split"]))

    def read(self, inputs: Inputs, rows: RowReader, task: str) -> Question | None:
        self.refuse_ids(inputs, task)
        self.refuse_pairs(inputs, task)
        if not inputs.nodes and not inputs.edges:
            return None
        new = inputs.new_rows(rows, "graph")
        if new.column().null_count:
            raise UserError("Some new nodes have an empty 'graph'. Say which graph each belongs to.")
        encoded = new.column().dictionary_encode()
        graphs = torch.tensor(encoded.indices.to_numpy())
        examples = Examples.ragged(
            torch.from_numpy(new.of_target()[1])[graphs.argsort(stable=True)], graphs.bincount()
        )
        numbers = as_integers(encoded.dictionary)
        keys = encoded.dictionary if numbers.null_count else numbers
        return Question(KeyedExamples.asked(new.timed(examples), id=keys), new.additions(), new.warnings)


class GraphTask(Task):
    unit = Graphs()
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
        return View(hides_held_out_graphs=bool(self.config.train.inductive))


class GraphClassification(GraphTask):
    objective_type = Classes


class GraphRegression(GraphTask):
    objective_type = Numbers
