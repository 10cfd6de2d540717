"""A class, several classes or a number for each node. The model's last layer gives it."""

from collections.abc import Iterator

from torch import Tensor

from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.numbers import Numbers
from dist_gnn.tasks.task import Task


class NodeTask(Task):
    unit = "nodes"

    @property
    def width(self) -> int:
        return self.objective.width

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        return z

    @classmethod
    def subjects(cls, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        for rows in stored.scan("nodes", ["label", "split", *["id"] * keyed], nodes):
            keys = {"id": rows["id"]} if keyed else {}
            yield KeyedExamples(
                Examples.of(rows["node"].to_numpy()), keys, rows["label"], split_codes(rows["split"])
            )


class NodeClassification(NodeTask):
    objective_type = Classes


class NodeRegression(NodeTask):
    objective_type = Numbers
