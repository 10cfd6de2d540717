"""A number for each example, by the squared error of its standardised value."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.graph.worker import Group
from dist_gnn.tables.labels import label_text, labels_like
from dist_gnn.tables.tally import Moments
from dist_gnn.tasks.objectives.objective import ERRORS, Labels, Objective


def _values(labels: pa.Array) -> np.ndarray:
    values = labels_like(label_text(labels), pa.float64()).to_numpy(zero_copy_only=False)
    if len(wrong := np.flatnonzero(~np.isfinite(values))):
        raise UserError(
            f"Regression needs numbers, but a label is {labels[wrong[0]].as_py()!r}. Mend it, or classify."
        )
    return values


class Numbers(Objective):
    metrics = ("r2", *ERRORS)

    @classmethod
    def survey(cls, batches: Iterable[tuple[pa.Array, np.ndarray]]) -> Labels:
        moments = Moments(1)
        for labels, training in batches:
            moments.absorb(Moments.from_values(_values(labels)[training, None]))
        return Labels(examples=int(moments.count[0]), mean=moments.mean[0], spread=moments.spread[0] or 1.0)

    def targets(self, labels: pa.Array) -> Tensor:
        return torch.from_numpy((_values(labels) - self.labels.mean) / self.labels.spread).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square().sum()

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, only: str | None) -> dict[str, Any]:
        targets = targets.double()
        errors = outputs[:, 0] - targets
        terms = [torch.ones_like(targets), targets, targets.square(), errors.square(), errors.abs()]
        sums = group.sum(torch.stack(terms).sum(1))
        _, mean, square, squared_error, error = (sums / sums[0]).tolist()
        variance = square - mean**2
        unit = self.labels.spread
        return {
            "r2": 1 - squared_error / variance if variance > 1e-12 else None,
            "rmse": unit * squared_error**0.5,
            "mae": unit * error,
        }

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        return {"label": pa.array(outputs[:, 0].double().numpy() * self.labels.spread + self.labels.mean)}
