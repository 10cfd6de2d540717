"""Whether validation still improves. All of it follows from the finished epochs, so a resumed run agrees."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

_PLATEAU_STEPS = 50  # a plateau lasts at least so many steps, and one epoch more
_PLATEAUS = 3  # so many in a row end a run whose patience is `auto`
_MOST_HALVINGS = 6
_LEAST_GAIN = {"val": 0.0005, "loss": 0.005}  # as a share of the record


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
    """Without validation examples, the training loss stands in."""
    length = 1 + math.ceil(_PLATEAU_STEPS / max(1, epochs[0]["steps"])) if epochs else 1
    records = dict[str, float]()
    stalled = 0
    plateaus = 0
    for entry in epochs:
        costs = {"loss": entry["loss"] if entry.get("val_loss") is None else entry["val_loss"]}
        if entry["val"] is not None:
            costs["val"] = entry["val"] if lower_is_better else -entry["val"]
        gains = {
            name: cost
            for name, cost in costs.items()
            if name not in records or cost < records[name] - _LEAST_GAIN[name] * max(abs(records[name]), 0.01)
        }
        records |= gains
        stalled = 0 if gains else stalled + 1
        plateaus += stalled > 0 and stalled % length == 0
    return Trend(stalled, length, plateaus)
