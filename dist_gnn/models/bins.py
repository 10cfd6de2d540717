"""`model.number_bins`: numbers embedded by their quantiles (Gorishniy, Rubachev and Babenko, "On Embeddings
for Numerical Features in Tabular Deep Learning", 2022).

A number gets one more input for each bin, which rises from 0 to 1 between the bin's two edges. A linear map
of those inputs interpolates between two vectors, so the inputs themselves are never made.

Those ramps suit thresholds. A day or a code may differ from both of its neighbours, so a common value
also gets a vector of its own.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dist_gnn.kernels.linear import Linear, sparse_product
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.loader.features.quantiles import BinEdges

# Adam moves all weights equally far, so many of them would swamp the other inputs. Each kind of vector is
# scaled by this over the root of how many of that kind can add up in a row.
_GAIN = 2.0


class NumberBins(nn.Module):
    """The sum of the embeddings of a row's numbers, as (rows, outputs). The embedding of 0 is 0."""

    columns: Tensor  # (numbers,) their places in a row
    edges: Tensor  # (numbers, bins + 1), padded with infinity
    last_bins: Tensor  # (numbers, 1)
    point_scales: Tensor  # (numbers, bins + 1, 1), and 0 for an edge without a vector of its own

    def __init__(self, bins: BinEdges, outputs: int) -> None:
        super().__init__()
        distinct, repeats = zip(
            *(np.unique(edges, return_counts=True) for edges in bins.values()), strict=True
        )
        edges = pad_sequence(list(map(torch.tensor, distinct)), True, math.inf).float()
        is_common = pad_sequence(list(map(torch.tensor, repeats)), True) > 1
        self.ramp_scale = min(1, _GAIN / math.sqrt(edges[:, 1:].numel()))
        buffers = {
            "columns": torch.tensor(list(bins)),
            "edges": edges,
            "last_bins": torch.tensor([[len(ends) - 2] for ends in distinct]),
            "point_scales": is_common[:, :, None] * min(1.0, _GAIN / math.sqrt(len(bins))),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)  # `model.json` has them
        self.ramps = nn.Parameter(torch.zeros(*edges[:, 1:].shape, outputs))
        self.points = nn.Parameter(torch.zeros(*edges.shape, outputs))
        self.chord_ends: Tensor | None = None

    def _table(self) -> Tensor:
        """The embedding of each edge of each number."""
        sums = functional.pad(self.ramps.cumsum(1), (0, 0, 1, 0))
        table = (self.ramp_scale * sums + self.point_scales * self.points).flatten(0, 1)
        rows, shares = self._entries(self.edges.new_zeros(1, len(self.columns)))
        at_zero = (functional.embedding(rows[0], table) * shares[0, :, :, None]).sum(1, keepdim=True)
        return (table.view_as(self.points) - at_zero).flatten(0, 1)

    def _entries(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """For each number: the two edges around it, as rows of `_table`, and their shares."""
        numbers = numbers.T.contiguous()
        bins = torch.minimum(torch.searchsorted(self.edges, numbers).sub_(1).clamp_(min=0), self.last_bins)
        lower, upper = self.edges.gather(1, bins), self.edges[:, 1:].gather(1, bins)
        shares = ((numbers - lower) / (upper - lower)).clamp_(0, 1).T
        rows = bins.T.int() + torch.arange(
            0, self.edges.numel(), self.edges.shape[1], dtype=torch.int32, device=bins.device
        )
        return torch.stack([rows, rows + 1], 2), torch.stack([1 - shares, shares], 2)

    def forward(self, x: Tensor | NarrowRows) -> Tensor:
        numbers = x.number_columns(self.columns) if isinstance(x, NarrowRows) else x[:, self.columns].float()
        if self.chord_ends is None:
            rows, shares = self._entries(numbers.detach())
        else:
            ends = self.chord_ends[:, self.columns]
            rows, shares = self._entries(ends)
            shares = shares * (numbers / torch.where(ends == 0, 1, ends))[:, :, None]
        indptr = torch.arange(len(x) + 1, dtype=torch.int32, device=rows.device) * 2 * len(self.columns)
        return sparse_product(indptr, rows.reshape(-1), shares.reshape(-1), self._table())


class BinnedLinear(Linear):
    """A linear map of the inputs and of their bins. Dropout applies to the inputs alone."""

    def __init__(self, inputs: int, outputs: int, bins: BinEdges, bias: bool = True, dropout: float = 0):
        super().__init__(inputs, outputs, bias)
        self.bins = NumberBins(bins, outputs) if bins else None
        self._dropout = dropout

    def forward(self, input: Any) -> Tensor:
        if isinstance(input, NarrowRows):
            dropped: Any = replace(input, dropout=self._dropout if self.training else 0.0)
        else:
            dropped = functional.dropout(input, self._dropout, self.training)
        out = super().forward(dropped)
        return out if self.bins is None else out + self.bins(input).to(out.dtype)


def type_maps(
    widths: Sequence[int], outputs: int, bins: Sequence[BinEdges], dropout: float = 0
) -> nn.ModuleList:
    """For each node type, the map from its inputs to one width."""
    return nn.ModuleList(
        BinnedLinear(width, outputs, bins[node_type] if bins else {}, dropout=dropout)
        for node_type, width in enumerate(widths)
    )


@contextmanager
def along_chords(maps: nn.ModuleList, tables: Sequence[Tensor]) -> Iterator[None]:
    """Make each embedding a straight line from 0 to the numbers in `tables`, which has a table for each type.

    Integrated gradients then need no more steps for many bins than for none.
    """
    pairs = [(layer.bins, table) for layer, table in zip(maps, tables, strict=False)]
    binned = [(bins, table) for bins, table in pairs if isinstance(bins, NumberBins)]
    try:
        for bins, table in binned:
            bins.chord_ends = table
        yield
    finally:
        for bins, _ in binned:
            bins.chord_ends = None
