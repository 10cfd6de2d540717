"""A user's losses, metrics, optimisers and a model, some of them mistaken."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def focal(outputs, labels):
    losses = functional.cross_entropy(outputs, labels, reduction="none")
    return (1 - torch.exp(-losses)) ** 2 * losses


def cross_entropy(outputs, labels):
    return functional.cross_entropy(outputs, labels, reduction="none")


def squared(outputs, labels):
    return (outputs - labels).square()


def binary(outputs, labels):
    return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none").mean(1)


def detached(outputs, labels):
    return focal(outputs, labels).detach()


def improbability(labels, scores):
    """Training lowers it, so it prefers an early epoch."""
    return -np.log(scores[np.arange(len(labels)), labels]).mean()


def lowest_label(labels, scores):
    return labels.min()


def one_argument(labels):
    return 0.0


def by_example(labels, scores):
    return labels


class Counting(torch.optim.Optimizer):
    """Its steps depend on state of many kinds, in its groups too."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "taken": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["taken"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["recent"] = [*state.get("recent", [])[-1:], parameter.grad.clone()]
                state["rates"] = {1: (state.get("rates", {1: (1.0,)})[1][0] * 0.9, None)}
                parameter -= group["lr"] * state["rates"][1][0] / group["taken"] * sum(state["recent"])


class Unstorable(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"generator": torch.Generator()}


class Awkward(nn.Module):
    """It reads no neighbours. Its layers are lazy, shared, unused, and perhaps normalised."""

    def __init__(self, outputs, normalises=False):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.first = nn.LazyLinear(5)
        self.norm = nn.BatchNorm1d(5) if normalises else nn.Identity()
        self.second = self.third = nn.Linear(5, 5)
        self.last = nn.Linear(5, outputs)

    def forward(self, blocks, x):
        h = self.norm(self.first(x))[: blocks[-1].num_dst_nodes() if blocks else None]
        return self.last(self.third(self.second(h).tanh()).tanh())
