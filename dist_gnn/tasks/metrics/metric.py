"""What a metric is: a function from a model's outcomes to one number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Compute = Callable[[Any], float | None]
Bounds = tuple[float, float]

# The values that a metric can take. Its interval stays within them.
SHARE = (0.0, 1.0)
FROM_ZERO = (0.0, math.inf)
UP_TO_ONE = (-math.inf, 1.0)
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Metric:
    compute: Compute
    outcome_types: tuple[type, ...]
    lower_is_better: bool
    bounds: Bounds


def metric(
    *outcome_types: type, lower_is_better: bool = False, bounds: Bounds = UNBOUNDED
) -> Callable[[Compute], Metric]:
    """Makes a `Metric` of a function that takes an instance of one of these classes from `outcomes.py`.

    Every worker calls the function, with the outcomes of its share of the examples. The function must return
    the same number on every worker, or None if the score is undefined. `outcomes.group` sums or gathers.
    """
    return lambda compute: Metric(compute, outcome_types, lower_is_better, bounds)
