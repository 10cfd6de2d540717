"""Metrics of regression. Errors are in the labels' unit."""

from dist_gnn.tasks.metrics.metric import FROM_ZERO, UP_TO_ONE, metric
from dist_gnn.tasks.metrics.outcomes import NumberOutcomes, overall_mean


def _mean_squared_error(outcomes: NumberOutcomes) -> float:
    return overall_mean((outcomes.predicted - outcomes.true).square(), outcomes.group)


@metric(NumberOutcomes, bounds=UP_TO_ONE)
def r2(outcomes: NumberOutcomes) -> float | None:
    """The share of the labels' variance that the model explains. None if all labels are equal."""
    true, group = outcomes.true, outcomes.group
    variance = overall_mean(true.square(), group) - overall_mean(true, group) ** 2
    return 1 - _mean_squared_error(outcomes) / variance if variance > 1e-12 else None


@metric(NumberOutcomes, lower_is_better=True, bounds=FROM_ZERO)
def rmse(outcomes: NumberOutcomes) -> float:
    return outcomes.spread * _mean_squared_error(outcomes) ** 0.5


@metric(NumberOutcomes, lower_is_better=True, bounds=FROM_ZERO)
def mae(outcomes: NumberOutcomes) -> float:
    return outcomes.spread * overall_mean((outcomes.predicted - outcomes.true).abs(), outcomes.group)
