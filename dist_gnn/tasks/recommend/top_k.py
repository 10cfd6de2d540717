"""Finds each source's best destinations, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.files.arrays import Arrays
from dist_gnn.loader.examples.examples import KeyedExamples
from dist_gnn.loader.examples.interactions import NewEdges, destination_type, first_seen
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.shard.local import shared
from dist_gnn.store.indexes.keys import key_reader, nodes_by_key, places_by_key
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.tasks.recommend.history import WIDTH, History, PairInputs
from dist_gnn.tasks.recommend.packed import destination_nodes, packed, self_pairs, source_rows
from dist_gnn.tasks.recommend.vector_index import VectorIndex
from dist_gnn.tasks.task import Task

_SOURCES = 2048  # at a time
_SCORES = 1 << 23  # sources × destinations at a time
_MOST_DESTINATIONS = 1 << 16

Vectors = Callable[[Tensor], Tensor]
"""A function from nodes to a row for each."""


@dataclass(frozen=True)
class Scorer:
    """A pair's logit is the product of its ends' vectors, unless `pair_head` scores it from its history."""

    source_vectors: Vectors
    destination_vectors: Vectors
    pair_head: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # called as `PairHead` is


class Best(NamedTuple):
    """A row for each source, best first. Where destinations run out, the logits are -inf."""

    logits: Tensor
    places: Tensor  # indices into `Recommender.destinations`, which is in key order

    def merged(self, other: "Best", count: int) -> "Best":
        """Each source's best `count` destinations among `self` and `other`."""
        logits, order = torch.cat([self.logits, other.logits], 1).sort(dim=1, descending=True, stable=True)
        return Best(logits[:, :count], torch.cat([self.places, other.places], 1).gather(1, order[:, :count]))


class KnownPairs(NamedTuple):
    """Some sources, and the destinations that they are known to have met."""

    sources: np.ndarray
    pairs: np.ndarray  # packed and ascending
    repeatable: PairInputs  # the pairs that may be recommended again


