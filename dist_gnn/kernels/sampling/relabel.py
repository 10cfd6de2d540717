"""Numbering the nodes of a hop."""

import torch
from torch import Tensor


def relabel_torch(first: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """The torch form of `relabel`."""
    everything = torch.cat([first, rest])
    places = torch.arange(len(everything), device=first.device)
    distinct, inverse = torch.unique(everything, return_inverse=True)
    earliest = places.new_empty(len(distinct)).scatter_reduce_(0, inverse, places, "amin", include_self=False)
    order = earliest.argsort()
    new_numbers = torch.empty_like(order).scatter_(0, order, places[: len(order)])
    return distinct[order], new_numbers[inverse[len(first) :]].int()


def relabel(first: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct nodes in order of appearance, and the place among them of each node of `rest`.

    `first` must have no repeats, and comes first. Nodes are int32, or int64 with a time in the upper half.
    """
    if first.is_cuda:
        return relabel_torch(first, rest)
    from dist_gnn.kernels import compiled

    nodes, places = compiled.relabel(first.contiguous().numpy(), rest.contiguous().numpy())
    return torch.from_numpy(nodes), torch.from_numpy(places)


def distinct(nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct nodes in order of appearance, and the place among them of each of `nodes`."""
    return relabel(nodes[:0], nodes)
