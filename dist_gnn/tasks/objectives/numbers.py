"""Regression: a number for each example. The loss is the squared error of the standardised number.

A few huge labels would set the scale, and dominate the loss. If there are huge labels, the scale comes from
the other labels, and an error counts only linearly beyond `_FAR` standard deviations (Huber's loss).
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.errors import UserError
from dist_gnn.loader.features.statistics import Moments, SizeCounts
from dist_gnn.loader.worker import Group
from dist_gnn.tables.cells.labels import label_text, labels_like
from dist_gnn.tasks.metrics.outcomes import NumberOutcomes
from dist_gnn.tasks.objectives.objective import Labels, Objective
from dist_gnn.tasks.objectives.users_loss import users_losses

_FAR = 100
_LEAST_STRETCH = 1e-6  # a weighted spread that is a smaller share of the plain one is only rounding


def _values(labels: pa.Array) -> np.ndarray:
    """The labels as finite numbers. Any other label is refused."""
    values = labels_like(label_text(labels), pa.float64()).to_numpy(zero_copy_only=False)
    if len(wrong := np.flatnonzero(~np.isfinite(values))):
        raise UserError(
            f"Regression needs numbers, but a label is {labels[wrong[0]].as_py()!r}. "
            "Correct the label, or use a classification task."
        )
    return values


class Numbers(Objective):
    outcome_type = NumberOutcomes

    @classmethod
    def summarise_labels(cls, batches: Iterable[tuple[pa.Array, np.ndarray]]) -> Labels:
        moments, sizes = Moments(1), SizeCounts()
        for labels, training in batches:
            values = _values(labels)[training]
            moments.absorb(Moments.from_values(values[:, None]))
            sizes.add(values)
        usual = sizes.usual(moments.spread[0])
        scale = usual or moments
        return Labels(
            examples=int(moments.count[0]),
            mean=scale.mean[0],
            spread=scale.spread[0] or 1.0,
            far=_FAR if usual else None,
        )

    def targets(self, labels: pa.Array) -> Tensor:
        return torch.from_numpy((_values(labels) - self.labels.mean) / self.labels.spread).float()

    def weighted_figures(self, targets: Tensor, weights: Tensor) -> dict[str, Any]:
        labels = self.labels
        if labels.far:  # the scale must keep leaving out the huge labels
            return {}
        shift = float((weights * targets).mean())
        stretch = float((weights * (targets.double() - shift).square()).mean().sqrt())
        return {
            "mean": labels.mean + labels.spread * shift,
            "spread": labels.spread * (stretch if stretch > _LEAST_STRETCH else 1),
        }

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.labels.far:
            return 2 * functional.huber_loss(outputs[:, 0], targets, reduction="none", delta=self.labels.far)
        return (outputs[:, 0] - targets).square()

    def _in_unit(self, values: Tensor) -> Tensor:
        """Standardised values in the labels' unit."""
        return values.double() * self.labels.spread + self.labels.mean

    def _given(self, targets: Tensor) -> Tensor:
        """The labels of these targets. Whole numbers come back exactly, so a count of 0 is never negative."""
        labels = self._in_unit(targets)
        whole = labels.round()
        return whole.where(((whole - self.labels.mean) / self.labels.spread).float() == targets, labels)

    def _users_losses(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        return users_losses(name, self._in_unit(outputs[:, 0]).float(), self._given(targets).float())

    def labels_and_scores(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._given(targets), self._in_unit(outputs[:, 0])

    def made_up(self, count: int) -> tuple[Tensor, Tensor]:
        """Values just above the labels' mean, which a function for positive labels also takes."""
        return torch.rand(count, 1) / 100, torch.rand(count) / 100

    def outcomes(self, outputs: Tensor, targets: Tensor, group: Group) -> NumberOutcomes:
        labels = self.labels
        return NumberOutcomes(outputs[:, 0].double(), targets.double(), labels.mean, labels.spread, group)

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        return {"label": pa.array(self._in_unit(outputs[:, 0]).numpy())}