class Recommender:
    """Ranks the target's destinations as of one time. Later destinations and interactions do not exist."""

    def __init__(self, stored: TargetedGraph, task: Task, at: float | None) -> None:
        self.at = at
        self._labels = task.objective.labels
        self.history = History(stored, self._labels)
        self._hides_simultaneous = task.training_view.hides_simultaneous_edges
        node_type = destination_type(stored)
        self.destinations = shared(nodes_by_key(stored, node_type))
        self._places = places_by_key(stored, node_type)  # each stored node's index in `destinations`
        self._first_seen = first_seen(stored) if stored.manifest.time else None
        self._read_keys = key_reader(stored, node_type)

    def _exist(self, destinations: Tensor) -> Tensor:
        if self.at is None or self._first_seen is None:
            return torch.ones(len(destinations), dtype=torch.bool)
        return shared(self._first_seen[destinations.numpy()] <= self.at)

    def are_seen(self, interactions: Arrays) -> np.ndarray:
        """Whether each interaction is early enough for the model to see it."""
        if self.at is None:
            return np.ones(len(interactions["rows"]), bool)
        times = interactions["times"]
        return times < self.at if self._hides_simultaneous else times <= self.at

    def slices(self, sources: np.ndarray) -> Iterator[slice]:
        """Divides the sources into at least one slice, each small enough to rank at once."""
        for rows in self.history.slices(sources):
            for start in range(rows.start, max(rows.stop, rows.start + 1), _SOURCES):
                yield slice(start, min(start + _SOURCES, rows.stop))

    def known_pairs(self, sources: np.ndarray, interactions: Arrays, are_known: np.ndarray) -> KnownPairs:
        """The pairs of the sources' `interactions` that `are_known`."""
        if self._labels.scores_pairs and self.at is not None:
            are_earlier = are_known & self.are_seen(interactions) & interactions["are_links"]
            known, inputs = self.history.summarise(interactions, are_earlier, np.full(len(sources), self.at))
            repeats = known
        else:
            known = union(packed(interactions["rows"], interactions["destinations"])[are_known])
            repeats = known if self._labels.repeats else NONE
            inputs = np.zeros((len(repeats), WIDTH), np.float32)
        destinations = destination_nodes(repeats)
        are_stored = destinations < len(self._places)  # a request's new nodes are never recommended
        may_repeat = are_stored & (destinations != sources[source_rows(repeats)])
        return KnownPairs(sources, known, PairInputs(repeats[may_repeat], inputs[may_repeat]))

    def _not_new(self, known: KnownPairs) -> tuple[Tensor, Tensor]:
        """The rows and places of the known pairs, and of each source with itself, sorted by place."""
        pairs = np.append(known.pairs, self_pairs(known.sources))
        pairs = pairs[destination_nodes(pairs) < len(self._places)]
        places, order = shared(self._places[destination_nodes(pairs)]).long().sort()
        are_destinations = places >= 0
        return shared(source_rows(pairs))[order][are_destinations], places[are_destinations]

    def _best_new(self, scorer: Scorer, z: Tensor, known: KnownPairs, count: int) -> Best:
        """The best destinations that the sources have not met. `z` has the sources' vectors."""
        rows, places = self._not_new(known)
        best = Best(z[:, :0], z[:, :0].long())
        step = min(_MOST_DESTINATIONS, _SCORES // max(1, len(z)))
        for start in range(0, len(self.destinations), step):
            destinations = self.destinations[start : start + step]
            logits = z @ scorer.destination_vectors(destinations).T
            if not (exist := self._exist(destinations)).all():
                logits[:, ~exist.to(z.device)] = -torch.inf
            barred = slice(*torch.searchsorted(places, torch.tensor([start, start + step])).tolist())
            logits[rows[barred].to(z.device), places[barred].to(z.device) - start] = -torch.inf
            logits, columns = logits.topk(min(count, logits.shape[1]))
            best = best.merged(Best(logits, columns + start), count)
        return Best(best.logits.cpu(), best.places.cpu())

    def _best_new_by_index(
        self, scorer: Scorer, z: Tensor, known: KnownPairs, count: int, index: VectorIndex
    ) -> Best:
        """Like `_best_new`, but scores only the index's shortlists. The logits are still exact."""
        barred_rows, barred_places = self._not_new(known)
        barred = np.sort(packed(barred_rows.numpy(), barred_places.numpy()))
        barred_counts = np.bincount(source_rows(barred), minlength=len(z))
        logits, places = [], []
        for row, vector in enumerate(z):
            shortlist = index.shortlist(vector, count + int(barred_counts[row]))
            are_barred, _ = among(packed(np.array([row]), shortlist), barred)
            places.append(shared(shortlist[~are_barred]))
            logits.append((scorer.destination_vectors(self.destinations[places[-1]]) @ vector).cpu())
        rows = torch.arange(len(z)).repeat_interleave(torch.tensor(list(map(len, places))))
        return _best_among(len(z), rows, torch.cat(logits), torch.cat(places), count)

    def _best_repeats(self, scorer: Scorer, z: Tensor, known: KnownPairs, count: int) -> Best:
        """The best destinations that the sources have met, and that may be recommended again."""
        pairs, inputs = known.repeatable
        rows, nodes = shared(source_rows(pairs)), shared(destination_nodes(pairs)).int()
        chunks = [torch.empty(0)]
        for start in range(0, len(pairs), _MOST_DESTINATIONS):
            chunk = slice(start, start + _MOST_DESTINATIONS)
            sources, destinations = z[rows[chunk].to(z.device)], scorer.destination_vectors(nodes[chunk])
            if scorer.pair_head:
                logits = scorer.pair_head(sources, destinations, shared(inputs[chunk]).to(z.device))
            else:
                logits = (sources * destinations).sum(1)
            chunks.append(logits.cpu().float())
        return _best_among(len(z), rows, torch.cat(chunks), shared(self._places[nodes.numpy()]).long(), count)

    @torch.no_grad()
    def best(
        self, scorer: Scorer, known: KnownPairs, count: int, index: VectorIndex | None = None
    ) -> tuple[Best, Best]:
        """The best destinations that each source has met before, and the best of all others."""
        z = scorer.source_vectors(shared(known.sources))
        if index and len(z):
            new = self._best_new_by_index(scorer, z, known, count, index)
        else:
            new = self._best_new(scorer, z, known, count)
        return self._best_repeats(scorer, z, known, count), new

    def interactions(self, sources: np.ndarray, new_edges: NewEdges | None = None) -> Arrays:
        """These sources' interactions up to the recommender's time, as their links were then."""
        return self.history.read(
            sources, new_edges, None if self.at is None else np.full(len(sources), self.at)
        )

    def index(self, scorer: Scorer) -> VectorIndex:
        """An index of the existing destinations' vectors, by their places."""
        existing = self._exist(self.destinations).nonzero()[:, 0]
        return VectorIndex(existing, lambda places: scorer.destination_vectors(self.destinations[places]))

    def tables(
        self,
        keyed: KeyedExamples,
        scorer: Scorer,
        count: int,
        new_edges: NewEdges | None,
        index: VectorIndex | None,
    ) -> Iterator[pa.Table]:
        """The best `count` destinations of each source, in at least one table."""
        for part in self.slices(keyed.examples.nodes.numpy()):
            chunk = keyed[part]
            sources = chunk.examples.nodes.numpy()
            interactions = self.interactions(sources, new_edges)
            are_known = np.ones(len(interactions["rows"]), bool)
            repeats, new = self.best(scorer, self.known_pairs(sources, interactions, are_known), count, index)
            logits, places = repeats.merged(new, count)
            rows, ranks = (logits > -torch.inf).nonzero().T
            yield pa.table(
                {
                    "src": chunk.keys["id"].take(rows.numpy()),
                    "dst": self._read_keys(pa.array(self.destinations[places[rows, ranks]].numpy())),
                    "score": logits[rows, ranks].double().sigmoid().numpy(),
                    "rank": ranks.numpy() + 1,
                }
            )


def _best_among(sources: int, rows: Tensor, logits: Tensor, places: Tensor, count: int) -> Best:
    """Each source's best `count` of some scored pairs. Ties go to the first destination in key order."""
    order = shared(np.lexsort([places.numpy(), -logits.numpy(), rows.numpy()]))
    rows = rows[order]
    ranks = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    kept = ranks < count
    best = Best(torch.full((sources, count), -torch.inf), torch.zeros(sources, count, dtype=torch.int64))
    best.logits[rows[kept], ranks[kept]] = logits[order[kept]]
    best.places[rows[kept], ranks[kept]] = places[order[kept]]
    return best
