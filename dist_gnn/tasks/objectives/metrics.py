"""Exact scores over examples that are spread among workers."""

from typing import Any

import torch
from torch import Tensor

from dist_gnn.workers.group import Group


def confusion_matrix(targets: Tensor, guesses: Tensor, size: int, group: Group) -> Tensor:
    """Rows are true classes, and columns predicted ones."""
    return group.sum(torch.bincount(targets * size + guesses, minlength=size * size)).view(size, size)


def class_scores(right: Tensor, true: Tensor, guessed: Tensor) -> tuple[float, list[dict[str, Any]]]:
    """Macro F1 over the classes that occur or are predicted, and each class's figures."""
    figures = [
        {"precision": r / max(g, 1), "recall": r / max(t, 1), "f1": 2 * r / max(t + g, 1), "support": t}
        for r, t, g in zip(right.tolist(), true.tolist(), guessed.tolist(), strict=True)
    ]
    return sum(own["f1"] for own in figures) / max(1, int((true + guessed > 0).sum())), figures


def ranking_scores(scores: Tensor, positive: Tensor, group: Group) -> tuple[float, float] | None:
    """ROC AUC and average precision; None without both kinds of example.

    Only the positives' scores travel: each worker counts its own negatives below them.
    """
    positives = torch.cat(group.gather(scores[positive])).sort().values
    negatives = scores[~positive].sort().values
    counts = [torch.searchsorted(negatives, positives, right=right) for right in (False, True)]
    sums = group.sum(torch.cat([*counts, torch.tensor([len(negatives)])])).double()
    below = sums[: len(positives)]
    not_above = sums[len(positives) : -1]
    total = float(sums[-1])
    if not len(positives) or not total:
        return None
    hits = len(positives) - torch.searchsorted(positives, positives)
    return float((below + not_above).mean() / (2 * total)), float((hits / (hits + total - below)).mean())


def mean_ranking_scores(found: list[tuple[float, float] | None]) -> dict[str, float | None]:
    """The mean over the classes that can be scored."""
    pairs = [pair for pair in found if pair]
    names = ("roc_auc", "average_precision")
    return {
        name: sum(pair[i] for pair in pairs) / len(pairs) if pairs else None for i, name in enumerate(names)
    }
