"""One hop of a mini-batch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.aggregate import aggregate, sums
from dist_gnn.kernels.backend import bipartite, uses_dgl
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.records import Spans, Tensors
from dist_gnn.kernels.sampling.relabel import relabel
from dist_gnn.kernels.segments import offsets, owners

_FEW_ROWS = 32


def zero_to_one(divisor: Tensor) -> Tensor:
    """Replace zeros with 1, so that dividing by a degree is safe."""
    return divisor.masked_fill(divisor <= 0, 1)


@dataclass(frozen=True)
class Block(Tensors):
    """Edges into `size` destinations, from rows of a tensor of sources.

    In a compact block the destinations are the first sources. Otherwise the sources are a whole
    table, and `own_rows` finds the destinations in it.
    """

    indptr: Tensor  # (size + 1,) int32
    indices: Tensor  # (edges,) int32: the source row of each edge
    totals: Tensor  # (size,) the number of visible neighbours, drawn or not
    degrees: Tensor  # (size,) weighted in-degree in the whole visible graph
    weights: Tensor | None = None  # (edges,); None when all are 1
    edge_features: Tensor | None = None  # (edges, width)
    own_rows: Tensor | None = None  # (size,) int32: each destination's row among the sources
    spans: Spans | None = None  # how the edges divide by type; None in a plain graph
    ages: Tensor | None = None  # (edges,), in a graph with time
    prepared: Any = None  # the result of the layer's `prepare`, if that ran ahead of the step

    @property
    def size(self) -> int:
        return self.indptr.shape[0] - 1

    @cached_property
    def counts(self) -> Tensor:
        """The number of neighbours drawn for each destination."""
        return self.indptr.diff()

    @cached_property
    def destinations(self) -> Tensor:
        """The destination of each edge."""
        return owners(self.indptr, len(self.indices))

    @cached_property
    def scale(self) -> Tensor:
        """n / k for k of n neighbours drawn, which makes a sampled sum unbiased."""
        return self.totals / zero_to_one(self.counts)

    @cached_property
    def _unbiased_weights(self) -> Tensor | None:
        """The edges' weights, corrected for each edge type being sampled at its own rate k / n."""
        if (spans := self.spans) is None:
            return self.weights
        span_factors = spans.totals / zero_to_one(spans.counts) / zero_to_one(self.scale)[spans.owners]
        factors = span_factors[owners(offsets(spans.counts), len(self.indices))]
        return factors if self.weights is None else factors * self.weights

    def own(self, x: Tensor | NarrowRows) -> Tensor:
        """The destinations' rows of a tensor of sources."""
        if isinstance(x, NarrowRows):
            return replace(x, table=self.own(x.table)).widened()
        return x[: self.size] if self.own_rows is None else x.index_select(0, self.own_rows)

    def sum(self, x: Tensor, factors: Tensor | float = 1.0) -> Tensor:
        """The destinations' rows of A x, each times its factor. A sample gives an unbiased estimate."""
        return sums(self.indptr, self.indices, x, self._unbiased_weights, self.scale * factors)

    def pairs_pay(self, x: Tensor) -> bool:
        """Whether `own_and_sum` beats `own` and `sum`, each of which makes a gradient for all of `x`."""
        return isinstance(x, Tensor) and x.requires_grad and x.is_cpu and len(x) > 2 * self.size

    def own_and_sum(self, x: Tensor, own_factors: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """`own` and `sum`, each with a factor for every row."""
        own, total = (
            self._pairs(x, own_factors, self.scale * factors).view(self.size, 2, x.shape[1]).unbind(1)
        )
        return own, total

    def mean(self, x: Tensor) -> Tensor:
        """Σ w x / Σ w over the drawn neighbours."""
        return sums(self.indptr, self.indices, x, self._unbiased_weights, 1 / self._drawn_weight())

    def max(self, x: Tensor) -> Tensor:
        """The element-wise maximum over the drawn neighbours, or 0 where there are none."""
        return aggregate(self.indptr, self.indices, x, "max")

    def mean_ages(self, edge_types: int) -> Tensor:
        """The mean age of each destination's drawn edges of each type, as (size, edge_types)."""
        assert self.ages is not None
        counts = (self.spans or self).counts
        edge_spans = owners(offsets(counts), len(self.ages))
        sums = self.ages.new_zeros(len(counts)).index_add_(0, edge_spans, self.ages)
        means = sums / zero_to_one(counts)
        if self.spans is None:
            return means[:, None]
        places = self.spans.owners * edge_types + self.spans.edge_types
        return means.new_zeros(self.size * edge_types).index_copy_(0, places, means).view(-1, edge_types)

    def ends(self, x: Tensor, at_destinations: Tensor) -> tuple[Tensor, Tensor]:
        """For each edge, its source's row of `x` and its destination's row of `at_destinations`."""
        return x.index_select(0, self.indices), at_destinations.index_select(0, self.destinations)

    def plain_sum(self, messages: Tensor) -> Tensor:
        """Sum a message per edge to a row per destination, without weights or scaling."""
        return aggregate(self.indptr, self._edge_ids, messages, "sum")

    @cached_property
    def _edge_ids(self) -> Tensor:
        return torch.arange(len(self.indices), dtype=torch.int32, device=self.indices.device)

    @cached_property
    def by_edge(self) -> "Block":
        """The same block, with a source row per edge: for summing messages that depend on both ends."""
        return replace(self, indices=self._edge_ids)

    def own_and_mean(self, x: Tensor) -> Tensor:
        """[own(x) ‖ mean(x)] from one aggregation, so that neither pass needs a gather or a concatenation."""
        if self.size < _FEW_ROWS:  # typical of a request. Pairing so few rows is slower than copying them
            return torch.cat([self.own(x), self.mean(x)], 1)
        pairs = self._pairs(x, torch.ones_like(self.degrees), 1 / self._drawn_weight())
        return pairs.view(self.size, 2 * x.shape[1])

    def _pairs(self, x: Tensor, own_factors: Tensor, factors: Tensor) -> Tensor:
        """For each destination, its own row and then its neighbours' sum, each times its factor."""
        indptr, indices, weights = self._paired
        return sums(indptr, indices, x, weights, torch.stack([own_factors, factors], 1).view(-1))

    def _drawn_weight(self) -> Tensor:
        """The total weight of each destination's drawn edges, or 1 where that is 0."""
        if (weights := self._unbiased_weights) is None:
            return zero_to_one(self.counts)
        return zero_to_one(weights.new_zeros(self.size).index_add_(0, self.destinations, weights))

    @cached_property
    def _paired(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """A matrix whose row 2v holds v itself, and whose row 2v + 1 holds its neighbours."""
        steps = torch.arange(self.size + 1, dtype=torch.int32, device=self.indptr.device)
        starts = self.indptr + steps
        indptr = torch.stack([starts, starts + 1], 1).view(-1)[:-1]
        is_edge = torch.ones(len(self.indices) + self.size, dtype=torch.bool, device=steps.device)
        is_edge.index_fill_(0, starts[:-1].long(), False)  # assigning a scalar would stall a GPU
        indices = self.indices.new_empty(len(is_edge)).masked_scatter_(is_edge, self.indices)
        indices[starts[:-1]] = steps[:-1] if self.own_rows is None else self.own_rows
        if (weights := self._unbiased_weights) is None:
            return indptr, indices, None
        return indptr, indices, weights.new_ones(len(is_edge)).masked_scatter_(is_edge, weights)

    def to_dgl(self) -> tuple[Any, Tensor]:
        """A compact DGL block, and the row of each of its sources. Weights are its `edata["weight"]`."""
        device = self.indices.device
        if device.type == "cuda" and not uses_dgl(device):
            raise UserError(
                "DGL layers need a CUDA build of DGL on a GPU. "
                "Install one, or set CUDA_VISIBLE_DEVICES to nothing."
            )
        destinations = self.own_rows
        if destinations is None:
            destinations = torch.arange(self.size, dtype=torch.int32, device=device)
        rows, indices = relabel(destinations, self.indices)
        graph = bipartite(self.indptr, indices, len(rows), block=True)
        graph.edata["weight"] = self.degrees.new_ones(len(indices)) if self.weights is None else self.weights
        return graph, rows
