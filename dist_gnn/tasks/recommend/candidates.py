"""A training step of a recommender, and its loss: each source's true destinations against negatives.

There are two kinds of negative. Hard ones come from the source's history. Random ones are shared among the
sources of a period, which is a short range of time. Both kinds are sampled, and each negative is weighted by
the number of destinations that it stands for, so the loss estimates a softmax over all destinations.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.records import Tensors


@dataclass(frozen=True)
class Candidates(Tensors):
    """The sources of one step, and the destinations that each is scored against.

    The listed pairs are the true pairs, followed by the hard negatives.
    """

    nodes: Tensor  # the sources, the listed pairs' destinations, and each period's random destinations
    node_times: Tensor | None
    rows: Tensor  # each listed pair's source, as a row among the sources
    true_weights: Tensor
    hard_log_weights: Tensor
    random_log_weights: list[Tensor]  # (sources, random destinations) for each period
    with_history: Tensor  # the places of the listed pairs that have a history
    inputs: Tensor  # the pair head's inputs, with a row for each entry of `with_history`

    def __len__(self) -> int:
        return sum(self.period_sizes)

    @property
    def period_sizes(self) -> list[int]:
        """The number of sources in each period."""
        return [len(weights) for weights in self.random_log_weights]

    @property
    def true_rows(self) -> Tensor:
        """Each true pair's source, as a row among the sources."""
        return self.rows[: len(self.true_weights)]

    def split(self, z: Tensor) -> Sequence[Tensor]:
        """Splits `z` into the rows of the sources, the listed destinations, and each period's random ones."""
        random_counts = [weights.shape[1] for weights in self.random_log_weights]
        return z.split([len(self), len(self.rows), *random_counts])

    def _true_and_hard(self, listed: Tensor) -> Sequence[Tensor]:
        return listed.split([len(self.true_weights), len(self.hard_log_weights)])

    def _log_totals(self, hard: Tensor, random: Sequence[Tensor]) -> Tensor:
        """For each source: the log of the weighted sum of exp(value) over the source's negatives."""
        periods = zip(random, self.random_log_weights, strict=True)
        totals = torch.cat([(values + weights).logsumexp(1) for values, weights in periods])
        rows = self.rows[len(self.true_weights) :]
        hard = hard + self.hard_log_weights
        peaks = totals.detach().scatter_reduce(0, rows, hard.detach(), "amax")  # so that exp cannot overflow
        return peaks + (totals - peaks).exp().index_add(0, rows, (hard - peaks[rows]).exp()).log()

    def softmax_loss(self, listed: Tensor, random: Sequence[Tensor]) -> Tensor:
        """The cross-entropy of each true pair against its source's negatives, from `candidate_logits`."""
        true, hard = self._true_and_hard(listed)
        margins = self._log_totals(hard, random)[self.true_rows] - true
        return (functional.softplus(margins) * self.true_weights).sum()

    def binary_loss(self, listed: Tensor, random: Sequence[Tensor]) -> Tensor:
        """Each true pair's logistic loss, plus the weighted mean loss of its source's negatives."""
        true, hard = self._true_and_hard(listed)
        hard_logs, *random_logs = ((functional.softplus(logits) + 1e-20).log() for logits in (hard, *random))
        log_counts = self._log_totals(torch.zeros_like(hard), list(map(torch.zeros_like, random)))
        means = (self._log_totals(hard_logs, random_logs) - log_counts.clamp(min=0)).exp()
        return ((functional.softplus(-true) + means[self.true_rows]) * self.true_weights).sum()
