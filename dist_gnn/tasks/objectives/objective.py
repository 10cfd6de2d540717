"""The base class of objectives, and the summary of labels that they are built from."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import BaseModel
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.errors import UserError, suggestion
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics import METRICS
from dist_gnn.tasks.metrics.users_metric import is_users_metric, users_score
from dist_gnn.tasks.objectives.users_loss import users_losses

LOWER_IS_BETTER = frozenset(name for name, metric in METRICS.items() if metric.lower_is_better)
"""The names of the metrics for which lower is better."""


class Labels(BaseModel):
    """What a run keeps about its graph's labels. Figures are those of the training examples."""

    classes: list[bool | int | float | str] = []
    several: bool = False  # whether an example has a list of classes
    counts: list[int] = []  # the number of examples in each class
    examples: int = 0
    mean: float = 0.0
    spread: float = 1.0  # the standard deviation
    far: float | None = None  # if some labels are huge: where Huber's loss turns linear, in units of `spread`
    directed: bool = False  # whether a pair's label or score depends on the order of its ends
    false_links: bool = False  # whether the label 0 marks an edge as a pair that is not linked
    has_times: bool = False  # whether each example has a time of its own
    repeats: bool = False  # whether a source's earlier destinations are recommended again
    time_unit: float = 1.0  # the unit of the ages of a source's interactions
    top: int | None = None  # for a ranking: the number of destinations that are asked for
    reads_weights: bool = False  # false for a run from before the column `weight` of `labels` was read
    mean_weight: float = 1.0
    refit_weight: float = 1.0  # the mean weight of all labelled examples, on which `train.refit` trains
    weighted_counts: list[float] = []  # like `counts`, if the examples have weights, scaled to a mean of 1

    def unscaled(self) -> "Labels":
        """These labels, such that a regression's targets are the labels as they are."""
        return self.model_copy(update={"mean": 0.0, "spread": 1.0, "far": None})

    @property
    def is_unscaled(self) -> bool:
        return self == self.unscaled()

    @property
    def scores_pairs(self) -> bool:
        """Whether a pair's score depends on the pair's earlier interactions."""
        return self.repeats and self.has_times

    @property
    def has_two_classes(self) -> bool:
        return len(self.classes) == 2 and not self.several

    @property
    def input_width(self) -> int:
        """The width of a label as a model's input, as `label_columns` encodes it."""
        return len(self.classes) + self.several if self.classes else 2


class Objective:
    """The loss, the scores and the predicted columns for one kind of label."""

    outcome_type: ClassVar[type]  # what `outcomes` returns, which decides the metrics that apply
    threshold: float | None = None  # the value of `train.threshold`, once it is given or fitted

    def __init__(self, config: Config, labels: Labels) -> None:
        self.config = config
        self.labels = labels
        self.width = max(1, len(labels.classes))

    @classmethod
    def summarise_labels(cls, batches: Iterable[tuple[pa.Array, np.ndarray]]) -> Labels:
        """Summarises the labels. Each batch has labels without nulls, and a mask of the training labels."""
        raise NotImplementedError

    @classmethod
    def for_labels(cls, labels: Labels) -> type["Objective"]:
        """This class, or the variant of it that these labels need."""
        return cls

    @property
    def metrics(self) -> list[str]:
        """The names of the registered metrics that suit this kind of label. The first is the default."""
        return [name for name, metric in METRICS.items() if self.outcome_type in metric.outcome_types]

    def check_metric(self, name: str) -> None:
        if name not in self.metrics and not is_users_metric(name):
            raise unknown_metric(name, self.metrics)

    def targets(self, labels: pa.Array) -> Tensor:
        """The loss's targets, from stored labels or their text. No label may be null."""
        raise NotImplementedError

    def weighted_figures(self, targets: Tensor, weights: Tensor) -> dict[str, Any]:
        """The fields of `Labels` that change if the training examples have these weights, whose mean is 1."""
        return {}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each example's built-in loss."""
        raise NotImplementedError

    def training_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each example's loss in training: by `train.loss`, or else the built-in one."""
        if (name := self.config.train.loss) is None:
            return self.losses(outputs, targets)
        return self._users_losses(name, outputs, targets)

    def _users_losses(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        return users_losses(name, outputs, targets)

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """The loss that training minimises, weighted and summed over the examples."""
        return self.weighted_sum(self.training_losses(outputs, examples.targets), examples)

    def weighted_sum(self, losses: Tensor, examples: Examples) -> Tensor:
        """The sum of the examples' losses, with weights that average 1 over all that the run trains on."""
        if examples.weights is None:
            return losses.sum()
        mean = self.labels.refit_weight if self.config.train.refit else self.labels.mean_weight
        return (losses * (examples.weights / mean)).sum()

    def outcomes(self, outputs: Tensor, targets: Tensor, group: Group) -> Any:
        """The outputs beside the truth, as an `outcome_type` for metrics to read."""
        raise NotImplementedError

    def details(self, outcomes: Any) -> dict[str, Any]:
        """What `evaluate` reports besides the metrics, such as a confusion matrix."""
        return {}

    def labels_and_scores(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The arguments of a user's metric, for these examples."""
        raise NotImplementedError

    def made_up(self, count: int) -> tuple[Tensor, Tensor]:
        """Random outputs and targets of `count` examples, on which to try a user's loss or metric."""
        raise NotImplementedError

    def scores(
        self, outputs: Tensor, targets: Tensor, group: Group, metric: str, brief: bool
    ) -> dict[str, Any]:
        """The run's `metric` over all workers' examples. Unless `brief`, also all others and `details`."""
        outcomes = self.outcomes(outputs, targets, group)
        names = [name for name in self.metrics if name == metric or not brief]
        scores = {name: METRICS[name].compute(outcomes) for name in names}
        if is_users_metric(metric):
            scores[metric] = users_score(metric, *self.labels_and_scores(outputs, targets), group)
        return scores if brief else scores | self.details(outcomes)

    def from_votes(self, votes: Tensor) -> Tensor:
        """Turns sums of `label_columns`, such as neighbours' labels, into outputs that `scores` takes.

        The last column is the number of voters, so a regression gets the mean of the voters' labels.
        """
        return votes[:, :-1] / votes[:, -1:]

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        """The columns that users get, such as `label` and `scores`."""
        raise NotImplementedError


def unknown_metric(name: str, known: list[str]) -> UserError:
    return UserError(f"Unknown train.metric {name!r}. {suggestion(name, known)}")
