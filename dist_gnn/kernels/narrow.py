"""Rows in their stored `RowFormat`. A first layer may widen them, sum them or multiply them as they are."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.kernels.records import Tensors
from dist_gnn.kernels.row_format import EXPONENTS_PER_DOUBLING, RowFormat
from dist_gnn.kernels.segments import offsets, owners


@lru_cache(64)
def _constants(row_format: RowFormat, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each stored number's quantisation step and input column, and each category's first input column."""
    steps = torch.tensor(row_format.steps or [1.0] * len(row_format.numbers))
    firsts = torch.tensor([inputs.start for inputs in row_format.categories], dtype=torch.int64)
    return steps.to(device), torch.from_numpy(row_format.numbers).to(device), firsts.to(device)


@dataclass(frozen=True)
class NarrowRows(Tensors):
    """Stands for a float32 matrix of shape (rows, format.width). The table may be a whole shard's."""

    table: Tensor
    format: RowFormat
    extras: Tensor | None = None  # further columns in float32. Only `widened` and `linear` read them
    dropout: float = 0  # the rate that `linear` applies to all columns
    known_entries: list[tuple[Tensor, Tensor, Tensor]] | None = None  # `entries`, if found ahead of the step

    dtype = torch.float32

    def __len__(self) -> int:
        return len(self.table)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.table), self.format.width

    def take(self, rows: Tensor) -> "NarrowRows":
        return replace(self, table=self.table.index_select(0, rows), known_entries=None)

    def _bytes(self, place: slice) -> Tensor:
        # NumPy gives an empty array strides of 0, which `view` refuses. So make a new empty tensor.
        table = self.table if len(self) else self.table.new_empty(self.table.shape)
        return table.view(torch.uint8)[:, place]

    def numbers(self) -> tuple[Tensor, Tensor]:
        """The stored numbers in float32, and for each of their columns, its column in the model's input."""
        steps, inputs, _ = _constants(self.format, self.table.device)
        numbers = self.table[:, : len(inputs)].float()
        if self.format.bits == 8:
            numbers.mul_(steps)
        if self.format.has_exponent:
            numbers.mul_((self.table[:, -1:] / EXPONENTS_PER_DOUBLING).exp2())
        return numbers, inputs

    def number_columns(self, columns: Tensor) -> Tensor:
        """These columns of `widened`, none of which is a category or a text."""
        numbers, inputs = self.numbers()
        if self.extras is not None:
            numbers = torch.cat([numbers, self.extras], 1)
            extras = torch.arange(self.extras.shape[1], device=inputs.device)
            inputs = torch.cat([inputs, self.format.width + extras])
        return numbers.index_select(1, torch.searchsorted(inputs, columns))

    def _categories(self) -> tuple[Tensor, Tensor]:
        """For each row and categorical column: its one-hot input column, and 1, or 0 if it has no value."""
        categories = self.format.categories
        bytes_of = self.format.bytes_of
        pairs = self._bytes(slice(bytes_of[categories[0]].start, bytes_of[categories[-1]].stop))
        codes = pairs[:, ::2] + 256 * pairs[:, 1::2].long()  # 0 is no category, and the others count from 1
        _, _, first_inputs = _constants(self.format, self.table.device)
        return first_inputs + (codes - 1).clamp_(min=0), (codes > 0).float()

    def widened(self) -> Tensor:
        """The float32 matrix that these rows stand for, followed by the `extras`."""
        numbers, inputs = self.numbers()
        if not self.format.is_sparse:
            return numbers
        out = numbers.new_zeros(self.shape).index_copy_(1, inputs, numbers)
        if self.format.categories:
            out.scatter_(1, *self._categories())
        for text in self.format.texts:
            counts = out[:, text.start : text.stop].copy_(self._bytes(self.format.bytes_of[text]))
            counts.div_(counts.norm(dim=1, keepdim=True).clamp_(min=1))
        return out if self.extras is None else torch.cat([out, self.extras], 1)

    def entries(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Sparse matrices, one for all categories and one for each text: (`indptr`, columns, values)."""
        if self.known_entries is not None:
            return self.known_entries
        matrices = []
        if self.format.categories:
            inputs, values = self._categories()
            indptr = torch.arange(len(self) + 1, dtype=torch.int32, device=inputs.device) * inputs.shape[1]
            matrices.append((indptr, inputs.int().reshape(-1), values.reshape(-1)))
        for text in self.format.texts:
            indptr, places, values = text_entries(self._bytes(self.format.bytes_of[text]))
            matrices.append((indptr, places + text.start, values))
        return matrices

    @property
    def sums_in_place(self) -> bool:
        """Whether `sums` can read this table: on the CPU, without float16 or exponents."""
        return self.table.is_cpu and self.format.bits != 16 and not self.format.has_exponent

    def sums(self, indptr: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
        """The weighted sum of the rows at `indices` for each row of `indptr`, read from the table."""
        from dist_gnn.kernels.compiled import sum_rows

        steps, inputs, _ = _constants(self.format, self.table.device)
        table = self.table.numpy()
        edges = (
            indptr.numpy(),
            indices.numpy(),
            np.empty(0, np.float32) if weights is None else weights.numpy(),
        )
        numbers = torch.empty(len(indptr) - 1, len(inputs))
        if len(inputs):
            sum_rows(table, 0, *edges, False, steps.numpy(), numbers.numpy(), 0)
        if not self.format.is_sparse:
            return numbers
        out = torch.zeros(len(numbers), self.format.width).index_copy_(1, inputs, numbers)
        for text in self.format.texts:
            first = self.format.bytes_of[text].start
            ones = np.ones(len(text), np.float32)
            sum_rows(table.view(np.uint8), first, *edges, True, ones, out.numpy(), text.start)
        if self.format.categories:
            places, values = self.take(indices)._categories()
            places += self.format.width * owners(indptr, len(indices))[:, None]
            values = values if weights is None else values * weights[:, None]
            out.view(-1).index_add_(0, places.reshape(-1), values.reshape(-1))
        return out


def text_entries_torch(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, places = counts.nonzero().T
    values = counts[rows, places].float()
    lengths = values.new_zeros(len(counts)).index_add_(0, rows, values.square()).sqrt_()
    return offsets(counts.count_nonzero(1)).int(), places.int(), values / lengths[rows]


def text_entries(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of counts as a sparse matrix whose rows have unit length."""
    if counts.is_cuda:
        return text_entries_torch(counts)
    from dist_gnn.kernels import compiled

    indptr, places, values = map(torch.from_numpy, compiled.text_entries(counts.contiguous().numpy()))
    return indptr, places, values


def widened(rows: Any) -> Any:
    """`NarrowRows` in float32, and anything else as it is."""
    return rows.widened() if isinstance(rows, NarrowRows) else rows
