"""The base class of objectives, and the summary of labels that they are built from."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import BaseModel
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.loader.worker import Group

ERRORS = ("rmse", "mae")  # for these, lower is better


class Labels(BaseModel):
    """What a run keeps about its graph's labels. Figures are those of the training examples."""

    classes: list[bool | int | float | str] = []
    several: bool = False  # whether an example has a list of classes
    counts: list[int] = []
    examples: int = 0
    mean: float = 0.0
    spread: float = 1.0
    far: float | None = None  # in spreads, if some labels are huge: see `numbers`
    directed: bool = False  # whether a pair's label or score depends on the order of its ends
    false_links: bool = False  # whether edges with the label 0 are no links
    has_times: bool = False  # whether each example has a time of its own
    repeats: bool = False  # whether a source's earlier destinations are recommended again
    time_unit: float = 1.0  # the ages of a source's meetings are measured in it
    top: int | None = None  # of a ranking: how many destinations are asked for

    @property
    def scores_pairs(self) -> bool:
        """Whether a pair's score depends on its own past."""
        return self.repeats and self.has_times

    @property
    def input_width(self) -> int:
        """The width of a label as a model's input, as `label_columns` encodes it."""
        return len(self.classes) + self.several if self.classes else 2


class Objective:
    metrics: ClassVar[tuple[str, ...]]  # the first is the default
    threshold: float | None = None  # as `train.threshold`, once it is known

    def __init__(self, config: Config, labels: Labels) -> None:
        self.config = config
        self.labels = labels
        self.width = max(1, len(labels.classes))

    @classmethod
    def summarise_labels(cls, batches: Iterable[tuple[pa.Array, np.ndarray]]) -> Labels:
        """Summarises the labels. Each batch has labels without nulls, and a mask of the training labels."""
        raise NotImplementedError

    @classmethod
    def suiting(cls, labels: Labels) -> type["Objective"]:
        return cls

    @classmethod
    def has_metric(cls, name: str) -> bool:
        return name in cls.metrics

    def targets(self, labels: pa.Array) -> Tensor:
        """The loss's targets, from stored labels or their text. No label may be null."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss, summed over the examples."""
        raise NotImplementedError

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, only: str | None) -> dict[str, Any]:
        """The scores over all workers' examples. With `only`, the other metrics may be left out."""
        raise NotImplementedError

    def from_votes(self, votes: Tensor) -> Tensor:
        """The outputs that stand for sums of `label_columns`."""
        return votes[:, :-1] / votes[:, -1:]

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        raise NotImplementedError
