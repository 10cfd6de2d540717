"""A class, several classes or a number for each node. The model's last layer gives it."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.splits import node_examples
from dist_gnn.loader.examples.target import GivenLabels, TargetedGraph, View
from dist_gnn.loader.inputs.withholding import WITHHELD_TARGETS, chances
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.tables.schema.definition import TEST, TRAIN, VAL
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task, Unit


class NodeUnit(Unit):
    name = "nodes"

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        given = stored.target.labels
        key_names = ["id"] if keyed else []
        for rows, labels, splits, times in node_examples(stored, key_names, nodes):
            keys: dict[str, pa.Array] = {name: rows[name] for name in key_names}
            numbers = rows["node"].to_numpy()
            examples = Examples.from_columns(numbers).at(times)
            if isinstance(given, GivenLabels) and (weights := given.weights_of(numbers)) is not None:
                examples = replace(examples, weights=torch.from_numpy(weights))
            yield KeyedExamples(examples, keys, labels, splits)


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

    def fitted_labels(self, stored: TargetedGraph) -> Labels:
        """If the examples have weights, each counts by its weight in the figures that the loss uses."""
        given = stored.target.labels
        labels = self.objective.labels.model_copy(update={"reads_weights": True})
        if not isinstance(given, GivenLabels) or given.weights is None:
            return labels
        nodes = range(stored.manifest.size)
        train, everything = (self.examples(stored, nodes, splits) for splits in ([TRAIN], [TRAIN, VAL, TEST]))
        assert train.weights is not None and everything.weights is not None
        if not train.weights.any():
            raise UserError(
                f"Every training example in {self.config.labels} has the weight 0. Raise some weights."
            )
        weights = train.weights.double()
        means = {
            "mean_weight": float(weights.mean()),
            "refit_weight": float(everything.weights.double().mean()),
        }
        weighted = self.objective.weighted_figures(train.targets, weights / weights.mean())
        return labels.model_copy(update=means | weighted)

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
