"""What a task is."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_gnn.columns import TRAIN
from dist_gnn.config import Config
from dist_gnn.errors import UserError, suggestion
from dist_gnn.graph.interface import Graph
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.splits import Hidden
from dist_gnn.tasks.examples import Examples, KeyedExamples
from dist_gnn.tasks.objectives.objective import Labels, Objective
from dist_gnn.workers.group import Group

Unit = Literal["nodes", "edges", "graphs"]


class Task(nn.Module):
    """The examples, the head that turns their nodes' outputs into theirs, and the objective."""

    unit: ClassVar[Unit]
    """What a row of predictions stands for."""
    objective_type: ClassVar[type[Objective]]
    reads_edges: ClassVar[bool] = False
    """Whether the head takes an edge's features."""

    def __init__(self, config: Config, labels: Labels, edge_width: int) -> None:
        super().__init__()
        self.config, self.objective = config, self.objective_type.suiting(labels)(config, labels)
        self.metric = config.train.metric or self.objective.metrics[0]
        if self.metric not in self.objective.metrics:
            raise UserError(
                f"Unknown train.metric {self.metric!r}. {suggestion(self.metric, self.objective.metrics)}"
            )

    @property
    def width(self) -> int:
        """Of the model's last layer."""
        return self.config.model.hidden

    def hidden(self, predicting: bool = False) -> Hidden:
        return self.unit if self.config.train.inductive and self.unit != "edges" else "nothing"

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        """From a row for each of `examples.nodes` to a row for each example."""
        raise NotImplementedError

    @classmethod
    def subjects(cls, stored: StoredGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        """All that belong to these nodes, in stored order. Keys may be left out unless `keyed`."""
        raise NotImplementedError

    @classmethod
    def survey(cls, stored: StoredGraph) -> Labels:
        """Check that the graph can be trained on, and describe its labels."""

        def labelled() -> Iterator[tuple[pa.Array, np.ndarray]]:
            trainable = 0
            for found in cls.subjects(stored, range(stored.manifest.nodes)):
                rows = np.flatnonzero(found.labels.is_valid())
                trainable += int((found.splits[rows] == TRAIN).sum())
                if len(rows):
                    yield found.labels.take(rows), found.splits[rows] == TRAIN
            if not trainable:
                raise UserError(
                    f"{stored.location} has no training {cls.unit}: "
                    "none has both a label and the split 'train'. "
                    "Partition it again with a 'label' column (or --label-column) and some 'train' rows."
                )

        return cls.objective_type.survey(labelled())

    def labelled(self, subjects: KeyedExamples, splits: Collection[int]) -> Examples:
        rows = np.flatnonzero(np.isin(subjects.splits, list(splits)) & np.asarray(subjects.labels.is_valid()))
        return replace(
            subjects.examples[torch.from_numpy(rows)],
            targets=self.objective.targets(subjects.labels.take(rows)),
        )

    def examples(self, stored: StoredGraph, nodes: range, splits: Collection[int]) -> Examples:
        pieces = [self.labelled(found, splits) for found in self.subjects(stored, nodes)]
        return Examples.join(pieces or [self.labelled(KeyedExamples.asked(Examples.of(np.empty(0))), splits)])

    def epoch(
        self, stored: StoredGraph, examples: Examples, graph: Graph, epoch: int
    ) -> tuple[Examples, Graph]:
        """What an epoch trains on."""
        return examples, graph

    def for_scoring(self, stored: StoredGraph, examples: Examples) -> Examples:
        return examples

    def conclude(self, stored: StoredGraph, outputs_of: Callable[[Tensor], Tensor]) -> None:
        """Fit what is left to fit, given the best model's outputs for any nodes."""

    def scores(
        self, outputs: Tensor, examples: Examples, group: Group, brief: bool = False
    ) -> dict[str, Any]:
        """Over all workers' examples. `brief` may leave out what costs time and is not the metric."""
        count = int(group.sum(torch.tensor(len(examples))))
        only = self.metric if brief else None
        found = self.objective.scores(outputs.float().cpu(), examples.targets, group, only) if count else {}
        return {"metric": self.metric, "score": found.get(self.metric), "count": count} | found

    def predictions(self, z: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """The columns that follow the keys."""
        return self.objective.predictions(self(z, examples).cpu())
