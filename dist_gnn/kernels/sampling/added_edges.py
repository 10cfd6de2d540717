"""Sampling from spans that have both old edges, which are already sampled, and added edges."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.sampling.neighbours import Draw, spread_over
from dist_gnn.kernels.segments import offsets, spans

TYPE_BITS = 16  # a span's number is its node, followed by its edge type


def added_spans_torch(
    numbers: Tensor, indptr: Tensor, nodes: Tensor, edge_types: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The torch form of `added_spans`."""
    wanted = nodes.long() << TYPE_BITS
    wanted = wanted if edge_types is None else wanted | edge_types
    rows = torch.searchsorted(numbers, wanted)
    return indptr[rows], indptr[rows + (numbers[rows] == wanted)]


def added_spans(
    numbers: Tensor, indptr: Tensor, nodes: Tensor, edge_types: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Where each span's added edges start and stop. `numbers` lists, sorted, the spans that have any."""
    if nodes.is_cuda:
        return added_spans_torch(numbers, indptr, nodes, edge_types)
    from dist_gnn.kernels import compiled

    types = nodes[:0] if edge_types is None else edge_types
    starts, stops = compiled.added_spans(
        numbers.numpy(), indptr.numpy(), nodes.numpy(), types.numpy(), TYPE_BITS
    )
    return torch.from_numpy(starts), torch.from_numpy(stops)


class Mixed(NamedTuple):
    """A draw from both the old and the added edges of some spans."""

    added: Tensor  # the places of the added edges that were drawn
    order: Tensor  # each span's edges, as places among the old edges followed by those added ones
    counts: Tensor  # of each span in `order`
    totals: Tensor  # each span's old and added edges, drawn or not


def mixed_draw_torch(
    old: Tensor, totals: Tensor, starts: Tensor, stops: Tensor, nodes: Tensor, first_new: int, draw: Draw
) -> Mixed:
    """The torch form of `mixed_draw`."""
    gained = stops - starts
    totals = totals + gained.int()
    old = old.long()
    firsts = offsets(old)
    if draw.fanout < 0 or draw.latest:
        new = draw.counts(gained)
        counts = (old + new).int()
        added = spans(stops - new, new)
        ranges = [(firsts[:-1], old)]
    else:
        # New nodes' numbers do not seed the draw, as in a request they depend on the other rows.
        random = scramble(torch.where(nodes < first_new, nodes, -1).long() - (draw.seed << 31) - 1)
        counts, whole = draw.counts(totals), totals.clamp(min=1)
        new = (counts * gained + random % whole) // whole
        random = scramble(random)
        added = spread_over(starts, gained, new, random)
        kept = counts - new
        skipped = torch.where(kept < old, random % old.clamp(min=1), 0)
        before_end = torch.minimum(kept, old - skipped)
        ranges = [(firsts[:-1] + skipped, before_end), (firsts[:-1], kept - before_end)]
    ranges.append((offsets(new)[:-1] + firsts[-1], new))
    # Each span takes a few ranges of places. Interleaving them keeps a span's edges together.
    range_starts, range_counts = (torch.stack(column, 1).view(-1) for column in zip(*ranges, strict=True))
    return Mixed(added, spans(range_starts, range_counts), counts, totals)


def mixed_draw(
    old: Tensor, totals: Tensor, starts: Tensor, stops: Tensor, nodes: Tensor, first_new: int, draw: Draw
) -> Mixed:
    """Extend a draw of old edges to the added edges, so that every edge is equally likely.

    Each span has `totals` old edges, of which `old` are drawn, and added edges from `starts` to `stops`. Both
    get their share of the fanout. The old edges that stay are consecutive, from a random start, wrapping
    around. A `latest` draw keeps the latest of both, and the caller chooses among them.
    """
    if nodes.is_cuda:
        return mixed_draw_torch(old, totals, starts, stops, nodes, first_new, draw)
    from dist_gnn.kernels import compiled

    arrays = (tensor.numpy() for tensor in (old, totals, starts, stops, nodes))
    return Mixed(
        *map(torch.from_numpy, compiled.mixed_draw(*arrays, first_new, draw.fanout, draw.seed, draw.latest))
    )
