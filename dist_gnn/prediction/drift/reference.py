"""`distributions.safetensors`: what a run's training looked like, and how other examples differ from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from dist_gnn.loader.features.encoder import ColumnEncoding
from dist_gnn.prediction.drift.histograms import Histogram, Values, chances, indexes
from dist_gnn.prediction.drift.measuring import DEGREE, SCORES, Measured, column_key
from dist_gnn.run.spec import ModelSpec
from dist_gnn.tasks import task_type

LIMIT = 0.25
_FALSE_ALARMS = 0.001  # how often chance may pass for drift, over all of a report's columns
_FEWEST_ROWS = 20  # the test of chance is unreliable with fewer
_MOST_NAMED = 5
_FITTED = "fitted scores"  # those of training examples, in the bins of `SCORES`


def named_columns(model_spec: ModelSpec) -> Iterator[tuple[str, str, ColumnEncoding]]:
    """Each column's key, its name for users, and its encoding. The target's columns go by bare names."""
    has_one_type = len(model_spec.encoders) == 1
    is_on_nodes = task_type(model_spec.config.task).trains_on != "edges"
    for number, (name, encoder) in enumerate(model_spec.encoders.items()):
        prefix = "" if has_one_type or (is_on_nodes and number == model_spec.target_type) else f"{name}."
        for column in encoder.columns:
            yield column_key("nodes", number, column.feature.name), prefix + column.feature.name, column
    for number, edge_encoder in enumerate(model_spec.edge_encoders):
        for column in edge_encoder.columns if edge_encoder else ():
            name = f"{model_spec.relations[number].name}.{column.feature.name}"
            yield column_key("edges", number, column.feature.name), name, column


@dataclass(frozen=True)
class Drift:
    """Population stability indexes against training."""

    count: int  # the examples that were compared
    columns: dict[str, float]
    degree: float | None
    scores: float | None
    drifted: list[
        tuple[str, str, float]
    ]  # over `LIMIT` and beyond chance: a field above, a column, the index

    def facts(self) -> dict[str, Any]:
        indexes = {"columns": self.columns, "degree": self.degree, "scores": self.scores}
        return {"count": self.count} | indexes | {"drifted": [name or of for of, name, _ in self.drifted]}

    @property
    def warning(self) -> str | None:
        if not self.drifted:
            return None
        names = [
            f"{f'the column {name!r}' if name else f'the {of}'} ({index:.2f})"
            for of, name, index in self.drifted
        ]
        named = ", ".join(names[:_MOST_NAMED]) + (", and more" if len(names) > _MOST_NAMED else "")
        return (
            f"The data has drifted since training, with a stability index over {LIMIT}: {named}. "
            "Check where the data comes from, or train on recent data."
        )


@dataclass(frozen=True)
class Reference:
    histograms: dict[str, Histogram]
    ranges: dict[str, np.ndarray]  # of each column of numbers: its lowest and highest value

    @classmethod
    def fitted(cls, model_spec: ModelSpec, train: Measured, fitted: Values | None) -> "Reference":
        """`train` has the scores of held-out examples, and `fitted` those of training examples."""
        histograms = {key: Histogram.fitted(values) for key, values in train.values.items()}
        if fitted is not None and SCORES in histograms:
            histograms[_FITTED] = histograms[SCORES].of(fitted)
        ranges = {}
        for key, _, column in named_columns(model_spec):
            if key in train.values and column.feature.kind in ("number", "list"):
                inputs = train.values[key].numbers[:, : column.feature.width]
                numbers = column.numbers_of(np.stack([inputs.min(0), inputs.max(0)]).astype(float))
                ranges[key] = np.array([numbers.min(), numbers.max()])
        return cls(histograms, ranges)

    def encoded(self) -> bytes:
        arrays = {f"range:{key}": extremes for key, extremes in self.ranges.items()}
        for key, histogram in self.histograms.items():
            arrays |= {f"{name}:{key}": np.atleast_1d(array) for name, array in vars(histogram).items()}
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @classmethod
    def decoded(cls, data: bytes) -> "Reference":
        fields: dict[str, dict[str, np.ndarray]] = {"cuts": {}, "shares": {}, "rows": {}, "range": {}}
        for name, array in safetensors.numpy.load(data).items():
            field, _, key = name.partition(":")
            fields.setdefault(field, {})[key] = array
        histograms = {
            key: Histogram(cuts, fields["shares"][key], float(fields["rows"][key][0]))
            for key, cuts in fields["cuts"].items()
        }
        return cls(histograms, fields["range"])

    def _expected_scores(self, now: Histogram, stored_share: float) -> Histogram:
        """A model is overconfident on its training examples, and any stored example may be one of them."""
        held_out = self.histograms[SCORES]
        if _FITTED not in self.histograms or not stored_share:
            return held_out
        mixes = [held_out.mixed(self.histograms[_FITTED], share) for share in np.linspace(0, stored_share, 6)]
        return min(mixes, key=lambda mix: indexes(mix, now).max())

    def compare(self, model_spec: ModelSpec, measured: Measured) -> Drift:
        names = {key: ("columns", name) for key, name, _ in named_columns(model_spec)}
        names |= {DEGREE: (DEGREE, ""), SCORES: (SCORES, "")}
        keys = [key for key in names if key in self.histograms and key in measured.values]
        found: dict[tuple[str, str], float] = {}
        drifted = []
        for key in keys:
            then = self.histograms[key]
            now = then.of(measured.values[key])
            if key == SCORES:
                then = self._expected_scores(now, measured.stored / measured.examples)
            by_component = indexes(then, now)
            found[names[key]] = index = round(float(by_component.max()), 4)
            if index > LIMIT and min(then.rows, now.rows) >= _FEWEST_ROWS:
                is_real = chances(then, now) < _FALSE_ALARMS / len(keys) / len(by_component)
                if (is_real & (by_component > LIMIT)).any():
                    drifted.append((*names[key], index))
        return Drift(
            measured.examples,
            {name: index for (of, name), index in found.items() if of == "columns"},
            found.get((DEGREE, "")),
            found.get((SCORES, "")),
            sorted(drifted, key=lambda entry: -entry[2]),
        )
