"""Finding a few huge values, such as 1e30 for "unknown". Scaling by them squeezes all others to zero."""

import numpy as np
import pyarrow as pa

from dist_gnn.tables.schema.definition import Feature

_BITS_ABOVE = 20  # a million times the rest
_EXPONENTS = 256  # of a float32


class Magnitudes:
    """Counts a column's values by their power of two."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self._counts = np.zeros(_EXPONENTS, np.int64)

    def add(self, stored: pa.Array) -> None:
        values = stored.flatten() if self.feature.kind == "list" else stored
        bits = values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).view(np.uint32)
        self._counts += np.bincount((bits >> 23).astype(np.uint8), minlength=_EXPONENTS)

    def absorb(self, other: "Magnitudes") -> None:
        self._counts += other._counts

    def warnings(self) -> list[str]:
        """A warning if a few values are a million times as large as most."""
        counts = self._counts[1:-1]  # without zeros and nulls
        usual = np.searchsorted(counts.cumsum(), 0.75 * counts.sum())
        huge = counts[usual + _BITS_ABOVE :].sum()
        # One place of a list may be large throughout.
        if not 0 < 4 * huge * self.feature.width <= counts.sum():
            return []
        return [
            f"The column {self.feature.name!r} has {huge:,} extreme value(s), a million times the usual. "
            "They drown the others. Leave the extreme cells empty, clip them, or take the column's logarithm."
        ]
