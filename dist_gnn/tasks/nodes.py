"""A class, several classes or a number for each node. The model's last layer gives it."""

from collections.abc import Iterator

import pyarrow as pa
from torch import Tensor

from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.splits import node_examples
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.inputs.withholding import WITHHELD_TARGETS, chances
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.task import Task, Unit


class NodeUnit(Unit):
    name = "nodes"

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        key_names = ["id"] if keyed else []
        for rows, labels, splits, times in node_examples(stored, key_names, nodes):
            keys: dict[str, pa.Array] = {name: rows[name] for name in key_names}
            yield KeyedExamples(
                Examples.from_columns(rows["node"].to_numpy()).at(times), keys, labels, splits
            )


class NodeTask(Task):
    unit = NodeUnit()
    trains_on = "nodes"
    takes_labels = True

    @property
    def width(self) -> int:
        return self.objective.width

    @property
    def training_view(self) -> View:
        """Inductive training hides held-out nodes, unless the examples have times that hide their future."""
        return View(hides_held_out_nodes=self.is_inductive and not self.objective.labels.has_times)

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return z

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """With `model.label_inputs`, trains only on the nodes whose labels are withheld from the inputs."""
        examples, view = super().epoch(stored, examples, epoch)
        if self.config.model.label_inputs:
            draws = chances(shared(node_hashes(stored)), examples.nodes, self.epoch_seed(epoch))
            examples = examples[draws < WITHHELD_TARGETS]
        return examples, view


class NodeClassification(NodeTask):
    objective_type = Classes


class NodeRegression(NodeTask):
    objective_type = Numbers
