"""Sparse Adam for the id embeddings."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_gnn.loader.worker import Group
from dist_gnn.models.embeddings import IdEmbeddings

_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


class RowAdam:
    """A step updates only the rows that some worker read."""

    def __init__(self, embeddings: IdEmbeddings, weight_decay: float, group: Group, averages: bool) -> None:
        self._embeddings = embeddings
        self._weight_decay = weight_decay
        self._group = group
        vectors = embeddings.vectors
        self._places = torch.empty(len(vectors), dtype=torch.int64, device=vectors.device)
        self.state = {name: torch.zeros_like(vectors) for name in ("mean", "square")}
        self.state["steps"] = torch.zeros_like(vectors[:, :1])  # each row has its own step count
        if averages:  # a row's average is brought up to date only when the row changes
            self.state["average"] = vectors.clone()
            self.state["faded_then"] = torch.zeros_like(vectors[:, :1], dtype=torch.float64)
            # `faded` is the log of the product of all decays, and `faded_then` its value at that change.
            self.state["faded"] = vectors.new_zeros(1, dtype=torch.float64)

    def average(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The moving average of these rows, for `train.averaging`."""
        kept = (self.state["faded"] - self.state["faded_then"][rows]).exp().float()
        return self._embeddings.vectors[rows].lerp(self.state["average"][rows], kept)

    def _sum_by_row(self, rows: Sequence[Tensor], gradients: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The distinct rows, and each one's summed gradient.

        The chunks are added in order, so all workers get the same rounding errors. On a GPU, dropping the
        repeated rows would make the host wait for their number. So they become row 0, with no gradient.
        """
        joined = torch.cat(list(rows))
        entries = torch.arange(len(joined), device=joined.device)
        places = self._places.scatter_(0, joined, entries)[joined]  # a row's entries all get the same place
        sums = gradients[0].new_zeros(len(joined), gradients[0].shape[1])
        for chunk_places, chunk in zip(places.split(list(map(len, rows))), gradients, strict=True):
            sums.index_add_(0, chunk_places, chunk)
        is_moved = (joined > 0) & sums.any(1)
        if joined.is_cuda:
            return joined * is_moved, sums * is_moved[:, None]
        return joined[is_moved], sums[is_moved]

    @torch.no_grad()
    def summed_gradients(self) -> tuple[Tensor, Tensor]:
        """The rows that any worker read since the last call, and their gradients. Every worker calls this."""
        rows, gradients = self._embeddings.take_gradients()
        rows, gradients = self._sum_by_row([rows], [gradients])
        if self._group.size > 1:
            sizes = self._group.gather(len(rows))
            rows, gradients = self._sum_by_row(
                *(self._group.gather_rows(tensor, sizes) for tensor in (rows, gradients))
            )
        return rows, gradients

    @torch.no_grad()
    def step(self, rows: Tensor, gradients: Tensor, lr: float, decay: float) -> None:
        """Update the rows that `summed_gradients` gave. `decay` is the moving average's decay."""
        vectors = self._embeddings.vectors
        if "average" in self.state:
            self.state["average"].index_copy_(0, rows, self.average(rows))
            self.state["faded_then"].index_copy_(0, rows, self.state["faded"].expand(len(rows), 1))
            self.state["faded"] += math.log(max(decay, 1e-9))
        before = vectors[rows]
        gradients = gradients + self._weight_decay * before
        mean = self.state["mean"][rows].lerp_(gradients, 1 - _BETAS[0])
        square = self.state["square"][rows].lerp_(gradients.square(), 1 - _BETAS[1])
        steps = self.state["steps"][rows] + 1
        for name, values in {"mean": mean, "square": square, "steps": steps}.items():
            self.state[name].index_copy_(0, rows, values)
        spread = (square / (1 - _BETAS[1] ** steps)).sqrt_() + _EPSILON
        vectors.index_copy_(0, rows, before.add_(mean / (1 - _BETAS[0] ** steps) / spread, alpha=-lr))
