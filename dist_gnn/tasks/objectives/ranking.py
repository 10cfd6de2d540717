"""A true pair against random ones. Outputs are their logits, the true pair's first."""

import re
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.queries.query import MAX_TOP
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.objectives.metrics import mean_ranking_scores, ranking_scores
from dist_gnn.tasks.objectives.objective import Objective

_HITS = {f"hits@{k}": k for k in (1, 3, 10)}
_SAMPLED = ("roc_auc", "mrr", *_HITS)


def cutoff_of(metric: str) -> int | None:
    """The K of recall@K, ndcg@K or map@K. These rank all destinations, so `scores` cannot give them."""
    match = re.fullmatch(r"(?:recall|ndcg|map)@(\d{1,100})", metric)
    if match and not 1 <= int(match[1]) <= MAX_TOP:
        raise UserError(f"train.metric is {metric!r}, but its number must be from 1 to {MAX_TOP}.")
    return int(match[1]) if match else None


class Ranking(Objective):
    metrics = (*_SAMPLED, "recall@20", "ndcg@20", "map@20")

    @classmethod
    def has_metric(cls, name: str) -> bool:
        return name in _SAMPLED or cutoff_of(name) is not None

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """An example whose `targets` are not 0 adds nothing."""
        if self.config.train.link_loss == "ranking":
            losses = -outputs.log_softmax(1)[:, 0]
        else:
            losses = functional.softplus(-outputs[:, 0]) + functional.softplus(outputs[:, 1:]).mean(1)
        return (losses * (targets.sum(1) == 0)).sum()

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, only: str | None) -> dict[str, Any]:
        true = outputs[:, :1]
        negatives = outputs[:, 1:]
        ranks = 1 + ((negatives > true).sum(1) + (negatives >= true).sum(1)).double() / 2  # a tie counts half
        sums = group.sum(
            torch.stack([torch.ones_like(ranks), 1 / ranks, *(ranks <= k for k in _HITS.values())]).sum(1)
        )
        positive = (torch.arange(outputs.shape[1]) == 0).repeat(len(outputs))
        auc = mean_ranking_scores([ranking_scores(outputs.flatten(), positive, group)])["roc_auc"]
        return dict(zip(_SAMPLED, [auc, *(sums[1:] / sums[0]).tolist()], strict=True))

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        return {"score": pa.array(outputs[:, 0].double().sigmoid().numpy())}


class Lists(Ranking):
    """A list of true destinations against all others. There are no sampled metrics."""

    metrics = ("map@10", "recall@10", "ndcg@10")

    @classmethod
    def has_metric(cls, name: str) -> bool:
        return cutoff_of(name) is not None
