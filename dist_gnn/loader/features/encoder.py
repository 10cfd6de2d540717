"""From stored feature columns to a model's input."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.loader.features.quantiles import BinEdges, bin_edges
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import places_among
from dist_gnn.tables.schema.definition import DAY, Feature

_WIDEST_DENSE = 256  # rows may be sparse only if categories and hashed texts take more inputs than this

_HOUR = DAY / 24
_USUAL_SPREADS = 5
CYCLES = {365.2425 * DAY: "season", 7 * DAY: "weekday", DAY: "hour"}
_PLACEHOLDER_SPREADS = 3  # a placeholder date is encoded this many standard deviations from the mean


def softened(values: np.ndarray) -> np.ndarray:
    """Standardised values as they are, up to `_USUAL_SPREADS`. Beyond that, they grow only as a logarithm."""
    usual = values.clip(-_USUAL_SPREADS, _USUAL_SPREADS)
    return usual + np.sign(values) * np.log1p(np.abs(values - usual))


def stored_numbers(column: pa.Array, feature: Feature, dtype: type = np.float64) -> np.ndarray:
    """A stored column as a matrix of shape (rows, width), with NaN for a null."""
    if feature.is_vector:
        column = column.flatten()
    elif feature.kind == "date":
        column = column.cast(pa.int64())
    column = column.cast(pa.int8()) if feature.kind == "boolean" else column
    return column.to_numpy(zero_copy_only=False).astype(dtype, copy=False).reshape(-1, feature.width)


class ColumnEncoding(BaseModel):
    """How one feature column becomes a model's inputs.

    A category becomes one-hot, and a text becomes a vector of unit length. Other kinds are standardised,
    and a null gets the mean.
    """

    feature: Feature
    categories: list[str] = []
    mean: list[float] = []
    spread: list[float] = []
    flags_gaps: bool = False  # adds an input that is 1 for a null; true if training had nulls
    # A date outside this range, such as 9999-12-31, is a placeholder.
    usual: tuple[float, float] | None = None
    flags_placeholders: bool = False  # adds an input that is 1 for a placeholder; true if training had some
    softens: bool = False  # whether outliers are compressed by `softened`
    cycles: list[float] = []  # a date has a sine and a cosine for each of these periods
    bin_edges: list[float] = []  # for `model.number_bins`, in the unit of the number's input

    @property
    def width(self) -> int:
        if self.feature.kind == "category":
            return len(self.categories)
        return self.feature.width + self.flags_placeholders + 2 * len(self.cycles) + self.flags_gaps

    @property
    def is_hashed(self) -> bool:
        return self.feature.kind == "text" and not self.feature.is_vector

    def _category_places(self, column: pa.Array) -> np.ndarray:
        return places_among(column, pa.array(self.categories, pa.string())).fill_null(-1).to_numpy()

    def as_bytes(self, column: pa.Array) -> np.ndarray:
        """A category or a hashed text, as a sparse `RowFormat` stores it."""
        if self.is_hashed:
            from dist_gnn.tables.cells.text import hashed_bytes  # numba is slow to import

            return hashed_bytes(column, self.feature.width)
        return (self._category_places(column) + 1).astype("<u2")[:, None].view(np.uint8)

    def fill(self, column: pa.Array, out: np.ndarray) -> None:
        """Write a stored column's inputs into `out`, which is zero and has the shape (rows, width)."""
        if self.feature.kind == "category":
            places = self._category_places(column)
            out[places >= 0, places[places >= 0]] = 1
        elif self.is_hashed:
            from dist_gnn.tables.cells.text import hashed  # numba is slow to import

            out[:] = hashed(column, self.feature.width)
        elif not self.feature.is_fitted:
            out[:] = stored_numbers(column, self.feature, np.float32)
        else:
            values = stored_numbers(column, self.feature)
            scaled = np.nan_to_num((values - self.mean) / self.spread, nan=0)
            out[:, : self.feature.width] = softened(scaled) if self.softens else scaled
            if self.usual:
                self._fill_date(values, out, *self.usual)
            if self.flags_gaps:
                out[:, -1] = np.isnan(values).any(axis=1)

    def with_bins(self, numbers: np.ndarray, bins: int) -> "ColumnEncoding":
        """This encoding of a number, with bins at the quantiles of a sample that has NaN for a null."""
        numbers = numbers[~np.isnan(numbers)]
        inputs = np.zeros((len(numbers), self.width), np.float32)
        self.fill(pa.array(numbers), inputs)
        return self.model_copy(update={"bin_edges": bin_edges(inputs[:, 0], bins)})

    def _fill_date(self, dates: np.ndarray, out: np.ndarray, first: float, last: float) -> None:
        """Give the dates outside `first` to `last` a fixed value and a flag. Write the others' cycles."""
        is_placeholder = ((dates < first) | (dates > last))[:, 0]
        out[is_placeholder, 0] = np.sign(out[is_placeholder, 0]) * _PLACEHOLDER_SPREADS
        start = 1
        if self.flags_placeholders:
            out[:, 1] = is_placeholder
            start = 2
        phases = np.where(is_placeholder[:, None], np.nan, dates % self.cycles / self.cycles)
        angles = 2 * np.pi * phases
        waves = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        out[:, start : start + waves.shape[1]] = waves

    def numbers_of(self, inputs: np.ndarray) -> np.ndarray:
        """The numbers that these inputs encode, for a column of numbers or of lists."""
        if self.softens:
            usual = inputs.clip(-_USUAL_SPREADS, _USUAL_SPREADS)
            inputs = usual + np.sign(inputs) * np.expm1(np.abs(inputs - usual))
        return inputs * self.spread + self.mean if self.feature.is_fitted else inputs

    def decoded(self, inputs: np.ndarray) -> str | float | bool | None:
        """The value that one row's inputs encode, up to rounding. Nulls, texts and lists give None."""
        kind = self.feature.kind
        if kind == "category":
            return self.categories[int(inputs.argmax())] if inputs.any() else None
        if kind in ("list", "text"):
            return None
        if (self.flags_placeholders and inputs[1]) or (self.flags_gaps and inputs[-1]):
            return None
        value = float(self.numbers_of(inputs[:1].astype(float))[0])
        if kind == "date":
            return time_text(round(value / _HOUR) * _HOUR, "date")
        if kind == "boolean":
            return bool(value > 0.5)
        return round(float(value), 4 - math.floor(math.log10(self.spread[0])))


