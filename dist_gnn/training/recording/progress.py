"""How far a run has come. With the weights and the optimiser's state, this is all that a resume needs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from dist_gnn.config import TrainConfig
from dist_gnn.errors import UserError
from dist_gnn.tasks.objectives.objective import LOWER_IS_BETTER

_PLATEAU_STEPS = 50  # a plateau is a stall of enough epochs to hold this many steps, plus one more epoch
_PLATEAUS = 3  # this many plateaus in a row end a run whose patience is `auto`
_MOST_HALVINGS = 6
_LEAST_GAIN = {"val": 0.0005, "loss": 0.005, "val_only": 0.01}  # as a share of the best value so far


class Trend(NamedTuple):
    stalled_epochs: int  # since the validation score or loss last beat its record by `_LEAST_GAIN`
    plateau_epochs: int
    plateaus: int  # so far

    @property
    def has_converged(self) -> bool:
        return self.stalled_epochs >= _PLATEAUS * self.plateau_epochs

    @property
    def lr_factor(self) -> float:
        return 0.5 ** min(self.plateaus, _MOST_HALVINGS)


def trend_of(epochs: Sequence[dict[str, Any]], lower_is_better: bool) -> Trend:
    """How long validation has stalled. Without validation examples, the training loss is used."""
    if not epochs:
        return Trend(0, 1, 0)
    # A ranking has a validation score but no loss. That score is noisy, so its plateaus are longer.
    is_val_only = epochs[0]["val"] is not None and epochs[0].get("val_loss") is None
    length = 1 + math.ceil(_PLATEAU_STEPS * (1.5 if is_val_only else 1) / max(1, epochs[0]["steps"]))
    records = dict[str, float]()
    stalled = 0
    plateaus = 0
    for entry in epochs:
        costs = {} if entry.get("val_loss") is None else {"loss": entry["val_loss"]}
        if entry["val"] is not None:
            costs["val_only" if is_val_only else "val"] = entry["val"] if lower_is_better else -entry["val"]
        costs = costs or {"loss": entry["loss"]}
        gains = {
            name: cost
            for name, cost in costs.items()
            if name not in records or cost < records[name] - _LEAST_GAIN[name] * max(abs(records[name]), 0.01)
        }
        records |= gains
        stalled = 0 if gains else stalled + 1
        if stalled and stalled % length == 0:
            plateaus += 1
    return Trend(stalled, length, plateaus)


def _is_tie(val: float | None, record: float) -> bool:
    """Equal scores differ in their last digits, by the order in which the workers' shares were added."""
    return val is not None and math.isclose(val, record, rel_tol=1e-12)


def is_better(val: float | None, record: float | None, config: TrainConfig) -> bool:
    """Whether a score beats the record. An undefined score is worse than any other."""
    if val is None or record is None:
        return val is not None
    if _is_tie(val, record):
        return False
    return val < record if config.metric in LOWER_IS_BETTER else val > record


class Progress(BaseModel):
    epochs: list[dict[str, Any]] = []  # an entry for each finished epoch
    best_epoch: int = 0  # 0 is the model that `train.init_from` gave
    start_val: float | None = None  # that model's score
    step: int = 0  # the number of steps taken in the current epoch
    sums: dict[str, float] = {}  # the loss, seconds and fetched bytes, summed over those steps

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1."""
        return len(self.epochs) + 1

    def _trend(self, config: TrainConfig) -> Trend:
        return trend_of(self.epochs, lower_is_better=config.metric in LOWER_IS_BETTER)

    def lr(self, config: TrainConfig) -> float:
        """The current epoch's learning rate."""
        if config.schedule == "cosine":
            return config.lr * (1 + math.cos(math.pi * len(self.epochs) / config.epochs)) / 2
        return config.lr * (self._trend(config).lr_factor if config.schedule == "plateau" else 1)

    def reason_to_stop(self, config: TrainConfig) -> str | None:
        done = len(self.epochs)
        if config.patience == "auto" and (trend := self._trend(config)).has_converged:
            return f"converged at epoch {done}: the last {trend.stalled_epochs} brought no real gain"
        if isinstance(config.patience, int) and done - self.best_epoch >= config.patience:
            return f"train.patience ran out at epoch {done}: the best was epoch {self.best_epoch}"
        if done >= config.epochs:
            advice = "; it was still improving, so raise that to go on" if self.best_epoch == done else ""
            return f"train.epochs ended it at epoch {done}{advice}"
        return None

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.sums[name] = self.sums.get(name, 0.0) + amount
        if not math.isfinite(self.sums["loss"]):
            raise UserError(
                f"The loss is no longer finite in epoch {self.epoch}. "
                "Lower train.lr or scale the features, and start again with --overwrite."
            )

    def _is_best(self, val: float | None, val_loss: float | None, config: TrainConfig) -> bool:
        """Whether this epoch is the best so far. Without validation, the latest epoch always is."""
        best = self.epochs[self.best_epoch - 1] if self.best_epoch else {"val": self.start_val}
        if best["val"] is None:
            return True
        if _is_tie(val, best["val"]) and config.schedule == "plateau":  # small validation sets often tie
            return val_loss is not None and val_loss < (best.get("val_loss") or 0)
        return is_better(val, best["val"], config)

    def close_epoch(
        self, examples: int, val: float | None, val_loss: float | None, config: TrainConfig
    ) -> bool:
        """Record the epoch that has just ended. Returns whether it is the best so far."""
        is_best = self._is_best(val, val_loss, config)
        entry = {
            "epoch": self.epoch,
            "loss": self.sums.pop("loss") / max(1, examples),
            "val": val,
            "val_loss": val_loss,
            "lr": self.lr(config),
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
