"""How a node's inputs are stored in a shard. A row keeps this form until it reaches the model's first layer.

    its numbers, at `bits` each | two bytes for each category | a byte for each count of a hashed text

Without `categories` and `texts`, every input is one of the numbers.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

LARGEST_HALF = 65504
_LARGEST_CODE = 127
EXPONENTS_PER_DOUBLING = 4


@dataclass(frozen=True)
class RowFormat:
    width: int  # the number of columns in the model's input
    bits: int = 32
    steps: tuple[float, ...] = ()  # at 8 bits, each number is stored as a whole multiple of its column's step
    categories: tuple[range, ...] = ()  # the input columns of each one-hot feature; the code 0 sets none
    texts: tuple[range, ...] = ()  # the input columns of each hashed text; widened, it has unit length
    # whether a last byte scales the row's steps, so that values of any magnitude fit
    has_exponent: bool = False

    @property
    def is_sparse(self) -> bool:
        return bool(self.categories or self.texts)

    @property
    def is_narrow(self) -> bool:
        """Whether stored rows differ from the model's input."""
        return self.bits < 32 or self.is_sparse

    @property
    def dtype(self) -> np.dtype:
        return np.dtype({32: np.float32, 16: np.float16, 8: np.int8}[self.bits])

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each stored number, its column in the model's input."""
        sparse_inputs = list(chain(*self.categories, *self.texts))
        return np.setdiff1d(range(self.width), sparse_inputs)

    @cached_property
    def bytes_of(self) -> dict[range, slice]:
        """Where each category and each text lies in a row."""
        start = len(self.numbers) * self.dtype.itemsize
        sizes = dict.fromkeys(self.categories, 2) | {text: len(text) for text in self.texts}
        places = {}
        for inputs, size in sizes.items():
            places[inputs] = slice(start, start + size)
            start += size
        return places

    @cached_property
    def stored_width(self) -> int:
        """How many values of `dtype` a stored row has."""
        other_bytes = sum(place.stop - place.start for place in self.bytes_of.values())
        if self.has_exponent:
            other_bytes += 1
        return len(self.numbers) + math.ceil(other_bytes / self.dtype.itemsize)

    @property
    def row_bytes(self) -> int:
        return self.stored_width * self.dtype.itemsize

    def rounded(self, numbers: np.ndarray, first: int = 0) -> np.ndarray:
        """Columns of numbers at the stored precision. `first` is the first column's place in a row."""
        if self.bits == 8:
            codes = numbers / np.array(self.steps[first : first + numbers.shape[1]], np.float32)
            return codes.round(out=codes).clip(-_LARGEST_CODE, _LARGEST_CODE, out=codes).astype(np.int8)
        return numbers.clip(-LARGEST_HALF, LARGEST_HALF).astype(np.float16) if self.bits == 16 else numbers

    def repeated(self, count: int) -> "RowFormat":
        """The format of `count` aggregations of rows in this format, side by side."""
        return replace(self, width=count * self.width, steps=count * self.steps, has_exponent=self.bits == 8)

    def stored(self, rows: np.ndarray) -> np.ndarray:
        """Whole rows of numbers as they are stored."""
        if not self.has_exponent:
            return self.rounded(rows)
        largest = np.abs(rows / np.array(self.steps, np.float32)).max(1, keepdims=True) / _LARGEST_CODE
        exponents = np.ceil(EXPONENTS_PER_DOUBLING * np.log2(largest.clip(1e-9, 1e9)))
        codes = self.rounded(rows / np.exp2(exponents / EXPONENTS_PER_DOUBLING))
        return np.hstack([codes, exponents.astype(np.int8)])


def steps_for(squares: np.ndarray, nonzero: np.ndarray) -> list[float]:
    """Each column's quantisation step, from its sum of squares and its number of nonzero values.

    A step is about a sixteenth of a typical value, so 8 bits reach eight times a typical value. A step is a
    power of two, which keeps flags and small counts exact. A column of zeros takes the other columns' typical
    value.
    """
    overall = squares.sum() / nonzero.sum() if nonzero.any() else 1
    typical = np.sqrt(np.where(nonzero > 0, squares / nonzero.clip(1), overall))
    return np.exp2(np.log2(typical / 16).round().clip(-120, 120)).tolist()
