"""Metrics of classification."""

from typing import Any

from dist_gnn.tasks.metrics.metric import metric
from dist_gnn.tasks.metrics.outcomes import ClassCounts, ClassOutcomes, MultiLabelOutcomes, PairOutcomes


def per_class_scores(counts: ClassCounts) -> list[dict[str, Any]]:
    """Each class's precision, recall, F1 and number of examples."""
    return [
        {
            "precision": right / max(predicted, 1),
            "recall": right / max(true, 1),
            "f1": 2 * right / max(true + predicted, 1),
            "support": true,
        }
        for right, true, predicted in zip(*(column.tolist() for column in counts), strict=True)
    ]


@metric(ClassOutcomes)
def accuracy(outcomes: ClassOutcomes) -> float:
    return int(outcomes.confusion.trace()) / int(outcomes.confusion.sum())


@metric(MultiLabelOutcomes)
def micro_f1(outcomes: MultiLabelOutcomes) -> float:
    right, true, predicted = outcomes.counts
    return 2 * int(right.sum()) / max(1, int((true + predicted).sum()))


@metric(ClassOutcomes, MultiLabelOutcomes)
def macro_f1(outcomes: ClassOutcomes | MultiLabelOutcomes) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    counts = outcomes.counts
    classes = int((counts.true + counts.predicted > 0).sum())
    return sum(scores["f1"] for scores in per_class_scores(counts)) / max(1, classes)


@metric(ClassOutcomes, MultiLabelOutcomes, PairOutcomes)
def roc_auc(outcomes: ClassOutcomes | MultiLabelOutcomes | PairOutcomes) -> float | None:
    return outcomes.areas.roc_auc


@metric(ClassOutcomes, MultiLabelOutcomes)
def average_precision(outcomes: ClassOutcomes | MultiLabelOutcomes) -> float | None:
    return outcomes.areas.average_precision
