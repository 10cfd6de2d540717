"""From stored feature columns to a model's input."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from dist_gnn.tables.row_format import RowFormat
from dist_gnn.tables.schema import DAY, Feature
from dist_gnn.tables.values import composed, places_among


class Moments:
    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Moments":
        """`values` has the shape (rows, width), and NaN for a gap."""
        moments = cls(values.shape[1])
        moments.count += np.isfinite(values).sum(axis=0)
        moments.mean += np.nansum(values, axis=0) / np.maximum(moments.count, 1)
        moments._squares += np.nansum((values - moments.mean) ** 2, axis=0)
        return moments

    def absorb(self, other: "Moments") -> None:
        """Adds the moments of other rows by Chan's formula, which is numerically stable."""
        share = other.count / np.maximum(self.count + other.count, 1)
        self._squares += other._squares + (other.mean - self.mean) ** 2 * self.count * share
        self.mean += (other.mean - self.mean) * share
        self.count += other.count

    @property
    def spread(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))


MAX_CATEGORIES = 1000
_WIDEST_DENSE = 256  # inputs of categories and hashed texts
_USUAL_DEVIATIONS = 10  # from the median day, in median deviations
_PLACEHOLDER_SPREADS = 3  # where a placeholder date is put, from the mean


def _numbers(column: pa.Array, feature: Feature, dtype: type = np.float64) -> np.ndarray:
    """A stored column as a matrix of shape (rows, width), with NaN for a gap."""
    if feature.is_vector:
        column = column.flatten()
    elif feature.kind == "date":
        column = column.cast(pa.int64())
    column = column.cast(pa.int8()) if feature.kind == "boolean" else column
    return column.to_numpy(zero_copy_only=False).astype(dtype, copy=False).reshape(-1, feature.width)


class DayCounts:
    """Sums a column of dates by day, to find placeholder dates and the moments of the real dates."""

    def __init__(self) -> None:
        self.days = np.empty(0)
        self.sums = np.empty((3, 0))  # per day: the count, and the sums of the time of day and its square

    def absorb(self, days: np.ndarray, sums: np.ndarray) -> None:
        self.days, places = np.unique(np.append(self.days, days), return_inverse=True)
        self.sums = np.stack([np.bincount(places, row) for row in np.hstack([self.sums, sums])])

    def add(self, dates: np.ndarray) -> None:
        days, parts = np.divmod(dates[np.isfinite(dates)] / DAY, 1)
        self.absorb(days, np.stack([np.ones(len(days)), parts, parts**2]))

    def encoding(self, plain: "ColumnEncoding") -> "ColumnEncoding":
        """Adds the range of usual dates to `plain`. Dates outside that range are placeholders.

        Each day counts once, so a placeholder is far from the median however many rows have it.
        """
        if not len(self.days):
            return plain
        median = np.median(self.days)
        reach = max(_USUAL_DEVIATIONS * np.median(np.abs(self.days - median)), 366)
        is_usual = np.abs(self.days - median) <= reach
        changes: dict[str, Any] = {"usual": (float(median - reach) * DAY, float(median + reach + 1) * DAY)}
        if not is_usual.all():
            days = self.days[is_usual] - median
            counts, parts, squares = self.sums[:, is_usual]
            mean = (counts * days + parts).sum() / counts.sum()
            variance = (counts * days**2 + 2 * days * parts + squares).sum() / counts.sum() - mean**2
            spread = np.sqrt(variance) if variance > 1e-12 else 1
            changes |= {"mean": [float(median + mean) * DAY], "spread": [float(spread) * DAY]}
        return plain.model_copy(update=changes | {"flags_placeholders": not is_usual.all()})


class ColumnEncoding(BaseModel):
    """How one feature column becomes a model's inputs.

    A category becomes one-hot, and a text becomes a vector of unit length. Other kinds are standardised,
    and a gap gets the mean.
    """

    feature: Feature
    categories: list[str] = []
    mean: list[float] = []
    spread: list[float] = []
    flags_gaps: bool = False  # one more input, set for a gap, where training had any
    usual: tuple[float, float] | None = None  # a date outside it, such as 9999-12-31, is a placeholder
    flags_placeholders: bool = False  # one more input, set for a placeholder, if training had any

    @property
    def width(self) -> int:
        if self.feature.kind == "category":
            return len(self.categories)
        return self.feature.width + self.flags_placeholders + self.flags_gaps

    @property
    def is_hashed(self) -> bool:
        return self.feature.kind == "text" and not self.feature.is_vector

    def _category_places(self, column: pa.Array) -> np.ndarray:
        return places_among(column, pa.array(self.categories, pa.string())).fill_null(-1).to_numpy()

    def as_bytes(self, column: pa.Array) -> np.ndarray:
        """A category or a hashed text, as a sparse `RowFormat` stores it."""
        if self.is_hashed:
            from dist_gnn.tables.text import hashed_bytes  # numba is slow to import

            return hashed_bytes(column, self.feature.width)
        return (self._category_places(column) + 1).astype("<u2")[:, None].view(np.uint8)

    def fill(self, column: pa.Array, out: np.ndarray) -> None:
        if self.feature.kind == "category":
            places = self._category_places(column)
            out[places >= 0, places[places >= 0]] = 1
        elif self.is_hashed:
            from dist_gnn.tables.text import hashed  # numba is slow to import

            out[:] = hashed(column, self.feature.width)
        elif not self.feature.is_fitted:
            out[:] = _numbers(column, self.feature, np.float32)
        else:
            values = _numbers(column, self.feature)
            out[:, : self.feature.width] = np.nan_to_num((values - self.mean) / self.spread, nan=0)
            if self.usual:
                is_placeholder = ((values < self.usual[0]) | (values > self.usual[1]))[:, 0]
                out[is_placeholder, 0] = np.sign(out[is_placeholder, 0]) * _PLACEHOLDER_SPREADS
                out[:, 1 : 1 + self.flags_placeholders] = is_placeholder[:, None]
            if self.flags_gaps:
                out[:, -1] = np.isnan(values).any(axis=1)


