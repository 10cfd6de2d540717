"""How well a model's probabilities match the observed frequencies, over all workers' examples."""

import torch
from torch import Tensor

from dist_gnn.loader.worker import Group

_BINS = 15


def calibration_bins(probabilities: Tensor, came_true: Tensor, group: Group) -> Tensor:
    """A row for each non-empty bin: the number of probabilities, their sum, and how many came true."""
    bins = (probabilities * _BINS).long().clamp_(0, _BINS - 1)
    columns = [torch.ones_like(probabilities), probabilities, came_true.to(probabilities.dtype)]
    terms = torch.stack(columns, 1).double()
    sums = group.sum(terms.new_zeros(_BINS, 3).index_add_(0, bins, terms))
    return sums[sums[:, 0] > 0]


def calibration_error(probabilities: Tensor, came_true: Tensor, group: Group) -> float:
    """Expected calibration error: the mean difference of confidence and accuracy (Guo et al., 2017)."""
    counts, expected, observed = calibration_bins(probabilities, came_true, group).T
    return float((expected - observed).abs().sum() / counts.sum())
