"""Adam for the id embeddings. A step exchanges and updates only the rows that it read."""

import torch
from torch import Tensor

from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.workers.group import Group

_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


def _summed(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    rows, places = rows.unique(return_inverse=True)
    return rows, gradients.new_zeros(len(rows), gradients.shape[1]).index_add_(0, places, gradients)


class RowAdam:
    def __init__(self, embeddings: IdEmbeddings, weight_decay: float, group: Group) -> None:
        self._embeddings = embeddings
        self._weight_decay = weight_decay
        self._group = group
        vectors = embeddings.vectors
        self.state = {name: torch.zeros_like(vectors) for name in ("mean", "square")}
        self.state["steps"] = torch.zeros_like(vectors[:, :1])  # each row counts its own

    @torch.no_grad()
    def step(self, lr: float) -> None:
        vectors = self._embeddings.vectors
        rows, gradients = _summed(*self._embeddings.take_gradients())
        if self._group.size > 1:
            pieces = self._group.gather((rows.cpu().numpy(), gradients.cpu().numpy()))
            joined = (torch.cat(list(map(torch.from_numpy, own))) for own in zip(*pieces, strict=True))
            rows, gradients = _summed(*(values.to(vectors.device) for values in joined))
        gradients = gradients + self._weight_decay * vectors[rows]
        mean = self.state["mean"][rows].lerp_(gradients, 1 - _BETAS[0])
        square = self.state["square"][rows].lerp_(gradients.square(), 1 - _BETAS[1])
        steps = self.state["steps"][rows] + 1
        for name, values in {"mean": mean, "square": square, "steps": steps}.items():
            self.state[name].index_copy_(0, rows, values)
        spread = (square / (1 - _BETAS[1] ** steps)).sqrt_() + _EPSILON
        vectors.index_add_(0, rows, mean / (1 - _BETAS[0] ** steps) / spread, alpha=-lr)
