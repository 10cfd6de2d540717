"""The base classes of tasks, and of the units that they predict."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.errors import UserError, suggestion
from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges
from dist_gnn.loader.examples.labels import type_target
from dist_gnn.loader.examples.queries.times import default_time
from dist_gnn.loader.examples.target import Target, TargetedGraph, View
from dist_gnn.loader.examples.time_splits import examples_have_times
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.worker import Group
from dist_gnn.models.stack import NodeOutputs
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.times import latest_time
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tables.schema.definition import TEST, TRAIN, VAL
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.metrics import best_threshold
from dist_gnn.tasks.objectives.objective import Labels, Objective
from dist_gnn.tasks.recommend.candidates import Candidates


class Unit:
    """What a row of predictions stands for: a node, an edge or a graph."""

    name: ClassVar[str]  # in the plural

    def stored(self, stored: TargetedGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        """The examples that belong to these nodes, in stored order. Keys may be left out unless `keyed`."""
        raise NotImplementedError


class Task(nn.Module):
    """A task's examples, its objective, and the head that turns nodes' outputs into examples' outputs."""

    temperature: Tensor
    threshold: Tensor
    unit: ClassVar[Unit]
    objective_type: ClassVar[type[Objective]]
    trains_on: ClassVar[str]
    """`nodes`, `edges`, `links` or `graphs`."""
    reads_edges: ClassVar[bool] = False
    """Whether the head takes an edge's features."""
    takes_labels: ClassVar[bool] = False
    """Whether the config may have `labels`."""
    takes_lists: ClassVar[bool] = False
    """Whether it may have `labels` that list destinations."""
    mutes_edges: ClassVar[bool] = False
    """Whether `epoch` gives a view of its own, so that nothing can be precomputed."""

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        super().__init__()
        self.config = config
        self.objective = self.objective_type.suiting(labels)(config, labels)
        self.metric = self._chosen_metric(config.train.metric)
        if not self.objective.has_metric(self.metric):
            raise UserError(
                f"Unknown train.metric {self.metric!r}. {suggestion(self.metric, self.objective.metrics)}"
            )
        self.is_calibrated = config.train.calibrate and isinstance(self.objective, Classes)
        self.register_buffer("temperature", torch.ones(()), persistent=self.is_calibrated)
        given = config.train.threshold
        self.has_threshold = given is not None and len(labels.classes) == 2 and not labels.several
        if isinstance(given, float) and not self.has_threshold:
            raise UserError("train.threshold is for labels of two classes. Leave it out.")
        threshold = torch.tensor(given if isinstance(given, float) else 0.5, dtype=torch.float64)
        self.register_buffer("threshold", threshold, persistent=self.has_threshold)

    def _chosen_metric(self, given: str | None) -> str:
        labels = self.objective.labels
        if given == "auto" and len(labels.classes) == 2 and not labels.several:
            return "roc_auc"
        return given if given and given != "auto" else self.objective.metrics[0]

    def _deciding(self) -> Objective:
        """The objective, with the threshold that the weights hold."""
        self.objective.threshold = float(self.threshold) if self.has_threshold else None
        return self.objective

    @property
    def width(self) -> int:
        """The width of the model's last layer."""
        return self.config.model.hidden

    @property
    def training_splits(self) -> list[int]:
        return [TRAIN, VAL, TEST] if self.config.train.refit else [TRAIN]

    @property
    def is_inductive(self) -> bool:
        return bool(self.config.train.inductive) and not self.config.train.refit

    @property
    def training_view(self) -> View:
        return View()

    @property
    def scoring_view(self) -> View:
        return self.training_view.with_all_nodes()

    @property
    def prediction_view(self) -> View:
        return self.scoring_view

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        """From a row for each of `examples.nodes` to a row for each example."""
        raise NotImplementedError

    def training_loss(self, z: Tensor, examples: Any) -> Tensor:
        """The loss, summed over one step's examples as `completer` gave them. `z` is as in `forward`."""
        return self.objective.loss(self(z, examples).float(), examples.targets)

    def calibrated(self, z: Tensor, examples: Examples) -> Tensor:
        return self(z, examples) / self.temperature

    def calibrate(self, outputs: Tensor, examples: Examples, group: Group) -> None:
        """Fits the temperature and the threshold to the validation examples, after training."""
        if isinstance(self.objective, Classes) and self.is_calibrated:
            self.temperature.fill_(
                temperature := self.objective.temperature(outputs, examples.targets, group)
            )
            outputs = outputs / temperature
        if self.has_threshold and self.config.train.threshold == "auto":
            self.threshold.fill_(best_threshold(outputs.softmax(1)[:, 1], examples.targets == 1, group))

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        return type_target(name, graph)

    def has_own_times(self, stored: TargetedGraph) -> bool:
        """Whether the examples from `everything` may have different times."""
        query = stored.target.query
        return not (query and query.horizon) and examples_have_times(stored, self.unit.name)

    def stored(self, stored: TargetedGraph, nodes: range, keyed: bool = False) -> Iterator[KeyedExamples]:
        return self.unit.stored(stored, nodes, keyed)

    def everything(self, stored: TargetedGraph, nodes: range, of_nodes: bool) -> Iterator[KeyedExamples]:
        """What `predict` covers if it is given no table. `of_nodes` stands for --top or --embeddings."""
        return self.stored(stored, nodes, keyed=True)

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        """Check that the graph can be trained on, and describe its labels."""

        def labelled() -> Iterator[tuple[pa.Array, np.ndarray]]:
            trainable = 0
            for found in cls.unit.stored(stored, range(stored.manifest.size)):
                rows = np.flatnonzero(found.labels.is_valid())
                trainable += int((found.splits[rows] == TRAIN).sum())
                if len(rows):
                    yield found.labels.take(rows), found.splits[rows] == TRAIN
            if not trainable:
                raise UserError(
                    f"{stored.location} has no training {cls.unit.name}: "
                    "none has both a label and the split 'train'. "
                    "Partition it again with a 'label' column (or --label-column) and some 'train' rows."
                    + " Or give a table of them as labels=TABLE."
                    * cls.takes_labels
                )

        return cls.objective_type.summarise_labels(labelled())

    def fitted_labels(self, stored: TargetedGraph) -> Labels:
        """The `survey`, with what depends on the config too."""
        return self.objective.labels

    def labelled(self, keyed: KeyedExamples, splits: Collection[int]) -> Examples:
        rows = np.flatnonzero(np.isin(keyed.splits, list(splits)) & np.asarray(keyed.labels.is_valid()))
        return replace(
            keyed.examples[torch.from_numpy(rows)],
            targets=self.objective.targets(keyed.labels.take(rows)),
        )

    def examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        pieces = [self.labelled(found, splits) for found in self.stored(stored, nodes)]
        nothing = self.labelled(KeyedExamples.asked(Examples.from_columns(np.empty(0))), splits)
        return self.in_time(stored, Examples.join(pieces or [nothing]))

    def in_time(self, stored: TargetedGraph, examples: Examples) -> Examples:
        """In a graph with time, gives untimed examples the latest time, so they see the whole graph."""
        is_untimed = stored.manifest.time and not self.objective.labels.has_times
        return examples.at(latest_time(stored)) if is_untimed else examples

    def default_time(self, stored: TargetedGraph) -> float:
        return self.prediction_view.default_time(default_time(stored))

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """The training examples that one epoch uses, and the view that its steps may see."""
        return examples, replace(self.training_view, salt=self.salt(epoch))

    def salt(self, epoch: int) -> int:
        return int(scramble(torch.tensor(self.config.seed % 2**31 << 31 | epoch)))

    def periods(self, stored: TargetedGraph) -> np.ndarray:
        """If a step is to take examples of about one time: the times at which such periods start."""
        return np.empty(0)

    def completer(
        self, stored: TargetedGraph, epoch: int
    ) -> Callable[[Examples, int], Examples | Candidates]:
        """A function that adds to one step's examples what is too large for an epoch, such as negatives."""
        return lambda examples, step: examples

    def with_history(
        self, stored: TargetedGraph, examples: Examples, new: NewEdges | None = None
    ) -> Examples:
        """These examples to score or predict, with what the head reads of their past."""
        return examples

    def scored_examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        return self.examples(stored, nodes, splits)

    def conclude(self, stored: TargetedGraph, outputs_of: Callable[[Tensor], Tensor]) -> None:
        """After training: fit anything that needs the best model's outputs, such as clusters."""

    def scores(
        self, outputs: Tensor, examples: Examples, group: Group, brief: bool = False
    ) -> dict[str, Any]:
        """The scores over all workers' examples. `brief` may skip slow scores other than the metric."""
        count = group.total(len(examples))
        only = self.metric if brief else None
        found = self._deciding().scores(outputs.float().cpu(), examples.targets, group, only) if count else {}
        return {"metric": self.metric, "score": found.get(self.metric), "count": count} | found

    def predictions(self, z: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """The columns that follow the keys."""
        return self._deciding().predictions(self.calibrated(z, examples).cpu())

    def prediction_table(self, asked: KeyedExamples, found: NodeOutputs, embeddings: bool) -> pa.Table:
        """The table that users get. `found` has a row for each of the examples' nodes."""
        if not found.outputs.isfinite().all():
            raise UserError("The model's outputs overflow. Check the size of the features and the weights.")
        columns = asked.keys | self.predictions(found.outputs, asked.examples.to(found.outputs.device))
        if embeddings:
            columns.setdefault("embedding", list_array(found.embeddings.cpu().numpy()))
        return pa.table(columns)
