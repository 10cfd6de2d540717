"""Exact scores over examples that are spread among workers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.loader.worker import Group

GATHERED_SCORES = 1 << 20
_CALIBRATION_BINS = 15
_TOP_SHARES = (0.01, 0.05, 0.1)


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


def calibration_bins(chances: Tensor, came_true: Tensor, group: Group) -> Tensor:
    """For each non-empty bin of probabilities: their count, their sum, and how many came true."""
    bands = (chances * _CALIBRATION_BINS).long().clamp_(0, _CALIBRATION_BINS - 1)
    terms = torch.stack([torch.ones_like(chances), chances, came_true.to(chances.dtype)], 1).double()
    sums = group.sum(terms.new_zeros(_CALIBRATION_BINS, 3).index_add_(0, bands, terms))
    return sums[sums[:, 0] > 0]


def calibration_error(chances: Tensor, came_true: Tensor, group: Group) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy (Guo et al., 2017)."""
    counts, expected, observed = calibration_bins(chances, came_true, group).T
    return float((expected - observed).abs().sum() / counts.sum())


def ranking_scores(scores: Tensor, positive: Tensor, group: Group) -> tuple[float, float] | None:
    """ROC AUC and average precision. None unless there are both positives and negatives.

    Workers exchange only the positives' scores, a bounded number at a time. Each worker then counts how many
    of its own scores lie below each of those.
    """
    positives = scores[positive].sort().values
    negatives = scores[~positive].sort().values
    sizes = group.gather((len(positives), len(negatives)))
    all_positives, all_negatives = map(sum, zip(*sizes, strict=True))
    if not all_positives or not all_negatives:
        return None
    auc = 0.0
    precision = 0.0
    step = max(1, GATHERED_SCORES // group.size)
    for start in range(0, max(size for size, _ in sizes), step):
        some = torch.cat(group.gather(positives[start : start + step].clone()))
        counts = [torch.searchsorted(negatives, some, right=right) for right in (False, True)]
        below, not_above, misses = group.sum(
            torch.stack([*counts, torch.searchsorted(positives, some)])
        ).double()
        hits = all_positives - misses
        auc += float((below + not_above).sum()) / (2 * all_negatives)
        precision += float((hits / (hits + all_negatives - below)).sum())
    return auc / all_positives, precision / all_positives


def mean_ranking_scores(found: list[tuple[float, float] | None]) -> dict[str, float | None]:
    """The mean over the classes that can be scored."""
    pairs = [pair for pair in found if pair]
    names = ("roc_auc", "average_precision")
    return {
        name: sum(pair[i] for pair in pairs) / len(pairs) if pairs else None for i, name in enumerate(names)
    }


def _from_the_top(
    chances: Tensor, positive: Tensor, group: Group
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct chances, descending.

    For each: how many examples, and how many positives, have at least it.
    """
    scores, truths = (
        torch.cat(each).numpy() for each in zip(*group.gather((chances.cpu(), positive.cpu())), strict=True)
    )
    levels, places = np.unique(-scores, return_inverse=True)
    return -levels, np.bincount(places).cumsum(), np.bincount(places, truths).cumsum()


def top_scores(chances: Tensor, positive: Tensor, group: Group) -> list[dict[str, Any]]:
    """What acting on the likeliest 1%, 5% and 10% would bring. Ties count as if broken at random."""
    _, taken, hits = _from_the_top(chances, positive, group)
    rows = []
    for share in _TOP_SHARES if hits[-1] else ():
        count = math.ceil(round(share * taken[-1], 6))
        found = float(np.interp(count, np.append(0, taken), np.append(0, hits)))
        rates = {
            "precision": found / count,
            "recall": found / hits[-1],
            "lift": found / count * taken[-1] / hits[-1],
        }
        rows.append(
            {"top": f"{share:.0%}", "examples": count} | {name: float(rate) for name, rate in rates.items()}
        )
    return rows


def best_threshold(chances: Tensor, positive: Tensor, group: Group) -> float:
    """The one with the best F1, halfway to the next lower chance. Without positives, a half."""
    levels, taken, hits = _from_the_top(chances, positive, group)
    if not hits.any():
        return 0.5
    best = int((hits / (taken + hits[-1])).argmax())
    return float(np.append(levels, 0)[best : best + 2].mean())
