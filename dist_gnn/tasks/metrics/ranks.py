"""Metrics of a true pair's rank among its sampled negatives."""

from torch import Tensor

from dist_gnn.tasks.metrics.metric import SHARE, Metric, metric
from dist_gnn.tasks.metrics.outcomes import PairOutcomes, overall_mean


def _ranks(outcomes: PairOutcomes) -> Tensor:
    """Each true pair's rank, from 1. A negative with an equal logit counts half."""
    true, negatives = outcomes.logits[:, :1], outcomes.logits[:, 1:]
    return 1 + ((negatives > true).sum(1) + (negatives >= true).sum(1)).double() / 2


@metric(PairOutcomes, bounds=SHARE)
def mrr(outcomes: PairOutcomes) -> float:
    """The mean reciprocal rank."""
    return overall_mean(1 / _ranks(outcomes), outcomes.group)


def _hits_at(cutoff: int) -> Metric:
    """The share of the true pairs whose rank is at most `cutoff`."""
    return metric(PairOutcomes, bounds=SHARE)(
        lambda outcomes: overall_mean(_ranks(outcomes) <= cutoff, outcomes.group)
    )


hits_at_1 = _hits_at(1)
hits_at_3 = _hits_at(3)
hits_at_10 = _hits_at(10)
