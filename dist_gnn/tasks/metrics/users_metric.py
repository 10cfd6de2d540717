"""`train.metric` as a user's function of labels and scores, which gets all workers' examples at once."""

import math
from numbers import Real

import numpy as np
from torch import Tensor

from dist_gnn.loader.worker import Group
from dist_gnn.tasks.users_code import Call, described

_CONTRACT = (
    "It must take (labels, scores), and return one number, for which higher is better. "
    "A classification's scores are probabilities, not classes."
)
# These fail or are undefined if any class is absent, and the first takes several classes only as columns.
_AREAS = ("sklearn.metrics:roc_auc_score", "sklearn.metrics:average_precision_score")


def is_users_metric(name: str) -> bool:
    return ":" in name


def _computed(name: str, labels: np.ndarray, scores: np.ndarray) -> float | None:
    if name in _AREAS and scores.ndim == 2:
        has_class = labels if labels.ndim == 2 else labels[:, None] == np.arange(scores.shape[1])
        is_defined = has_class.any(0) & ~has_class.all(0)
        labels, scores = has_class[:, is_defined], scores[:, is_defined]
    if not scores.size:
        return None
    call = Call("train.metric", name, _CONTRACT, labels=labels, scores=scores)
    value = call.result()
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise call.mistake(f"returned {described(value)}")
    return float(value) if math.isfinite(value) else None


def users_score(name: str, labels: Tensor, scores: Tensor, group: Group) -> float | None:
    """The metric over all workers' examples, or None if it is not finite. Every worker calls this.

    Only the first worker calls the user's function, so all agree even if the function is random.
    """
    shares = group.gather((labels.numpy(), scores.numpy()))
    value = None
    with group.together():
        if group.rank == 0:
            value = _computed(name, *(np.concatenate(arrays) for arrays in zip(*shares, strict=True)))
    return group.gather(value)[0]
