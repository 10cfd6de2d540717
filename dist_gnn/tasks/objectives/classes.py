"""Classification: single-label with cross-entropy, or multi-label with a binary loss for each class."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar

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
from dist_gnn.tasks.data_checks import MAX_CLASSES
from dist_gnn.tasks.metrics.calibration import calibration_error
from dist_gnn.tasks.metrics.classes import per_class_scores
from dist_gnn.tasks.metrics.curves import top_scores
from dist_gnn.tasks.metrics.outcomes import ClassCounts, ClassOutcomes, MultiLabelOutcomes
from dist_gnn.tasks.objectives.objective import Labels, Objective
from dist_gnn.tasks.objectives.users_loss import users_losses

log = logging.getLogger("dist_gnn")

_MAX_TEMPERATURE = 20  # a temperature lies between this and 1 / this


class Classes(Objective):
    """One class for each example."""

    outcome_type: ClassVar[type] = ClassOutcomes

    def __init__(self, config: Config, labels: Labels) -> None:
        super().__init__(config, labels)
        self._classes = pa.array(labels.classes)
        given = config.train.class_weights
        if isinstance(given, list) and len(given) != self.width:
            raise UserError(
                f"train.class_weights has {len(given)} numbers. Give one for each of {labels.classes}."
            )
        self._weights: Tensor | None = None
        if given == "balanced":
            counts = torch.tensor(labels.weighted_counts or labels.counts)
            self._weights = self._balanced_weights(counts.where(counts > 0, 1))
        elif given:
            self._weights = torch.tensor(given)

    def _balanced_weights(self, counts: Tensor) -> Tensor:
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
            examples += int(training.sum())
            training_labels = labels.filter(training)
            if several:
                labels = pc.list_flatten(labels).drop_null()
                training_labels = pc.list_flatten(training_labels).drop_null()
            counts.update(dict.fromkeys(labels.unique().to_pylist(), 0))  # held-out classes are listed too
            counts.update(
                {row["values"]: row["counts"] for row in training_labels.value_counts().to_pylist()}
            )
            if len(counts) > MAX_CLASSES:
                raise UserError(
                    f"There are over {MAX_CLASSES:,} different labels. "
                    "Check --label-column, or use a regression task, such as node_regression."
                )
        classes = sorted(counts)
        if len(classes) > 10 and any(isinstance(label, float) and label % 1 for label in classes):
            log.warning(
                "The labels are %s different floats. Classification makes a class of each; "
                "for a number, leave `task` out.",
                f"{len(classes):,}",
            )
        for warning in class_warnings(classes):
            log.warning("%s", warning)
        return Labels(
            classes=classes, several=several, counts=[counts[name] for name in classes], examples=examples
        )

    @classmethod
    def for_labels(cls, labels: Labels) -> type[Objective]:
        """The objective for these labels: multi-label if they are lists, and otherwise single-label."""
        return SeveralClasses if labels.several else Classes

    def targets(self, labels: pa.Array) -> Tensor:
        """Each label's class number. An unknown label gets an extra class, which the model never predicts."""
        places = places_among(labels_like(label_text(labels), self._classes.type), self._classes)
        return torch.tensor(places.fill_null(self.width).to_numpy(), dtype=torch.int64)

    def weighted_figures(self, targets: Tensor, weights: Tensor) -> dict[str, Any]:
        return {"weighted_counts": torch.bincount(targets, weights, minlength=self.width).tolist()}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, self._weights_for(outputs), reduction="none")

    def _users_losses(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        losses, weights = users_losses(name, outputs, targets), self._weights_for(outputs)
        return losses if weights is None else losses * weights[targets]

    def labels_and_scores(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Class numbers and probabilities. Examples of a class that the model lacks are left out."""
        is_known = targets < self.width
        probabilities = outputs[is_known].double().softmax(1)
        return targets[is_known], probabilities[:, 1] if self.width == 2 else probabilities

    def made_up(self, count: int) -> tuple[Tensor, Tensor]:
        return torch.randn(count, self.width), torch.arange(count) % self.width

    def confidences(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each prediction's confidence and whether the prediction is correct, to measure calibration."""
        probabilities, predicted = outputs.softmax(1).max(1)
        return probabilities, predicted == targets

    def _smoothed_loss(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="sum", label_smoothing=smoothing)

    def temperature(self, outputs: Tensor, targets: Tensor, group: Group) -> float:
        """The divisor of the logits that fits these examples best. All workers get the same value.

        The labels are smoothed as in Platt scaling. Otherwise, if every example is classified correctly,
        the fit would push the temperature towards 0, and so every probability towards 0 or 1.
        """
        from scipy.optimize import minimize_scalar

        if not (count := group.total(len(targets))):
            log.warning("train.calibrate needs validation examples, and there are none.")
            return 1.0

        def loss(log_temperature: float) -> float:
            logits = outputs.double() / math.exp(log_temperature)
            return float(group.sum(self._smoothed_loss(logits, targets, 1 / (count + 2))))

        bounds = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
        return math.exp(minimize_scalar(loss, bounds=bounds, method="bounded").x)

    def predicted_classes(self, outputs: Tensor) -> Tensor:
        """Each example's class number: the likeliest class, unless there is a threshold."""
        if self.threshold is None:
            return outputs.argmax(1)
        return (outputs.softmax(1)[:, 1] >= self.threshold).long()

    def from_votes(self, votes: Tensor) -> Tensor:
        """Turns a baseline's votes for each class, such as counts of neighbours' labels, into logits."""
        return votes.clamp(min=1e-12).log()

    def _per_class(self, counts: ClassCounts) -> dict[str, Any]:
        classes = self.labels.classes
        rows = zip(classes, per_class_scores(counts), strict=False)  # unknown labels get no row
        return {"classes": classes, "per_class": [{"class": name} | scores for name, scores in rows]}

    def outcomes(self, outputs: Tensor, targets: Tensor, group: Group) -> Any:
        return ClassOutcomes(outputs, self.predicted_classes(outputs), targets, group)

    def details(self, outcomes: Any) -> dict[str, Any]:
        logits, true, group, confusion = outcomes.logits, outcomes.true, outcomes.group, outcomes.confusion
        details: dict[str, Any] = {
            "calibration_error": calibration_error(*self.confidences(logits, true), group),
            "majority_baseline": int(confusion.sum(1).max()) / int(confusion.sum()),
            "unknown_labels": int(confusion[-1].sum()),
        }
        if self.width == 2:
            details["top"] = top_scores(logits.double().softmax(1)[:, 1], true == 1, group)
        if self.threshold is not None:
            details["threshold"] = self.threshold
        return details | self._per_class(outcomes.counts) | {"confusion": confusion[:-1, :-1].tolist()}

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        return {
            "label": self._classes.take(self.predicted_classes(outputs).numpy()),
            "scores": list_array(outputs.softmax(1).numpy()),
        }


class SeveralClasses(Classes):
    """Any number of classes for each example: multi-label classification."""

    outcome_type = MultiLabelOutcomes

    def _balanced_weights(self, counts: Tensor) -> Tensor:
        return (self.labels.examples - counts).clamp(min=1) / counts

    def targets(self, labels: pa.Array) -> Tensor:
        lists = labels_like(label_text(labels), pa.list_(self._classes.type))
        columns = places_among(lists.flatten(), self._classes).fill_null(self.width).to_numpy()
        targets = np.zeros((len(lists), self.width + 1), bool)
        targets[lists.value_parent_indices().to_numpy(), columns] = True
        return torch.from_numpy(targets[:, :-1])

    def weighted_figures(self, targets: Tensor, weights: Tensor) -> dict[str, Any]:
        return {"weighted_counts": [float(weights[has_class].sum()) for has_class in targets.T]}

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = self._weights_for(outputs)
        by_class = functional.binary_cross_entropy_with_logits(
            outputs, targets.float(), pos_weight=weights, reduction="none"
        )
        return by_class.mean(1)

    def _users_losses(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        return users_losses(name, outputs, targets.float())

    def labels_and_scores(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return targets.long(), outputs.double().sigmoid()

    def made_up(self, count: int) -> tuple[Tensor, Tensor]:
        return torch.randn(count, self.width), torch.rand(count, self.width) < 0.5

    def confidences(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each example and class: the predicted probability, and whether the example has the class."""
        return outputs.sigmoid().flatten(), targets.flatten()

    def _smoothed_loss(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        smoothed = targets.double() * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(outputs, smoothed, reduction="sum")

    def from_votes(self, votes: Tensor) -> Tensor:
        """Turns a baseline's votes for each class into logits. The last column is the number of voters."""
        return (votes[:, :-1] / votes[:, -1:]).logit(eps=1e-6)

    def outcomes(self, outputs: Tensor, targets: Tensor, group: Group) -> MultiLabelOutcomes:
        return MultiLabelOutcomes(outputs, targets, group)

    def details(self, outcomes: MultiLabelOutcomes) -> dict[str, Any]:
        error = calibration_error(*self.confidences(outcomes.logits, outcomes.true), outcomes.group)
        return {"calibration_error": error} | self._per_class(outcomes.counts)

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        chosen = outputs > 0
        labels = pa.ListArray.from_arrays(
            offsets(chosen.sum(1)).int().numpy(), self._classes.take(chosen.nonzero()[:, 1].numpy())
        )
        return {"label": labels, "scores": list_array(outputs.sigmoid().numpy())}
