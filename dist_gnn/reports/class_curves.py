"""A classifier's curves on the test examples."""

import numpy as np
import torch
from torch import Tensor

from dist_gnn.reports.charts import COLOURS, Chart, shares
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.metrics import calibration_bins
from dist_gnn.workers.group import Group

_POINTS = 200


def calibration(objective: Classes, outputs: Tensor, targets: Tensor) -> Chart:
    bins = calibration_bins(*objective.claims(outputs, targets), Group())
    points = (bins[:, 1:] / bins[:, :1]).numpy()
    return shares("Calibration", {"test": points}, "stated chance", "share that came true", has_diagonal=True)


def _curve(chances: Tensor, is_true: Tensor) -> np.ndarray:
    chances, order = chances.sort(descending=True)
    # Equal chances pass a threshold together.
    ends = chances.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = is_true[order].cumsum(0)[ends - 1]
    recall = hits / hits[-1]
    shown = torch.searchsorted(recall, torch.linspace(1e-9, 1, _POINTS)).clamp(max=len(ends) - 1).unique()
    return torch.stack([recall, hits / ends], 1)[shown].numpy()


def precision_recall(objective: Classes, outputs: Tensor, targets: Tensor) -> Chart:
    """Of the commonest classes."""
    is_several = objective.labels.several
    chances = outputs.sigmoid() if is_several else outputs.softmax(1)
    truth = targets if is_several else targets[:, None] == torch.arange(objective.width)
    counts = truth.sum(0)
    shown = sorted(counts.argsort(descending=True, stable=True)[: len(COLOURS)].tolist())
    series = {
        str(objective.labels.classes[c]): _curve(chances[:, c], truth[:, c]) for c in shown if counts[c]
    }
    return shares("Precision and recall", series, "recall", "precision")
