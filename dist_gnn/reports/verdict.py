"""Says whether a model beats others, by the intervals of their paired differences."""

from collections.abc import Mapping
from typing import Any

from dist_gnn.tasks.metrics.intervals import Estimate
from dist_gnn.tasks.objectives.objective import LOWER_IS_BETTER

BEATS, TIES, LOSES = "beats", "cannot be told apart from", "loses to"


def difference(metric: str, model: Estimate, other: Estimate) -> dict[str, Any]:
    """The other's `score`, the model's score minus it, that difference's `interval`, and the `outcome`."""
    paired = model - other
    interval, outcome = paired.interval, TIES
    if interval and not interval[0] <= 0 <= interval[1]:
        outcome = BEATS if (interval[1] < 0) == (metric in LOWER_IS_BETTER) else LOSES
    return {"score": other.score, "difference": paired.score, "interval": interval, "outcome": outcome}


def _joined(phrases: list[str], last: str) -> str:
    return last.join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def outcomes_in_words(differences: Mapping[str, dict[str, Any]]) -> str:
    """What the model does to the others, whose titles are the keys, with the worst news first."""
    clauses = []
    for outcome in (LOSES, TIES, BEATS):
        others = [
            f"{title} ({row['score']:.4f})" for title, row in differences.items() if row["outcome"] == outcome
        ]
        if others:
            clauses.append(f"{outcome} {_joined(others, ' and ')}")
    return ". It ".join(clauses)


def verdict(metric: str, score: float, outcomes: str) -> str:
    return f"The model ({metric} {score:.4f}) {outcomes}."
