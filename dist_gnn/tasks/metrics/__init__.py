"""The metrics that `train.metric` can name, and that `evaluate` reports.

A new metric is a function with `@metric` in a file of this folder, and one more line below.
recall@K, ndcg@K and map@K are not here: they rank all destinations, which `recommend/scores.py` does.
"""

from importlib import import_module

from dist_gnn.tasks.metrics.metric import Metric

# The first metric that suits a kind of label is the default for that kind.
_REGISTRY = {
    "accuracy": "classes.accuracy",
    "micro_f1": "classes.micro_f1",
    "macro_f1": "classes.macro_f1",
    "roc_auc": "classes.roc_auc",
    "average_precision": "classes.average_precision",
    "r2": "numbers.r2",
    "rmse": "numbers.rmse",
    "mae": "numbers.mae",
    "mrr": "ranks.mrr",
    "hits@1": "ranks.hits_at_1",
    "hits@3": "ranks.hits_at_3",
    "hits@10": "ranks.hits_at_10",
}


def _load(path: str) -> Metric:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


METRICS = {name: _load(path) for name, path in _REGISTRY.items()}
