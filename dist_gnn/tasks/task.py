"""The base class of tasks: which examples there are, and which nodes and edges they may see."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges
from dist_gnn.loader.examples.labels import type_target
from dist_gnn.loader.examples.queries.times import default_time
from dist_gnn.loader.examples.target import Target, TargetedGraph, View
from dist_gnn.loader.examples.time_splits import examples_have_times
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.times import latest_time
from dist_gnn.tables.schema.definition import TEST, TRAIN, VAL
from dist_gnn.tasks.head import Head
from dist_gnn.tasks.objectives.objective import Labels


class Unit:
    """What a row of predictions stands for: a node, an edge or a graph."""

    name: ClassVar[str]  # in the plural

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        """The examples that belong to these nodes, in stored order. Keys may be left out unless `keyed`."""
        raise NotImplementedError


def labelled_rows(keyed: KeyedExamples, splits: Collection[int]) -> np.ndarray:
    """The rows of the examples that have a label and are in these splits."""
    return np.flatnonzero(np.isin(keyed.splits, list(splits)) & np.asarray(keyed.labels.is_valid()))


class Task(Head):
    """What is predicted: the examples, the views of the graph that they see, and a `Head`."""

    unit: ClassVar[Unit]
    trains_on: ClassVar[str]
    """`nodes`, `edges`, `links` or `graphs`."""
    reads_edges: ClassVar[bool] = False
    """Whether the head takes an edge's features."""
    takes_labels: ClassVar[bool] = False
    """Whether the config may have `labels`."""
    takes_lists: ClassVar[bool] = False
    """Whether the config may have `labels` that list destinations."""
    mutes_edges: ClassVar[bool] = False
    """Whether each epoch may hide different edges from the model, so that nothing can be precomputed."""
    recommends: ClassVar[bool] = False
    """Whether `predict` can give each source's best destinations."""

    def __init__(self, config: Config, labels: Labels, edge_encoder: Encoder | None = None) -> None:
        """`edge_encoder` encodes the target edges' features, for a task that `reads_edges`."""
        super().__init__(config, labels)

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

    @classmethod
    def target(cls, name: str | None, graph: Manifest) -> Target:
        """The node type or relation that the config's `target` names, or else the default one."""
        return type_target(name, graph)

    def has_own_times(self, stored: TargetedGraph) -> bool:
        """Whether the examples from `everything` may have different times."""
        query = stored.target.query
        return not (query and query.horizon) and examples_have_times(stored, self.unit.name)

    def stored_examples(
        self, stored: TargetedGraph, nodes: range, keyed: bool = False
    ) -> Iterator[KeyedExamples]:
        """The stored examples that belong to these nodes, as `Unit.stored_examples` gives them."""
        return self.unit.stored_examples(stored, nodes, keyed)

    def everything(self, stored: TargetedGraph, nodes: range, per_node: bool) -> Iterator[KeyedExamples]:
        """The examples that `predict` covers if the user names none.

        `per_node` asks for one example for each source node, as --top and --embeddings need.
        """
        return self.stored_examples(stored, nodes, keyed=True)

    @classmethod
    def summarise_labels(cls, stored: TargetedGraph) -> Labels:
        """Checks that the graph can be trained on, and describes its labels."""

        def labelled() -> Iterator[tuple[pa.Array, np.ndarray]]:
            trainable = 0
            for chunk in cls.unit.stored_examples(stored, range(stored.manifest.size)):
                rows = np.flatnonzero(chunk.labels.is_valid())
                are_training = chunk.splits[rows] == TRAIN
                trainable += int(are_training.sum())
                if len(rows):
                    yield chunk.labels.take(rows), are_training
            if not trainable:
                remedy = "Partition it again with a 'label' column (or --label-column) and some 'train' rows."
                if cls.takes_labels:
                    remedy += " Or give a table of them as labels=TABLE."
                raise UserError(
                    f"{stored.location} has no training {cls.unit.name}: "
                    f"none has both a label and the split 'train'. {remedy}"
                )

        return cls.objective_type.summarise_labels(labelled())

    def fitted_labels(self, stored: TargetedGraph) -> Labels:
        """The result of `summarise_labels`, completed with the fields that depend on the config."""
        return self.objective.labels

    def labelled(self, keyed: KeyedExamples, splits: Collection[int]) -> Examples:
        """The examples that have a label and are in these splits, with their targets."""
        rows = labelled_rows(keyed, splits)
        return replace(
            keyed.examples[torch.from_numpy(rows)],
            targets=self.objective.targets(keyed.labels.take(rows)),
        )

    def examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        """The labelled examples of these splits that belong to these nodes."""
        chunks = [self.labelled(chunk, splits) for chunk in self.stored_examples(stored, nodes)]
        nothing = self.labelled(KeyedExamples.without_splits(Examples.from_columns(np.empty(0))), splits)
        return self.in_time(stored, Examples.join(chunks or [nothing]))

    def in_time(self, stored: TargetedGraph, examples: Examples) -> Examples:
        """In a graph with time, gives untimed examples the latest time, so they see the whole graph."""
        is_untimed = stored.manifest.time and not self.objective.labels.has_times
        return examples.at(latest_time(stored)) if is_untimed else examples

    def default_time(self, stored: TargetedGraph) -> float:
        """The time of a prediction for which the user gives no time."""
        return self.prediction_view.default_time(default_time(stored))

    def epoch(self, stored: TargetedGraph, examples: Examples, epoch: int) -> tuple[Examples, View]:
        """The training examples that one epoch uses, and the view that its steps may see."""
        return examples, replace(self.training_view, epoch_seed=self.epoch_seed(epoch))

    def epoch_seed(self, epoch: int) -> int:
        """The seed of one epoch's random choices, which is the same on every worker."""
        return int(scramble(torch.tensor(self.config.seed % 2**31 << 31 | epoch)))

    def periods(self, stored: TargetedGraph) -> np.ndarray:
        """The start times of periods, if a step must take examples of about one time. Otherwise empty."""
        return np.empty(0)

    def completer(self, stored: TargetedGraph, epoch: int) -> Callable[[Examples, int], Any]:
        """A function from a step's examples and the step's number to what `training_loss` takes.

        The function adds what would be too large to make for a whole epoch, such as negatives. Like
        `Examples`, its result has `nodes`, `node_times`, a length and `to`.
        """
        return lambda examples, step: examples

    def with_history(
        self, stored: TargetedGraph, examples: Examples, new: NewEdges | None = None
    ) -> Examples:
        """Examples to score or predict, with any inputs that the head takes from earlier interactions."""
        return examples

    def scored_examples(self, stored: TargetedGraph, nodes: range, splits: Collection[int]) -> Examples:
        """Like `examples`, with anything that scoring needs besides, such as fixed negatives."""
        return self.examples(stored, nodes, splits)

    def conclude(self, stored: TargetedGraph, node_outputs: Callable[[Tensor], Tensor]) -> None:
        """After training, fits anything that needs the best model's outputs, such as clusters."""
