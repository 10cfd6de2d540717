"""The 95% interval of a score, and of the difference of two scores on the same examples.

The score is computed again on many random halves of the entities. It varies among halves as much as it would
among fresh sets of the full size (Hartigan, 1969). A large set is stood in for by smaller draws from a
bounded sample, and their variation is scaled down to match.

The hashes of the entities' keys decide the draws. So they do not depend on the workers or the parts, and two
models that are scored on the same examples get the same draws.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy  # it imports each of its parts on first use
import torch
from torch import Tensor

from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics.metric import SHARE, UNBOUNDED, Bounds

MODEL = "model"  # the name of the scored model's `Estimate`, beside those of its baselines

_TAIL = 0.025  # the chance that the true score lies beyond one end of the interval
_DRAWS = 200
_SALT = 0x5A17_C0DE_95  # keeps the sample apart from other choices by the same hashes, such as the splits
_LEAST_DEFINED = 0.8  # if fewer of the draws have a score, there is no interval
_SAMPLED_VALUES = 1 << 22  # about the most outputs that the workers exchange
_DRAWN_VALUES = 1 << 16  # about the most outputs in one draw
_LEAST_DRAWN = 32  # entities; this overrides both limits


@dataclass(frozen=True)
class Estimate:
    """A score, and how it varies with the entities that happen to be scored."""

    score: float | None
    bounds: Bounds = UNBOUNDED
    draws: np.ndarray = field(default_factory=lambda: np.full(_DRAWS, np.nan))
    """Each draw's score or NaN, scaled such that their standard deviation is the score's standard error."""
    entities: float = 0.0
    """How many entities of equal size would tell as much (Kish's effective number)."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference. Both must be scores of the same examples."""
        score = None if self.score is None or other.score is None else self.score - other.score
        return replace(self, score=score, bounds=UNBOUNDED, draws=self.draws - other.draws)

    @property
    def interval(self) -> list[float] | None:
        """Student's interval, on a scale that stretches the metric's bounds to infinity."""
        score, draws = self.score, self.draws[np.isfinite(self.draws)]
        if score is None or not math.isfinite(score) or len(draws) < _LEAST_DEFINED * _DRAWS:
            return None
        if self.bounds == SHARE and score in SHARE:  # all draws agree, so Clopper and Pearson's limit serves
            limit = _TAIL ** (1 / self.entities)
            return [limit, 1.0] if score else [0.0, 1 - limit]
        freedom = 1 / (1 / max(1, self.entities - 1) + 1 / (len(draws) - 1))
        margins = (
            scipy.special.stdtrit(freedom, 1 - _TAIL) * (draws - draws[0]).std(ddof=1) * np.array([-1, 1])
        )
        return _stretched(score, margins, self.bounds).tolist()


def _stretched(score: float, margins: np.ndarray, bounds: Bounds) -> np.ndarray:
    """The score plus each margin, added on the scale of logits, or of logarithms if there is one bound."""
    low, high = bounds
    if bounds == UNBOUNDED or not low < score < high or not margins.any():
        return np.clip(score + margins, min(low, score), max(high, score))
    if bounds == SHARE:
        return scipy.special.expit(scipy.special.logit(score) + margins / (score * (1 - score)))
    bound = low if math.isfinite(low) else high
    return bound + (score - bound) * np.exp(margins / (score - bound))


def _sampled_share(chances: Tensor, values: int, group: Group) -> float:
    """The share of the entities that the sample holds. `values` counts this worker's outputs."""
    share = _SAMPLED_VALUES / max(1, group.total(values))
    if share >= 1:
        return 1.0
    least = 8 * _LEAST_DRAWN
    lowest = torch.cat(group.gather(chances.unique()[: least + 1].clone())).unique()
    return max(share, float(lowest[least])) if len(lowest) > least else 1.0


def _drawn_rows(sizes: np.ndarray, drawn: int) -> Iterator[Tensor]:
    """For each draw: the rows of `drawn` entities. `sizes` has each entity's number of rows."""
    stops, random = sizes.cumsum(), np.random.default_rng(0)
    for _ in range(_DRAWS):
        chosen = random.choice(len(sizes), drawn, replace=False, shuffle=False)
        counts = sizes[chosen]
        shifts = (stops[chosen] - counts.cumsum()).repeat(counts)
        yield torch.from_numpy(shifts + np.arange(len(shifts)))


def estimated(
    score: float | None,
    bounds: Bounds,
    entities: Tensor,
    columns: Sequence[Tensor],
    compute: Callable[..., float | None],
    group: Group,
) -> Estimate:
    """The `score` of all workers' examples, with its variation. Every worker calls this.

    Args:
        entities: The int64 hash of the entity of each of this worker's examples.
        columns: Tensors with a row for each of those examples. The first has the outputs.
        compute: The score of some rows of the columns, or None. Only the first worker calls it.
    """
    if score is None:
        return Estimate(None)
    chances = scramble(entities ^ _SALT).double() / 2**31
    share = _sampled_share(chances, columns[0].numel(), group)
    shares = group.gather([column[chances < share] for column in (entities, *columns)])
    estimate = Estimate(score)
    if group.rank == 0:
        entities, *columns = (
            torch.cat([rows for rows in column if len(rows)]) for column in zip(*shares, strict=True)
        )
        entities, order = entities.sort(stable=True)
        sizes = entities.unique_consecutive(return_counts=True)[1]
        affordable = _DRAWN_VALUES * len(sizes) // columns[0].numel()
        if drawn := min(len(sizes) // 2, max(_LEAST_DRAWN, affordable)):
            columns = [column[order] for column in columns]
            scores = [
                compute(*(column.index_select(0, rows) for column in columns))
                for rows in _drawn_rows(sizes.numpy(), drawn)
            ]
            # Variances go as 1 / drawn - 1 / sampled among the draws, and as share / sampled among sets.
            scale = math.sqrt(share * drawn / (len(sizes) - drawn))
            effective = len(entities) ** 2 / float(sizes.double().square().sum()) / share
            estimate = Estimate(score, bounds, scale * np.array(scores, float), effective)
    return group.gather(estimate)[0]
