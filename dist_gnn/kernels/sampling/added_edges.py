"""Sampling from spans that have both old edges, which are already sampled, and added edges."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.sampling.neighbours import Draw, spread_over
from dist_gnn.kernels.segments import offsets, spans

TYPE_BITS = 16  # a span's number is `node << TYPE_BITS | edge_type`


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
    """Where each span's added edges start and stop.

    `numbers` has the sorted numbers of the spans that have added edges, and `indptr` has their offsets.
    """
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
    order: Tensor  # the result, span by span, as indices into cat(drawn old edges, drawn added edges)
    counts: Tensor  # the number of edges that each span has in `order`
    totals: Tensor  # the number of each span's old and added edges, drawn or not


def mixed_draw_torch(
    old_drawn: Tensor,
    old_totals: Tensor,
    starts: Tensor,
    stops: Tensor,
    nodes: Tensor,
    first_new: int,
    draw: Draw,
) -> Mixed:
    """The torch form of `mixed_draw`."""
    added_totals = stops - starts
    totals = old_totals + added_totals.int()
    old_drawn = old_drawn.long()
    firsts = offsets(old_drawn)
    if draw.fanout < 0 or draw.latest:
        added_drawn = draw.counts(added_totals)
        counts = (old_drawn + added_drawn).int()
        added_places = spans(stops - added_drawn, added_drawn)
        ranges = [(firsts[:-1], old_drawn)]
    else:
        # A new node's number does not seed the draw, because it depends on the request's other rows.
        random = scramble(torch.where(nodes < first_new, nodes, -1).long() - (draw.seed << 31) - 1)
        counts, divisor = draw.counts(totals), totals.clamp(min=1)
        added_drawn = (counts * added_totals + random % divisor) // divisor
        random = scramble(random)
        added_places = spread_over(starts, added_totals, added_drawn, random)
        old_kept = counts - added_drawn
        skipped = torch.where(old_kept < old_drawn, random % old_drawn.clamp(min=1), 0)
        before_end = torch.minimum(old_kept, old_drawn - skipped)
        ranges = [(firsts[:-1] + skipped, before_end), (firsts[:-1], old_kept - before_end)]
    ranges.append((offsets(added_drawn)[:-1] + firsts[-1], added_drawn))
    # Each span takes a few ranges of places. Interleaving them keeps a span's edges together.
    range_starts, range_counts = (torch.stack(column, 1).view(-1) for column in zip(*ranges, strict=True))
    return Mixed(added_places, spans(range_starts, range_counts), counts, totals)


def mixed_draw(
    old_drawn: Tensor,
    old_totals: Tensor,
    starts: Tensor,
    stops: Tensor,
    nodes: Tensor,
    first_new: int,
    draw: Draw,
) -> Mixed:
    """Extend a draw of old edges to the added edges, so that every edge is equally likely.

    Each span has `old_totals` old edges, of which `old_drawn` were drawn. Its added edges lie from `starts`
    to `stops`. Old and added edges share the fanout in proportion to their numbers. The drawn old edges that
    stay are consecutive, from a random start, wrapping around. Nodes from `first_new` on are new.
    A `latest` draw keeps all drawn old edges and up to `fanout` of the latest added edges. The caller then
    chooses the latest overall.
    """
    if nodes.is_cuda:
        return mixed_draw_torch(old_drawn, old_totals, starts, stops, nodes, first_new, draw)
    from dist_gnn.kernels import compiled

    arrays = (tensor.numpy() for tensor in (old_drawn, old_totals, starts, stops, nodes))
    return Mixed(
        *map(torch.from_numpy, compiled.mixed_draw(*arrays, first_new, draw.fanout, draw.seed, draw.latest))
    )