class Tally:
    """Statistics of a stored column's rows, from which its encoding is fitted."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self._rows = 0
        self._categories = Counter[str]()
        self._moments = Moments(feature.width)
        self._days = DayCounts()

    def add(self, column: pa.Array) -> None:
        self._rows += len(column)
        if self.feature.kind == "category":
            values, counts = composed(column.drop_null()).value_counts().flatten()
            self._categories.update(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))
        else:
            values = _numbers(column, self.feature)
            self._moments.absorb(Moments.from_values(values))
            if self.feature.kind == "date":
                self._days.add(values[:, 0])

    def absorb(self, other: "Tally") -> None:
        self._rows += other._rows
        self._categories += other._categories
        self._moments.absorb(other._moments)
        self._days.absorb(other._days.days, other._days.sums)

    def encoding(self) -> ColumnEncoding:
        if not self.feature.is_fitted:
            return ColumnEncoding(feature=self.feature)
        if self.feature.kind == "category":
            commonest = sorted(self._categories, key=lambda value: (-self._categories[value], value))
            return ColumnEncoding(feature=self.feature, categories=sorted(commonest[:MAX_CATEGORIES]))
        mean = self._moments.mean
        spread = self._moments.spread
        spread = np.where(spread > 1e-12 * np.abs(mean), spread, np.maximum(np.abs(mean), 1))
        gaps = bool((self._moments.count < self._rows).any() or self.feature.known_at)
        return self._days.encoding(
            ColumnEncoding(feature=self.feature, mean=mean.tolist(), spread=spread.tolist(), flags_gaps=gaps)
        )


class Encoder(BaseModel):
    columns: list[ColumnEncoding]
    halved: bool = False  # numbers are rounded to float16
    steps: list[float] | None = None  # numbers are rounded to 8 bits, with these steps
    is_sparse: bool = False  # categories and hashed texts are not stored as numbers

    @classmethod
    def from_tallies(cls, tallies: Sequence[Tally]) -> "Encoder":
        halved = any(tally.feature.halved for tally in tallies)
        return cls(columns=[tally.encoding() for tally in tallies], halved=halved)

    def for_shards(self, halved: bool, steps: list[float] | None = None) -> "Encoder":
        """The same inputs, stored sparsely where categories and hashed texts make up most of them."""
        sparse = sum(each.width for each in self.columns if each.is_hashed or each.feature.kind == "category")
        is_sparse = sparse > max(_WIDEST_DENSE, 2 * (self.width - sparse))
        return Encoder(columns=self.columns, halved=halved, steps=steps, is_sparse=is_sparse)

    @cached_property
    def row_format(self) -> RowFormat:
        sparse = list(self.places()) if self.is_sparse else []
        return RowFormat(
            self.width,
            bits=8 if self.steps is not None else 16 if self.halved else 32,
            steps=tuple(self.steps or ()),
            categories=tuple(inputs for each, inputs in sparse if each.feature.kind == "category"),
            texts=tuple(inputs for each, inputs in sparse if each.is_hashed),
        )

    @property
    def features(self) -> list[Feature]:
        return [column.feature for column in self.columns]

    @property
    def stored_names(self) -> list[str]:
        return [feature.stored_name for feature in self.features]

    @property
    def width(self) -> int:
        return max(1, sum(column.width for column in self.columns))

    @property
    def is_constant(self) -> bool:
        return not any(column.width for column in self.columns)

    def places(self) -> Iterator[tuple[ColumnEncoding, range]]:
        """The columns that make inputs, and those inputs."""
        start = 0
        for column in self.columns:
            if column.width:
                yield column, range(start, start := start + column.width)

    def encode(self, rows: pa.RecordBatch) -> np.ndarray:
        """The rows in `row_format`. For edges, that is always a float32 matrix of shape (rows, width)."""
        out = self.blank(len(rows))
        for column, inputs in self.places():
            place, encoded = self.encode_column(column, inputs, rows[column.feature.stored_name])
            out.view(np.uint8)[:, place] = encoded
        return out

    def blank(self, count: int) -> np.ndarray:
        """Rows that no column has been written to. Without any feature, every node gets a constant 1."""
        if self.is_constant:
            return self.row_format.rounded(np.ones((count, 1), np.float32))
        return np.zeros((count, self.row_format.stored_width), self.row_format.dtype)

    def encode_column(
        self, column: ColumnEncoding, inputs: range, values: pa.Array
    ) -> tuple[slice, np.ndarray]:
        """Where a column lies in a stored row, and its bytes. Other columns do not affect its rounding."""
        if place := self.row_format.bytes_of.get(inputs):
            return place, column.as_bytes(values)
        numbers = np.zeros((len(values), len(inputs)), np.float32)
        column.fill(values, numbers)
        first = int(self.row_format.numbers.searchsorted(inputs.start))
        numbers = self.row_format.rounded(numbers, first)
        return slice(first * numbers.itemsize, (first + len(inputs)) * numbers.itemsize), numbers.view(
            np.uint8
        )
