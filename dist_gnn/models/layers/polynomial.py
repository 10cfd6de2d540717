"""Shuman et al., "The Emerging Field of Signal Processing on Graphs", 2013: a polynomial filter.

    H′ = Σ_k L^k H W_k + b,   L = I − D^-1/2 A D^-1/2,   k = 0 … order

H is (nodes, inputs) and H′ is (nodes, outputs). The same filter is stored as Σ_j (I − L)^j H V_j, so
W_k = (−1)^k Σ_j C(j, k) V_j. Learning W itself favours high frequencies, and does worse than no edges.

Each power takes one hop. The terms are carried along and multiplied at the end, when the fewest nodes
are left. Where inputs are wide and nodes do not thin out, the products come first and Clenshaw's
recurrence sums them from the highest down.
"""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block, zero_to_one
from dist_gnn.kernels.linear import Linear, linear
from dist_gnn.models.layer import Layer, Sent, Shape, State, scaled


class Polynomial(Layer):
    aggregates_first = True
    takes_narrow_rows = True
    recurrence = (1, 0)
    """(a, b) in T_k = a M T_(k-1) + b T_(k-2), after T_0 = I and T_1 = M."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.hops = config.order
        self.linear = Linear((self.hops + 1) * shape.inputs, shape.outputs)  # a matrix for each term
        for weight in self.linear.weight.split(shape.inputs, 1):
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.linear.bias)

    def operator(self) -> tuple[Tensor | None, Tensor | float]:
        """(p, q) in M = p I + q D^-1/2 A D^-1/2. None stands for p = 0, which needs no work."""
        return None, 1.0

    def forward(self, h: Tensor, nodes: Tensor) -> Tensor:
        return self.linear(h)

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        if hop == 0 and dense and self.shape.outputs < self.shape.inputs:
            weights = torch.cat(self.linear.weight.split(self.shape.inputs, 1))
            products = linear(state["h"], weights).split(self.shape.outputs, 1)
            state = {f"sum{k}": product for k, product in enumerate(products)}
        elif hop == 0:
            state = {"term0": state["h"]}
        projected = "sum0" in state
        moving = state[f"sum{self.hops - hop}" if projected else f"term{hop}"]
        return Sent(scaled(moving, zero_to_one(degrees).rsqrt()), state, projected)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        if sent.projected:
            return self._next_sum(self.hops - hop, block, sent)
        return self._next_term(hop, block, sent)

    def _own_and_moved(self, block: Block, message: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        """The destinations' rows of X and of M X. `message` is D^-1/2 X, and `root` has their rows of X."""
        p, q = self.operator()
        factors = zero_to_one(block.degrees).rsqrt()
        if block.pairs_pay(message):
            root, total = block.own_and_sum(message, 1 / factors, q * factors)
        else:
            total = block.sum(message, q * factors)
        return root, total if p is None else torch.addcmul(total, root, p)

    def _next_term(self, k: int, block: Block, sent: Sent) -> State:
        """The terms up to T_(k+1) H, which follows from the two before it."""
        a, b = self.recurrence
        terms = [sent.kept[f"term{j}"] for j in range(k + 1)]
        terms[k], term = self._own_and_moved(block, sent.message, terms[k])
        terms.append(torch.add(b * terms[k - 1], term, alpha=a) if k else term)
        return {f"term{j}": values for j, values in enumerate(terms)}

    def _next_sum(self, k: int, block: Block, sent: Sent) -> State:
        """Clenshaw's recurrence: the highest sum, k, is folded into the two below it."""
        a, b = self.recurrence
        sums = dict(sent.kept)
        highest = sums.pop(f"sum{k}")
        highest, moved = self._own_and_moved(block, sent.message, highest)
        if k == 1:
            return {"h": sums["sum0"] + moved + self.linear.bias}
        sums[f"sum{k - 1}"] = sums[f"sum{k - 1}"] + a * moved
        sums[f"sum{k - 2}"] = sums[f"sum{k - 2}"] + b * highest
        return sums
