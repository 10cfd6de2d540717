"""What metrics read: a model's outputs beside the truth, with one class for each kind of label.

Fields hold one worker's examples. Properties cover all workers' examples, so every worker must read the same
properties in the same order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics.curves import Areas, mean_areas, ranking_scores


class ClassCounts(NamedTuple):
    """For each class: the numbers of true positives, of actual positives, and of predicted positives."""

    right: Tensor
    true: Tensor
    predicted: Tensor


@dataclass(frozen=True)
class ClassOutcomes:
    """One class for each example. A label unknown to the model gets the number after the last class."""

    logits: Tensor  # (examples, classes)
    predicted: Tensor  # (examples,) class numbers
    true: Tensor  # (examples,) class numbers
    group: Group

    @cached_property
    def confusion(self) -> Tensor:
        """Counts by true class (rows) and predicted class (columns). The last row has the unknown labels."""
        size = self.logits.shape[1] + 1
        counts = torch.bincount(self.true * size + self.predicted, minlength=size * size)
        return self.group.sum(counts).view(size, size)

    @cached_property
    def counts(self) -> ClassCounts:
        columns = self.true[self.true == self.predicted], self.true, self.predicted
        counts = [torch.bincount(classes, minlength=self.logits.shape[1] + 1) for classes in columns]
        return ClassCounts(*self.group.sum(torch.stack(counts)))

    @cached_property
    def areas(self) -> Areas:
        """The mean over the classes, each against the rest. With two classes, only the second counts."""
        probabilities = self.logits.double().softmax(1)
        classes = probabilities.shape[1]
        columns = [1] if classes == 2 else range(classes)
        return mean_areas(
            ranking_scores(probabilities[:, column], self.true == column, self.group) for column in columns
        )


@dataclass(frozen=True)
class MultiLabelOutcomes:
    """Any number of classes for each example. A class is predicted if its logit is positive."""

    logits: Tensor  # (examples, classes)
    true: Tensor  # (examples, classes) bool
    group: Group

    @cached_property
    def counts(self) -> ClassCounts:
        predicted = self.logits > 0
        return ClassCounts(*self.group.sum(torch.stack([predicted & self.true, self.true, predicted]).sum(1)))

    @cached_property
    def areas(self) -> Areas:
        """The mean over the classes."""
        columns = zip(self.logits.T, self.true.T, strict=True)
        return mean_areas(ranking_scores(logits, true, self.group) for logits, true in columns)


@dataclass(frozen=True)
class NumberOutcomes:
    """A number for each example. Values are standardised: a label is `mean + spread * value`."""

    predicted: Tensor  # (examples,) float64
    true: Tensor  # (examples,) float64
    mean: float
    spread: float
    group: Group


@dataclass(frozen=True)
class PairOutcomes:
    """A true pair of nodes for each example, against random pairs with the same source."""

    logits: Tensor  # (examples, 1 + negatives), the true pair's first
    group: Group

    @cached_property
    def areas(self) -> Areas:
        """All true pairs against all random pairs."""
        is_true = (torch.arange(self.logits.shape[1]) == 0).repeat(len(self.logits))
        return ranking_scores(self.logits.flatten(), is_true, self.group)


def overall_mean(values: Tensor, group: Group) -> float:
    """The mean of all workers' values."""
    total, count = group.sum(torch.stack([values.double().sum(), torch.tensor(len(values)).double()]))
    return float(total / count)
