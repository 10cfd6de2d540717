"""Each source's best destinations. Memory is bounded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.files.scratch import Arrays
from dist_gnn.loader.examples.examples import KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges, destination_type, first_seen, meetings
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.keys import key_reader, nodes_by_key, places_by_key
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, among, union
from dist_gnn.tasks.recommend.history import WIDTH, Pasts, pairs_of, pasts
from dist_gnn.tasks.recommend.vector_index import VectorIndex
from dist_gnn.tasks.task import Task

_SOURCES = 2048
_SCORES = 1 << 23  # sources × destinations at a time
_MOST_DESTINATIONS = 1 << 16

Vectors = Callable[[Tensor], Tensor]
"""From nodes to rows."""


@dataclass(frozen=True)
class Scorer:
    """A pair's logit is the product of its ends' rows. If the pair has a past, `of_pasts` gives it."""

    of_sources: Vectors
    of_destinations: Vectors
    of_pasts: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


class Best(NamedTuple):
    """A row for each source, best first. Where destinations run out, the logits are -inf."""

    logits: Tensor
    places: Tensor  # among all destinations, in key order

    def merged(self, other: "Best", count: int) -> "Best":
        logits, order = torch.cat([self.logits, other.logits], 1).sort(dim=1, descending=True, stable=True)
        return Best(logits[:, :count], torch.cat([self.places, other.places], 1).gather(1, order[:, :count]))


class Context(NamedTuple):
    """What is known of some sources. Pairs are as in `pairs_of`."""

    sources: np.ndarray
    known: np.ndarray  # the pairs that have met, ascending
    pasts: Pasts  # of those among them that may be recommended again


class Recommender:
    def __init__(self, stored: TargetedGraph, task: Task, at: float | None) -> None:
        """Destinations and meetings that come after `at` do not exist."""
        self.at = at
        self.meetings = meetings(stored)
        self._labels = task.objective.labels
        self._is_strict = task.training_view.hides_simultaneous_edges
        node_type = destination_type(stored)
        self.destinations = shared(nodes_by_key(stored, node_type))
        self._places = places_by_key(stored, node_type)
        self._since = first_seen(stored) if stored.manifest.time else None
        self._keys_of = key_reader(stored, node_type)

    def exist(self, destinations: Tensor) -> Tensor:
        if self.at is None or self._since is None:
            return torch.ones(len(destinations), dtype=torch.bool)
        return shared(self._since[destinations.numpy()] <= self.at)

    def are_links(self, met: Arrays) -> np.ndarray:
        return met["are_links"] if self._labels.false_links else np.ones(len(met["rows"]), bool)

    def are_seen(self, met: Arrays) -> np.ndarray:
        """Which of these meetings the model sees, by their times."""
        if self.at is None:
            return np.ones(len(met["rows"]), bool)
        return met["times"] < self.at if self._is_strict else met["times"] <= self.at

    def slices(self, sources: np.ndarray) -> Iterator[slice]:
        """At least one."""
        for some in self.meetings.slices(sources):
            starts = range(some.start, max(some.stop, some.start + 1), _SOURCES)
            yield from (slice(start, min(start + _SOURCES, some.stop)) for start in starts)

    def context(self, sources: np.ndarray, met: Arrays, are_known: np.ndarray) -> Context:
        """Of the sources' meetings, only those that `are_known` count."""
        labels = self._labels
        if labels.scores_pairs and self.at is not None:
            are_past = are_known & self.are_seen(met) & self.are_links(met)
            past = pasts(met, are_past, np.full(len(sources), self.at), labels.time_unit)
            known = past.pairs
        else:
            known = union(pairs_of(met["rows"], met["destinations"])[are_known])
            again = known if labels.repeats else NONE
            past = Pasts(again, np.zeros((len(again), WIDTH), np.float32))
        destinations = past.pairs & LOW_HALF
        may_return = (destinations < len(self._places)) & (destinations != sources[past.pairs >> 32])
        return Context(sources, known, Pasts(past.pairs[may_return], past.inputs[may_return]))

    def _barred(self, context: Context) -> tuple[Tensor, Tensor]:
        """The rows and places of the known pairs, and of each source with itself, sorted by place."""
        pairs = np.append(context.known, pairs_of(np.arange(len(context.sources)), context.sources))
        pairs = pairs[pairs & LOW_HALF < len(self._places)]
        places, order = shared(self._places[pairs & LOW_HALF]).long().sort()
        return shared(pairs >> 32)[order][places >= 0], places[places >= 0]

    def _of_all(self, scorer: Scorer, z: Tensor, context: Context, count: int) -> Best:
        rows, places = self._barred(context)
        best = Best(z[:, :0], z[:, :0].long())
        step = min(_MOST_DESTINATIONS, _SCORES // max(1, len(z)))
        for start in range(0, len(self.destinations), step):
            destinations = self.destinations[start : start + step]
            logits = z @ scorer.of_destinations(destinations).T
            if not (exist := self.exist(destinations)).all():
                logits[:, ~exist.to(z.device)] = -torch.inf
            own = slice(*torch.searchsorted(places, torch.tensor([start, start + step])).tolist())
            logits[rows[own].to(z.device), places[own].to(z.device) - start] = -torch.inf
            logits, columns = logits.topk(min(count, logits.shape[1]))
            best = best.merged(Best(logits, columns + start), count)
        return Best(best.logits.cpu(), best.places.cpu())

    def _of_shortlists(
        self, scorer: Scorer, z: Tensor, context: Context, count: int, index: VectorIndex
    ) -> Best:
        """The index only nominates. The logits are exact."""
        barred = np.sort(pairs_of(*(each.numpy() for each in self._barred(context))))
        sizes = np.bincount(barred >> 32, minlength=len(z))
        logits, places = [], []
        for row, vector in enumerate(z):
            own = index.shortlist(vector, count + int(sizes[row]))
            places.append(shared(own[~among(row << 32 | own, barred)[0]]))
            logits.append((scorer.of_destinations(self.destinations[places[-1]]) @ vector).cpu())
        rows = torch.arange(len(z)).repeat_interleave(torch.tensor(list(map(len, places))))
        return _best_of(len(z), rows, torch.cat(logits), torch.cat(places), count)

    def _of_past(self, scorer: Scorer, z: Tensor, context: Context, count: int) -> Best:
        pairs, inputs = context.pasts
        rows, nodes = shared(pairs >> 32), shared(pairs & LOW_HALF).int()
        logits = [torch.empty(0)]
        for start in range(0, len(pairs), _MOST_DESTINATIONS):
            own = slice(start, start + _MOST_DESTINATIONS)
            sources, destinations = z[rows[own].to(z.device)], scorer.of_destinations(nodes[own])
            if scorer.of_pasts:
                found = scorer.of_pasts(sources, destinations, shared(inputs[own]).to(z.device))
            else:
                found = (sources * destinations).sum(1)
            logits.append(found.cpu().float())
        return _best_of(len(z), rows, torch.cat(logits), shared(self._places[nodes.numpy()]).long(), count)

    @torch.no_grad()
    def best(
        self, scorer: Scorer, context: Context, count: int, index: VectorIndex | None = None
    ) -> tuple[Best, Best]:
        """The best destinations that each source has met before, and the best of all others."""
        z = scorer.of_sources(shared(context.sources))
        if index and len(z):
            others = self._of_shortlists(scorer, z, context, count, index)
        else:
            others = self._of_all(scorer, z, context, count)
        return self._of_past(scorer, z, context, count), others

    def index(self, scorer: Scorer) -> VectorIndex:
        places = self.exist(self.destinations).nonzero()[:, 0]
        return VectorIndex(places, lambda some: scorer.of_destinations(self.destinations[some]))

    def tables(
        self,
        asked: KeyedExamples,
        scorer: Scorer,
        count: int,
        new: NewEdges | None,
        index: VectorIndex | None,
    ) -> Iterator[pa.Table]:
        """The best `count` destinations of each source, in at least one table."""
        for piece in (asked[rows] for rows in self.slices(asked.examples.nodes.numpy())):
            sources = piece.examples.nodes.numpy()
            met = self.meetings.of(sources, new)
            are_known = np.ones(len(met["rows"]), bool) if self.at is None else met["times"] <= self.at
            again, others = self.best(scorer, self.context(sources, met, are_known), count, index)
            logits, places = again.merged(others, count)
            rows, ranks = (logits > -torch.inf).nonzero().T
            yield pa.table(
                {
                    "src": piece.keys["id"].take(rows.numpy()),
                    "dst": self._keys_of(pa.array(self.destinations[places[rows, ranks]].numpy())),
                    "score": logits[rows, ranks].double().sigmoid().numpy(),
                    "rank": ranks.numpy() + 1,
                }
            )


def _best_of(size: int, rows: Tensor, logits: Tensor, places: Tensor, count: int) -> Best:
    """From some scored pairs of `size` sources. Of equal logits, the first in key order wins."""
    order = shared(np.lexsort([places.numpy(), -logits.numpy(), rows.numpy()]))
    rows = rows[order]
    ranks = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    kept = ranks < count
    best = Best(torch.full((size, count), -torch.inf), torch.zeros(size, count, dtype=torch.int64))
    for found, values in zip(best, (logits, places), strict=True):
        found[rows[kept], ranks[kept]] = values[order[kept]]
    return best
