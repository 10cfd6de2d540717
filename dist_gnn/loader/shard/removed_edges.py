"""Edges that updates removed. They stay in the shard's arrays, and draws step over them.

A draw treats a span's remaining edges as if they lay side by side from the span's start. Those are their
*packed* places. The drawn ones are then turned into their *true* places in the arrays.

    true places     10 11 12 13 14      (11 and 13 were removed)
    packed places   10    11    12
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.kernels.segments import offsets, owners, spans


class RemovedEdges:
    """The removed edges of a whole shard."""

    def __init__(self, places: Tensor) -> None:
        """`places` are the edges' true places, in ascending order."""
        self._places = places
        self._remaining_before = places - torch.arange(len(places), dtype=places.dtype, device=places.device)

    def _count_before(self, places: Tensor) -> Tensor:
        return torch.searchsorted(self._places, places, out_int32=places.dtype == torch.int32)

    def packed(self, starts: Tensor, stops: Tensor) -> "PackedSpans":
        """The spans between these true places, without their removed edges."""
        removed_before = self._count_before(starts)
        removed_within = self._count_before(stops) - removed_before
        shortened = removed_within.nonzero()[:, 0]
        return PackedSpans(self, starts, stops - removed_within, removed_before, shortened)

    def place_of_remaining(self, numbers: Tensor) -> Tensor:
        """The true place of the n-th remaining edge of the whole shard, for each n in `numbers`."""
        numbers = numbers.to(self._places.dtype)
        return numbers + torch.searchsorted(self._remaining_before, numbers, right=True)


@dataclass(frozen=True)
class PackedSpans:
    """Some spans, each with its remaining edges moved up to its start."""

    removed: RemovedEdges
    starts: Tensor  # (spans,)
    stops: Tensor  # (spans,) packed
    removed_before: Tensor  # (spans,) the number of the shard's removed edges before each span
    shortened: Tensor  # the indices of the spans that lost an edge; in the others, packed places are true

    def _shortened_true_places(self, packed: Tensor, counts: Tensor) -> Tensor:
        """`packed` has `counts` places for each shortened span, and none for the others."""
        removed_before = self.removed_before[self.shortened].repeat_interleave(
            counts, output_size=len(packed)
        )
        return self.removed.place_of_remaining(packed - removed_before)

    def true_places(self, packed: Tensor, counts: Tensor) -> Tensor:
        """The true places of edges that are given by packed place, `counts` of them for each span."""
        shortened_counts = counts[self.shortened]
        entries = spans(offsets(counts)[self.shortened], shortened_counts)
        places = self._shortened_true_places(packed[entries], shortened_counts)
        return packed.index_copy(0, entries, places.to(packed.dtype))

    def shortened_degrees(self, weights: Tensor, totals: Tensor) -> Tensor:
        """The sum of each shortened span's remaining weights. `totals` counts every span's remaining edges.

        The weights are summed afresh, since subtracting the removed ones could cancel all digits.
        """
        counts = totals[self.shortened]
        edges = self._shortened_true_places(spans(self.starts[self.shortened], counts), counts)
        sums = torch.zeros(len(counts), dtype=torch.float64, device=weights.device)
        return sums.index_add_(0, owners(offsets(counts), len(edges)), weights[edges].double()).float()
