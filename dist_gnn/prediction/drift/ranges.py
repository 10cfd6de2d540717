"""Warnings of single values that lie far outside the range that training saw."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_gnn.loader.features.encoder import stored_numbers
from dist_gnn.prediction.drift.measuring import never_failing
from dist_gnn.prediction.drift.reference import Reference, named_columns
from dist_gnn.run.spec import ModelSpec
from dist_gnn.tables.rows import Rows
from dist_gnn.tables.schema.definition import Feature

_FAR = 10  # in widths of the range. It is generous, since the range is that of a sample


class _Range(NamedTuple):
    name: str
    stored_name: str
    feature: Feature
    low: float
    high: float

    def warning(self, column: pa.Array) -> str | None:
        numbers = stored_numbers(column, self.feature)
        if not numbers.size:
            return None
        margin = _FAR * (self.high - self.low or max(abs(self.high), 1))
        lowest, highest = np.fmin.reduce(numbers, None), np.fmax.reduce(numbers, None)  # these skip nulls
        if not (highest > self.high + margin or lowest < self.low - margin):
            return None
        # Rounding hides what the encoding's float32 has added to a bound.
        low, high = (round(bound / margin, 7) * margin + 0.0 for bound in (self.low, self.high))
        value = highest if highest > self.high + margin else lowest
        return (
            f"The column {self.name!r} has the value {value:g}, "
            f"but training saw about {low:.3g} to {high:.3g}. Predictions that read it may be wrong."
        )


class Ranges:
    """Training's range of each column of numbers. Without a `reference`, there are none."""

    def __init__(self, model_spec: ModelSpec, reference: Reference | None) -> None:
        self._by_table: dict[tuple[str, int], list[_Range]] = {}
        for key, name, column in named_columns(model_spec):
            if reference and key in reference.ranges:
                kind, table, _ = key.split("/", 2)
                seen = _Range(
                    name, column.feature.stored_name, column.feature, *reference.ranges[key].tolist()
                )
                self._by_table.setdefault((kind, int(table)), []).append(seen)

    def warnings(self, given: Mapping[str, Sequence[tuple[int, Rows]]]) -> list[str]:
        """A warning for each column with a far value. `given` has the tables of `nodes` and of `edges`."""
        found = []
        with never_failing():
            for kind, tables in given.items():
                for number, rows in tables:
                    for seen in self._by_table.get((kind, number), ()):
                        column = rows.columns.get(seen.stored_name)
                        if column is not None and (warning := seen.warning(column)):
                            found.append(warning)
        return found