class Encoder(BaseModel):
    """How all feature columns of one table become a row of inputs."""

    columns: list[ColumnEncoding]
    halved: bool = False  # numbers are rounded to float16
    steps: list[float] | None = None  # numbers are rounded to 8 bits, with these steps
    is_sparse: bool = False  # categories and hashed texts are not stored as numbers

    def for_shards(self, halved: bool, steps: list[float] | None = None) -> "Encoder":
        """This encoder with a precision. It is sparse if most inputs are categories or hashed texts."""
        sparse = sum(
            column.width for column in self.columns if column.is_hashed or column.feature.kind == "category"
        )
        is_sparse = sparse > max(_WIDEST_DENSE, 2 * (self.width - sparse))
        return Encoder(columns=self.columns, halved=halved, steps=steps, is_sparse=is_sparse)

    @cached_property
    def row_format(self) -> RowFormat:
        sparse = list(self.places()) if self.is_sparse else []
        float_bits = 16 if self.halved else 32
        return RowFormat(
            self.width,
            bits=float_bits if self.steps is None else 8,
            steps=tuple(self.steps or ()),
            categories=tuple(inputs for column, inputs in sparse if column.feature.kind == "category"),
            texts=tuple(inputs for column, inputs in sparse if column.is_hashed),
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
        """Each column that has any inputs, with their places in the row."""
        start = 0
        for column in self.columns:
            if column.width:
                yield column, range(start, start := start + column.width)

    @property
    def bins(self) -> BinEdges:
        return {inputs.start: column.bin_edges for column, inputs in self.places() if column.bin_edges}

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
        place = slice(first * numbers.itemsize, (first + len(inputs)) * numbers.itemsize)
        return place, numbers.view(np.uint8)
