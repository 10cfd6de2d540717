"""Ranking a true pair above random pairs. The outputs are the pairs' logits, with the true pair's first."""

import re

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.queries.query import MAX_TOP
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics.outcomes import PairOutcomes
from dist_gnn.tasks.metrics.users_metric import is_users_metric
from dist_gnn.tasks.objectives.objective import Objective, unknown_metric

SCORED_NEGATIVES = 50  # random destinations that a held-out edge is ranked against


def cutoff_of(metric: str) -> int | None:
    """The K of recall@K, ndcg@K or map@K, which rank all destinations. None for any other metric."""
    match = re.fullmatch(r"(?:recall|ndcg|map)@(\d{1,100})", metric)
    if match and not 1 <= int(match[1]) <= MAX_TOP:
        raise UserError(f"train.metric is {metric!r}, but the number after @ must be from 1 to {MAX_TOP}.")
    return int(match[1]) if match else None


class Ranking(Objective):
    """Ranks a true pair above its sampled negatives."""

    outcome_type = PairOutcomes

    def check_metric(self, name: str) -> None:
        if name not in self.metrics and not cutoff_of(name) and not is_users_metric(name):
            raise unknown_metric(name, [*self.metrics, "recall@20", "ndcg@20", "map@20"])

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each example's loss.

        `targets` does not hold labels here. It is 0 for a true pair, and any other value skips the example.
        """
        if self.config.train.link_loss == "ranking":
            losses = -outputs.log_softmax(1)[:, 0]
        else:
            losses = functional.softplus(-outputs[:, 0]) + functional.softplus(outputs[:, 1:]).mean(1)
        return losses * (targets.sum(1) == 0)

    def labels_and_scores(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each true pair and each of its negatives: 1 or 0, and the pair's score."""
        is_true = (torch.arange(outputs.shape[1]) == 0).repeat(len(outputs))
        return is_true.long(), outputs.double().sigmoid().flatten()

    def made_up(self, count: int) -> tuple[Tensor, Tensor]:
        return torch.randn(count, 1 + SCORED_NEGATIVES), torch.empty(count, 0)

    def outcomes(self, outputs: Tensor, targets: Tensor, group: Group) -> PairOutcomes:
        return PairOutcomes(outputs, group)

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        return {"score": pa.array(outputs[:, 0].double().sigmoid().numpy())}


class ListRanking(Ranking):
    """Ranks a list of true destinations above all others. Metrics on sampled negatives do not apply."""

    def check_metric(self, name: str) -> None:
        if not cutoff_of(name):
            raise unknown_metric(name, ["map@10", "recall@10", "ndcg@10"])
