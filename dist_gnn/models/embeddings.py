"""A learned vector for each of some ids. Row 0 stays zero, and stands for every other id."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dist_gnn.loader.inputs.ids import rows_in_columns

_INITIAL_STD = 0.1


class IdEmbeddings(nn.Module):
    """One table of vectors for all node types, of shape (1 + ids, width).

    The table is a buffer and not a parameter, so that no step makes a gradient for every row.
    """

    vectors: Tensor

    def __init__(self, counts: Sequence[int | None], width: int) -> None:
        """`counts` has each node type's number of ids, or None for a type that has no such input."""
        super().__init__()
        self._counts = counts
        self._read: list[tuple[Tensor, Tensor]] = []
        vectors = _INITIAL_STD * torch.randn(sum(filter(None, counts)), width)
        self.register_buffer("vectors", torch.cat([torch.zeros(1, width), vectors]))

    def forward(self, inputs: Tensor, node_type: int) -> Tensor:
        """Replace the last two columns, which encode a row number, with that row's vector."""
        if self._counts[node_type] is None:
            return inputs
        rows = rows_in_columns(inputs[:, -2:].detach())
        vectors = self.vectors.index_select(0, rows)
        if self.training and torch.is_grad_enabled():
            self._read.append((rows, vectors.requires_grad_()))
        return torch.cat([inputs[:, :-2], vectors], 1)

    def take_gradients(self) -> tuple[Tensor, Tensor]:
        """The rows that were read since the last call, with repeats, and their gradients."""
        rows = [self.vectors[:0, 0].long()]
        gradients = [self.vectors[:0]]
        for read_rows, vectors in self._read:
            if vectors.grad is not None:
                rows.append(read_rows)
                gradients.append(vectors.grad)
        self._read = []
        return torch.cat(rows), torch.cat(gradients)
