"""The half of a task that follows the model: from nodes' outputs to a loss, scores and predictions."""

import warnings
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor, nn

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.loader.examples.examples import Examples, KeyedExamples
from dist_gnn.loader.worker import Group
from dist_gnn.models.base import NodeOutputs
from dist_gnn.tables.cells.values import list_array
from dist_gnn.tasks.metrics import METRICS
from dist_gnn.tasks.metrics.curves import best_threshold
from dist_gnn.tasks.metrics.intervals import Estimate, estimated
from dist_gnn.tasks.metrics.metric import UNBOUNDED
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.objective import Labels, Objective


class Head(nn.Module):
    """Computes each example's output from its nodes' outputs, and then the loss and the metrics.

    In every method, `z` has a row of the model's outputs for each of `examples.nodes`.
    """

    temperature: Tensor
    threshold: Tensor
    objective_type: ClassVar[type[Objective]]

    def __init__(self, config: Config, labels: Labels) -> None:
        super().__init__()
        self.config = config
        self.objective = self.objective_type.for_labels(labels)(config, labels)
        metric = config.train.metric
        self.metric = metric if metric and metric != "auto" else self._default_metric(metric == "auto")
        self.objective.check_metric(self.metric)

        self.is_calibrated = config.train.calibrate and isinstance(self.objective, Classes)
        self.register_buffer("temperature", torch.ones(()), persistent=self.is_calibrated)

        given = config.train.threshold
        self.has_threshold = given is not None and labels.has_two_classes
        if isinstance(given, float) and not self.has_threshold:
            raise UserError("train.threshold is for labels of two classes. Leave it out.")
        threshold = torch.tensor(given if isinstance(given, float) else 0.5, dtype=torch.float64)
        self.register_buffer("threshold", threshold, persistent=self.has_threshold)

    def _default_metric(self, is_auto: bool) -> str:
        """The metric if `train.metric` is unset, or is `auto`."""
        if is_auto and self.objective.labels.has_two_classes:
            return "roc_auc"
        return self.objective.metrics[0]

    def _objective_with_threshold(self) -> Objective:
        """The objective, with its threshold set from the `threshold` buffer, which calibration may change."""
        self.objective.threshold = float(self.threshold) if self.has_threshold else None
        return self.objective

    @property
    def width(self) -> int:
        """The width of the model's last layer."""
        return self.config.model.hidden

    @property
    def ranks_all_destinations(self) -> bool:
        """Whether the metric is one like recall@K, which `scores` cannot give from examples' outputs."""
        return False

    def forward(self, z: Tensor, examples: Examples) -> Tensor:
        """A row of outputs for each example."""
        raise NotImplementedError

    def training_loss(self, z: Tensor, examples: Any) -> Tensor:
        """The loss, summed over one step's examples.

        `examples` includes whatever `Task.completer` added for this step, such as sampled negatives.
        """
        return self.objective.loss(self(z, examples).float(), examples)

    def calibrated(self, z: Tensor, examples: Examples) -> Tensor:
        """The examples' outputs, divided by the temperature."""
        return self(z, examples) / self.temperature

    def calibrate(self, outputs: Tensor, examples: Examples, group: Group) -> None:
        """Fits the temperature and the threshold to the validation examples, after training."""
        if isinstance(self.objective, Classes) and self.is_calibrated:
            temperature = self.objective.temperature(outputs, examples.targets, group)
            self.temperature.fill_(temperature)
            outputs = outputs / temperature
        if self.has_threshold and self.config.train.threshold == "auto":
            self.threshold.fill_(best_threshold(outputs.softmax(1)[:, 1], examples.targets == 1, group))

    def scores(self, outputs: Tensor, examples: Examples, group: Group, brief: bool) -> dict[str, Any]:
        """The objective's scores over all workers' examples. `brief` gives only the run's metric."""
        objective = self._objective_with_threshold()
        return objective.scores(outputs.float().cpu(), examples.targets, group, self.metric, brief)

    def estimate(
        self, score: float | None, outputs: Tensor, examples: Examples, entities: Tensor, group: Group
    ) -> Estimate:
        """The run's metric from `scores`, with its variation. `entities` has a hash for each example."""
        objective = self._objective_with_threshold()

        def compute(outputs: Tensor, targets: Tensor) -> float | None:
            try:
                return objective.scores(outputs, targets, Group(), self.metric, brief=True)[self.metric]
            except UserError:  # a user's metric may refuse a draw, such as one that lacks a class
                return None

        bounds = METRICS[self.metric].bounds if self.metric in METRICS else UNBOUNDED
        with warnings.catch_warnings(action="ignore"):  # or it may warn of such a draw
            return estimated(
                score, bounds, entities, [outputs.float().cpu(), examples.targets], compute, group
            )

    def predictions(self, z: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """The columns of a prediction table that follow the keys."""
        return self._objective_with_threshold().predictions(self.calibrated(z, examples).cpu())

    def prediction_table(self, keyed: KeyedExamples, outputs: NodeOutputs, embeddings: bool) -> pa.Table:
        """The table that users get. `outputs` has a row for each of `keyed.examples.nodes`."""
        z = outputs.outputs
        if not z.isfinite().all():
            raise UserError("The model's outputs overflow. Check the size of the features and the weights.")
        columns = keyed.keys | self.predictions(z, keyed.examples.to(z.device))
        if embeddings:
            columns.setdefault("embedding", list_array(outputs.embeddings.cpu().numpy()))
        return pa.table(columns)
