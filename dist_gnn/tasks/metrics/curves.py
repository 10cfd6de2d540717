"""What follows from sorting all workers' examples by score: areas under curves, lift and a threshold."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_gnn.loader.worker import Group

GATHERED_SCORES = 1 << 20  # at a time, from all workers together
_TOP_SHARES = (0.01, 0.05, 0.1)


class Areas(NamedTuple):
    """The areas under the ROC and precision-recall curves. Both are None if only one class occurs."""

    roc_auc: float | None
    average_precision: float | None


def ranking_scores(scores: Tensor, is_positive: Tensor, group: Group) -> Areas:
    """The exact ROC AUC and average precision.

    Workers exchange only the positives' scores, a bounded number at a time. For each of those scores, every
    worker counts the examples of its share that score lower.
    """
    positives = scores[is_positive].sort().values
    negatives = scores[~is_positive].sort().values
    sizes = group.gather((len(positives), len(negatives)))
    all_positives, all_negatives = map(sum, zip(*sizes, strict=True))
    if not all_positives or not all_negatives:
        return Areas(None, None)
    auc = 0.0
    precision = 0.0
    step = max(1, GATHERED_SCORES // group.size)
    for start in range(0, max(size for size, _ in sizes), step):
        gathered = torch.cat(group.gather(positives[start : start + step].clone()))
        counts = [
            torch.searchsorted(negatives, gathered),
            torch.searchsorted(negatives, gathered, right=True),
            torch.searchsorted(positives, gathered),
        ]
        negatives_below, negatives_not_above, positives_below = group.sum(torch.stack(counts)).double()
        hits = all_positives - positives_below
        auc += float((negatives_below + negatives_not_above).sum()) / (2 * all_negatives)
        precision += float((hits / (hits + all_negatives - negatives_below)).sum())
    return Areas(auc / all_positives, precision / all_positives)


def mean_areas(by_class: Iterable[Areas]) -> Areas:
    """The mean over the classes that have both positives and negatives."""
    defined = [areas for areas in by_class if areas.roc_auc is not None]
    if not defined:
        return Areas(None, None)
    return Areas(*(sum(values) / len(defined) for values in zip(*defined, strict=True)))


def _counts_by_threshold(
    probabilities: Tensor, is_positive: Tensor, group: Group
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct probabilities, descending, and how many examples and how many positives reach each."""
    shares = group.gather((probabilities.cpu(), is_positive.cpu()))
    scores, truths = (torch.cat(column).numpy() for column in zip(*shares, strict=True))
    negated, places = np.unique(-scores, return_inverse=True)
    return -negated, np.bincount(places).cumsum(), np.bincount(places, truths).cumsum()


def top_scores(probabilities: Tensor, is_positive: Tensor, group: Group) -> list[dict[str, Any]]:
    """Precision, recall and lift of the likeliest 1%, 5% and 10%. Ties count as if broken at random."""
    _, examples, positives = _counts_by_threshold(probabilities, is_positive, group)
    all_examples, all_positives = examples[-1], positives[-1]
    if not all_positives:
        return []
    rows = []
    for share in _TOP_SHARES:
        count = math.ceil(round(share * all_examples, 6))
        hits = float(np.interp(count, np.append(0, examples), np.append(0, positives)))
        rows.append(
            {
                "top": f"{share:.0%}",
                "examples": count,
                "precision": hits / count,
                "recall": float(hits / all_positives),
                "lift": float(hits / count * all_examples / all_positives),
            }
        )
    return rows


def best_threshold(probabilities: Tensor, is_positive: Tensor, group: Group) -> float:
    """The threshold with the best F1, halfway between two probabilities. It is 0.5 without positives."""
    thresholds, examples, positives = _counts_by_threshold(probabilities, is_positive, group)
    if not positives.any():
        return 0.5
    best = int((positives / (examples + positives[-1])).argmax())
    return float(np.append(thresholds, 0)[best : best + 2].mean())
