"""Exact sums of "far" values: those of magnitude `FAR` or more, such as a mistyped 9.2e18.

Adding a far value to a float sum rounds away the smaller, "near" values. So far values are summed separately,
as digits in base `FAR`. The digits are whole numbers, which add and cancel without rounding.
"""

from collections import defaultdict

import numpy as np

_BITS = 24  # a float64 then holds the sum of 2**29 digits
FAR = 2.0**_BITS
_TOP = 1024 // _BITS
PLACES = _TOP + 3  # a far value's last bit is at most two digits after the point


def near(values: np.ndarray) -> np.ndarray:
    """The values, with 0 for each far one."""
    return np.where(np.abs(values) < FAR, values, 0)


def _unit(places: np.ndarray | int) -> np.ndarray:
    return np.ldexp(1.0, _BITS * (_TOP - places))


def far_digits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each digit of a far value: the value's flat index, the place (0 is the highest), and the digit."""
    rows = np.flatnonzero(np.abs(values) >= FAR)
    rest = np.nan_to_num(values.flat[rows])
    by_place = [(rows[:0], rows[:0], rest[:0])]
    while len(rows):
        places = _TOP - (np.frexp(rest)[1] - 1) // _BITS
        digits = np.trunc(rest / _unit(places))
        by_place.append((rows, places, digits))
        rest = rest - digits * _unit(places)
        rows, rest = rows[rest != 0], rest[rest != 0]
    rows, places, digits = map(np.concatenate, zip(*by_place, strict=True))
    return rows, places, digits


class FarSums:
    """`count` exact sums of far values' digits."""

    def __init__(self, count: int) -> None:
        self._by_place = defaultdict[int, np.ndarray](lambda: np.zeros(count))

    def add(self, rows: np.ndarray, places: np.ndarray, digits: np.ndarray) -> None:
        """Add each digit, at its place, to the sum in its row."""
        for place in np.unique(places):
            np.add.at(self._by_place[place], rows[places == place], digits[places == place])

    def plus(self, sums: np.ndarray) -> np.ndarray:
        """`sums`, which are sums of near values, plus the far sums.

        The highest places are added first, so that large terms cancel before they can round away small ones.
        """
        far = (self._by_place[place] * _unit(place) for place in sorted(self._by_place))
        return sum(terms.reshape(sums.shape) for terms in far) + sums
