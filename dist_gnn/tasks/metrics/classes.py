"""Metrics of classification."""

from typing import Any

from dist_gnn.tasks.metrics.metric import SHARE, metric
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


@metric(ClassOutcomes, bounds=SHARE)
def accuracy(outcomes: ClassOutcomes) -> float:
    right, true, _ = outcomes.counts
    return int(right.sum()) / int(true.sum())


@metric(MultiLabelOutcomes, bounds=SHARE)
def micro_f1(outcomes: MultiLabelOutcomes) -> float:
    right, true, predicted = outcomes.counts
    return 2 * int(right.sum()) / max(1, int((true + predicted).sum()))


@metric(ClassOutcomes, MultiLabelOutcomes, bounds=SHARE)
def macro_f1(outcomes: ClassOutcomes | MultiLabelOutcomes) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    counts = outcomes.counts
    classes = int((counts.true + counts.predicted > 0).sum())
    return sum(scores["f1"] for scores in per_class_scores(counts)) / max(1, classes)


@metric(ClassOutcomes, MultiLabelOutcomes, PairOutcomes, bounds=SHARE)
def roc_auc(outcomes: ClassOutcomes | MultiLabelOutcomes | PairOutcomes) -> float | None:
    return outcomes.areas.roc_auc


@metric(ClassOutcomes, MultiLabelOutcomes, bounds=SHARE)
def average_precision(outcomes: ClassOutcomes | MultiLabelOutcomes) -> float | None:
    return outcomes.areas.average_precision
