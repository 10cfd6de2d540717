"""How far a run has come. With the weights and the optimiser's state, this is all that a resume needs."""

import math
from typing import Any

from pydantic import BaseModel

from dist_gnn.config import TrainConfig
from dist_gnn.errors import UserError


class Progress(BaseModel):
    epochs: list[dict[str, Any]] = []  # the finished ones
    best_epoch: int = 0
    step: int = 0  # steps taken in the next epoch
    sums: dict[str, float] = {}  # over those steps

    @property
    def epoch(self) -> int:
        """The one under way, counted from 1."""
        return len(self.epochs) + 1

    def is_finished(self, config: TrainConfig) -> bool:
        stalled = config.patience is not None and len(self.epochs) - self.best_epoch >= config.patience
        return len(self.epochs) >= config.epochs or stalled

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.sums[name] = self.sums.get(name, 0.0) + amount
        if not math.isfinite(self.sums["loss"]):
            raise UserError(
                f"The loss is no longer finite in epoch {self.epoch}. "
                "Lower train.lr or scale the features, and start again with --overwrite."
            )

    def close_epoch(self, examples: int, val: float | None, lower_is_better: bool) -> bool:
        """Returns whether the epoch is the best so far. Without validation, the latest always is."""
        record = self.epochs[self.best_epoch - 1]["val"] if self.best_epoch else None
        is_best = val is None or record is None or (val < record if lower_is_better else val > record)
        entry = {
            "epoch": self.epoch,
            "loss": self.sums.pop("loss") / max(1, examples),
            "val": val,
            "steps": self.step,
        }
        entry["remote_bytes"] = int(self.sums.pop("remote_bytes"))
        if is_best:
            self.best_epoch = self.epoch
        self.epochs.append(entry | {name: round(seconds, 6) for name, seconds in self.sums.items()})
        self.step = 0
        self.sums = {}
        return is_best

    def last_epoch_line(self, metric: str) -> str:
        entry = self.epochs[-1]
        val = "" if entry["val"] is None else f"  val {metric} {entry['val']:.4f}"
        return f"epoch {entry['epoch']}  loss {entry['loss']:.4f}{val}  {entry['train_seconds']:.2f} s"
