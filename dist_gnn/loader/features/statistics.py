"""Statistics of stored feature columns, from which their encodings are fitted.

The statistics of separate chunks can be merged, so chunks can be read in parallel.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.loader.features.encoder import CYCLES, ColumnEncoding, Encoder, stored_numbers
from dist_gnn.tables.cells.values import composed
from dist_gnn.tables.schema.definition import DAY, MAX_CATEGORIES, Feature

_USUAL_DEVIATIONS = 10  # a usual date lies within this many median absolute deviations of the median day
_TAIL = 0.02  # the share of the values, at each end, that may be left out as outliers


class Moments:
    """The count, mean and standard deviation of each of some columns, over the rows seen so far."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Moments":
        """`values` has the shape (rows, width), and NaN for a null."""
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


class DayCounts:
    """Sums a column of dates by day, to find placeholder dates and the moments of the real dates."""

    def __init__(self) -> None:
        self.days = np.empty(0)
        self.sums = np.empty((3, 0))  # per day: the count, and the sums of the time of day and its square

    def absorb(self, days: np.ndarray, sums: np.ndarray) -> None:
        self.days, places = np.unique(np.append(self.days, days), return_inverse=True)
        self.sums = np.stack([np.bincount(places, row) for row in np.hstack([self.sums, sums])])

    def add(self, dates: np.ndarray) -> None:
        days, fractions = np.divmod(dates[np.isfinite(dates)] / DAY, 1)
        self.absorb(days, np.stack([np.ones(len(days)), fractions, fractions**2]))

    def encoding(self, plain: ColumnEncoding) -> ColumnEncoding:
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
            counts, fractions, squares = self.sums[:, is_usual]
            mean = (counts * days + fractions).sum() / counts.sum()
            variance = (counts * days**2 + 2 * days * fractions + squares).sum() / counts.sum() - mean**2
            spread = np.sqrt(variance) if variance > 1e-12 else 1
            changes |= {"mean": [float(median + mean) * DAY], "spread": [float(spread) * DAY]}
        changes |= {"cycles": self.cycles(is_usual), "flags_placeholders": not is_usual.all()}
        return plain.model_copy(update=changes)

    def cycles(self, among: np.ndarray | slice = slice(None)) -> list[float]:
        """The periods that pass at least twice within the dates, and within which the dates vary."""
        if not len(days := self.days[among]):
            return []
        counts, fractions, squares = self.sums[:, among].sum(axis=1)
        varies = [True, np.ptp(days % 7) > 0, squares / counts - (fractions / counts) ** 2 > 1e-9]
        return [
            period
            for period, does_vary in zip(CYCLES, varies, strict=True)
            if does_vary and np.ptp(days) * DAY >= 2 * period
        ]


class SizeCounts:
    """The moments of a column of numbers, binned by sign and power of two. The bins show outliers."""

    def __init__(self) -> None:
        self.bins = defaultdict[int, Moments](partial(Moments, 1))

    def absorb(self, bins: Mapping[int, Moments]) -> None:
        for size, moments in bins.items():
            self.bins[size].absorb(moments)

    def add(self, values: np.ndarray) -> None:
        values = np.sort(values[np.isfinite(values)])
        sizes, starts = np.unique(np.sign(values) * (np.frexp(values)[1] + 2000), return_index=True)
        groups = zip(sizes, np.split(values, starts[1:]), strict=False)
        self.absorb({int(size): Moments.from_values(group[:, None]) for size, group in groups})

    def usual(self, spread: float) -> Moments | None:
        """The moments without the outermost values, or None unless that at least halves `spread`."""
        bins = [self.bins[size] for size in sorted(self.bins)]
        counts = np.array([moments.count[0] for moments in bins])
        usual = Moments(1)
        for moments, up_to, remaining in zip(bins, counts.cumsum(), counts[::-1].cumsum()[::-1], strict=True):
            if min(up_to, remaining) > _TAIL * counts.sum():
                usual.absorb(moments)
        return usual if 1e-12 * abs(usual.mean[0]) < usual.spread[0] < spread / 2 else None

    def encoding(self, plain: ColumnEncoding) -> ColumnEncoding:
        usual = self.usual(plain.spread[0])
        scale = {"mean": usual.mean.tolist(), "spread": usual.spread.tolist()} if usual else {}
        return plain.model_copy(update=scale | {"softens": True})


class Tally:
    """Statistics of a stored column's rows, from which its encoding is fitted."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self._rows = 0
        self._categories = Counter[str]()
        self._moments = Moments(feature.width)
        self._days = DayCounts()
        self._sizes = SizeCounts()

    def add(self, column: pa.Array) -> None:
        self._rows += len(column)
        if self.feature.kind == "category":
            values, counts = composed(column.drop_null()).value_counts().flatten()
            self._categories.update(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))
        else:
            values = stored_numbers(column, self.feature)
            self._moments.absorb(Moments.from_values(values))
            if self.feature.kind == "date":
                self._days.add(values[:, 0])
            elif self.feature.kind == "number":
                self._sizes.add(values[:, 0])

    def absorb(self, other: "Tally") -> None:
        self._rows += other._rows
        self._categories += other._categories
        self._moments.absorb(other._moments)
        self._days.absorb(other._days.days, other._days.sums)
        self._sizes.absorb(other._sizes.bins)

    def encoding(self) -> ColumnEncoding:
        if not self.feature.is_fitted:
            return ColumnEncoding(feature=self.feature)
        if self.feature.kind == "category":
            commonest = sorted(self._categories, key=lambda value: (-self._categories[value], value))
            return ColumnEncoding(feature=self.feature, categories=sorted(commonest[:MAX_CATEGORIES]))
        mean = self._moments.mean
        spread = self._moments.spread
        spread = np.where(spread > 1e-12 * np.abs(mean), spread, np.maximum(np.abs(mean), 1))
        has_nulls = bool((self._moments.count < self._rows).any() or self.feature.known_at)
        plain = ColumnEncoding(
            feature=self.feature, mean=mean.tolist(), spread=spread.tolist(), flags_gaps=has_nulls
        )
        return (self._sizes if self.feature.kind == "number" else self._days).encoding(plain)


def encoder_from(tallies: Sequence[Tally]) -> Encoder:
    halved = any(tally.feature.halved for tally in tallies)
    return Encoder(columns=[tally.encoding() for tally in tallies], halved=halved)
