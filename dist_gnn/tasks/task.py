"""What a task is."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.errors import UserError, suggestion
from dist_gnn.graph.group import Group
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard import Hidden


@dataclass(frozen=True)
class Examples:
    nodes: Tensor  # (examples,) int32
    targets: Tensor

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        return Examples(self.nodes[rows], self.targets[rows])

    @staticmethod
    def join(pieces: list["Examples"]) -> "Examples":
        return Examples(torch.cat([p.nodes for p in pieces]), torch.cat([p.targets for p in pieces]))


class Task:
    """What is predicted: the examples, the loss, the scores and the form of a prediction."""

    metrics: ClassVar[tuple[str, ...]]  # the first is the default

    def __init__(self, config: Config, classes: list[Any]) -> None:
        self.config, self.classes = config, classes
        self.metric = config.train.metric or self.metrics[0]
        if self.metric not in self.metrics:
            raise UserError(f"Unknown train.metric {self.metric!r}. {suggestion(self.metric, self.metrics)}")

    @classmethod
    def survey(cls, stored: StoredGraph) -> list[Any]:
        """Check that the graph can be trained on, and return its classes."""
        raise NotImplementedError

    @property
    def hidden(self) -> Hidden:
        raise NotImplementedError

    @property
    def outputs(self) -> int:
        """The width of the model's last layer."""
        raise NotImplementedError

    def examples(self, stored: StoredGraph, nodes: range, splits: Collection[int]) -> Examples:
        """The examples of these splits that belong to these nodes, in stored order."""
        raise NotImplementedError

    def labelled(self, nodes: Tensor, labels: pa.Array) -> Examples:
        """The examples among nodes with these labels, which may be null."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The sum over the examples."""
        raise NotImplementedError

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, brief: bool) -> dict[str, Any]:
        """Over all workers' examples: `count`, `self.metric` and, unless `brief`, whatever else there is."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        """The columns that follow the id."""
        raise NotImplementedError
