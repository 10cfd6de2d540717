"""Each source's best destinations, and the metrics that rank them all. Memory is bounded."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.extras import chances
from dist_gnn.graph.local import shared
from dist_gnn.graph.overlay import Additions
from dist_gnn.graph.worker import Worker
from dist_gnn.store.key_index import key_reader, nodes_by_key, places_by_key
from dist_gnn.store.node_arrays import node_hashes, node_times
from dist_gnn.store.outgoing import outgoing
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, union
from dist_gnn.store.splits import split_edges
from dist_gnn.tasks.examples import KeyedExamples

_SOURCES = 2048
_SCORES = 1 << 23  # sources × destinations at a time
_MOST_DESTINATIONS = 1 << 16

Vectors = Callable[[Tensor], Tensor]
"""From nodes to rows. A pair's logit is the product of its ends' rows."""


def _pairs(rows: Tensor, places: Tensor) -> Tensor:
    """A source's row and a destination's place as one number, which sorts by place."""
    return places.long() << 32 | rows


@dataclass(frozen=True)
class _Edges:
    pairs: Tensor
    splits: Tensor
    are_links: Tensor
    exist: Tensor


class Recommender:
    def __init__(
        self,
        stored: StoredGraph,
        of_sources: Vectors,
        of_destinations: Vectors,
        at: float | None,
        false_links: bool,
    ) -> None:
        """Later destinations and edges than `at` do not exist. `false_links` is as in `Labels`."""
        self._at = at
        self._false_links = false_links
        self._stored = stored
        self._of_sources = of_sources
        self._of_destinations = of_destinations
        self._outgoing = outgoing(stored)
        self._node_times = node_times(stored)
        self._destination_type = stored.manifest.edge_types[stored.target_edge_type].dst
        self._keys_of = key_reader(stored, self._destination_type)
        self._destinations = shared(nodes_by_key(stored, self._destination_type))
        self._places = shared(places_by_key(stored, self._destination_type))

    def _edges(self, sources: Tensor) -> _Edges:
        """These sources' stored edges."""
        edges = {name: shared(values) for name, values in self._outgoing.edges(sources.numpy()).items()}
        pairs = _pairs(edges["rows"], self._places[edges["destinations"]])
        exist = torch.ones(len(pairs), dtype=torch.bool) if self._at is None else edges["times"] <= self._at
        return _Edges(pairs, edges["splits"], edges["are_links"] | (not self._false_links), exist)

    def _with_nodes(self, rows: Tensor, nodes: Tensor) -> Tensor:
        """`_pairs` of those nodes that are stored destinations."""
        places = self._places
        found = torch.where(nodes < len(places), places[nodes.clamp(max=len(places) - 1)], -1)
        return _pairs(rows, found)[found >= 0]

    def _new_pairs(self, sources: Tensor, additions: Additions) -> Tensor:
        added = additions.edges
        destinations, edge_types = added.ends()
        is_target = edge_types == self._stored.target_edge_type
        if added.times is not None and self._at is not None:
            is_target &= added.times <= self._at
        rows, edges = (sources[:, None] == added.sources[is_target]).nonzero().T
        return self._with_nodes(rows, destinations[is_target][edges])

    @torch.no_grad()
    def _best(self, sources: Tensor, count: int, barred: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and places, best first. Where destinations run out, the logits are -inf."""
        barred = torch.cat([barred, self._with_nodes(torch.arange(len(sources)), sources)]).sort().values
        z = self._of_sources(sources)
        best = z.new_empty(len(sources), 0)
        places = best.long()
        step = min(_MOST_DESTINATIONS, _SCORES // max(1, len(sources)))
        for start in range(0, len(self._destinations), step):
            destinations = self._destinations[start : start + step]
            logits = z @ self._of_destinations(destinations).T
            if self._at is not None:
                is_later = torch.from_numpy(self._node_times[destinations.numpy()] > self._at)
                logits.masked_fill_(is_later.to(z.device), -torch.inf)
            first, stop = torch.searchsorted(barred, torch.tensor([start, start + step]) << 32).tolist()
            pairs = barred[first:stop].to(z.device)
            logits[pairs & 0xFFFFFFFF, (pairs >> 32) - start] = -torch.inf
            logits, columns = logits.topk(min(count, logits.shape[1]))
            best, order = torch.cat([best, logits], 1).sort(dim=1, descending=True, stable=True)
            best = best[:, :count]
            places = torch.cat([places, columns + start], 1).gather(1, order[:, :count])
        return best.cpu(), places.cpu()

    def tables(self, asked: KeyedExamples, count: int, additions: Additions | None) -> Iterator[pa.Table]:
        """The best `count` destinations of each source, in at least one table."""
        for piece in (asked[rows] for rows in asked.examples.slices(_SOURCES)):
            sources = piece.examples.nodes
            edges = self._edges(sources)
            barred = [
                edges.pairs[edges.exist],
                *([self._new_pairs(sources, additions)] if additions else []),
            ]
            logits, places = self._best(sources, count, torch.cat(barred))
            rows, ranks = (logits > -torch.inf).nonzero().T
            yield pa.table(
                {
                    "src": piece.keys["id"].take(rows.numpy()),
                    "dst": self._keys_of(pa.array(self._destinations[places[rows, ranks]].numpy())),
                    "score": logits[rows, ranks].double().sigmoid().numpy(),
                    "rank": ranks.numpy() + 1,
                }
            )

    def _sums(self, sources: Tensor, splits: Collection[int], cutoffs: list[int]) -> Tensor:
        """How many of the sources have edges in these splits, and their recalls and NDCGs added up."""
        edges = self._edges(sources)
        barred = edges.pairs[edges.splits < min(splits)]
        wanted = edges.pairs[torch.isin(edges.splits, torch.tensor(list(splits))) & edges.are_links].unique()
        wanted = wanted[~torch.isin(wanted, barred)]
        counts = torch.bincount(wanted & 0xFFFFFFFF, minlength=len(sources))
        logits, places = self._best(sources, max(cutoffs), barred)
        hits = torch.isin(_pairs(torch.arange(len(sources))[:, None], places), wanted) & (logits > -torch.inf)
        hits = hits[counts > 0].double()
        counts = counts[counts > 0]
        gains = 1 / torch.arange(2, max(cutoffs) + 2).double().log2()
        terms = [torch.ones_like(counts)]
        for cutoff in cutoffs:
            top = hits[:, :cutoff]
            ideal = gains.cumsum(0)[counts.clamp(max=cutoff) - 1]
            terms += [top.sum(1) / counts, top @ gains[: top.shape[1]] / ideal]
        return torch.stack(terms).sum(1)

    def scores(
        self, sources: Tensor, splits: Collection[int], cutoff: int, worker: Worker
    ) -> dict[str, float | None]:
        """Recall and NDCG over all workers. Every worker calls this, with its `scored_sources`."""
        cutoffs = sorted({cutoff, 10, 20})
        sums = worker.group.sum(sum(self._sums(some, splits, cutoffs) for some in sources.split(_SOURCES)))  # type: ignore[arg-type]
        names = [f"{name}@{each}" for each in cutoffs for name in ("recall", "ndcg")]
        means = (sums[1:] / sums[0]).tolist() if sums[0] else [None] * len(names)
        return dict(zip(names, means, strict=True)) | {"sources": int(sums[0])}


def scored_sources(stored: StoredGraph, splits: Collection[int], worker: Worker, limit: int | None) -> Tensor:
    """This worker's share of the sources that have edges in these splits; of about `limit` of them."""
    nodes = worker.span(stored.manifest.size)

    def read() -> np.ndarray:
        edges = split_edges(stored, [], nodes, stored.target_edge_type)
        return union(
            NONE, *(union(rows["src"].to_numpy()[np.isin(own, list(splits))]) for rows, own in edges)
        )

    own = stored.remembered(
        ("sources", stored.target.relation, stored.target.split_times, tuple(splits), nodes), read
    )
    sources = torch.from_numpy(np.unique(np.concatenate(worker.group.gather(own)))).int()
    if limit is not None:
        sources = sources[chances(node_hashes(stored), sources, 0) * len(sources) < limit]
    share = worker.span(len(sources))
    return sources[share.start : share.stop]
