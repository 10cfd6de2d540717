"""One class for each example, by cross-entropy; or any number of them, by one binary loss each."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.kernels.records import to_device
from dist_gnn.kernels.segments import offsets
from dist_gnn.loader.worker import Group
from dist_gnn.tables.cells.labels import class_warnings, label_text, labels_like
from dist_gnn.tables.cells.values import is_list, list_array, places_among
from dist_gnn.tasks.objectives.metrics import (
    calibration_error,
    class_scores,
    confusion_matrix,
    mean_ranking_scores,
    ranking_scores,
    top_scores,
)
from dist_gnn.tasks.objectives.objective import Labels, Objective

log = logging.getLogger("dist_gnn")

MAX_CLASSES = 5000
_MAX_TEMPERATURE = 20  # a temperature lies between this and 1 / this
_RANKING = ("roc_auc", "average_precision")


class Classes(Objective):
    metrics = ("accuracy", "macro_f1", *_RANKING)

    def __init__(self, config: Config, labels: Labels) -> None:
        super().__init__(config, labels)
        self._classes = pa.array(labels.classes)
        given = config.train.class_weights
        if isinstance(given, list) and len(given) != self.width:
            raise UserError(
                f"train.class_weights has {len(given)} numbers. Give one for each of {labels.classes}."
            )
        balanced = self._balanced(torch.tensor(labels.counts).clamp(min=1))
        self._weights = balanced if given == "balanced" else torch.tensor(given) if given else None

    def _balanced(self, counts: Tensor) -> Tensor:
        return self.labels.examples / (self.width * counts)

    def _weights_for(self, outputs: Tensor) -> Tensor | None:
        if self._weights is not None:
            self._weights = to_device(self._weights, outputs.device)
        return self._weights

    @classmethod
    def summarise_labels(cls, batches: Iterable[tuple[pa.Array, np.ndarray]]) -> Labels:
        counts = Counter[Any]()
        examples = 0
        several = False
        for labels, training in batches:
            several = is_list(labels)
            examples = examples + int(training.sum())
            every, trained = (
                pc.list_flatten(rows).drop_null() if several else rows
                for rows in (labels, labels.filter(training))
            )
            counts.update(dict.fromkeys(every.unique().to_pylist(), 0))
            counts.update({row["values"]: row["counts"] for row in trained.value_counts().to_pylist()})
            if len(counts) > MAX_CLASSES:
                raise UserError(
                    f"There are over {MAX_CLASSES:,} different labels. "
                    "Check --label-column, or use a regression task."
                )
        classes = sorted(counts)
        for warning in class_warnings(classes):
            log.warning("%s", warning)
        return Labels(
            classes=classes, several=several, counts=[counts[name] for name in classes], examples=examples
        )

    @classmethod
    def suiting(cls, labels: Labels) -> type[Objective]:
        return SeveralClasses if labels.several else Classes

    def targets(self, labels: pa.Array) -> Tensor:
        """Each label's class number. An unknown label gets an extra class, which the model never predicts."""
        places = places_among(labels_like(label_text(labels), self._classes.type), self._classes)
        return torch.tensor(places.fill_null(self.width).to_numpy(), dtype=torch.int64)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, self._weights_for(outputs), reduction="sum")

    def claims(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The chances that the model states, and whether each came true."""
        chances, guesses = outputs.softmax(1).max(1)
        return chances, guesses == targets

    def _smoothed_loss(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="sum", label_smoothing=smoothing)

    def temperature(self, outputs: Tensor, targets: Tensor, group: Group) -> float:
        """The divisor of the logits that fits these examples best. All workers get the same.

        The labels are smoothed as in Platt scaling. Otherwise a faultless model would become certain.
        """
        from scipy.optimize import minimize_scalar

        if not (count := group.total(len(targets))):
            log.warning("train.calibrate needs validation examples, and there are none.")
            return 1.0

        def loss(log_temperature: float) -> float:
            own = self._smoothed_loss(outputs.double() / math.exp(log_temperature), targets, 1 / (count + 2))
            return float(group.sum(own))

        bounds = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
        return math.exp(minimize_scalar(loss, bounds=bounds, method="bounded").x)

    def guesses(self, outputs: Tensor) -> Tensor:
        return (
            outputs.argmax(1)
            if self.threshold is None
            else (outputs.softmax(1)[:, 1] >= self.threshold).long()
        )

    def from_votes(self, votes: Tensor) -> Tensor:
        return votes.clamp(min=1e-12).log()

    def _per_class(self, figures: list[dict[str, Any]]) -> dict[str, Any]:
        named = [{"class": name} | own for name, own in zip(self.labels.classes, figures, strict=False)]
        return {"classes": self.labels.classes, "per_class": named}

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, only: str | None) -> dict[str, Any]:
        known = self.width
        matrix = confusion_matrix(targets, self.guesses(outputs), known + 1, group)
        macro_f1, figures = class_scores(matrix.diag(), matrix.sum(1), matrix.sum(0))
        total = int(matrix.sum())
        scores: dict[str, Any] = {"accuracy": int(matrix.trace()) / total, "macro_f1": macro_f1}
        if only in (None, *_RANKING):
            chances = outputs.double().softmax(1)
            columns = [1] if known == 2 else range(known)
            scores |= mean_ranking_scores(
                [ranking_scores(chances[:, c], targets == c, group) for c in columns]
            )
        scores |= {
            "calibration_error": calibration_error(*self.claims(outputs, targets), group),
            "majority_baseline": int(matrix.sum(1).max()) / total,
            "unknown_labels": int(matrix[known].sum()),
        }
        if known == 2 and only is None:
            scores["top"] = top_scores(outputs.double().softmax(1)[:, 1], targets == 1, group)
        scores |= {} if self.threshold is None else {"threshold": self.threshold}
        return scores | self._per_class(figures) | {"confusion": matrix[:known, :known].tolist()}

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        return {
            "label": self._classes.take(self.guesses(outputs).numpy()),
            "scores": list_array(outputs.softmax(1).numpy()),
        }


class SeveralClasses(Classes):
    metrics = ("micro_f1", "macro_f1", *_RANKING)

    def _balanced(self, counts: Tensor) -> Tensor:
        return (self.labels.examples - counts).clamp(min=1) / counts

    def targets(self, labels: pa.Array) -> Tensor:
        lists = labels_like(label_text(labels), pa.list_(self._classes.type))
        columns = places_among(lists.flatten(), self._classes).fill_null(self.width).to_numpy()
        targets = np.zeros((len(lists), self.width + 1), bool)
        targets[lists.value_parent_indices().to_numpy(), columns] = True
        return torch.from_numpy(targets[:, :-1])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = self._weights_for(outputs)
        total = functional.binary_cross_entropy_with_logits(
            outputs, targets.float(), pos_weight=weights, reduction="sum"
        )
        return total / self.width

    def claims(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.sigmoid().flatten(), targets.flatten()

    def _smoothed_loss(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        smoothed = targets.double() * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(outputs, smoothed, reduction="sum")

    def from_votes(self, votes: Tensor) -> Tensor:
        return (votes[:, :-1] / votes[:, -1:]).logit(eps=1e-6)

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, only: str | None) -> dict[str, Any]:
        right, true, guessed = group.sum(torch.stack([(outputs > 0) & targets, targets, outputs > 0]).sum(1))
        macro_f1, figures = class_scores(right, true, guessed)
        scores: dict[str, Any] = {
            "micro_f1": 2 * int(right.sum()) / max(1, int((true + guessed).sum())),
            "macro_f1": macro_f1,
            "calibration_error": calibration_error(*self.claims(outputs, targets), group),
        }
        if only in (None, *_RANKING):
            scores |= mean_ranking_scores(
                [ranking_scores(outputs[:, c], targets[:, c], group) for c in range(self.width)]
            )
        return scores | self._per_class(figures)

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        chosen = outputs > 0
        labels = pa.ListArray.from_arrays(
            offsets(chosen.sum(1)).int().numpy(), self._classes.take(chosen.nonzero()[:, 1].numpy())
        )
        return {"label": labels, "scores": list_array(outputs.sigmoid().numpy())}
