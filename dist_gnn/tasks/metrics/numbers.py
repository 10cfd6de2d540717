"""Metrics of regression. Errors are in the labels' unit."""

from dist_gnn.tasks.metrics.metric import metric
from dist_gnn.tasks.metrics.outcomes import NumberOutcomes, overall_mean


def _mean_squared_error(outcomes: NumberOutcomes) -> float:
    return overall_mean((outcomes.predicted - outcomes.true).square(), outcomes.group)


@metric(NumberOutcomes)
def r2(outcomes: NumberOutcomes) -> float | None:
    """The share of the labels' variance that the model explains. None if all labels are equal."""
    true, group = outcomes.true, outcomes.group
    variance = overall_mean(true.square(), group) - overall_mean(true, group) ** 2
    return 1 - _mean_squared_error(outcomes) / variance if variance > 1e-12 else None


@metric(NumberOutcomes, lower_is_better=True)
def rmse(outcomes: NumberOutcomes) -> float:
    return outcomes.spread * _mean_squared_error(outcomes) ** 0.5


@metric(NumberOutcomes, lower_is_better=True)
def mae(outcomes: NumberOutcomes) -> float:
    return outcomes.spread * overall_mean((outcomes.predicted - outcomes.true).abs(), outcomes.group)
