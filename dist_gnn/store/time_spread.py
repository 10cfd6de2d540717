"""How some rows' times are distributed, and which few rows are strays that lie far from all others.

A typo or a placeholder makes a stray. Code that needs a first or a last time takes it from `usual`. A stretch
is one bin of a histogram of the times. A silence is the gap between two stretches, and the pause is the
longest silence that is normal. For a node's values at a time, see `as_of.py`.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dist_gnn.tables.schema.definition import DAY, NO_TIME, TimeKind

_MOST_STRETCHES = 4096
_EXPONENTS = range(-200, 64)
_ROWS_PER_STRAY = 250  # at a distance equal to the other rows' extent, one row in this many may be a stray
_PAUSES = 5  # the silence before a stray is longer than this many pauses


def _joined(stretches: np.ndarray) -> np.ndarray:
    """Joins the stretches within each cell of the finest grid that leaves few enough of them.

    The cells are a power of two wide. So the result does not depend on the order in which rows came.
    """
    firsts, lasts, counts = stretches[:, stretches[0].argsort(kind="stable")]

    def starts(exponent: int) -> np.ndarray:
        return np.flatnonzero(np.diff(np.floor(firsts / 2.0**exponent), prepend=-np.inf))

    def fits(exponent: int) -> bool:
        are_whole = np.floor(firsts / 2.0**exponent) == np.floor(lasts / 2.0**exponent)
        return bool(are_whole.all()) and len(starts(exponent)) <= _MOST_STRETCHES

    cuts = starts(_EXPONENTS[bisect_left(_EXPONENTS, True, key=fits)])
    return np.stack([firsts[cuts], np.maximum.reduceat(lasts, cuts), np.add.reduceat(counts, cuts)])


def _pause(silences: np.ndarray) -> float:
    """The second-longest silence. So weekends and closed seasons count, but a single outage does not."""
    return float(np.sort(silences)[-2:][0]) if len(silences) else 0.0


@dataclass(frozen=True)
class TimeSpread:
    """A histogram of some rows' times, in at most a few thousand stretches."""

    kind: TimeKind | None
    stretches: np.ndarray  # (3, stretches), in order: the first time, the last time and the number of rows

    @classmethod
    def from_times(cls, kind: TimeKind | None, chunks: Iterable[np.ndarray]) -> "TimeSpread":
        return cls(kind, np.empty((3, 0))).with_times(chunks)

    def with_times(self, chunks: Iterable[np.ndarray]) -> "TimeSpread":
        """A spread that also has these times."""
        spread = self
        for times_chunk in chunks:
            times, counts = np.unique(times_chunk[times_chunk > NO_TIME], return_counts=True)
            spread += TimeSpread(self.kind, np.stack([times, times, counts]))
        return spread

    def __add__(self, other: "TimeSpread") -> "TimeSpread":
        if not other.stretches.size:
            return self
        return TimeSpread(self.kind, _joined(np.hstack([self.stretches, other.stretches])))

    @property
    def full_range(self) -> tuple[float, float]:
        """The first and the last time, strays included. If there are no times, infinity and NO_TIME."""
        return float(self.stretches[0].min(initial=np.inf)), float(self.stretches[1].max(initial=NO_TIME))

    @cached_property
    def usual(self) -> tuple[float, float]:
        """The first and the last time, without the strays."""
        if not self.stretches.size:
            return self.full_range
        firsts, lasts, counts = self.stretches
        return -self._end(-lasts[::-1], -firsts[::-1], counts[::-1]), self._end(firsts, lasts, counts)

    def are_usual(self, times: np.ndarray) -> np.ndarray:
        """Which of these times are not strays."""
        return (times >= self.usual[0]) & (times <= self.usual[1])

    def without_strays(self) -> "TimeSpread":
        return TimeSpread(self.kind, self.stretches[:, self.are_usual(self.stretches[0])])

    @cached_property
    def pause(self) -> float:
        """How long it is normal to wait for the next row, judged by the later half of the rows."""
        firsts, lasts, counts = self.without_strays().stretches
        return _pause((firsts[1:] - lasts[:-1])[counts.cumsum()[1:] > counts.sum() / 2])

    def _end(self, firsts: np.ndarray, lasts: np.ndarray, counts: np.ndarray) -> float:
        """The last time before the first silence that is far too long for the few rows beyond it."""
        total = counts.sum()
        handful = max(min(total // 20, 5), min(total // 300, 25))
        beyond = total - counts.cumsum()[:-1]
        silences = firsts[1:] - lasts[:-1]
        # The middle 90% of the rows are never strays, so their extent sets the scale.
        extent = lasts[np.sum(beyond > total / 20)] - firsts[np.sum(total - beyond <= total / 20)]
        least = extent / 50 if extent else np.inf
        if self.kind == "date":
            least = 7 * DAY
        for place in np.flatnonzero((silences > least) & (beyond <= total / 20)):
            # The further out the rows are, the more of them may be strays, because a placeholder such as 1970
            # fills many rows.
            distances = firsts[place + 1 :] - lasts[place]
            most = np.maximum(handful, total * distances / max(extent, least) / _ROWS_PER_STRAY)
            if (counts[place + 1 :].cumsum() > most).any():
                continue
            # Only the half of the rows nearest this end sets the pause, because the rows may have become much
            # denser or sparser over time.
            if silences[place] > _PAUSES * _pause(silences[:place][beyond[:place] <= total / 2]):
                return float(lasts[place])
        return float(lasts[-1])
